"""What a rank says about itself when it reaches rank 0, and which differences forbid a meeting."""

import struct
from typing import NamedTuple

from . import CARD_BYTES, PROTOCOL

DEFAULT_NAME = "default"
LONGEST_NAME = 200
# The first protocol had only the opening, with a size and a rank. It refuses a size of 0 aloud.
_OPENING = struct.Struct("!8sII")
_GREETING = b"ncclink1"
_REST = struct.Struct(f"!II{LONGEST_NAME + 1}p128p{CARD_BYTES}s")
HELLO_BYTES = _OPENING.size + _REST.size


class Stranger(Exception):
    """It belongs to another meeting, so ours can go on. With no text, it is not ncclink at all."""


class Hello(NamedTuple):
    size: int
    rank: int
    name: str
    job: str  # "SLURM_JOB_ID=7", or empty
    card: bytes = b""

    def packed(self) -> bytes:
        texts = (each.encode(errors="replace") for each in (self.name, self.job))
        rest = _REST.pack(self.size, self.rank, *texts, self.card)
        return _OPENING.pack(_GREETING, 0, PROTOCOL) + rest


def read_hello(data: bytes) -> Hello | None:
    """None until all of it has come."""
    if len(data) < _OPENING.size:
        return None
    greeting, first_protocols_size, version = _OPENING.unpack_from(data)
    if greeting != _GREETING:
        raise Stranger
    if first_protocols_size or version != PROTOCOL:
        raise Stranger(another_version(1 if first_protocols_size else version, PROTOCOL))
    if len(data) < HELLO_BYTES:
        return None
    size, rank, name, job, card = _REST.unpack_from(data, _OPENING.size)
    return Hello(size, rank, name.decode(errors="replace"), job.decode(errors="replace"), card)


def another_version(theirs: int, leaders: int) -> str:
    return (
        f"a rank speaks version {theirs} of ncclink's protocol, but rank 0 speaks version "
        f"{leaders}; install the same ncclink everywhere"
    )


def check_same_meeting(leader: Hello, other: Hello) -> None:
    if other.name != leader.name:
        raise Stranger(
            f"rank {other.rank} has the name {other.name!r}, but the rank 0 on this port has "
            f"{leader.name!r}; pass the same name, or use another port"
        )
    same_launcher = other.job.partition("=")[0] == leader.job.partition("=")[0]
    # A name of their own is how two jobs say that they mean to meet.
    if same_launcher and other.job != leader.job and leader.name == DEFAULT_NAME:
        raise Stranger(
            f"rank {other.rank} belongs to the job {other.job}, but the rank 0 on this port to "
            f"{leader.job}; give each job its own port, or pass from_address a name= to join them"
        )

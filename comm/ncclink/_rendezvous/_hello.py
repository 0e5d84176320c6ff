"""What a rank says about itself when it reaches rank 0, and which differences forbid a meeting."""

import struct
from typing import NamedTuple

from . import CARD_BYTES, PROTOCOL

DEFAULT_NAME = "default"
LONGEST_NAME = 200
# The greeting and the protocol's version. Every version opens alike, so each can name another.
_OPENING = struct.Struct("!12sI")
_GREETING = b"ncclink1\0\0\0\0"
_REST = struct.Struct(f"!II{LONGEST_NAME + 1}p128p{CARD_BYTES}s")
HELLO_BYTES = _OPENING.size + _REST.size


class Stranger(Exception):
    """A client that belongs to another meeting, or with no message, one that is not ncclink.

    Rank 0 turns it away, and goes on waiting for its own ranks.
    """


class Hello(NamedTuple):
    size: int
    rank: int
    name: str
    job: str  # "SLURM_JOB_ID=7", or empty
    card: bytes = b""

    def packed(self) -> bytes:
        texts = (each.encode(errors="replace") for each in (self.name, self.job))
        rest = _REST.pack(self.size, self.rank, *texts, self.card)
        return _OPENING.pack(_GREETING, PROTOCOL) + rest


def read_hello(data: bytes) -> Hello | None:
    """Returns None while `data` is still incomplete."""
    if len(data) < _OPENING.size:
        return None
    greeting, version = _OPENING.unpack_from(data)
    if greeting != _GREETING:
        raise Stranger
    if version != PROTOCOL:
        raise Stranger(
            f"a rank speaks version {version} of ncclink's protocol, but rank 0 speaks version "
            f"{PROTOCOL}; install the same ncclink everywhere"
        )
    if len(data) < HELLO_BYTES:
        return None
    size, rank, name, job, card = _REST.unpack_from(data, _OPENING.size)
    return Hello(size, rank, name.decode(errors="replace"), job.decode(errors="replace"), card)


def check_same_meeting(leader: Hello, other: Hello) -> None:
    if other.name != leader.name:
        raise Stranger(
            f"rank {other.rank} has the name {other.name!r}, but the rank 0 on this port has "
            f"{leader.name!r}; pass the same name, or use another port"
        )
    same_launcher = other.job.partition("=")[0] == leader.job.partition("=")[0]
    # Ranks of two jobs may meet on purpose, which they show by passing a name of their own.
    if same_launcher and other.job != leader.job and leader.name == DEFAULT_NAME:
        raise Stranger(
            f"rank {other.rank} belongs to the job {other.job}, but the rank 0 on this port to "
            f"{leader.job}; give each job its own port, or pass from_address a name= to join them"
        )

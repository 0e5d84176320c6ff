"""What a rank says about itself when it reaches rank 0, and who belongs to a meeting.

A client without the secret is told only that the secrets differ, and the meeting goes on. Among the
ranks that are admitted, another size or a second claim to a rank is an error on all that have come.
"""

import struct
from typing import NamedTuple

from ._launchers import SLURM_JOB

DEFAULT_NAME = "default"
LONGEST_NAME = 200
_HELLO = struct.Struct(f"!II{LONGEST_NAME + 1}p1024s")
HELLO_BYTES = _HELLO.size


class Hello(NamedTuple):
    size: int
    rank: int
    name: str
    job: dict[str, str]  # as `read_job` gives it

    def packed(self) -> bytes:
        job = "\0".join(f"{variable}={value}" for variable, value in self.job.items())
        texts = (each.encode(errors="replace") for each in (self.name, job))
        return _HELLO.pack(self.size, self.rank, *texts)


def read_hello(data: bytes) -> Hello:
    size, rank, name, job = _HELLO.unpack_from(data)
    ids = (each.partition("=") for each in job.decode(errors="replace").split("\0") if each)
    return Hello(size, rank, name.decode(errors="replace"), {key: value for key, _, value in ids})


def why_a_stranger(leader: Hello, other: Hello, is_init: bool, has_secret: bool) -> str | None:
    """For a client that has proved the secret, if there is one.

    The client gets to read the answer, so it holds nothing of `leader`.
    """
    if other.name != leader.name:
        return (
            f"rank {other.rank} has the name {other.name!r}, but the rank 0 on this port has "
            "another; pass the same name, or use another port"
        )
    if not is_init and (has_secret or leader.name != DEFAULT_NAME):
        return None  # this is how ranks of two jobs meet on purpose
    if variable := next((each for each in leader.job if each in other.job), None):
        is_welcome = leader.job[variable] == other.job[variable]
    elif is_init:
        is_welcome = has_secret or not (leader.job or other.job)
    else:
        # A trainer under torchrun may meet plain workers. Slurm's machines have other users too.
        is_welcome = SLURM_JOB not in leader.job
    if is_welcome:
        return None
    variable = variable or next(iter(other.job), None)
    job = f"the job {variable}={other.job[variable]}" if variable else "no job"
    return (
        f"rank {other.rank} belongs to {job}, unlike the rank 0 on this port; give each job its "
        "own port, or to join them on purpose, give from_address a secret= on all ranks"
    )

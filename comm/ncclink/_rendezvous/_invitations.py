"""An invitation: rank 0's address, a free port and a random secret, in one line of text."""

import re
import secrets
import socket
from functools import partial

from .._base._waiting import Deadline
from . import _tcp
from ._addresses import read_host, reserve
from ._hello import DEFAULT_NAME, Hello
from ._outcome import Meeting, Outcome
from ._secrets import unwrapped

_SECRET_BYTES = 16
_HOST = r"[^:]+|[\da-f:.]+(?:%[^:]+)?"  # never an earlier invitation, which a message would show
_INVITATION = re.compile(rf"ncclink:({_HOST}):(\d{{1,5}}):([0-9a-f]{{{2 * _SECRET_BYTES}}})")
_SECONDS_TO_RESOLVE = 10
_reserved: dict[bytes, list[socket.socket]] = {}  # by secret, until its ranks have met


def invite(host: str | None = None) -> str:
    """Returns the text that all ranks pass to `Communicator.from_invitation`.

    Call it in the process that will be rank 0, which holds a free port from now until the ranks
    have met. The text also holds a random secret, so give it only to them. `host` is the address
    at which they reach this machine, by default that of the interface that NCCL would choose.
    """
    if host is not None and (host := read_host("invite", "host", host)) in ("0.0.0.0", "::"):
        raise ValueError(
            f"invite: host={host!r} does not tell other ranks where to go; pass an address of this "
            "machine, or leave it out"
        )
    (host, port), reserved = reserve(host, Deadline("invite", _SECONDS_TO_RESOLVE))
    secret = secrets.token_hex(_SECRET_BYTES)
    _reserved[secret.encode()] = reserved
    return f"ncclink:{host}:{port}:{secret}"


def by_invitation(text: object, size: int, rank: int) -> Meeting:
    """No message shows `text`, since it may hold the secret."""
    caller = "from_invitation"
    if not isinstance(text, str):
        raise TypeError(
            f"{caller}: text must be the str that ncclink.invite returned, not "
            f"{type(text).__name__}"
        )
    one_line = "".join(unwrapped(text).split())  # a terminal may have wrapped it
    match = _INVITATION.fullmatch(one_line)
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError(
            f"{caller}: text is not a whole invitation; pass all that ncclink.invite returned, and "
            f"nothing else, which is ncclink:HOST:PORT: and {2 * _SECRET_BYTES} digits and letters"
        )
    master = read_host(caller, "the invitation's host", match[1]), int(match[2])
    hello, secret = Hello(size, rank, DEFAULT_NAME, {}), match[3].encode()
    if rank:
        return partial(_tcp.meet, master, hello, secret)

    def lead(deadline: Deadline, entry: bytes) -> Outcome:
        reserved = _reserved.get(secret, [])
        outcome = _tcp.meet_at_reserved(reserved, master, hello, secret, deadline, entry)
        for each in _reserved.pop(secret, []):
            each.close()
        return outcome

    return lead

"""Meets over TCP, at a port of rank 0's.

Rank 0 gives the port up before anyone can finish joining, so the next `init`, or
`init_process_group`, finds it free.
"""

import contextlib
import hmac
import secrets
import socket
from collections.abc import Callable
from typing import TypeVar

from .._base._errors import Error
from .._base._waiting import SLICE, Deadline
from . import _wire
from ._addresses import Address, PortError, bind, try_connecting
from ._hello import Hello
from ._outcome import Outcome, conclude, longest_outcome, read_outcome
from ._reception import Reception
from ._secrets import CHALLENGE_BYTES, GUEST, LEADER, PROOF_BYTES, proof

_PATIENCE_AT_A_TAKEN_PORT = 3.0
_LONGEST_PIECE = 1 << 16

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def meet(master: Address, hello: Hello, secret: bytes, deadline: Deadline, entry: bytes) -> Outcome:
    if hello.size == 1:
        return conclude([entry])
    if hello.rank:
        return follow(lambda: master, hello, secret, deadline, entry)
    caller = deadline.caller
    try:
        listeners = bind(master, deadline)
    except PortError as error:
        # If another job has the port, its ranks and ours must not go on to mix.
        briefly = Deadline(caller, min(deadline.seconds, _PATIENCE_AT_A_TAKEN_PORT))
        with contextlib.suppress(TimeoutError):
            follow(lambda: master, hello, secret, briefly, entry)
        name = "MASTER_PORT" if caller == "init" else "port"
        cure = "choose a free port, or meet in a store"
        if caller == "from_invitation":
            cure = "rank 0 must be the process that called invite"
        raise Error(
            f"{caller}: rank 0 cannot listen on {name}={master[1]} ({error}); {cure}"
        ) from None
    with contextlib.closing(Reception(listeners, hello, secret, deadline)) as reception:
        return reception.run(entry)


def meet_at_reserved(
    reserved: list[socket.socket],
    master: Address,
    hello: Hello,
    secret: bytes,
    deadline: Deadline,
    entry: bytes,
) -> Outcome:
    """For rank 0, at a free port from `bind`."""
    # Closing them first would not do, since a forked child may hold them too.
    for each in reserved:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return meet(master, hello, secret, deadline, entry)


def follow(
    locate: Callable[[], Address], hello: Hello, secret: bytes, deadline: Deadline, entry: bytes
) -> Outcome:
    while True:
        host, port = locate()
        awaited = f"all {hello.size} ranks to reach {host}:{port}"
        if (connection := try_connecting((host, port), deadline)) is not None:
            with connection, contextlib.suppress(ConnectionError):
                return _Visit(connection, deadline, awaited).run(hello, secret, entry)
            deadline.pause(awaited)  # rank 0 gave up, or another server had the port


class _Visit:
    """One attempt to join. It raises `ConnectionError` if another is worth making."""

    def __init__(self, connection: socket.socket, deadline: Deadline, awaited: str) -> None:
        self._connection, self._deadline, self._awaited = connection, deadline, awaited
        connection.settimeout(SLICE)

    def run(self, hello: Hello, secret: bytes, entry: bytes) -> Outcome:
        challenges = secrets.token_bytes(CHALLENGE_BYTES)
        challenges += self._ask(_wire.OWN_OPENING + _wire.framed(challenges), CHALLENGE_BYTES)
        theirs = self._ask(_wire.framed(proof(secret, GUEST, challenges)), PROOF_BYTES)
        if not hmac.compare_digest(theirs, proof(secret, LEADER, challenges)):
            raise ValueError(
                f"{self._deadline.caller}: the server on this port cannot prove the secret, so it "
                "is not rank 0; use another port"
            )
        reply = self._ask(_wire.framed(hello.packed() + entry), longest_outcome(hello.size))
        if (outcome := read_outcome(reply, hello.size)) is None:
            raise ConnectionError
        return outcome

    def _ask(self, message: bytes, longest_reply: int) -> bytes:
        while message:
            message = message[self._patiently(self._connection.send, message) :]
        header = self._read(_wire.HEADER.size)
        if len(header) == _wire.HEADER.size:
            tag, length = _wire.HEADER.unpack(header)
            if _wire.REFUSED.startswith(header):
                text = (header + self._read(_wire.LONGEST_REFUSAL)).removeprefix(_wire.REFUSED)
                raise ValueError(f"{self._deadline.caller}: {text.decode(errors='replace')}")
            is_ours = tag == _wire.TAG and length <= longest_reply
            if is_ours and len(reply := self._read(length)) == length:
                return reply
        raise ConnectionError  # a socket can even be connected to itself

    def _read(self, length: int) -> bytes:
        """Returns less if the connection ends."""
        heard = bytearray()
        with contextlib.suppress(ConnectionError):
            while (left := min(length - len(heard), _LONGEST_PIECE)) and (
                piece := self._patiently(self._connection.recv, left)
            ):
                heard += piece
                if len(heard) < length:  # a server that drips must not outlast the deadline
                    self._deadline.check(self._awaited)
        return bytes(heard)

    def _patiently(self, step: Callable[[_In], _Out], argument: _In) -> _Out:
        while True:
            try:
                return step(argument)
            except TimeoutError:
                pass
            self._deadline.check(self._awaited)

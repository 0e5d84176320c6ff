"""Asks many ranks' history servers at once, and tells why some do not answer.

A lost packet must never make a rank look gone. TCP waits ever longer before it sends one again, so
a server that is slow to answer is also asked over fresh connections, and any answer counts.
"""

import collections
import errno
import fcntl
import selectors
import socket
import struct
import termios
import time
from collections.abc import Generator, Mapping
from enum import Enum
from typing import Generic, TypeVar

from .._base._waiting import SLICE
from .._rendezvous._addresses import Address

PATIENCE = 8.0  # seconds until a machine counts as out of reach
_BETWEEN_TRIES = 0.6
_TRIES_IF_STOPPED = 6  # so many questions must have arrived, and none been answered
_MOST_SOCKETS = 256
_LENGTH, _LONGEST_ANSWER = struct.Struct("Q"), 1 << 25

_Key = TypeVar("_Key")


class Silence(Enum):
    DEAD = "has exited or died"
    STOPPED = "is stopped or frozen"  # it will read the question if it ever goes on
    UNREACHABLE = "cannot be reached, so its machine or the network is down"
    UNEXPLAINED = "does not answer"


class _Try:
    """One connection to one server, which never blocks."""

    def __init__(self, address: Address, question: bytes) -> None:
        self.socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self.socket.setblocking(False)
        self.unsent, self.heard = memoryview(question), bytearray()
        self._failure = self.socket.connect_ex(address)

    def advance(self) -> bytes | None:
        """Returns the answer once it is whole. Raises OSError if none will come."""
        if self._failure not in (0, errno.EINPROGRESS):
            raise OSError(self._failure, "connect")
        try:
            if self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
                return None
            piece = self.socket.recv(1 << 16)
        except BlockingIOError:
            return None
        if not piece:
            raise ConnectionResetError
        self.heard += piece
        if len(self.heard) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self.heard)
        if length > _LONGEST_ANSWER:  # another program has the port now
            return b""
        is_whole = len(self.heard) >= _LENGTH.size + length
        return bytes(self.heard[_LENGTH.size :]) if is_whole else None

    def has_arrived(self) -> bool:
        """Whether the other machine has acknowledged the whole question."""
        queued = fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))
        return not self.unsent and not any(queued)


class _Query(Generic[_Key]):
    """All the tries at one server."""

    def __init__(self, key: _Key, address: Address, question: bytes, now: float) -> None:
        self.key, self.address, self.question = key, address, question
        self.tries: list[_Try] = []
        self.started = self.next_try = now

    def silence(self, now: float, patience: float) -> Silence | None:
        arrived = sum(each.has_arrived() for each in self.tries)
        if now - self.started >= patience:
            return Silence.STOPPED if arrived else Silence.UNREACHABLE
        is_answering = any(each.heard for each in self.tries)  # but the rest is held up
        return Silence.STOPPED if arrived >= _TRIES_IF_STOPPED and not is_answering else None


def ask_all(
    questions: Mapping[_Key, tuple[Address, bytes]], patience: float = PATIENCE
) -> Generator[tuple[_Key, bytes | Silence], None, None]:
    """Yields each outcome as it comes. An empty answer means that the server lacks the key."""
    unasked = collections.deque(questions)
    running: dict[_Key, _Query[_Key]] = {}
    selector = selectors.DefaultSelector()

    def hang_up(query: _Query[_Key], *tries: _Try) -> None:
        for each in tries:
            query.tries.remove(each)
            selector.unregister(each.socket)
            each.socket.close()

    def conclude(query: _Query[_Key], outcome: bytes | Silence) -> tuple[_Key, bytes | Silence]:
        hang_up(query, *query.tries)
        return running.pop(query.key).key, outcome

    now = 0.0  # counts only the time in which this thread could have heard an answer
    try:
        while unasked or running:
            while unasked and len(running) < _MOST_SOCKETS // 4:
                key = unasked.popleft()
                running[key] = _Query(key, *questions[key], now)
            for query in running.values():
                if now >= query.next_try:
                    if len(selector.get_map()) >= _MOST_SOCKETS and len(query.tries) > 1:
                        hang_up(query, query.tries[1])
                    query.next_try = now + _BETWEEN_TRIES
                    query.tries.append(fresh := _Try(query.address, query.question))
                    selector.register(fresh.socket, selectors.EVENT_WRITE, (query, fresh))
            before = time.monotonic()
            ready = selector.select(SLICE)
            earlier, now = now, now + min(time.monotonic() - before, 2 * SLICE)
            for query, attempt in (event.data for event, _ in ready):
                if attempt not in query.tries:
                    continue
                try:
                    if (answer := attempt.advance()) is not None:
                        yield conclude(query, answer)
                    elif not attempt.unsent:
                        selector.modify(attempt.socket, selectors.EVENT_READ, (query, attempt))
                except ConnectionRefusedError:
                    yield conclude(query, Silence.DEAD)
                except OSError:  # the next try tells a dying process from a passing fault
                    hang_up(query, attempt)
                    query.next_try = min(query.next_try, now + 2 * SLICE)
            for query in list(running.values()) if now // SLICE > earlier // SLICE else ():
                if (silence := query.silence(now, patience)) is not None:
                    yield conclude(query, silence)
    finally:
        for query in running.values():
            for each in query.tries:
                each.socket.close()
        selector.close()

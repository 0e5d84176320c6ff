"""Asks many ranks' history servers at once, and tells why some do not answer."""

import contextlib
import errno
import selectors
import socket
import time
from enum import Enum
from typing import TypeVar

PATIENCE = 1.0  # we give up once no server has made progress for this many seconds
_LONGEST = 10 * PATIENCE
_AT_ONCE = 128

Address = tuple[str, int]
_Key = TypeVar("_Key")


class Silence(Enum):
    DEAD = "has exited or died"
    STOPPED = "is stopped or frozen"
    UNREACHABLE = "cannot be reached, so its machine or the network is down"
    UNEXPLAINED = "does not answer"


class _Query:
    """One connection to one server, which never blocks."""

    def __init__(self, address: Address, question: bytes, limit: int) -> None:
        self.socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self.socket.setblocking(False)
        self.started = time.monotonic()
        self.unsent, self._heard, self._limit = memoryview(question), b"", limit
        self.if_silent = Silence.UNREACHABLE
        self._failure = self.socket.connect_ex(address)

    def advance(self) -> bytes | Silence | None:
        """Returns the outcome once there is one."""
        try:
            if self._failure not in (0, errno.EINPROGRESS):
                raise OSError(self._failure, "connect")
            if self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
                self.if_silent = Silence.STOPPED  # the machine is up, since it accepted the data
                return None
            piece = self.socket.recv(self._limit)
        except BlockingIOError:
            return None
        except ConnectionError:
            return self._heard or Silence.DEAD
        except OSError:
            return Silence.UNREACHABLE
        self._heard += piece
        return None if piece and len(self._heard) <= self._limit else self._heard or Silence.DEAD


def ask_all(
    questions: dict[_Key, tuple[Address, bytes]], limit: int
) -> dict[_Key, bytes | Silence]:
    """`limit` is the length of the longest answer that makes sense."""
    outcomes: dict[_Key, bytes | Silence] = {}
    unasked = list(questions)
    running: dict[_Key, _Query] = {}
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as sockets:

        def conclude(key: _Key, outcome: bytes | Silence) -> None:
            outcomes[key], ended = outcome, running.pop(key).socket
            selector.unregister(ended)
            ended.close()

        while unasked or running:
            while unasked and len(running) < _AT_ONCE:
                key = unasked.pop()
                running[key] = query = _Query(*questions[key], limit)
                selector.register(sockets.enter_context(query.socket), selectors.EVENT_WRITE, key)
            ready = [event.data for event, _ in selector.select(PATIENCE)]
            for key in ready:
                query = running[key]
                if (outcome := query.advance()) is not None:
                    conclude(key, outcome)
                elif time.monotonic() - query.started > _LONGEST:
                    conclude(key, query.if_silent)
                elif not query.unsent:
                    selector.modify(query.socket, selectors.EVENT_READ, key)
            for key in [] if ready else list(running):
                conclude(key, running[key].if_silent)
    return outcomes

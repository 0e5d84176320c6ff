"""Puts one question to many processes at once, and tells why some do not answer."""

import contextlib
import errno
import selectors
import socket
import time
from enum import Enum
from typing import TypeVar

PATIENCE = 1.0  # for any sign of life from any of them
_LONGEST = 10 * PATIENCE
_AT_ONCE = 128

Address = tuple[str, int]
_Key = TypeVar("_Key")


class Silence(Enum):
    DEAD = "has exited or died"
    STOPPED = "is stopped or frozen"
    UNREACHABLE = "cannot be reached, so its machine or the network is down"
    UNEXPLAINED = "does not answer"


class _Exchange:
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
                self.if_silent = Silence.STOPPED  # its kernel took the connection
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
    running: dict[_Key, _Exchange] = {}
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as sockets:

        def conclude(key: _Key, outcome: bytes | Silence) -> None:
            outcomes[key], ended = outcome, running.pop(key).socket
            selector.unregister(ended)
            ended.close()

        while unasked or running:
            while unasked and len(running) < _AT_ONCE:
                key = unasked.pop()
                running[key] = exchange = _Exchange(*questions[key], limit)
                selector.register(
                    sockets.enter_context(exchange.socket), selectors.EVENT_WRITE, key
                )
            ready = [event.data for event, _ in selector.select(PATIENCE)]
            for key in ready:
                exchange = running[key]
                if (outcome := exchange.advance()) is not None:
                    conclude(key, outcome)
                elif time.monotonic() - exchange.started > _LONGEST:
                    conclude(key, exchange.if_silent)
                elif not exchange.unsent:
                    selector.modify(exchange.socket, selectors.EVENT_READ, key)
            for key in [] if ready else list(running):
                conclude(key, running[key].if_silent)
    return outcomes

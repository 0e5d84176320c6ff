"""Rank 0's side of a meeting over TCP. It serves all clients at once, so none can delay another."""

import contextlib
import errno
import hmac
import resource
import secrets
import selectors
import socket
import time
from collections.abc import Generator

from .._base._errors import Error
from .._base._waiting import SLICE, Deadline
from . import PROTOCOL, _wire
from ._addresses import is_loopback
from ._hello import HELLO_BYTES, Hello, read_hello, why_a_stranger
from ._outcome import LONGEST_ENTRY, Outcome, conclude
from ._secrets import CHALLENGE_BYTES, GUEST, LEADER, PROOF_BYTES, VARIABLE, proof
from ._setups import in_words

_LINGER = 0.03  # time to notice a duplicate rank, since a waiting one tries again every 20 ms
_MOST_STRANGERS = 64
_OTHER_FILES = 512

# Yields how many bytes it needs next, and is sent them.
_Interview = Generator[int, bytes, None]


class _Stranger(Exception):
    """A client that belongs to another meeting, or with no message, one that is not ncclink.

    Rank 0 turns it away, and goes on waiting for its own ranks.
    """


class _Client:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.heard, self.rank = connection, b"", 0
        self.interview: _Interview
        self.needed: int

    def tell(self, message: bytes) -> None:
        """For a short message, which fits the socket's buffer."""
        with contextlib.suppress(OSError):
            self.connection.sendall(message)


class Reception:
    def __init__(
        self, listeners: list[socket.socket], own: Hello, secret: bytes, deadline: Deadline
    ) -> None:
        self._listeners, self._secret, self._deadline = listeners, secret, deadline
        self._own = read_hello(own.packed())  # shortened as the others' are
        self._selector = selectors.DefaultSelector()
        self._unknown: dict[_Client, None] = {}  # oldest first
        self._guests: dict[int, _Client] = {}
        self._entries: dict[int, bytes] = {}
        self._turned_away = ""
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < own.size + _OTHER_FILES:  # NCCL's own meeting raises it too
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def close(self) -> None:
        for client in (*self._unknown, *self._guests.values()):
            client.connection.close()
        for listener in self._listeners:
            listener.close()
        self._selector.close()

    def run(self, entry: bytes) -> Outcome:
        size, self._entries[0] = self._own.size, entry
        while len(self._entries) < size:
            self._serve(SLICE)
            if len(self._entries) == size:
                end = time.monotonic() + _LINGER
                while (left := end - time.monotonic()) > 0:
                    self._serve(left)
            elif self._deadline.remaining() <= 0:
                self._deadline.check(self._awaited())
        for listener in self._listeners:
            self._selector.unregister(listener)
            listener.close()
        for client in list(self._unknown):
            self._drop(client)
        outcome = conclude([self._entries[rank] for rank in range(size)])
        self._deliver(_wire.framed(outcome.packed()))
        return outcome

    def _awaited(self) -> str:
        size, count = self._own.size, self._own.size - len(self._entries)
        missing = in_words((rank for rank in range(size) if rank not in self._entries), count)
        places = [listener.getsockname() for listener in self._listeners]
        hosts = " or ".join(place[0] for place in places)
        is_local = all(is_loopback(place[0]) for place in places)
        return (
            f"{missing} of {size} to reach port {places[0][1]} of {hosts}"
            + ", a loopback address that other machines cannot reach" * is_local
            + self._turned_away
        )

    def _serve(self, seconds: float) -> None:
        ready = [key for key, _ in self._selector.select(seconds)]
        # Those who have spoken come first, so that a crowd of silent ones cannot push them out.
        for key in ready:
            if key.data is not None:
                self._hear(key.data)
        for listener in self._listeners:
            if any(key.fileobj is listener for key in ready):
                self._accept(listener)

    def _accept(self, listener: socket.socket) -> None:
        # All missing ranks may come at once. One that is dropped here tries again.
        if len(self._unknown) >= _MOST_STRANGERS + self._own.size - len(self._entries):
            self._make_room()
        try:
            client = _Client(listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._make_room()
            return
        self._unknown[client] = None
        client.connection.setblocking(False)
        client.interview = self._interview(client)
        client.needed = next(client.interview)
        self._selector.register(client.connection, selectors.EVENT_READ, client)

    def _make_room(self) -> None:
        if not self._unknown:
            raise Error(
                f"{self._deadline.caller}: rank 0 needs a socket for each of {self._own.size} "
                "ranks, and may not open that many; raise `ulimit -n`, or meet in a store"
            )
        self._drop(next(iter(self._unknown)))

    def _drop(self, client: _Client) -> None:
        self._unknown.pop(client, None)
        if client.rank:  # it gave up, and may come again
            del self._guests[client.rank], self._entries[client.rank]
        self._selector.unregister(client.connection)
        client.connection.close()

    def _hear(self, client: _Client) -> None:
        try:
            piece = client.connection.recv(LONGEST_ENTRY)
            if not piece or client.rank:
                raise _Stranger
            client.heard += piece
            with contextlib.suppress(StopIteration):
                while len(client.heard) >= client.needed:
                    part, client.heard = (
                        client.heard[: client.needed],
                        client.heard[client.needed :],
                    )
                    client.needed = client.interview.send(part)
        except OSError:
            self._drop(client)
        except _Stranger as stranger:
            if stranger.args:
                client.tell(_wire.refusal(str(stranger)))
                self._turned_away = f" (one was turned away: {stranger})"
            self._drop(client)

    def _interview(self, client: _Client) -> _Interview:
        greeting, version = _wire.OPENING.unpack((yield _wire.OPENING.size))
        if greeting != _wire.GREETING:
            raise _Stranger
        if version != PROTOCOL:
            raise _Stranger(
                f"a rank speaks version {version} of ncclink's protocol, but rank 0 speaks version "
                f"{PROTOCOL}; install the same ncclink everywhere"
            )
        challenge = secrets.token_bytes(CHALLENGE_BYTES)
        challenges = (yield from _message(CHALLENGE_BYTES, CHALLENGE_BYTES)) + challenge
        client.tell(_wire.framed(challenge))
        theirs = yield from _message(PROOF_BYTES, PROOF_BYTES)
        if not hmac.compare_digest(theirs, proof(self._secret, GUEST, challenges)):
            raise _Stranger(
                "a rank and the rank 0 on this port have different secrets, or only one has any; "
                f"give all ranks the same {VARIABLE}, secret= or invitation"
            )
        client.tell(_wire.framed(proof(self._secret, LEADER, challenges)))
        said = yield from _message(HELLO_BYTES, HELLO_BYTES + LONGEST_ENTRY)
        hello, is_init = read_hello(said), self._deadline.caller == "init"
        if reason := why_a_stranger(self._own, hello, is_init, bool(self._secret)):
            raise _Stranger(reason)
        self._admit(client, hello, said[HELLO_BYTES:])

    def _admit(self, client: _Client, hello: Hello, entry: bytes) -> None:
        size, cure = self._own.size, "give each job its own port, and each process its own rank"
        if hello.size != size or hello.rank >= size:
            problem = f"rank {hello.rank} has size {hello.size}, but rank 0 has size {size}"
            cure = "give every rank the same size, and each job its own port"
        elif hello.rank in self._entries:
            problem = f"two processes claim to be rank {hello.rank}"
        else:
            client.rank, self._guests[hello.rank] = hello.rank, client
            self._entries[hello.rank] = entry
            return self._unknown.pop(client)
        # We cannot tell which of the clients belong to this job, so all of them are refused.
        for each in (client, *self._guests.values()):
            each.tell(_wire.refusal(f"{problem}; {cure}"))
        raise ValueError(f"{self._deadline.caller}: {problem}; {cure}")

    def _deliver(self, message: bytes) -> None:
        """The outcome of many ranks does not fit a socket's buffer."""
        unsent = dict.fromkeys(self._guests.values(), memoryview(message))
        for client in unsent:
            self._selector.modify(client.connection, selectors.EVENT_WRITE, client)
        while True:
            for key, _ in self._selector.select(SLICE):
                rest = unsent[key.data]
                try:
                    unsent[key.data] = rest = rest[key.data.connection.send(rest) :]
                except BlockingIOError:
                    continue
                except OSError:
                    rest = rest[:0]  # it has gone, which NCCL's start will show
                if not rest:
                    del unsent[key.data]
                    self._selector.unregister(key.fileobj)
            if not unsent:
                return
            slow = sorted(client.rank for client in unsent)
            self._deadline.check(f"{in_words(slow, len(slow))} to read the id")


def _message(shortest: int, longest: int) -> Generator[int, bytes, bytes]:
    tag, length = _wire.HEADER.unpack((yield _wire.HEADER.size))
    if tag != _wire.TAG or not shortest <= length <= longest:
        raise _Stranger
    return (yield length)

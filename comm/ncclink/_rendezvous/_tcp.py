"""Meets over TCP, at a port of rank 0's, for programs without torch's store.

Rank 0 gives the port up before anyone can finish joining, so the next `init`, or
`init_process_group`, finds it free.
"""

import contextlib
import ipaddress
import selectors
import socket
import time

from .._base._arguments import ID_BYTES
from .._base._errors import Error
from .._base._waiting import SLICE, Deadline
from .._bindings import _nccl
from . import CARD_BYTES
from ._hello import HELLO_BYTES, Hello, Stranger, check_same_meeting, read_hello

_ACCEPTED, _REFUSED = b"accepted", b"refused:[ncclink] "
_LONGEST_REFUSAL = 4096
_CONNECT_SECONDS = 1.0
_LINGER = 0.03  # time to notice a duplicate rank, since a waiting one tries again every 20 ms
_MOST_SILENT = 64

Address = tuple[str, int]


def meet(master: Address, hello: Hello, deadline: Deadline, card: bytes) -> bytes:
    hello = hello._replace(card=card)
    if hello.size == 1:
        return _nccl.unique_id() + card
    if hello.rank:
        return _follow(master, hello, deadline)
    try:
        listener = _listen(master)
    except OSError as error:
        # If another job has the port, its ranks and ours must not go on to mix.
        with contextlib.suppress(TimeoutError):
            _follow(master, hello, Deadline(deadline.caller, min(deadline.seconds, 0.5)))
        name = "MASTER_PORT" if deadline.caller == "init" else "port"
        raise Error(
            f"{deadline.caller}: rank 0 cannot listen on {name}={master[1]} ({error.strerror}); "
            "choose a free port, or meet in a store"
        ) from None
    with listener, contextlib.closing(_Reception(listener, hello, deadline)) as reception:
        return reception.run()


def _listen(master: Address) -> socket.socket:
    host, port = master
    try:
        local = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if local:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(master, family=family, backlog=socket.SOMAXCONN)
    # Every interface: a machine's own name often resolves to loopback on that machine alone.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


class _Reception:
    """Rank 0's side. It serves all clients at once, so a slow one delays no other."""

    def __init__(self, listener: socket.socket, own: Hello, deadline: Deadline) -> None:
        self._listener, self._own, self._deadline = listener, own, deadline
        self._selector = selectors.DefaultSelector()
        self._silent: dict[socket.socket, bytes] = {}  # oldest first, with what each has said
        self._guests: dict[socket.socket, Hello] = {}
        self._claimed = {0}
        self._turned_away = ""
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def close(self) -> None:
        for client in (*self._silent, *self._guests):
            client.close()
        self._selector.close()

    def run(self) -> bytes:
        size, port = self._own.size, self._listener.getsockname()[1]
        while len(self._claimed) < size:
            self._serve(SLICE)
            if len(self._claimed) == size:
                end = time.monotonic() + _LINGER
                while (left := end - time.monotonic()) > 0:
                    self._serve(left)
            elif self._deadline.remaining() <= 0:
                missing = [rank for rank in range(size) if rank not in self._claimed]
                self._deadline.check(
                    f"ranks {missing[:20]} of {size} to reach port {port}{self._turned_away}"
                )
        self._listener.close()
        ranks = sorted([self._own, *self._guests.values()], key=lambda each: each.rank)
        outcome = _nccl.unique_id() + b"".join(each.card for each in ranks)
        _tell(list(self._guests), _ACCEPTED + outcome)
        return outcome

    def _serve(self, seconds: float) -> None:
        ready = [key.fileobj for key, _ in self._selector.select(seconds)]
        # Those who have spoken come first, so that a crowd of silent ones cannot push them out.
        for client in ready:
            if client is not self._listener and isinstance(client, socket.socket):
                self._hear(client)
        if self._listener in ready:
            if len(self._silent) >= _MOST_SILENT:
                self._drop(next(iter(self._silent)))
            with contextlib.suppress(BlockingIOError, ConnectionError):
                client = self._listener.accept()[0]
                client.settimeout(_CONNECT_SECONDS)
                self._silent[client] = b""
                self._selector.register(client, selectors.EVENT_READ)

    def _drop(self, client: socket.socket) -> None:
        self._silent.pop(client, None)
        if client in self._guests:  # it gave up, and may come again
            self._claimed.remove(self._guests.pop(client).rank)
        self._selector.unregister(client)
        client.close()

    def _hear(self, client: socket.socket) -> None:
        try:
            piece = client.recv(HELLO_BYTES)
            if not piece or client in self._guests:
                raise Stranger
            self._silent[client] += piece
            if (hello := read_hello(self._silent[client])) is not None:
                check_same_meeting(self._own, hello)
                self._admit(client, hello)
        except OSError:
            self._drop(client)
        except Stranger as stranger:
            if stranger.args:
                _tell([client], _refusal(str(stranger)))
                self._turned_away = f" (one was turned away: {stranger})"
            self._drop(client)

    def _admit(self, client: socket.socket, hello: Hello) -> None:
        size, cure = self._own.size, "give each job its own port, and each process its own rank"
        if hello.size != size or hello.rank >= size:
            problem = f"rank {hello.rank} has size {hello.size}, but rank 0 has size {size}"
            cure = "give every rank the same size, and each job its own port"
        elif hello.rank in self._claimed:
            problem = f"two processes claim to be rank {hello.rank}"
        else:
            del self._silent[client]
            self._guests[client] = hello
            return self._claimed.add(hello.rank)
        # We cannot tell which of the clients belong to this job, so all of them are refused.
        _tell([client, *self._guests], _refusal(f"{problem}; {cure}"))
        raise ValueError(f"{self._deadline.caller}: {problem}; {cure}")


def _refusal(problem: str) -> bytes:
    return _REFUSED + problem.encode()


def _tell(peers: list[socket.socket], message: bytes) -> None:
    for peer in peers:
        with contextlib.suppress(OSError):
            peer.sendall(message)


def connect(master: Address, deadline: Deadline) -> socket.socket:
    while True:
        try:
            return socket.create_connection(master, _CONNECT_SECONDS)
        except OSError as error:
            deadline.pause(f"rank 0 to listen at {master[0]}:{master[1]} ({error})")


def _follow(master: Address, hello: Hello, deadline: Deadline) -> bytes:
    awaited = f"all {hello.size} ranks to reach {master[0]}:{master[1]}"
    length = len(_ACCEPTED) + ID_BYTES + CARD_BYTES * hello.size
    while True:
        with connect(master, deadline) as connection:
            reply = _ask(connection, hello.packed(), length + _LONGEST_REFUSAL, deadline, awaited)
        if reply.startswith(_REFUSED):
            problem = reply.removeprefix(_REFUSED).decode(errors="replace")
            raise ValueError(f"{deadline.caller}: {problem}")
        if reply.startswith(_ACCEPTED) and len(reply) == length:
            return reply.removeprefix(_ACCEPTED)
        deadline.pause(awaited)  # rank 0 gave up, or another server had the port


def _ask(
    connection: socket.socket, hello: bytes, limit: int, deadline: Deadline, awaited: str
) -> bytes:
    reply = b""
    connection.settimeout(SLICE)
    with contextlib.suppress(ConnectionError):
        connection.sendall(hello)
        while len(reply) < limit and reply != hello:  # a socket can be connected to itself
            try:
                piece = connection.recv(limit)
            except TimeoutError:
                deadline.check(awaited)
                continue
            if not piece:
                break
            reply += piece
    return reply

"""Passes a unique id from rank 0 to the others over TCP, for programs without torch's store.

Rank 0 gives the port up before anyone can finish joining, so the next `init`, or
`init_process_group`, finds it free.
"""

import contextlib
import ipaddress
import socket
import struct

from .._base._arguments import ID_BYTES
from .._base._errors import Error
from .._base._waiting import SLICE, Deadline
from .._bindings import _nccl

_HELLO = struct.Struct("!8sII")  # greeting, size, rank
_GREETING = b"ncclink1"
_ACCEPTED, _REFUSED = b"accepted", b"refused:"
_CONNECT_SECONDS = 1.0

Address = tuple[str, int]


def _listen(master: Address) -> socket.socket:
    host, port = master
    try:
        local = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    try:
        if local:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server(master, family=family, backlog=socket.SOMAXCONN)
        # Every interface: a machine's own name often resolves to loopback on that machine alone.
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        raise Error(
            f"init: rank 0 cannot listen on MASTER_PORT={port} ({error.strerror}); choose a free "
            "port, or pass store="
        ) from None


def serve(master: Address, size: int, deadline: Deadline) -> bytes:
    with contextlib.ExitStack() as sockets:
        peers: dict[int, socket.socket] = {}
        with _listen(master) as listener:
            listener.settimeout(SLICE)
            while len(peers) < size - 1:
                if deadline.remaining() <= 0:
                    missing = [rank for rank in range(1, size) if rank not in peers]
                    deadline.check(f"ranks {missing[:20]} of {size} to reach port {master[1]}")
                try:
                    peer = sockets.enter_context(listener.accept()[0])
                    peer.settimeout(_CONNECT_SECONDS)
                    greeting, their_size, rank = _HELLO.unpack(peer.recv(_HELLO.size))
                except (TimeoutError, ConnectionError, struct.error):
                    continue
                if greeting != _GREETING:
                    continue
                if their_size != size or not 0 < rank < size:
                    problem = f"rank {rank} has size {their_size}, but rank 0 has size {size}"
                    _tell([peer, *peers.values()], _REFUSED + problem.encode())
                    raise _disagreement(problem)
                peers[rank] = peer
        uid = _nccl.unique_id()
        _tell(list(peers.values()), _ACCEPTED + uid)
        return uid


def _tell(peers: list[socket.socket], message: bytes) -> None:
    for peer in peers:
        with contextlib.suppress(OSError):
            peer.sendall(message)


def _disagreement(problem: str) -> ValueError:
    return ValueError(f"init: {problem}; give every rank the same launcher environment")


def connect(master: Address, deadline: Deadline) -> socket.socket:
    while True:
        try:
            return socket.create_connection(master, _CONNECT_SECONDS)
        except OSError as error:
            deadline.pause(f"rank 0 to listen at {master[0]}:{master[1]} ({error})")


def fetch(master: Address, size: int, rank: int, deadline: Deadline) -> bytes:
    awaited = f"all {size} ranks to reach {master[0]}:{master[1]}"
    while True:
        with connect(master, deadline) as connection:
            reply = _ask(connection, _HELLO.pack(_GREETING, size, rank), deadline, awaited)
        if reply.startswith(_REFUSED):
            raise _disagreement(reply.removeprefix(_REFUSED).decode(errors="replace"))
        if reply.startswith(_ACCEPTED) and len(reply) == len(_ACCEPTED) + ID_BYTES:
            return reply.removeprefix(_ACCEPTED)
        deadline.pause(awaited)  # rank 0 gave up, or another server had the port


def _ask(connection: socket.socket, hello: bytes, deadline: Deadline, awaited: str) -> bytes:
    reply = b""
    connection.settimeout(SLICE)
    with contextlib.suppress(ConnectionError):
        connection.sendall(hello)
        while len(reply) < len(_ACCEPTED) + ID_BYTES and reply != hello:
            try:
                piece = connection.recv(1024)
            except TimeoutError:
                deadline.check(awaited)
                continue
            if not piece:
                break
            reply += piece
    return reply

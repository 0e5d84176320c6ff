"""Where rank 0 listens, and what it says when ranks do not come.

Every 127.x address reaches this machine, so they stand for its several interfaces.
"""

import errno
import resource
import secrets
import socket
import threading
from unittest import mock

import pytest

from ncclink import Communicator
from ncclink._base._waiting import Deadline
from ncclink._rendezvous import CARD_BYTES, _tcp
from ncclink._rendezvous._hello import Hello
from tests.faults.stalls import free_address
from tests.rendezvous.test_address import is_listening, join, reach
from tests.rendezvous.test_rendezvous import DictStore
from tests.support.processes import on_unkind
from tests.support.timing import in_thread


def resolving(name, for_rank_0, for_the_others):
    """Only the others connect, so that is where the name gets their meaning."""
    look_up, connect = socket.getaddrinfo, socket.create_connection

    def getaddrinfo(host, *rest, **options):
        return look_up(for_rank_0() if host == name else host, *rest, **options)

    def create_connection(address, *rest):
        return connect((for_the_others, address[1]) if address[0] == name else address, *rest)

    return mock.patch.multiple(socket, getaddrinfo=getaddrinfo, create_connection=create_connection)


def fails_in(attempt):
    """Tries longer timeouts until one lets `attempt` get as far as waiting for ranks."""
    for timeout in (0.1, 1, 10):
        message = str(attempt(timeout).exception(60))
        if "to resolve" not in message:
            break
    return message


@on_unkind()
def test_rank_0_listens_at_the_address_that_it_was_given_and_no_other():
    with resolving("trainer", lambda: "127.0.0.2", "127.0.0.2"):
        for host in ("127.0.0.2", "trainer", "LOCALHOST", "localhost"):
            leader = join(address := (host, free_address()[1]), 2, 0)
            reach(address).close()
            assert not is_listening("127.0.0.3", address[1])
            join(address, 2, 1).result(60), leader.result(60)
    real_bind = socket.socket.bind

    def bind(self, address):
        if address[0] == "127.0.0.9":  # as if it were forwarded to this machine
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        real_bind(self, address)

    with mock.patch.object(socket.socket, "bind", bind):
        with pytest.raises(ValueError, match=r"127.0.0.9 is not an address of its.*0\.0\.0\.0"):
            Communicator.from_address("127.0.0.9", address[1], 2, 0)


@on_unkind()
def test_a_name_that_is_loopback_on_rank_0_alone_works_or_is_explained():
    with resolving("node1", lambda: "127.0.1.1", "127.0.0.2"):
        address = "node1", free_address()[1]
        assert "of 127.0.1.1, a loopback address" in fails_in(lambda t: join(address, 2, 0, t))
        with pytest.raises(TimeoutError, match="does not resolve node1 to loopback"):
            join(address, 2, 1, 0).result(60)
        secret = secrets.token_hex()  # since rank 0 will listen on every interface
        with mock.patch("socket.gethostname", return_value="Node1.cluster"):
            for attempt in [join(address, 2, rank, secret=secret) for rank in (0, 1)]:
                attempt.result(60)


@on_unkind()
def test_rank_0_waits_for_a_name_that_is_not_known_yet():
    was_asked, is_known = threading.Event(), threading.Event()

    def for_rank_0():
        if not is_known.is_set():
            was_asked.set()
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return "127.0.0.2"

    with resolving("pod", for_rank_0, "127.0.0.2"):
        address = "pod", free_address()[1]
        leader = join(address, 2, 0)
        assert was_asked.wait(60)
        with pytest.raises(TimeoutError, match="the name pod to resolve"):
            join(address, 2, 0, 0).result(60)
        is_known.set()
        join(address, 2, 1).result(60), leader.result(60)


@on_unkind()
def test_a_huge_size_times_out_with_a_short_message():
    size = 2**31 - 1
    with pytest.raises(TimeoutError, match=f"ranks 1, 2, .*, 8 and {size - 9} more of {size} "):
        Communicator.from_address(*free_address(), size, 0, timeout=0.1)
    with pytest.raises(TimeoutError, match=rf"ranks \[1, 2, .*, 20\] of {size} "):
        Communicator.from_store(DictStore(), size, 0, timeout=0.1)


@on_unkind()
def test_more_ranks_than_open_files_and_an_outcome_larger_than_a_buffer():
    size, address = 100, free_address()
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    accept = socket.socket.accept

    def with_a_small_buffer(self):
        connection, peer = accept(self)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        return connection, peer

    def meet(rank):
        setup = bytes(8) + b"NCCL_%d=%s" % (rank % 2, b"x" * 290)
        entry = (
            bytes([rank]) * CARD_BYTES
            + setup
            + b"".join(b"\0NCCL_A%d=%d%s" % (index, rank % 4, b"y" * 280) for index in range(8))
        )
        return _tcp.meet(address, Hello(size, rank, "", {}), b"", Deadline("test", 60), entry)

    with mock.patch.object(socket.socket, "accept", with_a_small_buffer):
        leader = in_thread(meet, 0)
        reach(address).close()
        others = [in_thread(meet, rank) for rank in range(1, size)]
        (outcome,) = {each.result(80) for each in (leader, *others)}
    assert outcome.cards[::CARD_BYTES] == bytes(range(size)) and len(outcome.packed()) > 12000

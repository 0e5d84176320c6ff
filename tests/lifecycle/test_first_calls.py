"""A blocking communicator's calls that wait inside NCCL until the peers connect."""

import _thread
import contextlib
import ctypes
import os
import signal
import socket
import time

import pytest

import ncclink
from ncclink._communicator import open_handle
from ncclink._lifecycle import _first_calls
from tests.doubles.control import Unkind
from tests.support.processes import LOOPBACK, on_unkind, on_unkind_library
from tests.support.timing import in_thread


@contextlib.contextmanager
def times_out(comm):
    """The short timeout starts after the communicator's creation, and covers no healthy step."""
    handle = open_handle(comm, "test")
    usual = handle.timeout
    handle.set_timeout(0.05)
    with pytest.raises(ncclink.StallError, match="timed out after 0.05 s") as caught:
        yield caught
    handle.set_timeout(usual)


def once_inside(nccl, name, action):
    """Runs `action` on another thread, once NCCL has got one more such call."""
    count = len(nccl.calls(name)) + 1
    return in_thread(lambda: (nccl.await_call(name, count), action()))


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def event_loop_socket():
    """Receives the number of each signal, as asyncio's does."""
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.settimeout(60), writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        yield reader
        assert signal.set_wakeup_fd(-1) == writer.fileno()


def exchange(comm, array):
    with ncclink.group():
        comm.send(array(), 1)
        comm.recv(array(), 1)


# Each may need other connections than a small all-reduce and a send to rank 1 have made.
CALLS = {
    "all_reduce": lambda comm, array: comm.all_reduce(array(1 << 16)),
    "broadcast": lambda comm, array: comm.broadcast(array(), root=0),
    "barrier": lambda comm, array: comm.barrier(),
    "send in a group": exchange,
    "recv": lambda comm, array: comm.recv(array(), 1),
    "send": lambda comm, array: comm.send(array(), 2),
}


@on_unkind()
def test_each_call_that_may_connect_keeps_its_timeout(nccl):
    for name, call in CALLS.items():
        nccl.peer_absent = False
        comm = nccl.create(3)
        comm.all_reduce(nccl.cuda.array())
        comm.send(nccl.cuda.array(), 1)
        nccl.peer_absent = True
        with times_out(comm) as caught:
            call(comm, nccl.cuda.array)
        assert str(caught.value).startswith(f"{name.split()[0]}: timed out")
        with pytest.raises(ncclink.Error, match=r"unusable since .* shrink\(\), or call abort"):
            comm.all_reduce(nccl.cuda.array())
        with comm.shrink([2]) as survivors:
            survivors.all_reduce(nccl.cuda.array())
        comm.abort()
        assert nccl.library.unkind_live_handles() == nccl.library.unkind_open_groups() == 0


@on_unkind()
def test_ops_the_backend_and_lent_objects_keep_it_too(nccl):
    import torch

    from ncclink import ops

    for module in ("cupy", "nccl.core"):
        pytest.importorskip(module)
    x = torch.empty(4, device="cuda")
    for call in (
        lambda comm: ops.all_reduce(x, comm),
        lambda comm: ncclink.torch.as_process_group(comm).allreduce([x]),
        lambda comm: ncclink.cupy.as_communicator(comm).send(x.data_ptr(), 4, 7, 1, 0),
        lambda comm: ncclink.nccl4py.as_communicator(comm).allreduce(x, x, 0),
    ):
        nccl.peer_absent = False
        with nccl.create() as comm:
            nccl.peer_absent = True
            with times_out(comm):
                call(comm)
    assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_ctrl_c_ends_a_first_call_and_still_reaches_an_event_loop(nccl):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, call in (("Recv", CALLS["recv"]), ("GroupEnd", exchange)):
        nccl.peer_absent = False
        with event_loop_socket() as signals, nccl.create(3, timeout=60) as comm:
            nccl.peer_absent = True
            once_inside(nccl, name, press_ctrl_c)
            with pytest.raises(KeyboardInterrupt):
                call(comm, nccl.cuda.array)
            with pytest.raises(ncclink.Error, match="ended by KeyboardInterrupt"):
                comm.barrier()
            assert signals.recv(8) == bytes([signal.SIGINT])
    assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_a_call_that_is_only_slow_is_not_revoked(nccl):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def connect_after(action):
        action()
        nccl.peer_absent = False

    with event_loop_socket() as signals, nccl.create(3, timeout=60) as comm:
        handle, nccl.peer_absent = open_handle(comm, "test"), True
        handle.set_timeout(0.05)
        handle.excused_until = time.monotonic() + 60  # as by a barrier of the torch backend
        once_inside(nccl, "Send", lambda: connect_after(lambda: time.sleep(1)))
        comm.send(nccl.cuda.array(), 1)
        handle.set_timeout(60)

        _first_calls._LAST_CHANCE, nccl.peer_absent = 1000, True
        once_inside(nccl, "Send", lambda: connect_after(lambda: (press_ctrl_c(), signals.recv(1))))
        with pytest.raises(KeyboardInterrupt):
            comm.send(nccl.cuda.array(), 2)
            time.sleep(60)
        comm.barrier()
    assert not nccl.calls("Revoke")


@on_unkind()
def test_a_program_with_its_own_handler_is_stopped_only_by_a_second_ctrl_c(nccl):
    handled = []
    signal.signal(signal.SIGINT, lambda *_: handled.append(True))

    def press(times):
        for _ in range(times):
            press_ctrl_c()
            signals.recv(1)
        nccl.peer_absent = times > 1

    with event_loop_socket() as signals, nccl.create(3, timeout=60) as comm:
        nccl.peer_absent = True
        pressed = once_inside(nccl, "Send", lambda: press(1))
        comm.send(nccl.cuda.array(), 1)
        pressed.result(60)
        assert handled and not nccl.calls("Revoke")
        nccl.peer_absent = True
        once_inside(nccl, "Send", lambda: press(2))
        with pytest.raises(KeyboardInterrupt):
            comm.send(nccl.cuda.array(), 2)


@on_unkind()
def test_another_thread_ends_a_first_call_with_abort_or_revoke(nccl):
    for way, message in (("abort", "was aborted"), ("revoke", "stopped by revoke")):
        nccl.peer_absent = False
        with nccl.create(timeout=60) as comm:
            nccl.peer_absent = True
            ended = once_inside(nccl, "AllReduce", getattr(comm, way))
            with pytest.raises(ncclink.Error, match=message):
                comm.all_reduce(nccl.cuda.array())
            ended.result(60)
        assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_a_borrowed_handle_is_left_for_its_owner_to_free(nccl):
    class UniqueId(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_char * 128),)

    pointer = ctypes.c_void_p()
    assert nccl.library.ncclCommInitRank(ctypes.byref(pointer), 2, UniqueId(), 0) == 0
    with ncclink.Communicator.from_ptr(pointer.value) as comm:
        nccl.peer_absent = True
        with times_out(comm):
            exchange(comm, nccl.cuda.array)
    assert nccl.endings() == [] and nccl.library.ncclCommAbort(pointer) == 0


def test_a_peer_that_refuses_the_connection_is_named():
    def body():
        nccl, comms = Unkind(), [ncclink.init(timeout=60) for _ in range(2)]
        if comms[0].rank == 1:
            return [comm.abort() for comm in comms]
        for comm in comms:
            deadline = time.monotonic() + 60
            while "rank 1" not in comm.diagnose():
                assert time.monotonic() < deadline
        calls = {"Send": lambda c: c.send(nccl.cuda.array(), 1), "Split": lambda c: c.split(0)}
        for comm, (name, call) in zip(comms, calls.items(), strict=True):
            nccl.fail_next(name, 6)  # a blocking communicator keeps no asynchronous error
            with pytest.raises(ncclink.StallError) as caught:
                call(comm)
            assert caught.value.missing == (1,) and "cannot shrink" not in str(caught.value)
            with pytest.raises(ncclink.Error, match=r"unusable since .* go on with shrink"):
                comm.send(nccl.cuda.array(), 1)
            comm.abort()

    ncclink.testing.run(body, 2, 90, host=False, env=LOOPBACK | on_unkind_library())


@on_unkind(22707)
def test_an_nccl_that_cannot_revoke_aborts_instead(nccl):
    comm = nccl.create()
    nccl.peer_absent = True
    with times_out(comm):
        comm.all_reduce(nccl.cuda.array())
    assert comm.closed
    nccl.await_no_handles()


@on_unkind()
def test_first_calls_stay_in_another_librarys_group(nccl):
    with nccl.create() as comm:
        nccl.library.ncclGroupStart()
        comm.send(nccl.cuda.array(), 1)
        comm.recv(nccl.cuda.array(), 1)
        assert not nccl.calls("launch")
        nccl.library.ncclGroupEnd()


@on_unkind()
def test_later_calls_start_no_thread(nccl):
    started, start = [], _thread.start_new_thread
    _thread.start_new_thread = lambda *arguments: started.append(start(*arguments))
    with nccl.create(3) as comm:
        for is_first in (True, False):
            started.clear()
            for call in CALLS.values():
                call(comm, nccl.cuda.array)
            comm.all_reduce(nccl.cuda.array(4 if is_first else 7))
            comm.send(nccl.cuda.array(4 if is_first else 1000), 2)
            assert bool(started) == is_first

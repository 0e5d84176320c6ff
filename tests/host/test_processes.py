"""Threads, crowded cores, shared memory, and peers that go away."""

import contextlib
import ctypes
import mmap
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import ncclink
from ncclink import Communicator, Config
from tests.doubles.control import Cuda, InterfaceArray
from tests.host.api import OK, through_c
from tests.support.processes import HOST, STANDIN, gpu_environment, on_ranks
from tests.support.timing import await_file, in_thread, raises_on_ctrl_c

both_modes = pytest.mark.parametrize("blocking", [True, False])


def fork(body):
    child = os.fork()
    if child == 0:
        try:
            body()
        finally:
            os._exit(0)
    return child


@on_ranks(1, [HOST])
def test_each_thread_can_be_a_rank():
    uid = ncclink.unique_id()

    def one_rank(rank):
        with Communicator.create(4, rank, uid, timeout=60) as comm:
            return [comm.all_reduce(np.full(100_000, rank + step))[-1] for step in range(20)]

    for future in [in_thread(one_rank, rank) for rank in range(4)]:
        assert future.result(60) == [6 + 4 * step for step in range(20)]


@on_ranks(8, [HOST])
def test_eight_ranks_make_progress_on_one_core(comm):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rng = np.random.default_rng(3)
    for count in rng.integers(1, 40_000, 100):
        sent = comm.all_to_all(np.repeat(np.arange(8) + 10 * comm.rank, count))
        assert (sent == np.repeat(np.arange(8) * 10 + comm.rank, count)).all()


@on_ranks(1, [HOST])
def test_shared_memory_has_no_name_so_even_sigkill_leaves_none():
    def shared():
        return [
            line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line
        ]

    uid = ncclink.unique_id()
    child = fork(lambda: (Communicator.create(2, 1, uid), time.sleep(100)))
    comm = Communicator.create(2, 0, uid)
    (segment,) = shared()
    start, end = (int(bound, 16) for bound in segment.split()[0].split("-"))
    assert segment.endswith("/memfd:ncclink-host (deleted)") and end - start < 4 << 20
    os.kill(child, signal.SIGKILL)
    comm.abort()
    token = uid[8:16][::-1].hex()
    assert shared() == [] and token not in Path("/proc/net/unix").read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@on_ranks(1, [HOST])
def test_another_user_cannot_join():
    uid = ncclink.unique_id()

    def as_another_user():
        os.setuid(65534)
        with contextlib.suppress(ncclink.NcclError):
            Communicator.create(2, 1, uid, timeout=20)
            os._exit(1)

    child = fork(as_another_user)
    leader = in_thread(Communicator.create, 2, 0, uid)
    assert os.waitpid(child, 0)[1] == 0 and not leader.done()
    with Communicator.create(2, 1, uid), leader.result(20):
        pass


@both_modes
@pytest.mark.parametrize("call", ["all_reduce", "send", "recv", "barrier", "split"])
@on_ranks(1, [HOST])
def test_a_killed_peer_is_named_and_later_calls_fail_at_once(blocking, call):
    uid = ncclink.unique_id()
    fork(lambda: (Communicator.create(2, 1, uid), time.sleep(0.1), os.kill(os.getpid(), 9)))
    comm = Communicator.create(2, 0, uid, config=Config(blocking=blocking))
    arguments = {"all_reduce": [np.ones(1)], "barrier": [], "split": [0]}.get(call, [np.ones(1), 1])
    with pytest.raises(ncclink.NcclError, match="peer rank 1 has exited or died") as caught:
        getattr(comm, call)(*arguments)
    assert caught.value.code == 6
    with pytest.raises(ncclink.NcclError, match="failed earlier"):
        comm.barrier()
    comm.close()


@on_ranks(1, [HOST])
def test_a_peer_that_dies_inside_a_collective_is_named_while_a_third_rank_lags():
    uid = ncclink.unique_id()

    def die_waiting():
        comm = Communicator.create(3, 1, uid)
        # The library runs signal handlers only while it waits, so this rank has then done its part.
        signal.signal(signal.SIGALRM, lambda *_: comm.history() and os.kill(os.getpid(), 9))
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        comm.all_reduce(np.ones(1))

    fork(die_waiting)
    laggard = fork(lambda: (Communicator.create(3, 2, uid), time.sleep(100)))
    try:
        with Communicator.create(3, 0, uid, timeout=30) as comm:
            with pytest.raises(ncclink.NcclError, match="peer rank 1 has exited or died"):
                comm.all_reduce(np.ones(1))
    finally:
        os.kill(laggard, signal.SIGKILL)


@on_ranks(2, [HOST])
def test_a_peer_that_closed_is_named(comm):
    if comm.rank == 0:
        with pytest.raises(ncclink.NcclError, match="rank 1 has destroyed or aborted"):
            comm.barrier()


@on_ranks(1, [HOST])
def test_the_process_that_made_the_id_must_outlast_the_meeting():
    reader, writer = os.pipe()
    os.waitpid(fork(lambda: os.write(writer, ncclink.unique_id())), 0)
    with pytest.raises(ncclink.NcclError, match="made the unique id has exited"):
        Communicator.create(1, 0, os.read(reader, 128))


@both_modes
@pytest.mark.parametrize("way", ["timeout", "ctrl-c", "ctrl-c in a group", "abort"])
@on_ranks(2, [HOST])
def test_a_wait_for_a_silent_peer_has_a_way_out(rank, tmp_path, blocking, way):
    config, x = Config(blocking=blocking), np.ones(1)
    other = ncclink.init(config=config)
    comm = other.split(0, timeout=2 if way == "timeout" else 60)
    if rank == 1:
        await_file(tmp_path / "done")
    elif way == "timeout":
        with pytest.raises(TimeoutError, match="2 s"):
            comm.all_reduce(x)
    elif way == "ctrl-c":
        with raises_on_ctrl_c():
            comm.recv(x, 1)
    elif way == "ctrl-c in a group":
        with raises_on_ctrl_c(), ncclink.group():
            comm.send(x, 1), other.send(x, 1)
    else:
        waiting = in_thread(comm.recv, x, 1)
        time.sleep(0.2)
        comm.abort()
        with pytest.raises(ncclink.ClosedError):
            waiting.result(20)
    comm.abort(), other.abort()
    (tmp_path / "done").touch()


@on_ranks(2, [HOST])
def test_memory_that_the_cpu_cannot_read_is_refused_as_device_memory(comm):
    pages = mmap.mmap(-1, mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, 0)  # as the driver maps it
    with pytest.raises(ncclink.NcclError, match="cannot use device memory"):
        comm.all_reduce(InterfaceArray(address, (4,)))
    comm.barrier()


@pytest.mark.gpu
def test_real_device_memory_is_refused():
    """The simulated GPU's memory is the host's, so this needs a real one."""

    def body(comm):
        import cupy

        with pytest.raises(ncclink.NcclError, match="cannot use device memory"):
            comm.all_reduce(cupy.empty(4, "f"))

    ncclink.testing.run(body, 1, host=True, env=gpu_environment())


@on_ranks(2, [HOST])
def test_signal_handlers_run_during_a_wait_which_ends_only_if_one_raises(comm, tmp_path):
    if comm.rank == 0:
        signal.signal(signal.SIGINT, lambda *_: (tmp_path / "handled").touch())
        in_thread(lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGINT)))
    else:
        await_file(tmp_path / "handled")
    assert comm.all_reduce(np.ones(1))[0] == 2


@on_ranks(1, [HOST])
def test_ctrl_c_also_ends_a_wait_in_unmodified_cupy():
    import cupy.cuda.nccl as nccl

    assert ncclink.library_info().is_host
    with raises_on_ctrl_c():
        with contextlib.suppress(nccl.NcclError):
            nccl.NcclCommunicator(2, nccl.get_unique_id(), 0)
        time.sleep(10)


@through_c(2)
def test_a_nonblocking_init_advances_while_the_main_thread_holds_the_gil(api):
    uid = api.shared_id()
    if api.rank == 0:
        handle = api.init(uid=uid, blocking=0)[1]
        api.signal("waiting")
        ctypes.PyDLL(None).sleep(3)  # as torch does while it polls such a communicator
        api.signal("woke")
        assert api.poll(handle) == OK
    else:
        api.wait("waiting")
        time.sleep(0.3)
        assert api.init(uid=uid)[0] == OK and not api.was_signalled("woke")


@on_ranks(2, (STANDIN,))
def test_it_opens_no_gpu_that_the_program_does_not_use(rank):
    cuda = Cuda()
    cuda.open_devices = 0
    with ncclink.init() as comm, comm.split(0) as child:
        assert child.all_reduce(np.ones(1)).item() == 2 and child.device == rank
        comm.split(0).abort()
        comm.register(ncclink.empty(4))
    assert cuda.open_devices == 0

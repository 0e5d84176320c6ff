"""On a GPU, a call whose peer is gone leaves a kernel spinning, which only an abort ends."""

import logging.handlers
import queue
import time

import numpy as np
import pytest

import ncclink
from tests.doubles.control import Cuda
from tests.support.processes import GPU, GPU_TORCH, HOST, SIMULATED_TORCH, TIMEOUT, on_ranks, python
from tests.support.timing import await_file, in_thread, raises_on_ctrl_c

DIES_AFTER_ONE_CALL = """
    import ctypes, os, pathlib, signal, time, ncclink
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG, for a test that fails early
    comm = ncclink.init(config=ncclink.Config(blocking={blocking}))
    comm.all_reduce(ncclink.empty(1024), stream=0)
    while not pathlib.Path("{sign}").exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def ones(arrays):
    return arrays.put(np.ones(1024, "f"))


def check_that_the_gpu_still_works(arrays):
    """Reading waits for the default stream, where the stuck kernel was."""
    with ncclink.Communicator.create(1, 0, ncclink.unique_id()) as alone:
        assert arrays.get(alone.all_gather(ones(arrays))).sum() == 1024


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (HOST, *GPU))
def test_a_killed_peer_ends_in_an_error_and_abort_frees_the_gpu(rank, arrays, blocking, tmp_path):
    if rank == 1:  # a rank's own death would end the test, so a child takes its place
        program = DIES_AFTER_ONE_CALL.format(blocking=blocking, sign=tmp_path / "connected")
        died = python(program, check=False)
        assert died.returncode == -9, died.stdout + died.stderr
        return (tmp_path / "dead").touch()
    x, comm = ones(arrays), ncclink.init(config=ncclink.Config(blocking=blocking), timeout=TIMEOUT)
    comm.all_reduce(x)
    comm.synchronize()
    (tmp_path / "connected").touch()
    await_file(tmp_path / "dead")
    # NCCL notices a closed socket, but not a peer that it reached through memory.
    with pytest.raises((TimeoutError, ncclink.NcclError)):
        comm.all_reduce(x)
        comm.synchronize(2)
    comm.abort()
    check_that_the_gpu_still_works(arrays)


@pytest.mark.parametrize("way_out", ["abort", "shrink"])
@on_ranks(2, (HOST, GPU_TORCH))
def test_a_silent_peer_ends_in_a_timeout_and_there_is_a_way_out(
    comm, arrays, engine, way_out, tmp_path
):
    comm.barrier()
    # The host library waits inside the call, and NCCL on the stream.
    x, stuck = ones(arrays), comm.split(0, timeout=2 if engine == HOST else TIMEOUT)
    stuck.all_reduce(x)
    stuck.synchronize()
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            stuck.all_reduce(x)
            stuck.synchronize(2)
        if way_out == "shrink":
            with stuck.shrink([1], abort=True, timeout=60) as alone:
                assert arrays.get(alone.all_gather(ones(arrays))).sum() == 1024
        stuck.abort()
        check_that_the_gpu_still_works(arrays)
        (tmp_path / "done").touch()
    await_file(tmp_path / "done")
    stuck.abort()
    assert arrays.get(comm.all_reduce(ones(arrays))).sum() == 2048


@on_ranks(2, (HOST, GPU_TORCH))
def test_abort_from_another_thread_ends_a_wait_for_a_silent_peer(comm, arrays, tmp_path):
    def reduce_and_wait():
        comm.all_reduce(x)
        comm.synchronize()

    x = ones(arrays)
    reduce_and_wait()
    if comm.rank == 0:
        waiting = in_thread(reduce_and_wait)
        time.sleep(0.5)
        assert not waiting.done()
        comm.abort()
        assert isinstance(waiting.exception(60), ncclink.ClosedError)
        check_that_the_gpu_still_works(arrays)
        (tmp_path / "done").touch()
    await_file(tmp_path / "done")
    comm.abort()


@on_ranks(2, (GPU_TORCH,))
def test_a_full_queue_leaves_the_log_ctrl_c_and_abort_working(comm, arrays, tmp_path):
    x, stuck, logged = ones(arrays), comm.split(0, timeout=3), queue.SimpleQueue()
    stuck.all_reduce(x), stuck.synchronize(), comm.barrier()

    def fill_the_queue():
        while True:
            stuck.all_reduce(x)

    if comm.rank == 0:
        logging.getLogger("ncclink").addHandler(logging.handlers.QueueHandler(logged))
        filling = in_thread(fill_the_queue)
        assert "has not finished within 3 s" in logged.get(timeout=60).message
        with raises_on_ctrl_c():
            stuck.synchronize(60)
        stuck.abort()
        assert isinstance(filling.exception(60), ncclink.ClosedError)
        check_that_the_gpu_still_works(arrays)
        (tmp_path / "done").touch()
    await_file(tmp_path / "done")
    stuck.abort()


@on_ranks(2, (SIMULATED_TORCH,))
def test_a_wait_keeps_its_deadline_where_recording_its_event_blocks(comm, arrays, tmp_path):
    """Only here can a test fill the queue to the brim without blocking."""
    x, Cuda().queue_length = ones(arrays), 4
    if comm.rank == 0:
        for _ in range(4):
            comm.all_reduce(x)
        with raises_on_ctrl_c():
            comm.synchronize(60)
        with pytest.raises(TimeoutError):
            comm.synchronize(0.2)
        (tmp_path / "done").touch()
    await_file(tmp_path / "done")
    comm.abort()

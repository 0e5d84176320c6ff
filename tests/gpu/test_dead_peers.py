"""On a GPU, a call whose peer is gone leaves a kernel spinning, which only an abort ends."""

import time

import numpy as np
import pytest

import ncclink
from tests.support.processes import GPU, GPU_TORCH, HOST, TIMEOUT, on_ranks, python
from tests.support.timing import await_file, in_thread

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

"""An op is a call on the communicator like any other: its streams, its limits and its errors."""

import os
import signal
import threading

import pytest

import ncclink
from tests.support.processes import HOST, on_ranks, on_unkind


@on_unkind()
def test_an_op_runs_on_the_current_stream_and_synchronize_covers_it(nccl):
    import torch

    from ncclink import ops

    comm, stream = nccl.create(), torch.cuda.Stream()
    nccl.peer_dead = True
    with torch.cuda.stream(stream):
        ops.all_reduce(torch.empty(4, device="cuda"), comm)
    assert nccl.calls("AllReduce")[0].stream == stream.cuda_stream
    with pytest.raises(TimeoutError):
        comm.synchronize(0.1)
    with pytest.raises(ncclink.Error, match="all_reduce: the communicator is unusable"):
        ops.all_reduce(torch.empty(4, device="cuda"), comm)
    comm.abort()


@on_unkind()
def test_an_error_keeps_its_type_through_the_dispatcher(nccl):
    import torch

    from ncclink import ops

    x = torch.empty(4, device="cuda")
    with nccl.create() as comm:
        name = ops.box(comm)
        for call in (
            lambda: ops.all_reduce(x, comm),
            lambda: ops.all_reduce(x.detach().requires_grad_(), comm),
            lambda: torch.ops.ncclink.all_reduce(x, name, 2, "sum"),
        ):
            nccl.fail_next("AllReduce", 3)
            with pytest.raises(ncclink.NcclError, match="injected failure") as caught:
                call()
            assert caught.value.code == 3
    for call in (lambda: ops.all_reduce(x, comm), lambda: ops.barrier(comm)):
        with pytest.raises(ncclink.ClosedError, match="the communicator is closed"):
            call()


@on_unkind()
def test_a_timed_out_ops_buffers_stay_until_the_abort(nccl):
    import torch

    from ncclink import ops

    comm = nccl.create(blocking=False, timeout=0.5)
    nccl.peer_absent = True
    with pytest.raises(TimeoutError):
        ops.all_reduce(torch.empty(1024, device="cuda"), comm)
    assert torch.cuda.memory_allocated() == 2 * 4096
    comm.abort()
    assert torch.cuda.memory_allocated() == 0


@on_ranks(2, (HOST,))
def test_ctrl_c_ends_an_op_that_waits_for_its_peer(comm):
    import torch

    from ncclink import ops

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for wait in (lambda group: ops.recv(torch.ones(2), group, 1), ops.barrier):
        other = comm.split(0)
        if comm.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait(other)
        comm.barrier()
        other.abort()


@on_ranks(1, (HOST,))
def test_a_forked_child_cannot_use_the_parents_group(comm):
    import torch

    from ncclink import ops

    x = torch.ones(2)
    ops.all_reduce(x, comm)
    if (child := os.fork()) == 0:
        try:
            ops.all_reduce(x, comm)
        except ncclink.ClosedError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert ops.all_reduce(x, comm).tolist() == [1, 1]


@on_ranks(2, (HOST,))
def test_an_op_waits_for_a_late_peer_on_gloo(rank):
    import time

    import torch
    import torch.distributed as dist

    from ncclink import ops

    dist.init_process_group("gloo")
    x, group = torch.full((1,), rank + 1.0), dist.group.WORLD
    time.sleep(0.3 * rank)
    assert ops.all_reduce(x, group).tolist() == [3]
    time.sleep(0.3 * rank)
    assert ops.all_gather(x, group, sizes=[1, 1]).tolist() == [1, 2]
    dist.destroy_process_group()

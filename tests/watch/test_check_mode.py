"""NCCLINK_CHECK=1."""

import os

import numpy as np
import pytest

import ncclink
from ncclink import refs
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind

CHECK = {"NCCLINK_CHECK": "1"}


@on_ranks(3, (HOST, GPU_TORCH), env=CHECK)
def test_every_rank_lists_the_differences_before_any_data_moves(comm, arrays):
    x, longer, whole = (arrays.put(np.ones(n), t) for n, t in [(3, "f"), (4, "f"), (3, "i")])
    usual = "ranks 0, 1 called all_reduce(count=3, type=float32, op=sum)"
    for call, text in [
        (lambda: comm.all_reduce(longer), "all_reduce(count=4, type=float32, op=sum)"),
        (lambda: comm.all_reduce(whole), "all_reduce(count=3, type=int32, op=sum)"),
        (lambda: comm.all_reduce(x, op="max"), "all_reduce(count=3, type=float32, op=max)"),
        (lambda: comm.broadcast(x, root=1), "broadcast(count=3, type=float32, root=1)"),
        (comm.barrier, "barrier()"),
    ]:
        with pytest.raises(ncclink.Error, match="the ranks disagree") as caught:
            call() if comm.rank == 2 else comm.all_reduce(x)
        assert f"\n  {usual}\n  rank 2 called {text}" in str(caught.value)
    with pytest.raises(ValueError, match=r"rank 0 called reduce\(.*root=0.*\n.*root=1.*\n.*root=2"):
        comm.reduce(x, root=comm.rank)
    with pytest.raises(ncclink.Error, match="something else|another call"):
        refs.share(comm, []) if comm.rank else comm.all_reduce(x)
    with pytest.raises(
        ValueError, match=r"rank 2 called all_reduce.*, in a group of 2 collectives"
    ):
        with ncclink.group():
            comm.all_reduce(x)
            if comm.rank == 2:
                comm.all_reduce(longer)
    if comm.rank < 2:
        with pytest.raises(ValueError, match=r"rank 0 called send\(count=3.*\n.*recv\(count=4"):
            comm.recv(longer, 0) if comm.rank else comm.send(x, 1)
        with pytest.raises(ValueError, match=r"rank 1 called send\(count=3, type=float32, peer=0"):
            comm.send(x, 1 - comm.rank)
    assert arrays.get(comm.all_reduce(x)).tolist() == [3] * 3


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(3, (HOST, GPU_TORCH), env=CHECK)
def test_calls_that_agree_work_as_usual_and_a_group_drops_only_those_that_do_not(
    comm, arrays, blocking
):
    def fresh(count=1):
        return arrays.put([comm.rank + 1.0] * count)

    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    with comm.split(0, config=ncclink.Config(blocking=blocking)) as other:
        left, right, own, x = fresh(), fresh(2), fresh(3), fresh()
        with pytest.raises(ncclink.Error, match="all_gather: the ranks disagree"), ncclink.group():
            other.send(fresh(), after)
            other.send(fresh(2), before)
            other.all_gather(fresh(1 + comm.rank))
            other.recv(left, before)
            other.recv(right, after)
            other.send(arrays.put([7.0] * 3), comm.rank)
            other.recv(own, comm.rank)
            other.all_reduce(x, op=ncclink.premul_sum(2))
        got = [arrays.get(each)[0] for each in (left, right, own, x)]
        assert got == [before + 1, after + 1, 7, 12]
        assert arrays.get(other.scatter(fresh(3), root=1)).tolist() == [2]
        other.barrier()


@on_ranks(2, (HOST,), env=CHECK)
def test_ops_lent_communicators_and_several_devices_are_compared_too(comm):
    import torch

    x, peer = np.ones(4, "f"), 1 - comm.rank
    assert ncclink.ops.sendrecv(torch.tensor(comm.rank), comm, peer, peer).item() == peer
    with pytest.raises(ncclink.Error, match="count=1.*\n.*count=2"):
        ncclink.ops.all_reduce(torch.ones(1 + comm.rank), comm)
    with pytest.raises(ncclink.Error, match="count=1.*\n.*count=2"):
        lent = ncclink.cupy.as_communicator(comm)
        lent.allReduce(x.ctypes.data, x.ctypes.data, 1 + comm.rank, 7, 0, 0)

    comms = ncclink.Communicator.create_all([0, 1])
    with ncclink.group():
        sums = [each.all_reduce(np.ones(1)) for each in comms]
    assert sums == [2, 2]
    for each in comms:
        each.close()


@on_ranks(2, (HOST,), env=CHECK)
def test_a_group_that_ncclink_cannot_see_is_named(comm):
    lent, x = ncclink.cupy.as_communicator(other := comm.split(0)), np.ones(1, "f")
    from cupy.cuda import nccl

    nccl.groupStart()
    with pytest.raises(ncclink.Error, match="another library's groupStart"):
        lent.allReduce(x.ctypes.data, x.ctypes.data, 1, 7, 0, 0)
    nccl.groupEnd()
    other.abort()


@pytest.mark.parametrize("setting", ["", "0", "false", ' "0"\n'])
@on_unkind()
def test_when_it_is_off_nccl_sees_no_other_call(nccl, setting):
    os.environ["NCCLINK_CHECK"] = setting
    with nccl.create() as comm:
        nccl.clear()
        comm.all_reduce(nccl.cuda.array())
        assert nccl.names() == ["AllReduce", "launch"]


@on_ranks(2, [HOST], env={"NCCLINK_CHECK": "1"})
def test_shapes_must_agree_unless_one_is_flat(comm):
    import torch

    def transfer(x):
        comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)

    long = (2,) * 12
    for call in (comm.all_reduce, transfer, lambda x: ncclink.ops.all_gather(x, comm)):
        with pytest.raises(ValueError, match=r"(?s)shape=\(2, 3\).*shape=\(3, 2\)"):
            call(torch.ones([(2, 3), (3, 2)][comm.rank]))
        with pytest.raises(ValueError, match="disagree"):
            call(torch.ones([(*long, 3, 2), (*long, 2, 3)][comm.rank]))
        for shapes in [(2, 3), (6,)], [(2, 3), (1, 2, 3)], [long, (1, 1, *long)]:
            call(torch.ones(shapes[comm.rank]))

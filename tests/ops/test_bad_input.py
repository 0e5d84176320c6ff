import re

import pytest

import ncclink
from tests.ops.cases import NO_CACHES
from tests.support.processes import HOST, on_ranks, on_unkind


def refused_calls():
    """(op, shape, type, later arguments, message), for rank 0 of 2."""
    import torch

    real, ranks = torch.float32, "is out of range; the group has 2 ranks, so pass 0 to 1"
    uncut = "which cannot be cut into 2 parts along dim"
    return [
        ("broadcast", (4,), real, (2,), f"broadcast: root=2 {ranks}"),
        ("reduce", (4,), real, (-1, "sum"), f"reduce: root=-1 {ranks}"),
        ("gather", (4,), real, (2**40,), f"gather: root={2**40} {ranks}"),
        ("scatter", (4,), real, (2,), f"scatter: root=2 {ranks}"),
        ("send", (4,), real, (2,), f"send: peer=2 {ranks}"),
        ("recv", (4,), real, (-1,), f"recv: peer=-1 {ranks}"),
        ("send", (4,), real, (0,), "send: peer=0 is this rank itself"),
        ("recv", (4,), real, (0,), "recv: peer=0 is this rank itself"),
        ("sendrecv", (4,), real, (2, 1), f"sendrecv: dst=2 {ranks}"),
        ("sendrecv", (4,), real, (1, 2), f"sendrecv: src=2 {ranks}"),
        ("sendrecv", (4,), real, (0, 1), "sendrecv: only one of dst=0 and src=1 is this rank"),
        ("all_gather", (4, 2), real, (2,), "dim=2 is out of range; x has shape (4, 2), so pass -2"),
        ("all_gather", (), real, (1,), "dim=1 is out of range; x has shape (), so pass -1 to 0"),
        ("reduce_scatter", (4,), real, (-2, "sum"), "dim=-2 is out of range; x has shape (4,)"),
        ("reduce_scatter", (4, 3), real, (-1, "sum"), f"x has shape (4, 3), {uncut} 1"),
        ("reduce_scatter", (), real, (0, "sum"), f"x has shape (), {uncut} 0"),
        ("scatter", (3,), real, (1,), f"scatter: x has shape (3,), {uncut} 0"),
        ("all_to_all", (5, 2), real, (), f"all_to_all: x has shape (5, 2), {uncut} 0"),
        ("all_reduce", (4,), real, ("mean",), "all_reduce: op='mean' is not a reduction"),
        ("all_reduce", (4,), torch.complex64, ("max",), "op='max' for x of type complex64"),
        ("reduce", (4,), torch.bool, (0, "avg"), "op='avg' for x of type bool"),
        ("all_reduce", (4,), torch.int16, ("sum",), "op='sum' for x of type int16"),
    ]


def message_of(kind, call):
    with pytest.raises(kind) as caught:
        call()
    return str(caught.value)


@on_unkind(env=NO_CACHES)
def test_bad_arguments_get_one_message_eagerly_and_while_tracing_and_send_nothing(nccl):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from ncclink import ops

    def check(name, shape, dtype, others, text):
        x = torch.empty(shape, dtype=dtype)

        def run(x):
            return getattr(ops, name)(x, comm, *others)

        eager = message_of(ValueError, lambda: run(x))
        assert text in eager
        if dtype.is_floating_point:
            assert message_of(ValueError, lambda: run(x.clone().requires_grad_())) == eager
        for mode in ("fake", "symbolic"):
            assert message_of(ValueError, lambda: make_fx(run, tracing_mode=mode)(x)) == eager  # noqa: B023
        torch.compiler.reset()
        compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
        assert eager in message_of(Exception, lambda: compiled(x)).replace("\\'", "'")

    with nccl.create() as comm:
        nccl.clear()
        for call in refused_calls():
            check(*call)
        assert nccl.names() == []
        ops.all_reduce(torch.empty(4, device="cuda"), comm)
        assert nccl.names() == ["AllReduce", "launch"]


@on_unkind()
def test_what_is_no_tensor_group_or_int_is_refused_by_name(nccl):
    import numpy as np
    import torch

    from ncclink import ops

    x, freed = torch.empty(4, device="cuda"), torch.empty(8, device="cuda")[4:]
    freed.untyped_storage().resize_(0)
    with nccl.create() as comm:
        nccl.clear()
        for kind, text, call in [
            (TypeError, "x must be a torch tensor", lambda: ops.all_reduce(np.ones(2), comm)),
            (TypeError, "x must be a torch tensor", lambda: ops.all_reduce(None, comm)),
            (TypeError, "x must be a torch tensor", lambda: ops.all_reduce(1.5, comm)),
            (TypeError, "like must be a torch tensor", lambda: ops.recv((2, 3), comm, 1)),
            (TypeError, "group must be .* not None", lambda: ops.all_reduce(x, None)),
            (TypeError, "group must be", lambda: ops.all_reduce(comm, x)),
            (ValueError, "not a member", lambda: ops.barrier(-100)),
            (ncclink.Error, "no open group has the name 'tp'", lambda: ops.barrier("tp")),
            (TypeError, "root must be an int, not True", lambda: ops.broadcast(x, comm, True)),
            (TypeError, "dim must be an int, not None", lambda: ops.all_gather(x, comm, None)),
            (ValueError, "peer=.* is out of range", lambda: ops.send(x, comm, 2**70)),
            (TypeError, "op=None is not a reduction", lambda: ops.all_reduce(x, comm, None)),
            (ValueError, "sparse", lambda: ops.all_reduce(torch.ones(2).to_sparse(), comm)),
            (ValueError, "x is in host memory", lambda: ops.all_reduce(x.cpu(), comm)),
            (ValueError, "on device 1", lambda: ops.send(torch.empty(2, device="cuda:1"), comm, 1)),
            (ValueError, "holds no memory", lambda: ops.all_reduce(freed, comm)),
        ]:
            with pytest.raises(kind, match=text):
                call()
        with ncclink.group(), pytest.raises(ncclink.UnsupportedError, match="inside `with"):
            ops.all_reduce(x, comm)
        assert nccl.names() == ["GroupStart", "GroupEnd"]
        ops.broadcast(x, comm, np.int64(1))
        assert nccl.calls("Broadcast")[0].root == 1


@on_ranks(2, (HOST,))
def test_a_dtensor_is_refused_and_the_types_that_gloo_lacks_reduce_as_on_a_communicator(comm):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    from ncclink import ops

    dist.init_process_group("gloo")
    sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(TypeError, match=re.escape("x is a DTensor; pass x.to_local()")):
        ops.all_reduce(sharded, comm)
    torch.manual_seed(comm.rank)
    bits, floats = torch.randint(256, (64,), dtype=torch.uint8), torch.tensor([0.5, -3, 400, 17])
    samples = [bits.view(torch.uint32), bits.view(torch.uint64)]
    samples += [(floats - comm.rank).to(each) for each in (torch.float8_e4m3fn, torch.float8_e5m2)]
    for x in samples:
        for op in ("sum", "prod", "max", "min", "avg"):
            for call in (ops.all_reduce, ops.reduce_scatter):
                got, wanted = (call(x, group, op=op).tolist() for group in (dist.group.WORLD, comm))
                assert got == wanted, (x.dtype, op)
    assert ops.all_reduce(sharded.to_local(), dist.group.WORLD).tolist() == [2, 2]
    dist.destroy_process_group()

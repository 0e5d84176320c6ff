import functools

import pytest

from tests.ops.cases import NO_CACHES, inputs, torch_world
from tests.ops.test_custom import define_mean
from tests.support.processes import HOST, on_ranks, on_unkind


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_each_forward_collective_runs_once_and_gradients_match(comm):
    import torch
    from torch.utils.checkpoint import CheckpointPolicy, checkpoint

    from ncclink import ops

    seen, local_calls = [], []
    mean = define_mean(seen)

    @torch.library.custom_op("test::local", mutates_args=())
    def local(x: torch.Tensor) -> torch.Tensor:
        local_calls.append(1)
        return 2 * x

    local.register_fake(torch.empty_like)
    local.register_autograd(lambda ctx, grad: 2 * grad)

    def block(x):
        y = ops.all_gather(local(x).sin(), comm).cos()
        ops.barrier(comm)
        return ops.reduce_scatter(mean(y, world).sin(), world).cos()

    def step(run):
        """The peer never checkpoints, so it would not answer a second call."""
        seen.clear(), local_calls.clear()
        x = inputs(2)[comm.rank].requires_grad_()
        (run if comm.rank == 0 else block)(x).sum().backward()
        return x.grad

    def under(policy):
        context = ops.checkpoint_context
        context = context if policy is None else functools.partial(context, policy)
        return lambda x: checkpoint(block, x, use_reentrant=False, context_fn=context)

    def recompute_everything(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_RECOMPUTE

    with torch_world() as world:
        wanted = step(block)
        for policy, runs in [(None, 2), (recompute_everything, 2), ([local._opoverload], 1)]:
            torch.compiler.reset()
            compiled = torch.compile(under(policy), backend="aot_eager", fullgraph=True)
            for run in (under(policy), compiled):
                torch.testing.assert_close(step(run), wanted)
                assert len(seen) == 2  # once forward, once backward
                assert len(local_calls) == (runs if comm.rank == 0 else 1)


@on_unkind(env=NO_CACHES)
def test_nccl_sees_each_call_once_under_a_checkpoint(nccl):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def block(x):
        ops.barrier(comm)
        return ops.all_gather(x, comm).sin()

    def ours(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=ops.checkpoint_context)

    def stock(x):
        return checkpoint(block, x, use_reentrant=False)

    def calls(run):
        nccl.clear()
        x = torch.empty(4, device="cuda", requires_grad=True)
        torch.autograd.grad(run(x), x, torch.empty(8, device="cuda"))
        return [name for name in nccl.names() if name != "launch"]

    once = ["AllReduce", "AllGather", "ReduceScatter"]
    with nccl.create() as comm:
        assert calls(block) == calls(ours) == once
        assert calls(stock) == once[:2] + once
        for run in (ours, stock):  # a compiled graph never communicates again
            assert calls(torch.compile(run, backend="aot_eager", fullgraph=True)) == once
    with pytest.raises(TypeError, match="policy must be"):
        ops.checkpoint_context(comm)


@on_ranks(2, (HOST,))
def test_a_classic_op_on_a_boxed_group_runs_once_even_for_a_second_backward(comm):
    import torch
    import torch.distributed as dist
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def in_place(x, boxed):
        calls.append(1)
        dist.all_reduce(x, group=dist.ProcessGroup.unbox(boxed))
        return x

    calls, library = [], torch.library.Library("classic", "DEF")
    group = "__torch__.torch.classes.c10d.ProcessGroup group"
    library.define(f"total(Tensor x, {group}) -> Tensor")
    library.define(f"total_(Tensor(a!) x, {group}) -> Tensor(a!)")
    library.impl("total", lambda x, boxed: in_place(x.clone(), boxed), "CPU")
    library.impl("total_", in_place, "CPU")

    def block(x):
        first, second, third = (torch.ones(2) for _ in range(3))
        first = torch.ops.classic.total(first, world.boxed())
        torch.ops.classic.total_(second, world.boxed())
        dist.all_reduce(third)  # torch's own is repeated, which is still right
        return (x * first * second * third).square()

    with torch_world() as world:
        x = torch.ones(2, requires_grad=True)
        y = checkpoint(block, x, use_reentrant=False, context_fn=ops.checkpoint_context).sum()
        y.backward(retain_graph=True), y.backward()
    assert (len(calls), x.grad.tolist()) == (2, [256, 256])


@on_ranks(2, (HOST,))
def test_a_checkpoint_may_wait_for_an_op_that_began_outside_it(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def block(x):
        early = ops.wait(pending)
        return (early + ops.wait(ops.all_reduce(3 * x, comm, async_op=True))).square()

    x = torch.ones(1, requires_grad=True)
    pending = ops.all_reduce(x, comm, async_op=True)
    checkpoint(block, x, use_reentrant=False, context_fn=ops.checkpoint_context).backward()
    assert x.grad.item() == 128 and len(comm.history()) == 4

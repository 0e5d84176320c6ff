"""A compiled rank and an eager one must skip the same backward ops."""

import itertools

import pytest

from tests.ops.cases import NO_CACHES, torch_world
from tests.ops.test_custom import define_mean
from tests.support.processes import HOST, on_ranks


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(2, (HOST,), env=NO_CACHES)
def test_only_the_outputs_in_the_loss_communicate_in_backward(comm, backend):
    import torch

    from ncclink import ops

    class Both(torch.autograd.Function):
        """Eager code runs all that is behind this, whichever result is used."""

        @staticmethod
        def forward(ctx, a, b):
            return 2 * a, 3 * b

        @staticmethod
        def backward(ctx, a, b):
            return 2 * a, 3 * b

    def block(x, steps):
        steps.add_(1)
        shared = ops.all_reduce(x, comm).sin()
        late = ops.wait(ops.all_gather(shared, comm, async_op=True))
        first, second = Both.apply(ops.all_reduce(2 * x, comm), ops.all_reduce(3 * x, comm))
        return x > 0, shared, x.view(-1), late.sum(), first, second, mean(x.cos(), world)

    def with_a_graph_break(x, steps):
        crossing = ops.all_reduce(4 * x, comm)
        shared = ops.all_reduce(x, comm)
        torch._dynamo.graph_break()
        return crossing, shared.sin()

    def in_parts(x, steps):
        return *ops.all_reduce(x, comm).chunk(2), x.cos()

    def step(run, used):
        before, x = comm.history()[-1].number, torch.ones(2, requires_grad=True)
        seen.clear()
        outputs = run(x, torch.zeros(1))
        sum(outputs[place].sum() for place in used).backward()
        return x.grad, comm.history()[-1].number - before, len(seen)

    comm.barrier()
    mean = define_mean(seen := [])
    with torch_world() as world:
        outputs = {block: (1, 3, 4, 6), with_a_graph_break: (0, 1), in_parts: (0, 2)}
        for function, places in outputs.items():
            mixed = torch.compile(function, backend=backend) if comm.rank == 0 else function
            for count in range(len(places)):
                for used in itertools.combinations(places, count + 1):
                    torch.testing.assert_close(
                        step(mixed, used), step(function, used), msg=f"{used}"
                    )


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_only_the_ops_on_the_way_to_the_wanted_gradients_communicate(comm):
    import torch

    from ncclink import ops

    def block(a, constant, b, c):
        return (ops.all_reduce(ops.all_reduce(a, comm) * b, comm) * constant * c).sum()

    def step(run, wanted, ask):
        before, leaves = (
            comm.history()[-1].number,
            [torch.ones(2, requires_grad=True) for _ in "abc"],
        )
        loss = run(leaves[0] * 2, torch.ones(2), *leaves[1:])
        grads = ask(loss, inputs=[leaves[place] for place in wanted])
        return grads or [each.grad for each in leaves], comm.history()[-1].number - before

    comm.barrier()
    mixed = torch.compile(block, backend="aot_eager") if comm.rank == 0 else block
    for wanted, calls in ([0], 4), ([1], 3), ([2], 2), ([1, 2], 3):
        for ask in (torch.autograd.grad, torch.autograd.backward):
            torch.testing.assert_close(got := step(mixed, wanted, ask), step(block, wanted, ask))
            assert got[1] == calls
    alone = torch.compile(lambda x: ops.all_reduce(x, comm), backend="aot_eager")
    y, before = alone(torch.ones(2, requires_grad=True)), comm.history()[-1].number
    y.sum().backward(inputs=[y])
    assert y.grad.tolist() == [1, 1] and comm.history()[-1].number == before


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_compiled_autograd_runs_eager_and_compiled_ops(comm):
    import torch

    from ncclink import ops

    def block(x):
        return ops.all_reduce(3 * x, comm), ops.wait(ops.all_reduce(x, comm, async_op=True))

    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for run in (block, torch.compile(block, backend="aot_eager")):
            for place, wanted in enumerate((6, 2)):
                backward(run(x := torch.ones(2, requires_grad=True))[place].sum())
                assert x.grad.tolist() == [wanted] * 2

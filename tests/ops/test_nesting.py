"""Drawn programs that nest eager code, compile, checkpoint and autocast, beside one process."""

import functools
import itertools
import random

from tests.ops.cases import NO_CACHES
from tests.support.processes import HOST, on_ranks

WRAPPERS = ("compile", "checkpoint", "autocast")


def steps(comm):
    """Each is (on this rank, on all ranks' values stacked, its number of collectives)."""
    import torch

    from ncclink import ops

    def summed(xs):
        return xs.sum(0).expand(xs.shape)

    def overlapped(x):
        pending = ops.all_reduce(x, comm, "avg", async_op=True)
        return x.cos() + ops.wait(pending)

    weight = torch.tensor([[0.5, -0.25], [0.25, 1.0]])
    mix = lambda x: (x @ weight).float()  # noqa: E731  (autocast changes its precision)
    return [
        (lambda x: ops.all_reduce(x, comm) * 0.5, lambda xs: summed(xs) * 0.5, 1),
        (lambda x: ops.all_reduce(x, comm).mul_(0.5), lambda xs: summed(xs) * 0.5, 1),
        (lambda x: ops.all_to_all(x, comm).sin(), lambda xs: xs.transpose(0, 1).sin(), 1),
        (
            lambda x: ops.all_gather(x, comm, sizes=[2, 2])[1:3] + 1,
            lambda xs: xs.flatten(0, 1)[1:3].expand(2, 2, 2) + 1,
            1,
        ),
        (overlapped, lambda xs: xs.cos() + summed(xs) / 2, 1),
        (mix, mix, 0),
    ]


def wrapped(kind, function, backend):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def in_autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return function(x)

    if kind == "compile":
        return torch.compile(function, backend=backend) if backend else function
    if kind == "checkpoint" and backend:
        options = {"use_reentrant": False, "context_fn": ops.checkpoint_context}
        return lambda x: checkpoint(function, x, **options)
    return in_autocast if kind == "autocast" else function


def layer(inner, before, after):
    """Saves a tensor after `inner`, so that a checkpoint must recompute all of it."""
    return lambda x: after(inner(before(x))).tanh()


def check_program(comm, order, draw, backend):
    import torch

    chosen = [draw.choice(steps(comm)) for _ in range(2 * len(order) + 1)]

    def build(side, backend):
        parts = iter(step[side] for step in chosen)
        function = next(parts)
        for kind in order:
            function = layer(wrapped(kind, function, backend), next(parts), next(parts))
        return function

    xs = torch.linspace(-1, 1, 8).view(2, 2, 2).requires_grad_()
    wanted = build(1, None)(xs)
    (gradient,) = torch.autograd.grad(wanted.square().sum(), xs)
    torch.compiler.reset()
    program = build(0, backend if comm.rank == 0 else None)
    for _ in range(2):  # the first run compiles
        before, x = comm.history()[-1].number, xs[comm.rank].detach().requires_grad_()
        (y := program(x)).square().sum().backward()
        close = {"rtol": 0.03, "atol": 0.01} if "autocast" in order else {}
        torch.testing.assert_close(
            (y, x.grad), (wanted[comm.rank], gradient[comm.rank]), msg=f"{order}", **close
        )
        assert comm.history()[-1].number - before == 2 * sum(step[2] for step in chosen), order


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_every_nesting_gives_the_same_values_gradients_and_calls(comm):
    comm.barrier()
    draw = random.Random(0)
    for order in itertools.product(WRAPPERS, repeat=3):
        check_program(comm, order, draw, "aot_eager")
    for order in (("compile", "checkpoint"), ("checkpoint", "compile", "autocast")):
        check_program(comm, order, draw, "inductor")


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_inductor_cannot_overwrite_what_a_checkpoint_has_saved(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    @torch.library.custom_op("test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda ctx, grad: 3 * grad)
    context = functools.partial(ops.checkpoint_context, [torch.ops.test.triple.default])
    for inner, wanted in (lambda x: ops.all_reduce(x, comm), 48), (triple, 72 * (comm.rank + 1)):
        double = torch.compile(lambda x, inner=inner: inner(x) * 2)
        x = (torch.tensor([1.0, 2.0]) * (comm.rank + 1)).requires_grad_()
        double(x)
        block = lambda x, double=double: double(x).square()  # noqa: E731
        checkpoint(block, x, use_reentrant=False, context_fn=context).sum().backward()
        assert x.grad.tolist() == [wanted, 2 * wanted]

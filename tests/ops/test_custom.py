import pytest

import ncclink
from tests.ops.cases import NO_CACHES, check_gradient, inputs, torch_world
from tests.support.processes import HOST, on_ranks


def define_mean(seen):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    @ops.custom_op("mylib::mean")
    def mean(x: torch.Tensor, group: dist.ProcessGroup, scale: float = 1.0) -> torch.Tensor:
        """The mean over ranks."""
        seen.append(group)
        dist.all_reduce(total := x.clone(), group=group)
        return total * scale / group.size()

    @mean.register_fake
    def _(x, group, scale):
        assert isinstance(group, dist.ProcessGroup)
        return torch.empty_like(x)

    def remember(ctx, inputs, output):
        _, ctx.group, ctx.scale = inputs

    def backward(ctx, grad):
        assert ctx.needs_input_grad[0]
        return mean(grad, ctx.group, ctx.scale), None, None

    mean.register_autograd(backward, setup_context=remember)
    return mean


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_users_op_gets_the_real_group_and_compiles_and_exports(rank):
    import torch

    from ncclink import ops

    seen = []
    define_mean([])
    mean = define_mean(seen)  # a second definition replaces the first
    assert (mean.__name__, mean.__doc__) == ("mean", "The mean over ranks.")

    class Model(torch.nn.Module):
        def forward(self, x):
            return mean(x, world) + mean(scale=2.0, group=world, x=x)

    with torch_world() as world:
        x = inputs(2)[rank].requires_grad_()
        program = torch.export.export(Model(), (x,))
        assert seen == [] and ops.box(world) in program.graph_module.code
        for run in (
            Model(),
            torch.compile(Model(), backend="aot_eager", fullgraph=True),
            program.module(),
            program.run_decompositions().module(),
        ):
            check_gradient(run, lambda xs, _: 1.5 * sum(xs), inputs(2), rank)
        assert len(seen) == 16 and all(group is world for group in seen)
        results = torch.library.opcheck(torch.ops.mylib.mean, (x, ops.box(world)))
        assert set(results.values()) == {"SUCCESS"}
        with pytest.raises(ValueError, match="made for a group of 3 ranks"):
            torch.ops.mylib.mean(x, ops.box(world), group_sizes=[3])


@on_ranks(1, (HOST,), env=NO_CACHES)
def test_a_users_op_can_have_any_results_and_several_groups(comm):
    import torch

    from ncclink import ops

    log = []

    @ops.custom_op("mylib::note")
    def note(group: ncclink.Communicator, other: ncclink.Communicator | None = None) -> None:
        log.append((group, other))

    @ops.custom_op("mylib::pair")
    def pair(
        xs: list[torch.Tensor], *, group: ncclink.Communicator
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        log.append(len(xs))
        return xs[0] + group.size, [2 * x for x in xs]

    def remember(ctx, inputs, keyword_only_inputs, output):
        assert keyword_only_inputs == {"group": comm} and len(output) == 2

    pair.register_fake(lambda xs, *, group: (xs[0] + 0, [x + 0 for x in xs]))
    pair.register_autograd(lambda ctx, a, b: [a + 2 * b[0], 2 * b[1]], setup_context=remember)

    def program(x):
        note(comm)
        first, doubled = pair([x, x.sin()], group=comm)
        note(comm, other=comm)
        return first + doubled[1]

    for run in (program, torch.compile(program, backend="aot_eager", fullgraph=True)):
        x = torch.zeros(1, requires_grad=True)
        (y := run(x)).backward()
        assert (y.item(), x.grad.item(), log) == (1, 3, [(comm, None), 2, (comm, comm)])
        log.clear()


@on_ranks(1, (HOST,))
def test_mistakes_in_a_users_op_are_refused(comm):
    import torch

    from ncclink import ops

    def no_group(x: torch.Tensor) -> torch.Tensor: ...

    def in_place(x: torch.Tensor, group: ncclink.Communicator) -> torch.Tensor:
        return group.all_reduce(x)

    with pytest.raises(TypeError, match="pass a name"):
        ops.custom_op(no_group)
    with pytest.raises(ValueError, match="must look like"):
        ops.custom_op("mean")
    with pytest.raises(TypeError, match="no argument .* is annotated as a ProcessGroup"):
        ops.custom_op("mylib::no_group")(no_group)
    op = ops.custom_op("mylib::in_place")(in_place)
    with pytest.raises(RuntimeError, match="must not also be an input"):
        op(torch.ones(2), comm)
    with pytest.raises(TypeError, match="group must be"):
        op(torch.ones(2), None)

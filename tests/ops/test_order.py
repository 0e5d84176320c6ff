"""One rank runs compiled and its peer eagerly, so a change of order ends in an error or a hang."""

import functools
import random

import pytest

import ncclink
from tests.ops.cases import NO_CACHES, device_of, torch_world
from tests.support.processes import GPU_TORCH, HOST, on_ranks

WIDTHS = (2, 4, 6, 10, 16)


def random_program(seed, groups, rank, logged):
    """Steps on unequal tensors, with repeats, unused results, detached inputs and checkpoints."""
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def transfer(x, group, sender):
        return x + (ops.send(x, group, 1 - rank) if rank == sender else ops.recv(x, group, sender))

    actions = [
        lambda x, g, k: ops.all_reduce(x, g),
        lambda x, g, k: ops.broadcast(x, g, k),
        lambda x, g, k: ops.reduce(x, g, k),
        lambda x, g, k: ops.reduce_scatter(ops.all_gather(x, g, k).sin(), g, k),
        lambda x, g, k: ops.all_to_all(x, g),
        lambda x, g, k: ops.scatter(ops.gather(x, g, k), g, 1 - k),
        lambda x, g, k: ops.sendrecv(x, g, 1 - rank, 1 - rank),
        lambda x, g, k: (ops.barrier(g), x)[1],
        lambda x, g, k: ops.all_reduce(x, g) * ops.all_reduce(x, g),
        lambda x, g, k: logged(x, g, k),
        lambda x, g, k: Regather.apply(x, g),
        transfer,
    ]

    class Regather(torch.autograd.Function):
        """Its backward begins with ops that do not depend on the gradient."""

        @staticmethod
        def forward(ctx, x, group):
            ctx.save_for_backward(x)
            ctx.group = group
            return ops.all_reduce(x, group)

        @staticmethod
        def backward(ctx, grad):
            ops.barrier(ctx.group)
            return grad * ops.all_reduce(ctx.saved_tensors[0], ctx.group), None

    uses = ["kept", "kept", "after matmul", "unused", "detached", "checkpointed", "saved too"]
    draw = random.Random(seed)
    steps = [
        (draw.choice(actions), draw.choice(groups), draw.randrange(2), draw.choice(uses))
        for _ in range(10)
    ]
    steps = [(*step, draw.randrange(len(WIDTHS)), draw.randrange(len(WIDTHS))) for step in steps]

    def block(action, group, k, x):
        return action(x.sin(), group, k).cos()

    def program(*tensors):
        values = list(tensors)
        for action, group, k, use, index, other in steps:
            x = values[index]
            if use == "checkpointed":
                x = checkpoint(
                    functools.partial(block, action, group, k),
                    x,
                    use_reentrant=False,
                    context_fn=ops.checkpoint_context,
                )
            elif use == "unused":
                action(x, group, k)
            elif use == "detached":
                x = x + action(x.detach(), group, k)
            elif use == "saved too":
                x = action(x, group, k) * x
            else:
                x = action(x @ x if use == "after matmul" else x, group, k)
            values[index] = torch.tanh(x + values[other].mean() * k)
        return sum(value.sin().sum() for value in reversed(values))

    return program


def compare_with_eager(comm, engine, backend, seeds):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    log = []

    @ops.custom_op("test::logged")
    def logged(
        x: torch.Tensor, group: ncclink.Communicator | dist.ProcessGroup, k: int
    ) -> torch.Tensor:
        log.append((len(x), k))
        return ops.all_reduce(x, group)

    def remember(ctx, inputs, output):
        ctx.group = inputs[1]

    logged.register_fake(lambda x, group, k: x.new_empty(x.shape))
    logged.register_autograd(
        lambda ctx, grad: (logged(grad, ctx.group, -1), None, None), setup_context=remember
    )

    def run(program):
        torch.manual_seed(comm.rank)
        tensors = [torch.randn(n, n, dtype=torch.float64).to(device_of(engine)) for n in WIDTHS]
        tensors = [tensor.requires_grad_() for tensor in tensors]
        total = program(*tensors) + program(*[2 * tensor for tensor in tensors])
        total.backward()
        with torch.no_grad():
            inference = program(*tensors)
        outcome = total, inference, [tensor.grad for tensor in tensors], log.copy()
        log.clear()
        return outcome

    backend_of_world = "nccl" if engine == GPU_TORCH else "gloo"
    with torch_world(backend_of_world) as world, comm.split(0, timeout=120) as second:
        for seed in seeds:
            torch.compiler.reset()
            program = random_program(seed, [comm, second, world], comm.rank, logged)
            compiled = torch.compile(program, backend=backend, fullgraph=True)
            eager = run(program)
            mixed = run(compiled if seed % 2 == comm.rank else program)
            torch.testing.assert_close(mixed, eager, msg=lambda m: f"seed {seed}: {m}")  # noqa: B023


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_random_programs_keep_their_order_under_aot_eager(comm, engine):
    compare_with_eager(comm, engine, "aot_eager", range(8 if engine == HOST else 4))


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_random_programs_communicate_once_under_a_small_memory_budget(comm, engine):
    import torch._functorch.config

    with torch._functorch.config.patch(activation_memory_budget=0.001):
        compare_with_eager(comm, engine, "aot_eager", range(200, 203))


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_random_programs_keep_their_order_under_inductor(comm, engine):
    compare_with_eager(comm, engine, "inductor", range(100, 102))


@on_ranks(3, (HOST, GPU_TORCH), env=NO_CACHES)
def test_a_compiled_ring_in_which_even_ranks_send_first_finishes(comm, engine):
    import torch

    from ncclink import ops

    after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3

    def ring(x):
        if comm.rank % 2 == 0:
            ops.send(x @ x, comm, after)
        got = ops.recv(x, comm, before)
        if comm.rank % 2 == 1:
            ops.send(x @ x, comm, after)
        ops.barrier(comm)
        return got

    x = torch.eye(4, device=device_of(engine)) * (comm.rank + 1)
    assert torch.compile(ring, fullgraph=True)(x)[0].tolist() == [(before + 1) ** 2, 0, 0, 0]


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_an_op_in_a_functions_backward_stays_out_of_the_forward_pass(comm):
    import torch

    from ncclink import ops

    class Send(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return ops.send(x, comm, 1)

        @staticmethod
        def backward(ctx, grad):
            return ops.recv(ctx.saved_tensors[0], comm, 1)

    x = torch.ones(2, requires_grad=True)
    if comm.rank == 0:
        send = torch.compile(lambda x: Send.apply(x), backend="aot_eager", fullgraph=True)
        (send(x) + send(2 * x)).backward()
        assert x.grad.tolist() == [1 + 2 * 2] * 2
    else:
        (ops.recv(x, comm, 0) + 2 * ops.recv(x, comm, 0)).sum().backward()


@on_ranks(1, (HOST,), env=NO_CACHES)
def test_a_graph_that_could_not_keep_the_order_is_refused(comm):
    import torch
    import torch._functorch.config

    from ncclink import ops

    def compiled(function, *args):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True)(*args)

    x = torch.ones(2, 2, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0):
        with pytest.raises(Exception, match="activation_memory_budget=0 saves no result"):
            compiled(lambda x: ops.all_reduce(x.sin(), comm).sin(), x)
    with torch._functorch.config.patch(activation_memory_budget=0.001):
        compiled(lambda x: ops.all_reduce(x @ x, comm).sin(), x).sum().backward()
    torch.testing.assert_close(x.grad, 4 * torch.cos(x @ x))

    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: ops.all_reduce(x, comm), torch.sin, (x,))

    with pytest.raises(Exception, match="cannot keep its order inside"):
        compiled(branch, x.detach())
    region = torch.compiler.nested_compile_region(lambda x: ops.all_reduce(x, comm).sin())
    with pytest.raises(Exception, match="cannot keep its order inside"):
        compiled(lambda x: region(region(x)), x)

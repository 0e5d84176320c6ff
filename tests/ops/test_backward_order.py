"""Backward ops run in the reverse order of their starts, however each rank has run them.

All tensors have one shape, so two ranks that differ would swap gradients without any error.
"""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import ncclink
from tests.gpu.libraries import A_MOMENT
from tests.ops.cases import NO_CACHES, device_of
from tests.support.processes import GPU_TORCH, HOST, on_ranks


def other_thread():
    """It has this one's GPU, if there is one."""
    import torch

    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    return ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=[device])


def on_a_new_thread(function, *arguments):
    with other_thread() as thread:
        return thread.submit(function, *arguments).result()


def unrelated_work(x, count):
    """Autograd numbers its nodes on each thread, and this uses numbers up."""
    for _ in range(count):
        x.view(-1)


def check_random_program(comm, device, seed, runners, order):
    """The ranks make the same ops. Each draws its own waits, other work and `runners`."""
    import torch

    from ncclink import ops

    shared, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
    kinds = [
        (ops.all_reduce, lambda xs: xs.sum(0).expand(xs.shape)),
        (ops.all_to_all, lambda xs: xs.transpose(0, 1)),
        (functools.partial(ops.broadcast, root=1), lambda xs: xs[1].expand(xs.shape)),
    ]
    steps = [(*shared.choice(kinds), shared.randrange(made + 1)) for made in range(6)]
    choices = [
        (own.random() < 0.6, own.choice([0, 0, 3, 40]), own.randrange(made + 2), own.random() < 0.3)
        for made in range(len(steps))
    ]

    def part(values, numbers):
        values = list(values)
        for number in numbers:
            (op, _, source), (async_op, work, waited, breaks) = steps[number], choices[number]
            unrelated_work(values[0], work)
            x = (ops.wait(values[source]) * (number + 1)).sin()
            values.append(op(x, comm, async_op=async_op))
            if breaks and torch.compiler.is_compiling():
                torch._dynamo.graph_break()
            values[waited] = ops.wait(values[waited])
        return values

    def loss_of(values):
        terms = own.sample(list(enumerate(values)), len(values))
        return sum(ops.wait(value).cos().sum() * (place + 1) for place, value in terms)

    def derivative(total, x):
        for _ in range(order - 1):
            (gradient,) = torch.autograd.grad(total, x, create_graph=True)
            total = gradient.sin().sum()
        return torch.autograd.grad(total, x)[0]

    xs = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 2, 2).requires_grad_()
    whole = [xs]
    for number, (_, on_all_ranks, source) in enumerate(steps):
        whole.append(on_all_ranks((whole[source] * (number + 1)).sin()))
    wanted = derivative(loss_of(whole), xs)[comm.rank]

    values = [x := xs[comm.rank].detach().to(device).requires_grad_()]
    cuts = [0, *sorted(own.sample(range(1, len(steps)), 2)), len(steps)]
    for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        values = own.choice(runners)(part, values, tuple(range(start, end)))
    got = own.choice(runners[:2])(derivative, own.choice(runners[:2])(loss_of, values), x)
    torch.testing.assert_close(got.cpu(), wanted, msg=lambda text: f"seed {seed}: {text}")


def directly(function, *arguments):
    return function(*arguments)


@pytest.mark.parametrize("order", [1, 2, 3])
@on_ranks(2, (HOST, GPU_TORCH))
def test_random_programs_on_several_threads_have_the_right_derivatives(comm, engine, order):
    import torch

    torch.empty(0, device=device_of(engine))
    with other_thread() as pool:
        runners = [directly, on_a_new_thread, lambda *call: pool.submit(*call).result()]
        for seed in range(36 // order if engine == HOST else 9 // order):
            check_random_program(comm, device_of(engine), seed, runners, order)


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_random_programs_with_graph_breaks_have_the_right_gradients(comm, engine):
    import torch

    def compiled(function, *arguments):
        return torch.compile(function, backend="aot_eager")(*arguments)

    for seed in range(4 if engine == HOST else 2):
        torch.compiler.reset()
        runners = [directly, directly, *[compiled] * 4]
        check_random_program(comm, device_of(engine), seed, runners, 1)


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_neither_a_wait_nor_the_end_of_a_graph_moves_a_backward_op(comm, engine):
    import torch

    from ncclink import ops

    def start(x):
        return ops.all_reduce(x, comm, async_op=True)

    compiled = torch.compile(start, backend="aot_eager", fullgraph=True)
    for begin in [start, compiled] * 5:
        a, b = (torch.ones(2, device=device_of(engine), requires_grad=True) for _ in range(2))
        first, second = begin(a), start(b)
        if comm.rank == 0:
            assert second.shape == (2,)
        (first + 100 * second).sum().backward()
        assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [200, 200])


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_an_overlapped_op_does_not_overtake_a_users_own(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    class Mean(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: ops.all_reduce(x, comm, "avg"))

    def block(a, b, own):
        first = ops.all_reduce(a, comm, "avg", async_op=comm.rank == 0)
        second = own(b)
        return (ops.wait(first) + 100 * second).sum()

    @ops.custom_op("test::mean")
    def mean(x: torch.Tensor, group: ncclink.Communicator) -> torch.Tensor:
        return group.all_reduce(x.clone(), op="avg")

    mean.register_fake(lambda x, group: torch.empty_like(x))
    mean.register_autograd(lambda ctx, grad: (mean(grad, comm), None))
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    for own in (lambda x: Mean.apply(x), lambda x: mean(x, comm)):
        for run in (block, compiled):
            a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
            run(a, b, own).backward()
            assert (a.grad.item(), b.grad.item()) == (1, 100)
    for own in (
        lambda x: checkpoint(lambda x: mean(x, comm), x, use_reentrant=True),
        lambda x: checkpoint(lambda x: x * mean(x.detach(), comm), x, use_reentrant=False),
    ):
        a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
        (3 * block(a, b, own)).backward()
        assert (a.grad.item(), b.grad.item()) == (3, 300)


@on_ranks(2, (HOST,))
def test_a_pass_that_a_hook_runs_leaves_the_outer_one_in_order(comm):
    import torch

    from ncclink import ops

    def inner_pass(_grad):
        hook.remove()
        torch.autograd.grad((first, second), (a, b), retain_graph=True)

    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    unrelated_work(a, 10)
    first = ops.all_reduce(a, comm)
    second = (on_a_new_thread if comm.rank else directly)(ops.all_reduce, b, comm)
    hook = (total := first + 100 * second).register_hook(inner_pass)
    total.backward()
    assert (a.grad.item(), b.grad.item()) == (2, 200)


@pytest.mark.parametrize("checkpointed", [False, True])
@on_ranks(2, (GPU_TORCH,))
def test_a_loss_that_passes_through_the_cpu_keeps_the_order(comm, checkpointed):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    run = functools.partial(checkpoint, use_reentrant=True) if checkpointed else directly
    a, b = (torch.ones(2, device="cuda", requires_grad=True) for _ in range(2))
    first, second = run(ops.all_reduce, a, comm), run(ops.all_reduce, b, comm)
    second = second.cpu().sin().mul(0).cuda() + second if comm.rank else second
    (first + 100 * second).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [200, 200])


@on_ranks(2, (GPU_TORCH,))
def test_a_held_gradient_passes_from_the_stream_of_the_wait_to_that_of_the_start(comm):
    import torch

    from ncclink import ops

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: (torch.cuda._sleep(A_MOMENT), 3 * grad)[1])

    a, b = (torch.ones(2, device="cuda", requires_grad=True) for _ in range(2))
    first, second = ops.all_reduce(a, comm, async_op=True), ops.all_reduce(b, comm)
    with torch.cuda.stream(torch.cuda.Stream()):
        first = Slow.apply(ops.wait(first))
    torch.cuda.synchronize()
    grads = torch.autograd.grad((first + 100 * second).sum(), (a, b))
    assert [each.tolist() for each in grads] == [[6, 6], [200, 200]]


@on_ranks(1, (HOST,), env=NO_CACHES)
def test_a_compiled_graph_that_cannot_wait_for_its_turn_raises_before_it_communicates(comm):
    import torch

    from ncclink import ops

    x = torch.ones(2, requires_grad=True)
    unrelated_work(x, 10)
    first = torch.compile(lambda x: ops.all_reduce(x, comm), backend="aot_eager")(x)
    second = on_a_new_thread(ops.all_reduce, x, comm)
    with pytest.raises(ncclink.Error, match="reached an op before one that started later"):
        (first + second).sum().backward()
    assert len(comm.history()) == 2


@on_ranks(1, (HOST,), env=NO_CACHES)
def test_an_op_that_a_pass_will_not_run_holds_no_other_up(comm):
    import torch

    from ncclink import ops

    x, w = (torch.ones(2, requires_grad=True) for _ in range(2))
    compiled = torch.compile(lambda x: ops.all_reduce(x, comm), backend="aot_eager")
    first, second, _unused = compiled(x), compiled(w), ops.all_reduce(w, comm)
    got = torch.autograd.grad((first + 3 * second).sum(), (x, second))
    assert [each.tolist() for each in got] == [[1, 1], [3, 3]] and len(comm.history()) == 4

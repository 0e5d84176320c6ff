"""An eager op goes past the dispatcher. Nobody may be able to tell, on its rank or another."""

import contextlib
import gc
import itertools
import weakref
from unittest import mock

import pytest

import ncclink
from tests.ops.cases import NO_CACHES, cases, inputs
from tests.ops.test_derivatives import objectives
from tests.support.processes import HOST, on_ranks


def watching(kind, seen):
    """A mode of that kind, which notes our ops and so sends them through the dispatcher."""
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    def note(_mode, function, _types, args=(), kwargs=None):
        if getattr(function, "namespace", "") == "ncclink":
            seen.append(function.__name__)
        return function(*args, **(kwargs or {}))

    base = {"function": TorchFunctionMode, "dispatch": TorchDispatchMode}[kind]
    return type("Watching", (base,), {f"__torch_{kind}__": note})()


@on_ranks(1, (HOST,))
def test_only_a_call_that_nothing_watches_goes_past_the_dispatcher(comm):
    import torch

    from ncclink.torch._compat import dispatcher

    x, seen = torch.ones(2, requires_grad=True), []
    with mock.patch.object(dispatcher, "call_operator", side_effect=AssertionError("now slower")):
        y = ncclink.ops.all_gather(x, comm)
    with watching("function", seen):
        ncclink.ops.all_reduce(x, comm)
    with watching("dispatch", seen):
        ncclink.ops.broadcast(x, comm)
        y.sum().backward()
    assert seen == ["all_reduce.default", "broadcast.default", "reduce_scatter.default"]


@pytest.mark.parametrize("watched", [0, 1])
@on_ranks(2, (HOST,))
def test_higher_and_batched_derivatives_agree_whichever_rank_is_watched(comm, watched):
    import torch
    from torch.autograd import grad

    def derivatives(f, x, vs):
        with watching("function", []) if comm.rank == watched else contextlib.nullcontext():
            total = f(x := x.clone().requires_grad_())
        (first,) = grad(total, x, create_graph=True)
        (second,) = grad(first, x, vs[0], create_graph=True)
        (third,) = grad(second, x, vs[1], retain_graph=True)
        (again,) = grad(total, x, create_graph=True)
        (mixed,) = grad(total + (first * vs[0] + again).sum(), x, create_graph=True)
        (of_mixed,) = grad(mixed, x, vs[1], retain_graph=True)
        (batched,) = grad(first, x, vs, create_graph=True, is_grads_batched=True)
        mapped = torch.func.vmap(lambda v: grad(first, x, v, create_graph=True)[0])(vs)
        after_batches = [grad(each, x, vs, retain_graph=True)[0] for each in (batched, mapped)]
        return torch.stack([second, third, of_mixed, *batched, *mapped, *after_batches])

    xs = torch.stack(inputs(2))
    vs = torch.stack([xs.cos(), xs.sin()])
    for name, case in cases(2).items():
        own, whole = objectives(case, comm, xs)
        got = derivatives(own, xs[comm.rank], vs[:, comm.rank])
        torch.testing.assert_close(got, derivatives(whole, xs, vs)[:, comm.rank], msg=name)


@on_ranks(2, (HOST,))
def test_a_mapped_backward_pass_makes_one_call_whether_or_not_the_op_overlaps(comm):
    import torch

    from ncclink.ops._dispatch._async_kernels import _running

    x = torch.ones(2, requires_grad=True)
    y = ncclink.ops.wait(ncclink.ops.all_reduce(x, comm, async_op=comm.rank == 0))
    got = torch.func.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.eye(2))
    assert got.tolist() == [[2, 0], [0, 2]] and len(comm.history()) == 2 and not _running


@on_ranks(1, (HOST,))
def test_a_backward_pass_that_fails_between_start_and_wait_keeps_no_result(comm):
    import torch

    from ncclink.ops._dispatch._async_kernels import _running

    x = torch.ones(2, requires_grad=True)
    pending, between = ncclink.ops.all_reduce(x, comm, async_op=True), x.sin()
    between.register_hook(lambda _: 1 / (len(_running) - 1))
    with pytest.raises(ZeroDivisionError):
        (ncclink.ops.wait(pending) + between).sum().backward()
    x.sum().backward()  # the engine drops a failed pass's tasks when it next runs
    gc.collect()
    assert not _running


@on_ranks(1, (HOST,))
def test_a_hook_on_a_result_gets_no_gradient_that_the_program_does_not_have(comm):
    import torch

    for context in (contextlib.nullcontext(), watching("function", [])):
        x = torch.ones(4, requires_grad=True)
        with context:
            y = ncclink.ops.all_reduce(x * x, comm)
        y.register_hook(lambda grad: grad / grad.norm())
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        second, of_y = torch.autograd.grad(first.sum(), (x, y), allow_unused=True)
        assert second.tolist() == [1] * 4 and of_y is None


@on_ranks(1, (HOST,))
def test_a_rule_for_autocast_holds_however_the_op_is_called(comm):
    import torch

    from ncclink import ops

    torch.library.register_autocast("ncclink::all_reduce", "cpu", torch.bfloat16)
    for context in (contextlib.nullcontext, torch.profiler.profile):
        for enabled, async_op in itertools.product((False, True), repeat=2):
            with context(), torch.autocast("cpu", enabled=enabled):
                y = ops.all_reduce(torch.ones(2), comm, async_op=async_op)
            assert y.dtype == (torch.bfloat16 if enabled else torch.float32)


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_gradient_from_compiled_autograd_can_be_differentiated(comm):
    import torch

    x = torch.ones(2, requires_grad=True)
    y = ncclink.ops.all_reduce(x * x, comm)
    total = y.square().sum() if comm.rank else y.sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (first,) = torch.autograd.grad(total, x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x, retain_graph=True)[0].tolist() == [26, 26]
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert torch.autograd.grad(first.sum(), x)[0].tolist() == [26, 26]


@on_ranks(2, (HOST,))
def test_a_gradient_taken_inside_a_transform_can_be_differentiated_outside(comm):
    import torch

    x = torch.ones(2, requires_grad=True)
    y = ncclink.ops.all_reduce(x * x, comm)
    total = y.square().sum() if comm.rank else y.sum()

    def first(scale):
        return torch.autograd.grad(total, x, create_graph=True)[0] * scale

    value, _ = torch.func.jvp(first, (torch.ones(()),), (torch.ones(()),))
    assert value.tolist() == [10, 10]
    assert torch.autograd.grad(value.sum(), x)[0].tolist() == [26, 26]


@pytest.mark.parametrize("order", [1, 2])
@on_ranks(1, (HOST,))
def test_a_graph_lives_exactly_as_long_as_a_tensor_needs_it(comm, order):
    import torch

    def upstream(x):
        """A result, and a weak reference to something that only its node holds."""
        doubled, held = x * 2, torch.ones(1)
        doubled.grad_fn.metadata["held"] = held
        return doubled, weakref.ref(held)

    gc.disable()
    try:
        x = torch.ones(2, requires_grad=True)
        last, held = upstream(x)
        last = y = ncclink.ops.all_reduce(last, comm)
        if order == 1:
            last.mul_(3)
        else:
            (last,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            torch.autograd.grad(
                last.square().sum(), y, create_graph=True
            )  # stops short of its node
        del y
        (got,) = torch.autograd.grad(last.sum(), x)
        assert got.tolist() == [6 if order == 1 else 8] * 2 and held() is not None
        del last
        assert held() is None
    finally:
        gc.enable()


@on_ranks(1, (HOST,))
def test_a_node_that_has_outlived_its_graph_is_safe_to_call_by_hand(comm):
    import torch

    node = ncclink.ops.all_reduce(torch.ones(2, requires_grad=True), comm).grad_fn
    gc.collect()
    assert node.apply(torch.ones(2))[0].tolist() == [1, 1]
    with pytest.raises(TypeError):
        node._forward_cls.apply(torch.ones(2))

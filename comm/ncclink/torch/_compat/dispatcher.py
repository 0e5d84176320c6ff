"""Calling operators, and giving them kernels. A plain call works even if all of this is gone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from . import Function, changed, if_present, needed_for

_C: Any = torch._C
Kernel = Callable[..., Any]


def _call_past_autograd() -> Kernel:
    below, is_inside_transform = _C._AutoDispatchBelowAutograd, _C._are_functorch_transforms_active
    _ = forward_ad._current_level, torch.ops.aten.neg.default._op

    def call(op: Any, arguments: Sequence[Any]) -> Any:
        x = arguments[0]
        if (
            type(x) is not torch.Tensor
            or (x.requires_grad and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or is_inside_transform()
        ):
            return op._op(*arguments)
        with below():
            return op._op(*arguments)

    return call


# `op(*arguments)`, where only the first can be a tensor. With no gradient to record it skips the
# autograd kernel, which is Python and triples the cost.
call_operator: Callable[[Any, Sequence[Any]], torch.Tensor]
call_operator = if_present(_call_past_autograd) or (lambda op, arguments: op(*arguments))


@needed_for("reading an operator's schema")
def schema_of(op: Any) -> Any:
    return op._schema


def hide_from_dynamo(function: Function) -> Function:
    """For a kernel: Dynamo would otherwise compile it when uncompiled code calls its op."""

    def skip_its_frames() -> Function:
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    # The public way imports Dynamo, which takes seconds.
    return if_present(skip_its_frames) or torch.compiler.disable(function)


def kernel_below(op: Any, key: str) -> Kernel | None:
    """A kernel that passes the call on. Like those below, it takes the key set first."""
    below = if_present(lambda: _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key)))
    return below and (lambda keys, *arguments: op.redispatch(keys & below, *arguments))


def autograd_kernel(op: Any, backward: Any, setup_context: Any) -> Kernel:
    """What `torch.library.register_autograd` would register, or a kernel without gradients."""

    def make() -> Kernel:
        autograd = torch._library.autograd
        return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))

    def without_gradients(keys: object, *values: Any) -> Any:
        needed = any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)
        if proceed is None or (needed and torch.is_grad_enabled()):
            raise changed("the gradient of an op", "make_autograd_impl is gone")
        return proceed(keys, *values)

    proceed = kernel_below(op, "AutogradOther")
    return if_present(make) or without_gradients

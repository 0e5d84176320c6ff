"""Calling operators, and giving them kernels. A plain call works even if all of this is gone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._base._errors import UnsupportedError
from . import Function, changed, if_present, needed_for, real_tracing

_C: Any = torch._C
Kernel = Callable[..., Any]


def call_operator(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op(...)`, except under the tracers that would run it."""
    if real_tracing.is_jit_tracing():
        raise UnsupportedError(f"{op}: torch.jit.trace would communicate; use torch.export")
    if (tracer := real_tracing.fx_tracer()) is not None:
        return real_tracing.record(tracer, op, args, kwargs)
    return op(*args, **kwargs)


@needed_for("reading an operator's schema")
def schema_of(op: Any) -> Any:
    return op._schema


def arguments_of(op: Any) -> Sequence[Any]:
    """Empty for a higher-order operator, which has no schema."""
    return schema_of(op).arguments if hasattr(op, "overloadpacket") else ()


def returns_alias(op: Any) -> bool:
    return hasattr(op, "overloadpacket") and any(r.alias_info for r in schema_of(op).returns)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(arguments_of(op))
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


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


def kernel_past_autograd(op: Any) -> Kernel:
    def make() -> Kernel:
        below, after = _C._AutoDispatchBelowAutograd, _C._after_autograd_keyset

        def kernel(keys: Any, *values: Any) -> Any:
            with below():
                return op.redispatch(keys & after, *values)

        return kernel

    def refuse(*_: Any) -> None:
        raise changed(f"the operator {op}", "no call gets past autograd")

    proceed = kernel_below(op, "AutogradOther")
    return if_present(make) or (torch.no_grad()(proceed) if proceed else refuse)

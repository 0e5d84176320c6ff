"""Calling operators, and giving them kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._base._errors import UnsupportedError
from . import Function, compiler, frames, if_present, needed_for, real_tracing

_C: Any = torch._C
_jit: Any = torch.jit
_AUTOCAST = _C.DispatchKey.AutocastCPU, _C.DispatchKey.AutocastCUDA


def call_operator(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op(...)`, except under the tracers that would run it."""
    if hasattr(_jit, "trace") and _jit.is_tracing():
        raise UnsupportedError(f"{op}: torch.jit.trace would communicate; use torch.export")
    if real_tracing.is_fx_tracing() and (tracer := frames.fx_tracer()) is not None:
        compiler.require_tracing()
        return real_tracing.record(tracer, op, args, kwargs)
    return op(*args, **kwargs)


_is_autocast_on = if_present(lambda: _C._is_any_autocast_enabled) or (lambda: True)


def autocasts(op: Any) -> bool:
    """Whether autocast is on, and `torch.library.register_autocast` has given `op` a rule."""
    return _is_autocast_on() and any(map(op.has_kernel_for_dispatch_key, _AUTOCAST))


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


def never_inlined(function: Function) -> Function:
    """As `hide_from_dynamo`, and a call from compiled code ends the graph."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return hide_from_dynamo(function)


@needed_for("an op in a profiler, a mode or a tracer, a barrier, or one with sizes or async_op")
def redispatch(op: Any, key: str, keys: Any, values: Sequence[Any]) -> Any:
    """For a kernel under `key`: passes the call on."""
    if key != "Autograd":
        below = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key))
        return op.redispatch(keys & below, *values)
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *values)

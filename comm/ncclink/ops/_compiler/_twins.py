"""Keeps ops in program order through a compiler.

Every op has a twin, which takes an empty token first and returns a new one first. When a graph is
traced for a compiler, each op becomes its twin and takes the token of the one before. Order is then
a data dependency, which no pass may break. The token never leaves its graph.

torch's own means of ordering fail: Inductor reorders side effects, effect tokens fail in a compiled
checkpoint, and mutation breaks export's gradients. Each twin is pinned to the forward or backward
half, and tagged as random so that torch does not run it on constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base._errors import UnsupportedError
from ...torch._compat import backward_passes, compiler, dispatcher, real_tracing
from . import _overlap_window
from ._unused_gradients import gated, is_marked, new_token

Function = Callable[..., Any]


def add_token(op: Any, result: Any) -> Any:
    """The twin's result, for this result of `op`."""
    count = len(dispatcher.schema_of(op).returns)
    return (new_token(), *(result if count > 1 else [result])) if count else new_token()


def twin_kernel(op: Any, kernel: Function) -> Function:
    """For a kernel in Python."""

    @dispatcher.hide_from_dynamo
    def with_token(token: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if type(token) is Tensor and is_marked(token):
            return add_token(op, real_tracing.filled_results(op, args, kwargs, 0))
        return add_token(op, kernel(*args, **kwargs))

    return with_token


def _split_token(op: Any, result: Any) -> tuple[Tensor, Any]:
    count = len(dispatcher.schema_of(op).returns)
    return (result[0], result[1] if count == 1 else tuple(result[1:])) if count else (result, None)


def keep_order(op: Any, twin: Any, library: torch.library.Library | None) -> None:
    """`library` holds the registration. An op of `torch.library.custom_op` has its own."""

    def chain(proceed: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if compiler.is_tracing_subgraph():
            raise UnsupportedError(
                f"{op} cannot keep its order inside torch.cond, a traced loop or a nested compile "
                "region, which a compiler may move or drop whole; call it outside"
            )
        tracer, is_backward = compiler.current_tracer(), backward_passes.current_pass() >= 0
        token = getattr(tracer, "ncclink_token", None)
        if token is None:
            empty = torch.ops.aten.empty.memory_format
            token = proceed(empty, [0], dtype=torch.uint8, device=compiler.token_device(tracer))
            compiler.keep_detach(tracer)
            tracer.ncclink_first_token = (
                None if is_backward else compiler.latest_call(tracer, empty)
            )
        if is_wait := op is torch.ops.ncclink.wait.default:
            after = getattr(torch.ops.ncclink, _overlap_window.NAME).default
            token = proceed(after, token, [])
            compiler.pin_latest_call(tracer, after, is_backward)
        if is_backward:
            token = gated(tracer, proceed, token)
        result = proceed(twin, token, *args, **kwargs)
        compiler.pin_latest_call(tracer, twin, is_backward)
        if is_wait:
            _overlap_window.hold_open(tracer, twin)
        tracer.ncclink_token = _split_token(op, result)[0]
        return result

    def for_op(proceed: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if compiler.current_tracer() is None:  # a dry run, which records nothing
            return proceed(op, *args, **kwargs)
        return _split_token(op, chain(proceed, args, kwargs))[1]

    def for_twin(proceed: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A lowered program, traced again as part of a larger one, joins that one's chain."""
        if compiler.current_tracer() is None:
            return proceed(twin, *args, **kwargs)
        return chain(proceed, args[1:], kwargs)

    for target, rule in ((op, for_op), (twin, for_twin)):
        compiler.prepare_for_tracing(target, rule, library)


def twin_gradient(
    op: Any, backward: Function, setup_context: Function
) -> tuple[Function, Function]:
    """The twin's backward and setup_context, from those of `op`."""

    def set_up_twin(ctx: Any, inputs: Sequence[Any], output: Any, **others: Any) -> None:
        setup_context(ctx, inputs[1:], _split_token(op, output)[1], **others)

    def backward_of_twin(ctx: Any, _token: object, *grads: Any) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        ctx.needs_input_grad = needed[1:]
        try:
            result = backward(ctx, *grads)
        finally:
            ctx.needs_input_grad = needed
        return None, *(result if isinstance(result, tuple) else [result])

    return backward_of_twin, set_up_twin

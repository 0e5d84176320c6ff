"""Adds to the operators what needs Python: fake kernels, derivatives, batching and order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..torch._compat import compiler, derivatives, dispatcher
from . import (
    _batching,
    _gradients,
    _native,
    _ordering,
    _overlap,
    _process_groups,
    _rules,
    _unused,
    _window,
)
from ._failures import raise_real_error
from ._table import OPERATORS, Operator

Function = Callable[..., Any]


def _twin_of(name: str) -> Any:
    return getattr(torch.ops.ncclink, f"_ordered_{name}").default


def _add_kernel(library: Any, op: Any, key: str, kernel: Function) -> None:
    library.impl(op, dispatcher.hide_from_dynamo(kernel), key, with_keyset=True)


def _with_real_errors(operator: Operator, proceed: Function, others_at: int) -> Function:
    def kernel(keys: object, *values: Any) -> Any:
        _native.forget_failure()
        try:
            return proceed(keys, *values)
        except RuntimeError as error:
            raise_real_error(error, operator, values[others_at - 1], values[others_at:])

    return kernel


def _with_derivatives(proceed: Function, record: Function, is_twin: bool) -> Function:
    def kernel(keys: object, *values: Any) -> Any:
        result, x = proceed(keys, *values), values[is_twin]
        in_full = derivatives.has_tangents() or derivatives.is_in_transform()
        if not in_full and not (x.requires_grad and torch.is_grad_enabled()):
            return result
        y = record(x, result[1] if is_twin else result, values[is_twin + 1 :], in_full)
        return (result[0], y) if is_twin else y

    return kernel


def _make_traceable(library: Any, op: Any, twin: Any, fake: Function) -> None:
    torch.library.register_fake(op, fake, lib=library)
    torch.library.register_fake(twin, _ordering.twin_kernel(op, fake), lib=library)
    _ordering.keep_order(op, twin, library)


def _complete_barrier(library: Any, operator: Operator) -> None:
    def fake(*others: Any) -> None:
        compiler.require_tracing()
        _rules.check(operator, None, others)

    op, twin = operator.op, _twin_of(operator.name)
    _make_traceable(library, op, twin, fake)
    proceed = dispatcher.kernel_past_autograd(twin)
    _add_kernel(library, twin, "Autograd", _with_real_errors(operator, proceed, 1))
    # With no tensor it never reaches Autograd, where the others' errors get their types back.
    if (below := dispatcher.kernel_below(op, "BackendSelect")) is not None:
        _add_kernel(library, op, "BackendSelect", _with_real_errors(operator, below, 0))


def _complete(library: Any, operator: Operator) -> None:
    def fake(x: torch.Tensor, *others: Any) -> torch.Tensor:
        compiler.require_tracing()
        return _rules.fake_result(operator, x, others)

    twin, record = _twin_of(operator.name), partial(_gradients.record, operator)
    _make_traceable(library, operator.op, twin, fake)
    torch.library.register_vmap(operator.op, partial(_batching.batched, operator), lib=library)
    for is_twin, op in (False, operator.op), (True, twin):
        proceed = _with_real_errors(operator, dispatcher.kernel_past_autograd(op), 1 + is_twin)
        _add_kernel(library, op, "Autograd", _with_derivatives(proceed, record, is_twin))


def _define_half(library: Any, name: str) -> None:
    kernel, fake, record = (getattr(_overlap, each + name) for each in ("", "fake_", "record_"))
    library.define(f"{name}({_overlap.ARGUMENTS[name]}) -> Tensor")
    library.define(f"_ordered_{name}(Tensor token, {_overlap.ARGUMENTS[name]}) -> (Tensor, Tensor)")
    plain, twin = getattr(torch.ops.ncclink, name).default, _twin_of(name)
    for is_twin, op in (False, plain), (True, twin):
        for device in "CPU", "CUDA":
            library.impl(op, _ordering.twin_kernel(plain, kernel) if is_twin else kernel, device)
        proceed = dispatcher.kernel_past_autograd(op)
        _add_kernel(library, op, "Autograd", _with_derivatives(proceed, record, is_twin))
    _make_traceable(library, plain, twin, fake)
    torch.library.register_vmap(plain, getattr(_batching, f"batched_{name}"), lib=library)


def complete_operators() -> None:
    """Once in a process, even if this module is loaded again."""
    first = OPERATORS["all_reduce"].op
    if compiler.is_communicating(first):
        return
    # The library unregisters everything when it is collected, so the op keeps it.
    library = first.ncclink_library = torch.library.Library("ncclink", "FRAGMENT")
    _process_groups.define_operator(library)
    _unused.define_operators(library)
    _window.define_operator(library)
    for name, operator in OPERATORS.items():
        (_complete_barrier if name == "barrier" else _complete)(library, operator)
    for name in _overlap.ARGUMENTS:
        _define_half(library, name)

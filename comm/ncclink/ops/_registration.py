"""Adds to the operators what needs Python: fake kernels, derivatives, batching and order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..torch._compat import compiler, derivatives, dispatcher
from ._autograd import _async_gradients, _gradients, _vmap
from ._autograd._order import note_op
from ._compiler import _overlap_window, _twins, _unused_gradients
from ._dispatch import _arguments, _async_kernels, _native, _process_groups
from ._dispatch._errors import raise_real_error
from ._dispatch._operators import OPERATORS, Operator

Function = Callable[..., Any]


def _op_and_twin(name: str) -> list[Any]:
    return [getattr(torch.ops.ncclink, each).default for each in (name, f"_ordered_{name}")]


def _add_kernel(
    library: Any, op: Any, first: int, operator: Operator | None, record: Function | None
) -> None:
    """It gives a native `operator`'s errors their types, and has `record` add the derivatives.

    `first` is the number of tokens that come before the op's own arguments.
    """
    # A plain barrier has no tensor, so the dispatcher never takes it to the key Autograd.
    key = "Autograd" if record or first else "BackendSelect"

    @dispatcher.hide_from_dynamo
    def kernel(keys: object, *values: Any) -> Any:
        x, others = (values[first], values[first + 1 :]) if record else (None, values[first:])
        note_op(x)
        _native.forget_failure()
        try:
            result = dispatcher.redispatch(op, key, keys, values)
        except RuntimeError as error:
            if operator is None:
                raise
            raise_real_error(error, operator, x, others)
        needs_grad = x is not None and x.requires_grad and torch.is_grad_enabled()
        if record is None or not (needs_grad or derivatives.is_transformed()):
            return result
        return (result[0], record(x, result[1], others)) if first else record(x, result, others)

    library.impl(op, kernel, key, with_keyset=True)


def _complete(
    library: Any, name: str, fake: Function, record: Function | None, batched: Function | None
) -> None:
    def checked_fake(*values: Any) -> Any:
        compiler.require_tracing()
        return fake(*values)

    op, twin = _op_and_twin(name)
    torch.library.register_fake(op, checked_fake, lib=library)
    torch.library.register_fake(twin, _twins.twin_kernel(op, checked_fake), lib=library)
    _twins.keep_order(op, twin, library)
    if batched is not None:
        torch.library.register_vmap(op, batched, lib=library)
    for first, each in enumerate((op, twin)):
        _add_kernel(library, each, first, OPERATORS.get(name), record)


def complete_operators() -> None:
    """Once in a process, even if this module is loaded again."""
    if compiler.is_communicating(all_reduce := OPERATORS["all_reduce"].op):
        return
    # The library unregisters everything when it is collected, so an op keeps it.
    library = all_reduce.ncclink_library = torch.library.Library("ncclink", "FRAGMENT")
    _process_groups.define_operator(library)
    _unused_gradients.define_operators(library)
    _overlap_window.define_operator(library)
    for name, each in OPERATORS.items():
        if name == "barrier":
            _complete(library, name, partial(_arguments.check, each, None), None, None)
        else:
            rules = _arguments.fake_result, _gradients.record, _vmap.batched
            _complete(library, name, *(partial(rule, each) for rule in rules))
    for name, (arguments, kernel, fake) in _async_kernels.HALVES.items():
        library.define(f"{name}({arguments}) -> Tensor")
        library.define(f"_ordered_{name}(Tensor token, {arguments}) -> (Tensor, Tensor)")
        op, twin = _op_and_twin(name)
        for device in "CPU", "CUDA":
            library.impl(op, kernel, device)
            library.impl(twin, _twins.twin_kernel(op, kernel), device)
        if name == "wait":
            _complete(library, name, fake, _async_gradients.record_wait, _vmap.batched_wait)
        else:
            record = partial(_async_gradients.record_start, name)
            _complete(library, name, fake, record, partial(_vmap.batched_start, op))

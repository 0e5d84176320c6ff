"""Loads the native operators, and calls them so that errors keep their Python types."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._bindings._operators import register_operators
from .._bindings._tables import COLLECTIVES
from ..torch._compat import dispatcher
from . import _names, _native, _rules

register_operators()
OPS = SimpleNamespace(**{name: getattr(torch.ops.ncclink, name).default for name in COLLECTIVES})


def by_name(op: Any, values: Sequence[Any]) -> dict[str, Any]:
    arguments = dispatcher.schema_of(op).arguments
    return {argument.name: value for argument, value in zip(arguments, values, strict=True)}


def raise_real_error(error: RuntimeError, op: Any, values: Sequence[Any]) -> NoReturn:
    """torch lets a native kernel raise only a RuntimeError, with the real error's text."""
    real = _native.take_failure(torch.OutOfMemoryError)
    caller = dispatcher.schema_of(op).name.removeprefix("ncclink::").removeprefix("_ordered_")
    arguments = by_name(op, values)
    try:
        if real is None:  # the dispatcher refused the arguments, and says little about why
            _rules.check(caller, arguments)
        elif isinstance(real, _native.UnknownName):
            _names.explain_closed(caller, arguments["group"])
    except Exception as refusal:
        raise refusal from None
    if real is None:
        raise error
    try:
        raise real from real.__cause__
    finally:
        del real  # or a cycle through this frame would hold the tensors


def call(op: Callable[..., Tensor], *values: Any) -> Tensor:
    if is_dynamo_compiling():
        return op(*values)
    _native.forget_failure()
    try:
        return dispatcher.call_operator(op, values)
    except RuntimeError as error:
        raise_real_error(error, op, values)

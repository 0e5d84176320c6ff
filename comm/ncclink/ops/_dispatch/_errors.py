"""Gives the native operators' errors their Python types back."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from . import _arguments, _group_names, _native
from ._operators import Operator


def raise_real_error(
    error: RuntimeError | None, operator: Operator, x: object, others: Sequence[Any]
) -> NoReturn:
    """torch lets a native kernel raise only a RuntimeError, with the real error's text."""
    real = _native.take_failure(torch.OutOfMemoryError)
    try:
        # The dispatcher says little about what it refuses, and C cannot name every type of torch's.
        if real is None or type(real) is ValueError:
            _arguments.check(operator, x, *others)
        elif isinstance(real, _native.UnknownName):
            _group_names.explain_closed(operator.caller, others[0])
    except Exception as refusal:
        raise refusal from None
    if real is None:
        raise error or RuntimeError(f"{operator.caller}: its kernel failed")
    try:
        raise real from real.__cause__
    finally:
        del real  # or a cycle through this frame would hold the tensors

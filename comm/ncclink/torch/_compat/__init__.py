"""Every use of a part of torch that is private or may change.

A part that a later torch has lost costs only the feature that needs it. So nothing here is looked
up at import unless it has a fallback, and what would fail silently is checked before it is trusted.

`tests/torch/test_lost_names.py` removes each name in turn.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..._base._errors import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
_T = TypeVar("_T")
_GONE = (AttributeError, ImportError)


class ChangedError(UnsupportedError):
    """This torch differs, in a private part, from those that ncclink knows."""


def changed(feature: str, detail: object) -> ChangedError:
    return ChangedError(
        f"{feature} is not available with torch {torch.__version__}, which has changed a private "
        f"part that it needs ({detail}); upgrade ncclink, or use torch 2.11 to 2.16"
    )


def needed_for(feature: str) -> Callable[[Function], Function]:
    """Turns the error from a name that is gone into one that names the feature and the torch."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except _GONE as error:
                raise changed(feature, error) from error

        return cast(Function, guarded)

    return decorate


def if_present(look_up: Callable[[], _T]) -> _T | None:
    """For a part that only saves time, or that has a substitute."""
    try:
        return look_up()
    except _GONE:
        return None

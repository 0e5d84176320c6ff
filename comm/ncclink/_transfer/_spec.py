"""What ranks tell each other about an array."""

import math
from typing import Any, NamedTuple

from .._arrays._kind import Unreadable
from .._arrays._views import View, item_size

_LIBRARIES = ("torch", "cupy", "numpy", None)
_MOST_DIMENSIONS, _MOST_BYTES = 64, 1 << 48


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    library: str | None
    on_host: bool

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def facts_of(view: View) -> tuple[str, tuple[int, ...], str | None, bool]:
    """Equal to its `Spec`, and cheaper to make."""
    return view.dtype, view.shape, view.kind.library, view.on_host


def describe(value: object) -> Spec | None:
    """None for anything but an array that NCCL could carry."""
    try:
        return Spec(*facts_of(View(value)))
    except (TypeError, Unreadable):
        return None


def read_spec(sent: Any) -> Spec | None:
    """Checks what a peer sent. It raises TypeError or ValueError."""
    if sent is None:
        return None
    dtype, shape, library, on_host = sent
    sound = (
        item_size(dtype)
        and type(shape) is list
        and len(shape) <= _MOST_DIMENSIONS
        and all(type(length) is int and 0 <= length < _MOST_BYTES for length in shape)
        and math.prod(shape) * item_size(dtype) < _MOST_BYTES
        and library in _LIBRARIES
        and type(on_host) is bool
    )
    if not sound:
        raise ValueError("it describes an array that cannot exist")
    return Spec(dtype, tuple(shape), library, on_host)

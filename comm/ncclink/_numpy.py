"""What the core asks about NumPy arrays, which the host library takes."""

from typing import Any

import numpy

from ._ndarrays import BufferKind


class _Arrays(BufferKind):
    contiguous_cure = "numpy.ascontiguousarray({})"

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        return numpy.empty(shape, x.dtype)


def array_kind(x: object) -> BufferKind | None:
    if isinstance(x, numpy.ma.MaskedArray):
        raise TypeError("an array has a mask, which NCCL would ignore; pass its .data or .filled()")
    return _Arrays() if isinstance(x, numpy.ndarray) else None

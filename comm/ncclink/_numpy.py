"""What the core asks about NumPy arrays, which the host library takes."""

import importlib
from typing import Any

import numpy

from ._arrays._ndarrays import BufferKind
from ._base._adapters import ArrayHooks


class _Arrays(BufferKind):
    library = "numpy"
    contiguous_cure = "numpy.ascontiguousarray({})"

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        return numpy.empty(shape, x.dtype)


def array_kind(x: object) -> BufferKind | None:
    if isinstance(x, numpy.ma.MaskedArray):
        raise TypeError("an array has a mask, which NCCL would ignore; pass its .data or .filled()")
    return _Arrays() if isinstance(x, numpy.ndarray) else None


def dtype_named(name: str) -> Any:
    if name.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")  # it teaches NumPy these names
    return numpy.dtype(name)


def allocate(shape: tuple[int, ...], dtype: str, _device: int | None) -> Any:
    return numpy.empty(shape, dtype_named(dtype))


HOOKS = ArrayHooks(array_kind=array_kind, dtype_named=dtype_named, allocate=allocate)

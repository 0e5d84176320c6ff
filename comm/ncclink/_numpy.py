"""What the core asks about NumPy arrays, which the host library takes and plain data may hold."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy

from ._arrays._ndarrays import BufferKind
from ._base._adapters import NumpyHooks, NumpyValue

_OF_ML_DTYPES = ("bfloat", "float8")  # how the names of its types begin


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
    if name.startswith(_OF_ML_DTYPES):
        importlib.import_module("ml_dtypes")  # it teaches NumPy these names
    return numpy.dtype(name)


def allocate(shape: tuple[int, ...], dtype: str, _device: int | None) -> Any:
    return numpy.empty(shape, dtype_named(dtype))


def numpy_value(x: Any) -> NumpyValue | None:
    """Subclasses, objects and records have more to them than a type's name and the bytes."""
    is_scalar = isinstance(x, numpy.generic)
    if not (is_scalar or type(x) is numpy.ndarray) or x.dtype.hasobject or x.dtype.names:
        return None
    dtype = numpy.asarray(x).dtype
    is_own = dtype.type.__module__ == "numpy"
    if not (dtype.itemsize if is_own else dtype.name.startswith(_OF_ML_DTYPES)):
        return None
    is_number = is_scalar and (dtype.kind in "biufc" or not is_own)
    return NumpyValue(
        dtype.str if is_own else dtype.name, None if is_scalar else x.shape, is_number
    )


def rebuild(dtype: str, shape: Sequence[int] | None, data: bytes) -> Any:
    """`frombuffer` refuses types that hold objects, and allocates nothing that `shape` asks for."""
    flat = numpy.frombuffer(data, dtype_named(dtype))
    return flat.reshape(())[()] if shape is None else flat.reshape(shape).copy()


HOOKS = NumpyHooks(
    array_kind=array_kind,
    numpy_value=numpy_value,
    dtype_named=dtype_named,
    allocate=allocate,
    rebuild=rebuild,
)

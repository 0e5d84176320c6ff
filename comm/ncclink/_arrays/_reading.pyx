"""Reads any array, and refuses whatever NCCL would misread."""

from .._bindings._nccl cimport nccl
from ._kind cimport ANY_DEVICE, CONJUGATE, HOST, NEGATIVE, NO_MEMORY, SOUND, STRIDED

import weakref

from .._base import _adapters
from .._base._arguments import show
from ._dlpack import CapsuleKind
from ._kind import Unreadable
from ._ndarrays import InterfaceKind

cdef object kinds = weakref.WeakKeyDictionary()
cdef ArrayKind interface_kind = InterfaceKind()
cdef ArrayKind capsule_kind = CapsuleKind()
# The two types seen last, since a program often mixes two libraries.
cdef object latest_type, earlier_type
cdef ArrayKind latest_kind, earlier_kind


class NotAnArrayError(TypeError):
    """An argument is no array of any kind."""


cdef ArrayKind find_kind(str caller, str name, x):
    global latest_type, latest_kind, earlier_type, earlier_kind
    cls = type(x)
    cdef ArrayKind kind = kinds.get(cls)
    if kind is None:
        kind = _adapters.hooks_for(x).array_kind(x)
        if kind is None:
            # Not remembered: these protocols can belong to the instance rather than its class.
            if hasattr(cls, "__cuda_array_interface__") or hasattr(x, "__cuda_array_interface__"):
                return interface_kind
            if hasattr(x, "__dlpack__"):
                return capsule_kind
            raise NotAnArrayError(
                f"{caller}: {name} must be an array, not {show(x)}; pass a torch tensor, a CuPy "
                "array, or anything with DLPack or the CUDA array interface"
            )
        kinds[cls] = kind
    earlier_type, earlier_kind, latest_type, latest_kind = latest_type, latest_kind, cls, kind
    return kind


cdef ArrayKind kind_of(str caller, str name, x):
    if type(x) is latest_type:
        return latest_kind
    return earlier_kind if type(x) is earlier_type else find_kind(caller, name, x)


cdef ArrayKind read_array(str caller, str name, x, Use use, int device, Array* array):
    cdef ArrayKind kind = kind_of(caller, name, x)
    try:
        kind.read(x, array)
    except Unreadable as problem:
        raise ValueError(f"{caller}: {name} {problem}") from problem.__cause__
    array.is_written = use >= OUTPUT
    if array.dtype == NULL:
        raise TypeError(
            f"{caller}: {name} has the type {kind.type_name(x)}, which NCCL cannot carry; convert "
            "it to a numeric type in native byte order, or view it as uint8"
        )
    if array.device != device and not may_be_used_on(array.device, device):
        raise ValueError(f"{caller}: {name} {describe_misplacement(array.device, device)}")
    if use == SHAPE_ONLY:
        return kind
    if array.size and array.data == NULL:
        array.flaw = NO_MEMORY
    if array.flaw != SOUND:
        raise ValueError(f"{caller}: {name} {describe_flaw(name, x, kind, use, array)}")
    if <size_t>array.data & (alignment_of(array) - 1) and array.device != HOST:
        raise ValueError(
            f"{caller}: {name} is at {<size_t>array.data:#x}, which is not aligned for "
            f"{array.dtype.name.decode()}; pass a copy"
        )
    if use >= OUTPUT:
        if array.read_only:
            raise ValueError(
                f"{caller}: {name} is read-only, but the result goes there; pass a writable array"
                + (", as out= if need be" if name == "x" else "")
            )
        if use == OUTPUT and kind.needs_grad(x):
            raise ValueError(
                f"{caller}: {name} requires grad, and autograd would not see it being overwritten; "
                f"use ncclink.ops for gradients, or pass {name}.detach() or use torch.no_grad()"
            )
    return kind


cdef inline size_t alignment_of(Array* array) noexcept:
    cdef size_t parts = array.dtype.parts
    return array.dtype.itemsize if parts == 1 else array.dtype.itemsize // parts


cdef inline bint may_be_used_on(int home, int device) noexcept:
    return nccl.is_host if home == HOST else home == ANY_DEVICE


cdef str describe_misplacement(int home, int device):
    if home == HOST:
        return (
            f"is in host memory, which NCCL cannot use; move it to device {device}, or use the "
            "host library (`ncclink host COMMAND`)"
        )
    return f"is on device {home}, but the communicator is on device {device}; move it there"


cdef str describe_flaw(str name, x, ArrayKind kind, Use use, Array* array):
    copy_back = " and copy the result back" if use >= OUTPUT else ""
    if array.flaw == STRIDED:
        return (
            f"is not contiguous (shape {kind.shape(x)}, strides {kind.strides(x)}); pass "
            f"{kind.contiguous_cure.format(name)}{copy_back}"
        )
    if array.flaw == CONJUGATE:
        return f"is a lazily conjugated view; pass {name}.resolve_conj(){copy_back}"
    if array.flaw == NEGATIVE:
        return f"is a lazily negated view (a negative view); pass {name}.resolve_neg(){copy_back}"
    return (
        f"({type(x).__name__} of shape {kind.shape(x)}) has a null pointer: it holds no memory of "
        f"its own; for a DTensor pass {name}.to_local(), and otherwise an array with storage"
    )

"""`empty`: memory from NCCL's allocator, which other libraries take through DLPack."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport getpid

from .._bindings._call cimport DType
from ._dlpack_abi cimport DL_CPU, DL_CUDA, DLManagedTensor, DLManagedTensorVersioned, DLTensor
from ._dtypes cimport from_name

import math
from collections.abc import Iterable
from typing import Any

from .._base._arguments import integer, show
from .._base._waiting import Deadline, run_on_helper
from .._bindings import _cuda, _nccl, _newer
from .._bindings._devices import choose_device, make_current


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    bint is_valid "PyCapsule_IsValid"(PyObject*, const char*)
    void* pointer_in "PyCapsule_GetPointer"(PyObject*, const char*)
    object new_capsule "PyCapsule_New"(void*, const char*, void (*)(PyObject*) noexcept)

cdef enum:
    MOST_DIMENSIONS = 32


# By device. ncclMemFree does not wait for work that still uses the memory, and a finalizer cannot:
# it must not block on a peer, and may run during a graph capture, which the wait would invalidate.
cdef dict dropped = {}


cdef int free_dropped(gpu) except -1:
    pointers = dropped.pop(gpu, ())
    if pointers:
        gpu.synchronize()
    for pointer in pointers:
        _newer.free(pointer)
    return 0


@cython.final
cdef class Allocation:
    """An array that has memory and DLPack, and nothing else."""

    cdef object __weakref__
    cdef DLTensor tensor
    cdef int64_t lengths[MOST_DIMENSIONS]
    cdef int64_t steps[MOST_DIMENSIONS]
    cdef int process
    cdef object gpu
    cdef readonly tuple shape
    cdef readonly str dtype

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("use ncclink.empty")

    def __del__(self) -> None:
        pointer, self.tensor.data = <size_t>self.tensor.data, NULL
        if not pointer or self.process != getpid() or _newer is None:
            return
        if self.gpu is None:
            _newer.free(pointer)
        else:
            dropped.setdefault(self.gpu, []).append(pointer)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.device_type, self.tensor.device_id

    def __dlpack__(
        self, *, stream: object = None, max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None, copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an ncclink array is only given where it is, and never as a copy")
        cdef DLManagedTensorVersioned* versioned
        cdef DLManagedTensor* older
        if max_version is not None and max_version[0] >= 1:
            versioned = <DLManagedTensorVersioned*>allocate_export(self)
            versioned.major, versioned.tensor = 1, self.tensor
            versioned.manager, versioned.deleter = <void*>self, delete_versioned
            return new_capsule(versioned, b"dltensor_versioned", drop_unused)
        older = <DLManagedTensor*>allocate_export(self)
        older.tensor, older.manager, older.deleter = self.tensor, <void*>self, delete_older
        return new_capsule(older, b"dltensor", drop_unused)

    def __repr__(self) -> str:
        return f"<ncclink array of {self.dtype}, shape {self.shape}>"


cdef void* allocate_export(Allocation owner) except NULL:
    cdef void* export = calloc(1, sizeof(DLManagedTensorVersioned))
    if export == NULL:
        raise MemoryError
    Py_INCREF(owner)
    return export


cdef void end_export(void* export, void* owner) noexcept nogil:
    """Any thread may call a deleter, even after Python has ended."""
    if Py_IsInitialized():
        release_owner(owner)
    free(export)


cdef void release_owner(void* owner) noexcept with gil:
    Py_DECREF(<object>owner)


cdef void delete_versioned(DLManagedTensorVersioned* export) noexcept nogil:
    end_export(export, export.manager)


cdef void delete_older(DLManagedTensor* export) noexcept nogil:
    end_export(export, export.manager)


cdef void drop_unused(PyObject* capsule) noexcept:
    """A consumer renames the capsule, and then calls the deleter itself."""
    if is_valid(capsule, b"dltensor_versioned"):
        delete_versioned(<DLManagedTensorVersioned*>pointer_in(capsule, b"dltensor_versioned"))
    elif is_valid(capsule, b"dltensor"):
        delete_older(<DLManagedTensor*>pointer_in(capsule, b"dltensor"))


cdef const DType* read_dtype(dtype) except NULL:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    cdef const DType* found = from_name("bool" if name == "bool_" else name)
    if found == NULL:
        raise TypeError(f"empty: dtype={dtype!r} is unknown; pass a name such as 'float32'")
    return found


def empty(
    shape: int | Iterable[int], dtype: object = "float32", *, device: object = None
) -> Allocation:
    """Allocates with `ncclMemAlloc`, for `torch.from_dlpack` or `cupy.from_dlpack` to wrap.

    `dtype` is a name, or a torch or NumPy type. Once dropped, GPU memory is freed by the next
    `empty` on its device, such as `empty(0)`. That waits for the GPU, so keep it out of a capture.
    """
    if not hasattr(shape, "__iter__"):
        shape = (shape,)
    lengths = tuple([integer("empty", "shape", length, 0, 1 << 48) for length in shape])
    cdef const DType* element = read_dtype(dtype)
    size = math.prod(lengths) * element.itemsize
    if len(lengths) > MOST_DIMENSIONS or size >= 1 << 48:
        raise ValueError(f"empty: shape={show(str(lengths))} is too large")
    _newer.require("empty", "ncclMemAlloc")
    index = choose_device("empty", device)

    cdef Allocation array = Allocation.__new__(Allocation)
    array.shape, array.dtype, array.process = lengths, element.name.decode(), getpid()
    array.gpu = None if _nccl.is_host() else _cuda.open_device(index)
    array.tensor.device_type = DL_CPU if _nccl.is_host() else DL_CUDA
    array.tensor.device_id = 0 if _nccl.is_host() else index
    array.tensor.ndim, array.tensor.lanes = len(lengths), element.lanes
    array.tensor.code, array.tensor.bits = element.code, 8 * element.itemsize // element.lanes
    array.tensor.shape, array.tensor.strides = array.lengths, array.steps
    for axis, length in enumerate(lengths):
        array.lengths[axis], array.steps[axis] = length, math.prod(lengths[axis + 1 :]) % (1 << 62)

    def allocate(_abandoned):
        make_current(index)  # on a helper, so that the caller's device stays as it is
        free_dropped(array.gpu)
        array.tensor.data = <char*><size_t>_newer.allocate("empty", size)

    run_on_helper(allocate, Deadline("empty", None), "the device's work to end")
    return array

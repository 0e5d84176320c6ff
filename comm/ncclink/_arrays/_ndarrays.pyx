"""Arrays that describe themselves as NumPy's do: NumPy, CuPy and the CUDA array interface."""

from cpython.buffer cimport (
    PyBUF_STRIDES,
    PyBuffer_IsContiguous,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from .._bindings._call cimport DType, pack_shape
from .._bindings._cuda cimport PER_THREAD_STREAM
from ._dtypes cimport from_name
from ._kind cimport (
    ANY_DEVICE,
    CANNOT_TELL,
    COMPLETE,
    FOREIGN,
    GUARDED,
    HOST,
    ON_STREAM,
    SOUND,
    STRIDED,
    TO_HOLD,
    Array,
    ArrayKind,
    pack_tuple,
)

import math
import types
from typing import Any

from .._bindings import _cuda
from ._kind import Unreadable


cdef extern from *:
    """
    /* `x` must be of the descriptor's class: this skips the test for that. */
    static inline PyObject *read_descriptor(PyObject *descriptor, PyObject *x) {
        PyGetSetDef *getter = ((PyGetSetDescrObject *)descriptor)->d_getset;
        return getter->get(x, getter->closure);
    }
    """
    object read_descriptor(object getter, object x)

cdef dict FAMILY_NAMES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
cdef object ONE = 1


cdef class NumpyTyped(ArrayKind):
    cdef object last_dtype
    cdef const DType* last_found
    cdef dict known

    def __cinit__(self) -> None:
        self.known = {}

    cdef const DType* find_dtype(self, dtype) except? NULL:
        if dtype is not self.last_dtype:
            if dtype not in self.known:
                self.known[dtype] = <size_t>from_name(dtype.name) if dtype.isnative else 0
            self.last_found = <DType*><size_t>self.known[dtype]
            self.last_dtype = dtype
        return self.last_found


cdef class BufferKind(NumpyTyped):
    """NumPy. Its buffer, unlike its DLPack export, also serves bfloat16 and float8."""

    cdef int read(self, x, Array* array) except -1:
        cdef Py_buffer view
        array.dtype = self.find_dtype(x.dtype)
        if array.dtype == NULL:
            return 0
        PyObject_GetBuffer(x, &view, PyBUF_STRIDES)
        array.data = <char*>view.buf
        array.size = view.len // array.dtype.itemsize
        array.shape = pack_shape(<int64_t*>view.shape, view.ndim)
        array.device = HOST
        array.flaw = SOUND if PyBuffer_IsContiguous(&view, c"C") else STRIDED
        array.read_only = view.readonly
        PyBuffer_Release(&view)
        return 0


cdef class AttributeKind(NumpyTyped):
    """CuPy, whose attributes are far faster than its DLPack export."""

    cdef object data, size, axes, lengths, dtype, c_contiguous, pointer, device_id, memory
    cdef object cuda, pooled_type
    cdef set own_types
    cdef dict cuda_names
    cdef object current  # the latest current stream, whose address never changes
    cdef size_t current_pointer
    # Of the latest call on its pool's memory: the stream, and the arena that belongs to it.
    cdef size_t latest_stream, chunk_offset
    cdef object latest_arena, arena

    def __init__(self, array_type: type, cuda: types.ModuleType) -> None:
        """`cuda` is the module with `MemoryPointer`, `get_current_stream` and `runtime`."""
        self.cuda, self.cuda_names = cuda, vars(cuda)
        self.data = descriptor(array_type.data)
        self.size = descriptor(array_type.size)
        self.axes, self.lengths = descriptor(array_type.ndim), descriptor(array_type.shape)
        self.dtype = descriptor(array_type.dtype)
        self.c_contiguous = descriptor(array_type._c_contiguous)
        self.pointer = descriptor(cuda.MemoryPointer.ptr)
        self.device_id = descriptor(cuda.MemoryPointer.device_id)
        self.memory = descriptor(cuda.MemoryPointer.mem)
        self.pooled_type = cuda.memory.PooledMemory
        self.own_types = {self.pooled_type, cuda.Memory, cuda.MemoryAsync, cuda.ManagedMemory}

    cdef int read(self, x, Array* array) except -1:
        memory = read_descriptor(self.data, x)
        if memory is None:
            raise Unreadable("was never initialised; pass an array with memory")
        array.data = <char*><size_t>read_descriptor(self.pointer, memory)
        array.device = read_descriptor(self.device_id, memory)
        array.size = read_descriptor(self.size, x)
        cdef bint is_flat = read_descriptor(self.axes, x) is ONE  # which spares CuPy making a tuple
        array.shape = 0 if is_flat else pack_tuple(read_descriptor(self.lengths, x))
        array.dtype = self.find_dtype(read_descriptor(self.dtype, x))
        array.flaw = SOUND if read_descriptor(self.c_contiguous, x) is True else STRIDED
        array.read_only = False
        return 0

    cdef int own_stream(self, x, Array* array, size_t* stream) except -1:
        try:
            current = self.cuda_names["get_current_stream"](array.device)
        except self.cuda.runtime.CUDARuntimeError:  # CuPy needs a GPU to answer
            return CANNOT_TELL
        stream[0] = self.current_pointer if current is self.current else current.ptr
        self.current_pointer, self.current = stream[0], current
        return ON_STREAM

    cdef inline object memory_of(self, x):
        return read_descriptor(self.memory, read_descriptor(self.data, x))

    cdef bint is_foreign(self, x) except -1:
        return type(self.memory_of(x)) not in self.own_types

    cdef int guard(self, x, Array* array, size_t stream) except -1:
        """CuPy has no `record_stream`, so its pool can only be trusted with one stream's memory."""
        memory = self.memory_of(x)
        if type(memory) is not self.pooled_type:
            return TO_HOLD if type(memory) in self.own_types else FOREIGN
        if self.arena is None:
            self.chunk_offset, self.arena = self.find_chunk(memory)
        if not self.chunk_offset:
            return TO_HOLD
        chunk = <object>(<PyObject**>(<char*><PyObject*>memory + self.chunk_offset))[0]
        arena = self if chunk is None else read_descriptor(self.arena, chunk)  # None once freed
        if stream != self.latest_stream or arena is not self.latest_arena:
            if stream == PER_THREAD_STREAM or arena is not self.arena_for(memory, stream):
                return TO_HOLD
            self.latest_stream, self.latest_arena = stream, arena
        return GUARDED

    def find_chunk(self, memory: Any) -> tuple[int, Any]:
        """Where a `PooledMemory` keeps its chunk, or 0, and the attribute with a chunk's arena."""
        raise NotImplementedError

    def arena_for(self, memory: Any, stream: int) -> object:
        """The part of `memory`'s pool that serves `stream`, or else a new object."""
        raise NotImplementedError

    def stream_object(self, device: int) -> object:
        return self.cuda.get_current_stream(device)


cdef object descriptor(attribute):
    """Looked up once: finding an attribute costs more than reading it."""
    if type(attribute) is not types.GetSetDescriptorType:
        raise TypeError(f"{attribute!r} is not an attribute of a compiled class")
    return attribute


cdef class InterfaceKind(ArrayKind):
    """Anything with `__cuda_array_interface__`."""

    cdef int read(self, x, Array* array) except -1:
        try:
            interface = x.__cuda_array_interface__
            pointer, array.read_only = interface["data"]
            array.data = <char*><size_t>(pointer or 0)
            array.size = math.prod(interface["shape"])
            array.shape = pack_tuple(tuple(interface["shape"]))
            array.dtype = from_name(name_of(interface["typestr"]))
            sound = array.dtype == NULL or is_contiguous(interface, array.dtype.itemsize)
        except Exception as error:
            raise Unreadable(
                f"has a broken __cuda_array_interface__ ({error!r}); pass a plain CUDA array"
            ) from error
        if interface.get("mask") is not None:
            raise Unreadable("has a mask, which NCCL would ignore; pass the data alone")
        array.flaw = SOUND if sound or not array.size else STRIDED
        device = _cuda.locate_pointer(<size_t>array.data) if array.data != NULL else None
        array.device = ANY_DEVICE if device is None else device
        return 0

    cdef int own_stream(self, x, Array* array, size_t* stream) except -1:
        cdef int found = ArrayKind.own_stream(self, x, array, stream)
        # From version 3, None means that the values are ready. It does not say who reads a result.
        if not found and not array.is_written and "stream" in x.__cuda_array_interface__:
            return COMPLETE
        return found

    def current_stream(self, x: Any, device: int) -> int | None:
        return x.__cuda_array_interface__.get("stream")

    def shape(self, x: Any) -> tuple[int, ...]:
        return tuple(x.__cuda_array_interface__["shape"])

    def strides(self, x: Any) -> Any:
        return x.__cuda_array_interface__.get("strides")

    def type_name(self, x: Any) -> str:
        return x.__cuda_array_interface__["typestr"]


cdef str name_of(str typestr):
    if typestr[1:] == "b1":
        return "bool"
    if typestr[0] == ">" or typestr[1] not in FAMILY_NAMES:
        return typestr
    return f"{FAMILY_NAMES[typestr[1]]}{8 * int(typestr[2:])}"


cdef bint is_contiguous(interface, itemsize) except -1:
    strides = interface.get("strides")
    if strides is None:
        return True
    expected = itemsize
    for length, stride in reversed(list(zip(interface["shape"], strides, strict=True))):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True

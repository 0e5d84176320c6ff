"""Arrays read through DLPack: its C exchange API, which torch has, and its capsules."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t, uint64_t

from .._bindings._call cimport COMPLEX, DType, pack_shape
from .._bindings._cuda cimport LEGACY_STREAM
from ._dlpack_abi cimport (
    DL_CPU,
    DL_CUDA,
    DL_CUDA_HOST,
    DL_CUDA_MANAGED,
    DL_IS_COPIED,
    DL_READ_ONLY,
    DLManagedTensorVersioned,
    DLTensor,
)
from ._dtypes cimport from_dlpack
from ._kind cimport (
    COMPLETE,
    CONJUGATE,
    FOREIGN,
    GUARDED,
    HOST,
    NEGATIVE,
    NO_MEMORY,
    ON_STREAM,
    SOUND,
    STRIDED,
    TO_HOLD,
    Array,
    ArrayKind,
    Resizable,
)

from collections.abc import Callable, Container
from typing import Any

from ._kind import Unreadable


cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

ctypedef c_bool (*Predicate)(void*) noexcept

cdef struct ExchangeApi:
    uint32_t major
    uint32_t minor
    ExchangeApi* previous
    void* unused[3]
    int (*describe)(PyObject*, DLTensor*) except -1
    int (*current_stream)(int32_t, int32_t, size_t*) except -1

ctypedef int (*Get32)(void*, int32_t*) noexcept
ctypedef int (*Get64)(void*, int64_t*) noexcept

cdef struct StableGetters:  # torch's, in the order of `Shortcuts.getters`
    Get32 layout, device_type, device_index, dtype
    Get64 numel, dim
    int (*sizes)(void*, int64_t**) noexcept
    int (*is_contiguous)(void*, c_bool*) noexcept
    int (*data)(void*, char**) noexcept

cdef struct TorchStream:  # `c10::Stream`
    int8_t device_type, device_index
    int64_t id

cdef enum:  # fixed by torch's stable interface
    TORCH_STRIDED = 0
    TORCH_CPU = 0
    TORCH_CUDA = 1
    TORCH_TYPES = 64

cdef size_t KEPT_SHAPES = 251
# A view of no memory has its offset for an address. No offset is this large, and real memory
# seldom lies below it, so the test that tells them apart is seldom paid for.
cdef size_t LARGEST_OFFSET = (<size_t>1) << 40


cdef inline int convert(DLTensor* tensor, Array* array) except -1:
    if tensor.device_type == DL_CUDA or tensor.device_type == DL_CUDA_MANAGED:
        array.device = tensor.device_id
    elif tensor.device_type == DL_CPU or tensor.device_type == DL_CUDA_HOST:
        array.device = HOST
    else:
        raise Unreadable(f"is on a device of DLPack type {tensor.device_type}; pass a CUDA array")
    cdef int64_t size = 1
    cdef int axis
    cdef bint strided = False
    for axis in range(tensor.ndim - 1, -1, -1):
        if tensor.shape[axis] != 1 and tensor.strides != NULL and tensor.strides[axis] != size:
            strided = True
        size *= tensor.shape[axis]
    array.data = tensor.data + tensor.byte_offset if tensor.data != NULL else NULL
    array.size, array.shape = size, pack_shape(tensor.shape, tensor.ndim)
    array.dtype = from_dlpack(tensor.code, tensor.bits, tensor.lanes)
    array.flaw = STRIDED if strided and size else SOUND
    array.read_only = False
    return 0


cdef class TensorKind(ArrayKind):
    """Tensors with the exchange API and torch's lazy flags, of which DLPack says nothing."""

    cdef ExchangeApi* api
    cdef object is_grad_enabled
    cdef object latest_stream, latest_recordable
    cdef int latest_device
    cdef list shapes
    cdef object storage_of, record_stream  # a look-up on each tensor would cost a tenth of a call
    # Optional shortcuts past torch's Python layer, where `is_neg` alone costs a third of a call.
    cdef size_t member_offset
    cdef object ordinary_type  # no subclass, which could answer the getters in Python
    cdef StableGetters get
    cdef const DType* types[TORCH_TYPES]  # by torch's code, as far as we have seen them
    cdef Predicate is_neg, is_conj, requires_grad
    cdef void** (*version_counter)(void*) noexcept
    cdef void (*bump_version)(void*) noexcept
    cdef TorchStream current  # as `own_stream` last found it; an id always has the same address
    cdef size_t current_pointer
    cdef TorchStream (*current_torch_stream)(int8_t) noexcept
    cdef void (*record_torch_stream)(void*, TorchStream) noexcept
    cdef size_t storage_offset, resizable_offset
    cdef object kept_streams

    def __init__(
        self, tensor_type: type, is_grad_enabled: Callable[[], bool], shortcuts: object,
        kept_streams: Container[int],
    ) -> None:
        """`kept_streams` has the addresses of other libraries' streams that are never destroyed."""
        self.kept_streams, self.current.device_index = kept_streams, -1
        self.api = <ExchangeApi*>PyCapsule_GetPointer(
            tensor_type.__dlpack_c_exchange_api__, b"dlpack_exchange_api"
        )
        while self.api != NULL and self.api.major != 1:
            self.api = self.api.previous
        if self.api == NULL or self.api.describe == NULL:
            raise TypeError(f"{tensor_type} offers no version 1 of DLPack's exchange API")
        self.is_grad_enabled, self.shapes = is_grad_enabled, [()] * KEPT_SHAPES
        self.storage_of, self.record_stream = tensor_type.untyped_storage, tensor_type.record_stream
        if shortcuts is not None:
            self.member_offset, self.ordinary_type = shortcuts.member_offset, tensor_type
            for index, address in enumerate(shortcuts.getters):
                (<size_t*>&self.get)[index] = address
            self.is_neg = <Predicate><size_t>shortcuts.is_neg
            self.is_conj = <Predicate><size_t>shortcuts.is_conj
            self.requires_grad = <Predicate><size_t>shortcuts.requires_grad
            self.version_counter = <void** (*)(void*) noexcept><size_t>shortcuts.version_counter
            self.bump_version = <void (*)(void*) noexcept><size_t>shortcuts.bump_version
            self.current_torch_stream = (
                <TorchStream (*)(int8_t) noexcept><size_t>shortcuts.current_torch_stream
            )
            self.record_torch_stream = (
                <void (*)(void*, TorchStream) noexcept><size_t>shortcuts.record_stream
            )
            self.storage_offset, self.resizable_offset = shortcuts.resizable_flag

    cdef inline void** member(self, x) noexcept:
        """The `at::Tensor` inside the object: one pointer, to its `TensorImpl`."""
        return <void**>(<char*><PyObject*>x + self.member_offset)

    cdef inline bint read_ordinary(self, void* tensor, Array* array) noexcept:
        """A contiguous tensor of a type seen before, in a third of the exchange API's time."""
        cdef StableGetters* get = &self.get
        cdef int32_t layout, device_type, index, code
        cdef int64_t size, axes
        cdef int64_t* lengths = NULL
        cdef c_bool is_contiguous = False
        if (
            get.device_type(tensor, &device_type) or not TORCH_CPU <= device_type <= TORCH_CUDA
            or get.layout(tensor, &layout) or layout != TORCH_STRIDED
            or get.dtype(tensor, &code) or not 0 <= code < TORCH_TYPES or self.types[code] == NULL
            or get.is_contiguous(tensor, &is_contiguous) or not is_contiguous
            or get.numel(tensor, &size) or get.device_index(tensor, &index)
            or get.data(tensor, &array.data) or get.dim(tensor, &axes)
            or axes > 1 and get.sizes(tensor, &lengths)
        ):
            return False
        array.shape = pack_shape(lengths, axes) if axes > 1 else 0
        array.size, array.dtype = size, self.types[code]
        array.device = index if device_type == TORCH_CUDA else HOST
        array.flaw, array.read_only = SOUND, False
        return True

    cdef int read_any(self, x, Array* array) except -1:
        cdef DLTensor tensor
        cdef int32_t code = -1
        try:
            self.api.describe(<PyObject*>x, &tensor)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise Unreadable(f"has no plain memory ({reason}); pass a dense CUDA tensor") from None
        convert(&tensor, array)
        if self.member_offset:
            if self.get.dtype(self.member(x), &code) == 0 and 0 <= code < TORCH_TYPES:
                self.types[code] = array.dtype
        return 0

    cdef int read(self, x, Array* array) except -1:
        if not (type(x) is self.ordinary_type and self.read_ordinary(self.member(x), array)):
            self.read_any(x, array)
        if array.dtype == NULL:
            return 0
        if <size_t>array.data < LARGEST_OFFSET and array.size:
            if <size_t>array.data == x.storage_offset() * array.dtype.itemsize:
                array.flaw = NO_MEMORY
                return 0
        if self.is_neg(self.member(x)) if self.member_offset else x.is_neg() is True:
            array.flaw = NEGATIVE
        elif array.dtype.family == COMPLEX:
            if self.is_conj(self.member(x)) if self.member_offset else x.is_conj() is True:
                array.flaw = CONJUGATE
        return 0

    cdef int needs_grad(self, x) except -1:
        if self.requires_grad(self.member(x)[0]) if self.member_offset else x.requires_grad is True:
            return self.is_grad_enabled() is True
        return 0

    cdef int own_stream(self, x, Array* array, size_t* stream) except -1:
        cdef TorchStream current
        if self.current_torch_stream == NULL:
            self.api.current_stream(DL_CUDA, array.device, stream)
            return ON_STREAM
        current = self.current_torch_stream(array.device)
        if current.id != self.current.id or current.device_index != self.current.device_index:
            self.api.current_stream(DL_CUDA, array.device, &self.current_pointer)
            self.current = current
        stream[0] = self.current_pointer
        return ON_STREAM

    cdef bint is_foreign(self, x) except -1:
        """torch can only resize memory that it has allocated itself."""
        if not self.resizable_offset:
            return self.storage_of(x).resizable() is not True
        cdef char* storage = (<char**>(<char*>self.member(x)[0] + self.storage_offset))[0]
        return storage == NULL or not storage[self.resizable_offset]

    cdef int guard(self, x, Array* array, size_t stream) except -1:
        """`record_stream` does nothing for a tensor that was allocated on that stream."""
        if TensorKind.is_foreign(self, x):
            return FOREIGN
        if self.record_torch_stream == NULL or not self.resizable_offset:
            return TO_HOLD * self.must_hold(x, array, self.stream_object(array.device), stream)
        # The id of another library's stream is its address. See `recordable` for the danger.
        if stream and <size_t>self.current.id == stream and stream not in self.kept_streams:
            return TO_HOLD
        self.record_torch_stream(self.member(x), self.current)
        return GUARDED

    cdef int must_hold(self, x, Array* array, stream, size_t pointer) except -1:
        # Even if `stream` is current now, the tensor may have been allocated on another.
        recordable = self.latest_recordable
        if stream is not self.latest_stream or array.device != self.latest_device:
            recordable = self.recordable(stream, pointer, array.device)
            if recordable is None:
                return 1
            self.latest_stream, self.latest_device = stream, array.device
            self.latest_recordable = recordable
        if self.is_foreign(x):
            return 1
        self.record_stream(x, recordable)
        return 0

    cdef object keeper(self, x, bint is_put_off):
        storage = x.untyped_storage()  # `x.data = y` takes the memory from the tensor itself
        if not is_put_off:
            return storage
        cdef Resizable resizable = Resizable.__new__(Resizable)
        resizable.storage = storage
        return resizable

    cdef int note_written(self, x) except -1:
        if self.bump_version == NULL:
            self.note_overwritten([x])
        elif self.version_counter(self.member(x))[0] != NULL:  # an inference tensor has none
            self.bump_version(self.member(x))
        return 0

    cdef tuple shape_of(self, x):
        cdef int64_t axes, axis
        cdef int64_t* sizes
        cdef void* tensor = self.member(x)
        if type(x) is not self.ordinary_type or (
            self.get.dim(tensor, &axes) or self.get.sizes(tensor, &sizes)
        ):
            return self.shape(x)
        # A model has few shapes, and a new tuple for each tensor costs as much as reading it.
        cdef size_t place = 0
        for axis in range(axes):
            place = (2 * place + sizes[axis]) % KEPT_SHAPES
        cdef tuple shape = self.shapes[place]
        cdef bint is_same = len(shape) == axes
        for axis in range(axes):
            is_same = is_same and sizes[axis] == <int64_t>shape[axis]
        if not is_same:
            shape = self.shapes[place] = tuple([sizes[axis] for axis in range(axes)])
        return shape

    def recordable(self, stream: object, pointer: int, device: int) -> object:
        """The stream in the form that `record_stream` takes, or None."""
        raise NotImplementedError


cdef class CapsuleKind(ArrayKind):
    """Anything with `__dlpack__`. The capsule is only read: the array keeps its own memory."""

    cdef int read(self, x, Array* array) except -1:
        cdef uint64_t flags = 0
        capsule = self.export(x)
        convert(tensor_in(capsule, &flags), array)
        if flags & DL_IS_COPIED:
            raise Unreadable("can only export a copy of itself; pass an array with plain memory")
        array.read_only = flags & DL_READ_ONLY or has_read_only_buffer(x)
        return 0

    def shape(self, x: Any) -> tuple[int, ...]:
        cdef uint64_t flags
        capsule = self.export(x)
        cdef DLTensor* tensor = tensor_in(capsule, &flags)
        return tuple([tensor.shape[axis] for axis in range(tensor.ndim)])

    def export(self, x: Any) -> object:
        try:
            return self.capsule_of(x)
        except Exception as error:
            raise Unreadable(f"refused DLPack export ({error}); pass a plain array") from error

    def ready_on_default_stream(self, x: Any) -> None:
        self.capsule_of(x, LEGACY_STREAM)

    def capsule_of(self, x: Any, stream: int = -1) -> object:
        """The library makes `stream` wait for the values, and -1 asks for no such wait."""
        is_on_gpu = x.__dlpack_device__()[0] in (DL_CUDA, DL_CUDA_MANAGED)
        options = {"stream": stream} if is_on_gpu else {}
        try:
            return x.__dlpack__(max_version=(1, 0), copy=False, **options)
        except TypeError:
            return x.__dlpack__(**options)


cdef class ImmutableKind(CapsuleKind):
    """Arrays that are never written, although their capsules do not say so, and have no stream."""

    cdef int read(self, x, Array* array) except -1:
        CapsuleKind.read(self, x, array)
        array.read_only = True
        return 0

    cdef int own_stream(self, x, Array* array, size_t* stream) except -1:
        return COMPLETE

    def capsule_of(self, x: Any, stream: int = -1) -> object:
        return x.__dlpack__()  # with no stream named, the library finishes computing it first

    cdef object keeper(self, x, bint is_put_off):
        return self.export(x)  # JAX can delete or donate an array that is merely referred to

    def empty(self, x: Any, shape: tuple[int, ...]) -> Any:
        return None


cdef bint has_read_only_buffer(x) except -1:
    try:
        with memoryview(x) as view:
            return view.readonly
    except (TypeError, ValueError, BufferError):
        return False


cdef DLTensor* tensor_in(capsule, uint64_t* flags) except NULL:
    cdef DLManagedTensorVersioned* managed
    if PyCapsule_IsValid(capsule, b"dltensor"):
        return <DLTensor*>PyCapsule_GetPointer(capsule, b"dltensor")
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        managed = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        if managed.major == 1:
            flags[0] = managed.flags
            return &managed.tensor
    raise Unreadable("gave no DLPack 1 capsule from __dlpack__; pass a plain array")

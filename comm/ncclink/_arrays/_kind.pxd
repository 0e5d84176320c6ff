from libc.stdint cimport int64_t, uint64_t

from .._bindings._call cimport DType, pack_shape

cdef enum:
    HOST = -1
    ANY_DEVICE = -2  # device memory, with no way to tell whose

cdef enum Flaw:
    SOUND, STRIDED, CONJUGATE, NEGATIVE, NO_MEMORY

cdef enum:  # what `own_stream` finds
    CANNOT_TELL, ON_STREAM, COMPLETE

cdef enum:  # what `guard` finds
    GUARDED, TO_HOLD, FOREIGN

cdef struct Array:
    char* data
    size_t size  # in elements
    uint64_t shape  # from `pack_shape`
    const DType* dtype  # NULL for a type that NCCL cannot carry
    int device
    Flaw flaw
    bint read_only
    bint is_written  # by the call at hand

cdef enum:
    MOST_AXES = 64


cdef inline uint64_t pack_tuple(tuple shape) except? 0:
    cdef int64_t lengths[MOST_AXES]
    cdef Py_ssize_t axes = min(len(shape), MOST_AXES)
    for axis in range(axes):
        lengths[axis] = shape[axis]
    return pack_shape(lengths, axes)


cdef class Resizable:
    cdef object storage

cdef class ArrayKind:
    cdef ArrayKind partner_kind

    cdef int read(self, x, Array* array) except -1
    cdef int needs_grad(self, x) except -1
    cdef int own_stream(self, x, Array* array, size_t* stream) except -1
    cdef bint is_foreign(self, x) except -1
    cdef int guard(self, x, Array* array, size_t stream) except -1
    cdef int partner_stream(self, Array* array, size_t* stream) except -1
    cdef int must_hold(self, x, Array* array, stream, size_t pointer) except -1
    cdef object keeper(self, x, bint is_put_off)
    cdef int note_written(self, x) except -1
    cdef tuple shape_of(self, x)

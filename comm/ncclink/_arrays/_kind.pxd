from .._bindings._call cimport DType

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
    const DType* dtype  # NULL for a type that NCCL cannot carry
    int device
    Flaw flaw
    bint read_only
    bint is_written  # by the call at hand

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

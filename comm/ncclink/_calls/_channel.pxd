cimport cython

from .._handle._handle cimport Handle
from ._tuning cimport Tuning


@cython.final
cdef class Channel:
    cdef Handle handle
    cdef str caller
    cdef object deadline, scratch, side_scratch, buffer
    cdef size_t stream, capacity
    cdef double usual_timeout
    cdef public Tuning tuning  # for what `issue` moves, and not for descriptions
    cdef readonly size_t bucket
    cdef readonly bint on_gpu
    cdef public object host_memory  # the caller may keep it for the next channel

    cpdef int copy(self, size_t target, size_t source, size_t size) except -1
    cdef size_t side_stream(self) except 0
    cdef int stage(self, size_t target, size_t source, size_t size) except -1
    cpdef int issue(
        self, int operation, size_t send, size_t recv, size_t count, int root, object owner,
        int nccl_type=*, bint is_tuned=*,
    ) except -1
    cdef int download_to(self, size_t target, size_t size) except -1

cdef enum:
    LEGACY_STREAM = 1  # stream 0 under another name
    PER_THREAD_STREAM = 2

cdef class Device:
    cdef readonly int index
    cdef readonly int compute_major
    cdef void* context
    cdef list spare_events
    cdef list spare_scratch
    cdef list spare_buffers

    cdef void* enter(self) noexcept
    cdef void leave(self, void* previous) noexcept
    cdef void* take_event(self) except NULL
    cdef int return_event(self, void* event) except -1
    cpdef int order(self, size_t first, size_t then) except -1
    cpdef int copy(self, size_t target, size_t source, size_t size, size_t stream) except -1

cdef int record(void* event, size_t stream) except -1
cdef int has_happened(void* event) except -1
cpdef bint is_capturing(size_t stream) except -1
cdef bint default_stream_is_forbidden() noexcept

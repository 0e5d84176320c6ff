from ._cuda cimport Device

cdef class Mark:
    cdef void* event
    cdef size_t stream
    cdef object x, out

cdef class IssuedWork:
    cdef Device gpu
    cdef bint default_stream_used
    cdef readonly bint was_captured
    cdef object marks
    cdef Mark newest
    cdef size_t marked, finished
    cdef dict pinned

    cdef int note(self, size_t stream, x, out) except -1
    cdef int note_from_any_device(self, size_t stream, x, out) except -1
    cdef int mark(self, size_t stream, x, out) except -1
    cdef int reap(self) except -1
    cdef int pin(self, x, out) except -1

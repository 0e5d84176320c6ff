from .._bindings._call cimport Call
from .._handle._handle cimport Handle

cdef class OpenGroup:
    cdef int depth
    cdef list handles
    cdef list entries
    cdef list unmatched
    cdef list pending  # under NCCLINK_CHECK

    cdef int join(self, Handle handle, str caller) except -1
    cdef int add_stream(self, Handle handle, size_t stream) except -1
    cdef int add(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1
    cdef int finish(self, int result) except -1

cdef int open_groups  # in all threads; while it is 0, no call needs to look for its own

cdef OpenGroup current_group()

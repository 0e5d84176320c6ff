from .._bindings._call cimport Call
from .._handle._handle cimport Handle
from ._claims cimport Claims

cdef class OpenGroup:
    cdef int depth
    cdef list openers  # the frames of the generators and coroutines that are inside it
    cdef str caller  # the call that its errors name, if that is not one of its own
    cdef object cluster_size  # that of its collectives, once it has one
    cdef list handles
    cdef list entries
    cdef Py_ssize_t issued  # how many of those NCCL has
    cdef dict unmatched
    cdef Claims claims
    cdef list reductions  # the ops of its premultiplied sums, to destroy at its end
    cdef list pending  # under NCCLINK_CHECK

    cdef int require_one_cluster_size(self, str caller, Call* call) except -1
    cdef int require_own(self, str caller) except -1
    cdef int join(self, Handle handle, str caller) except -1
    cdef int add_issued(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1
    cdef int add(self, Handle handle, str caller, Call* call, x, out, bint hold) except -1
    cdef int issue(self) except -1
    cdef int drop_unissued(self) except -1
    cdef str name_for(self, Handle handle)
    cdef int finish(self, int result) except -1

cdef int open_groups  # in all threads; while it is 0, no call needs to look for its own

cdef OpenGroup current_group()
cpdef size_t expose(Handle handle) except? 0

cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Role:
    cdef int label
    cdef uint64_t details[2]  # as in a `Call`
    cdef uint64_t turns[2]  # the details for the op's own backward, or 0 until it has run
    cdef Role outer

cdef Role current_role()

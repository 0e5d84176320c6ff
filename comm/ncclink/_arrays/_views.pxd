cimport cython

from ._kind cimport Array, ArrayKind


@cython.final
cdef class View:
    cdef Array described
    cdef readonly object array
    cdef readonly ArrayKind kind
    cdef readonly str dtype
    cdef readonly tuple shape
    cdef readonly size_t pointer, size, item_size  # the sizes are in bytes
    cdef readonly int device
    cdef readonly bint on_host, is_plain, has_memory, read_only
    cdef bint is_noted  # whether its library was told already of the write at hand

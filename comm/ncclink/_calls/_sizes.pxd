from .._bindings._call cimport Call

cdef bytes read_sizes(str caller, Call* call, tuple lists, int size, int rank, size_t row_bytes)
cdef int require_rows(Call* call, bint of_output, size_t rows, int size, int rank) except -1
cdef bytes keep_sizes(Call* call, int size)

from .._bindings._call cimport Call
from .._handle._handle cimport Handle

cdef int launch(Handle handle, str caller, Call* call, x, out, bint hold) except -1
cdef int launch_now(Handle handle, str caller, Call* call, x, out, bint hold) except -1
cdef int launch_premultiplied(
    Handle handle, str caller, Call* call, x, out, bint hold, factor
) except -1
cdef int read_rank(str caller, str name, value, int size) except -1
cdef int check_peer(Handle handle, str caller, int peer) except -1
cdef int check_float8_reduction(Handle handle, str caller, Call* call) except -1
cdef int check_stream(Handle handle, str caller, size_t stream) except -1
cdef Call empty_call(size_t stream) noexcept

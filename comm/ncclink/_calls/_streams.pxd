from .._arrays._kind cimport Array, ArrayKind
from .._bindings._call cimport Call
from .._handle._handle cimport Handle

cdef int read_stream(str caller, stream, int device, size_t* pointer) except -1
cdef int learn_stream(Handle handle, size_t pointer, stream) except -1
cdef int choose_stream(
    Handle handle, str caller, Call* call, stream,
    x, ArrayKind source_kind, Array* source, out, ArrayKind target_kind, Array* target,
    bint serves_backend,
) except -1
cdef int keep_in_order(Handle handle, str caller, Call* call, size_t other) except -1
cdef object partner_keeper(Handle handle, Call* call)
cdef int wait_for_allocation(
    Handle handle, size_t stream, out, ArrayKind kind, Array* array
) except -1

cdef inline int follow_partner(Handle handle, Call* call) except -1:
    return handle.gpu.order(call.partner, call.stream) if call.partner else 0

cdef inline int lead_partner(Handle handle, Call* call) except -1:
    return handle.gpu.order(call.stream, call.partner) if call.partner else 0

from .._handle._handle cimport Handle

cdef int read_stream(str caller, stream, int device, size_t* pointer) except -1
cdef int learn_stream(Handle handle, size_t pointer, stream) except -1

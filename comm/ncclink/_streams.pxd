cdef int read_stream(str caller, stream, int device, size_t* pointer) except -1

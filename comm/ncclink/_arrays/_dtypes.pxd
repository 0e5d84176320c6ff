cdef enum Family:
    INTEGER, REAL, COMPLEX, BOOLEAN, OPAQUE

cdef struct DType:
    const char* name
    Family family
    int code  # DLPack's
    size_t itemsize
    int nccl_type
    size_t parts  # NCCL elements in one of ours

cdef const DType* from_dlpack(unsigned code, unsigned bits) noexcept
cdef const DType* from_name(str name) except? NULL

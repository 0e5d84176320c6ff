"""Element types, and how each travels through NCCL."""

from .._bindings._nccl cimport (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    INT8,
    UINT32,
    UINT64,
    UINT8,
)

cdef enum:
    CODES = 32
    SIZES = 17

cdef DType table[CODES][SIZES]  # by DLPack's type code, then by size in bytes
cdef dict places = {}


cdef int add(const char* name, int code, size_t itemsize, Family family, int nccl_type) except -1:
    parts = itemsize if family == OPAQUE else 2 if family == COMPLEX else 1
    table[code][itemsize] = DType(name, family, code, itemsize, nccl_type, parts)
    places[name.decode()] = <size_t>&table[code][itemsize]
    return 0


add(b"int8", 0, 1, INTEGER, INT8)
add(b"int32", 0, 4, INTEGER, INT32)
add(b"int64", 0, 8, INTEGER, INT64)
add(b"uint8", 1, 1, INTEGER, UINT8)
add(b"uint32", 1, 4, INTEGER, UINT32)
add(b"uint64", 1, 8, INTEGER, UINT64)
add(b"float16", 2, 2, REAL, FLOAT16)
add(b"float32", 2, 4, REAL, FLOAT32)
add(b"float64", 2, 8, REAL, FLOAT64)
add(b"bfloat16", 4, 2, REAL, BFLOAT16)
add(b"float8_e4m3fn", 10, 1, REAL, E4M3)
add(b"float8_e5m2", 12, 1, REAL, E5M2)
add(b"complex32", 5, 4, COMPLEX, FLOAT16)
add(b"complex64", 5, 8, COMPLEX, FLOAT32)
add(b"complex128", 5, 16, COMPLEX, FLOAT64)
add(b"bool", 6, 1, BOOLEAN, UINT8)
# NCCL has no arithmetic for these, so they can only be moved, as bytes.
add(b"int16", 0, 2, OPAQUE, UINT8)
add(b"uint16", 1, 2, OPAQUE, UINT8)
add(b"float8_e4m3fnuz", 11, 1, OPAQUE, UINT8)
add(b"float8_e5m2fnuz", 13, 1, OPAQUE, UINT8)
add(b"float8_e8m0fnu", 14, 1, OPAQUE, UINT8)


cdef const DType* from_dlpack(unsigned code, unsigned bits) noexcept:
    if code >= CODES or bits % 8 or bits // 8 >= SIZES or table[code][bits // 8].name == NULL:
        return NULL
    return &table[code][bits // 8]


cdef const DType* from_name(str name) except? NULL:
    return <DType*><size_t>places.get(name, 0)

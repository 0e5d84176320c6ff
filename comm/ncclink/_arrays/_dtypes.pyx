"""Finds an element type in the shared table. Two that are found here compare by address."""

from .._bindings._call cimport DTYPES, dtypes

cdef enum:
    CODES = 32
    SIZES = 17

cdef const DType* by_dlpack[CODES][SIZES]  # by type code, then by size in bytes
cdef dict by_name = {}
cdef int place

for place in range(DTYPES):
    by_dlpack[dtypes[place].code][dtypes[place].itemsize] = &dtypes[place]
    by_name[dtypes[place].name.decode()] = <size_t>&dtypes[place]


cdef const DType* from_dlpack(unsigned code, unsigned bits, unsigned lanes) noexcept:
    if code >= CODES or bits * lanes % 8 or bits * lanes // 8 >= SIZES:
        return NULL
    cdef const DType* found = by_dlpack[code][bits * lanes // 8]
    return found if found != NULL and found.lanes == lanes else NULL


cdef const DType* from_name(str name) except? NULL:
    return <DType*><size_t>by_name.get(name, 0)

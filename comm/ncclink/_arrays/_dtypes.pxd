from .._bindings._call cimport DType

cdef const DType* from_dlpack(unsigned code, unsigned bits, unsigned lanes) noexcept
cdef const DType* from_name(str name) except? NULL

from .._bindings._call cimport Operation
from .._handle._handle cimport Handle

cdef object collective(Handle handle, str caller, Operation operation, x, out, op, root, stream)
cdef int transfer(Handle handle, str caller, Operation operation, x, peer, stream) except -1

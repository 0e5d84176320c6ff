from .._bindings._call cimport Operation
from .._handle._handle cimport Handle

cdef object collective(
    Handle handle, str caller, Operation operation, x, out, op, root, tuple lists, stream,
    bint below_autograd,
)
cdef int transfer(
    Handle handle, str caller, Operation operation, x, peer, stream, bint below_autograd
) except -1

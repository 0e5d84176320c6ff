from .._arrays._kind cimport Array, ArrayKind
from .._bindings._call cimport Call, DType, Operation
from .._handle._handle cimport Handle
from ._tuning cimport Tuning

cdef object collective(
    Handle handle, Tuning tuning, str caller, Operation operation, x, out, op, root, tuple lists,
    stream, bint below_autograd,
)
cdef int transfer(
    Handle handle, str caller, Operation operation, x, peer, stream, bint below_autograd, int tag=*
) except -1
cdef object owner_of(x, ArrayKind kind, Array* array, bint hold)
cdef int read_reduction(Handle handle, str caller, op, const DType* dtype, Call* call) except -1

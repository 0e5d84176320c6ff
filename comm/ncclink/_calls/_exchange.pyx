"""`sendrecv`: a send and a receive that start together, either of which may be left out."""

from .._arrays._kind cimport Array, ArrayKind
from .._arrays._reading cimport INPUT, OUTPUT, kind_of, read_array
from .._bindings._call cimport OP_RECV, OP_SEND, Call
from .._handle._handle cimport Handle
from ._collectives cimport transfer
from ._launch cimport empty_call, read_rank
from ._streams cimport choose_stream, wait_for_allocation

from ._group import group_for, is_inside_group

cdef str CALLER = "sendrecv"


def sendrecv(
    Handle handle not None, x: object, out: object, dst: object, src: object, stream: object
) -> object:
    """Both halves are checked first, because a group starts a send even if its receive raises."""
    cdef Array source, target
    cdef ArrayKind source_kind = None, target_kind = None
    cdef Call call = empty_call(0)
    cdef bint allocates = out is None and src is not None and x is not None
    if dst is not None:
        dst = read_rank(CALLER, "dst", dst, handle.size)
        source_kind = read_array(CALLER, "x", x, INPUT, handle.device, &source)
    if src is not None:
        src = read_rank(CALLER, "src", src, handle.size)
        if allocates:
            kind = kind_of(CALLER, "x", x)
            out = kind.empty(x, kind.shape(x))
        target_kind = read_array(CALLER, "out", out, OUTPUT, handle.device, &target)
    if (dst == handle.rank) != (src == handle.rank) and not is_inside_group():
        raise ValueError(
            f"{CALLER}: only one of dst={dst} and src={src} is this rank itself, so nothing would "
            "answer it; pass this rank as both, or as neither"
        )
    if dst is None and src is None:
        return out
    if dst is not None and src is not None:
        check_pair(&source, &target, dst == src == handle.rank)
    choose_stream(
        handle, CALLER, &call, stream, x, source_kind, &source, out, target_kind, &target, False
    )
    if allocates and stream is not None:
        wait_for_allocation(handle, call.stream, out, target_kind, &target)
    with group_for(CALLER):
        if dst is not None:
            transfer(handle, CALLER, OP_SEND, x, dst, stream, False)
        if src is not None:
            transfer(handle, CALLER, OP_RECV, out, src, stream, False)
    return out


cdef int check_pair(Array* source, Array* target, bint is_with_itself) except -1:
    if is_with_itself and (source.dtype != target.dtype or source.size != target.size):
        raise ValueError(
            f"{CALLER}: this rank sends to itself, but x has {source.size} elements of "
            f"{source.dtype.name.decode()} and out has {target.size} of "
            f"{target.dtype.name.decode()}; pass arrays that match"
        )
    cdef char* start = max(source.data, target.data)
    cdef char* end = min(
        source.data + source.size * source.dtype.itemsize,
        target.data + target.size * target.dtype.itemsize,
    )
    if start < end and not (is_with_itself and source.data == target.data):
        raise ValueError(f"{CALLER}: x and out overlap; pass separate arrays")
    return 0

"""Calls that another library makes by itself, on a handle that we have lent it."""

from .._arrays._kind cimport Array, ArrayKind
from .._arrays._reading cimport INPUT, OUTPUT, read_array
from .._bindings._call cimport EACH, OP_BROADCAST, Call, Operation, Row, collectives
from .._handle._handle cimport Handle
from ._claims cimport check_overlap
from ._collectives cimport owner_of, read_reduction
from ._group cimport OpenGroup, current_group, expose
from ._launch cimport check_stream, empty_call
from ._streams cimport choose_stream, follow_partner, lead_partner

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from .._bindings._tables import REDUCTIONS
from ._streams import UnknownStreamError

_T = TypeVar("_T")
Argument: TypeAlias = tuple[str, object] | None


cdef object run(Handle handle, str caller, function, Call* call, x, out, bint hold):
    """`call` is NULL if `function` puts no work on a stream."""
    cdef OpenGroup group = current_group()
    cdef void* previous = NULL
    if call != NULL:
        check_stream(handle, caller, call.stream)
    handle.enter(caller)
    if handle.gpu is not None:
        previous = handle.gpu.enter()
    try:
        handle.settle(caller)
        if group is not None:
            group.join(handle, caller)
        if call != NULL:
            if group is not None:
                group.claims.add_call(caller, call, handle.size, handle.rank)
            expose(handle)
            follow_partner(handle, call)
        if call != NULL and group is None and handle.may_connect(call, call.count, False):
            with handle.guard([handle], caller):
                result = function()
        else:
            result = function()
        if group is None:
            handle.settle(caller)
        if call != NULL and group is not None:
            group.add_issued(handle, caller, call, x, out, hold)
        elif call != NULL and handle.gpu is not None:
            handle.work.note(call.stream, x if hold else None, out if hold else None)
            lead_partner(handle, call)
        return result
    finally:
        if handle.gpu is not None:
            handle.gpu.leave(previous)
        handle.lock.release()


def call_through(
    Handle handle not None, str caller, function: Callable[[], _T], stream: int | None
) -> _T:
    """Lets `function` use the handle as our own calls do.

    `stream` is the address of the stream that it puts work on, or None.
    """
    cdef Call call = empty_call(stream or 0)
    return run(handle, caller, function, NULL if stream is None else &call, None, None, False)


def check_health(Handle handle not None, str caller) -> None:
    """Raises if the handle has ended, or if NCCL reports an error."""
    call_through(handle, caller, lambda: None, None)


def call_on_arrays(
    Handle handle not None, str caller, function: Callable[[int, int], _T], int operation,
    source_argument: Argument, target_argument: Argument, int op, int root, stream: object,
) -> _T:
    """As `call_through`, with the checks and the choice of stream that our own call would make.

    Each argument is a name and an array, or None if this rank does not use it. `function` gets the
    stream's address and the reduction, and must itself check the arrays' sizes and types.
    """
    cdef Call call = empty_call(0)
    cdef Array source, target
    cdef ArrayKind source_kind = None, target_kind = None
    cdef const Row* row = &collectives[operation]
    cdef bint hold
    x = out = None
    if target_argument is not None:
        name, out = target_argument
        is_own_input = operation == OP_BROADCAST and source_argument and source_argument[1] is out
        use = INPUT if is_own_input else OUTPUT
        target_kind = read_array(caller, name, out, use, handle.device, &target)
        source = target
    if source_argument is not None:
        name, x = source_argument
        source_kind = read_array(caller, name, x, INPUT, handle.device, &source)
        if row.input == EACH and source.size % handle.size:
            raise ValueError(
                f"{caller}: {name} has {source.size} elements, which cannot be cut into "
                f"{handle.size} parts; pass a multiple of that"
            )
    call.operation, call.root, call.op = <Operation>operation, root, op
    call.type, call.count = source.dtype.nccl_type, source.size * source.dtype.parts
    call.send, call.recv = source.data, source.data if out is None else target.data
    if x is not None and row.input == EACH:
        call.count //= handle.size
    if x is not None and out is not None:
        check_overlap(caller, &call, handle.size, handle.rank)
    if row.reduces and 0 <= op < len(REDUCTIONS):
        read_reduction(handle, caller, REDUCTIONS[op], source.dtype, &call)
    try:
        hold = choose_stream(
            handle, caller, &call, stream, x, source_kind, &source, out, target_kind, &target, False
        )
    except UnknownStreamError:  # such as a bare buffer, for which the library means stream 0
        hold = choose_stream(
            handle, caller, &call, 0, x, source_kind, &source, out, target_kind, &target, False
        )
    if out is not None and target.is_written:
        target_kind.note_written(out)
    x, out = owner_of(x, source_kind, &source, hold), owner_of(out, target_kind, &target, hold)
    return run(handle, caller, partial(function, call.stream, call.op), &call, x, out, hold)

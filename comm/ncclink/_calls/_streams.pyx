"""Streams as other libraries give them, and which of them a call runs on."""

from .._arrays._kind cimport COMPLETE, FOREIGN, GUARDED, HOST
from .._bindings._cuda cimport LEGACY_STREAM, is_capturing

import ctypes

from .._base._adapters import hooks_for, hooks_if_imported
from .._base._arguments import integer, show

# For each library's stream type, the attributes that hold its pointer and its device.
cdef dict attributes_by_type = {}
cdef object latest_type, latest_pointer_name, latest_device_name


cdef int read_stream(str caller, stream, int device, size_t* pointer) except -1:
    """Returns 1 for an object that always stands for the same stream."""
    global latest_type, latest_pointer_name, latest_device_name
    cdef int home
    if type(stream) is int:
        try:
            pointer[0] = stream
            return 0
        except OverflowError:
            pass
    if type(stream) is not latest_type:
        names = attributes_by_type.get(type(stream)) or hooks_for(stream).stream_attributes(stream)
        if names is None:
            pointer[0] = read_by_protocol(caller, stream)
            return 0
        attributes_by_type[type(stream)] = names
        latest_pointer_name, latest_device_name = names
        latest_type = type(stream)
    device_name = latest_device_name  # reading an attribute can let another thread change it
    pointer[0] = getattr(stream, latest_pointer_name)
    home = getattr(stream, device_name)
    if home != device and home >= 0:
        raise ValueError(
            f"{caller}: stream is on device {home}, but the communicator is on device {device}; "
            "pass a stream of that device"
        )
    return 1


cdef int learn_stream(Handle handle, size_t pointer, stream) except -1:
    """Tells the handle whether holding `stream`, an object of any library, keeps it alive."""
    lasts = type(stream) is not int and hooks_for(stream).lasts_while_held(stream)
    return handle.work.learn(pointer, stream if lasts else None)


cdef object read_by_protocol(str caller, stream):
    pointer = stream
    if hasattr(stream, "__cuda_stream__"):
        answer = stream.__cuda_stream__
        _version, pointer = answer() if callable(answer) else answer
    elif isinstance(stream, ctypes.c_void_p):
        pointer = stream.value or 0
    elif isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(
            f"{caller}: stream must be an int, a torch or CuPy CUDA stream, or an object with "
            f"__cuda_stream__, not {show(stream)}"
        )
    return integer(caller, "stream", pointer, 0, 2**63, "pass the address of a cudaStream_t")


cdef inline bint same_stream(size_t first, size_t second) noexcept:
    return first == second or (first <= LEGACY_STREAM and second <= LEGACY_STREAM)


cdef int choose_stream(
    Handle handle, str caller, Call* call, stream,
    x, ArrayKind source_kind, Array* source, out, ArrayKind target_kind, Array* target,
    bint serves_backend,
) except -1:
    """Sets the call's streams, and returns whether we must hold the arrays until it is done.

    An array whose kind is None takes no part. With `serves_backend`, the memory is left to the
    caller as torch's own backend leaves it: FSDP relies on that to reuse its buffers early.
    """
    cdef bint source_counts = source_kind is not None and source.device != HOST
    cdef bint target_counts = target_kind is not None and target.device != HOST
    cdef bint hold = False
    cdef size_t first = 0, second = 0
    cdef int found, source_guard = GUARDED, target_guard = GUARDED
    call.stream, call.partner, call.on_stream = 0, 0, source_counts or target_counts
    if stream is not None:
        if stream is handle.work.named:
            call.stream = handle.work.named_pointer
        elif read_stream(caller, stream, handle.device, &call.stream):
            handle.work.named_pointer, handle.work.named = call.stream, stream
        if call.on_stream and not handle.work.knows(call.stream):
            learn_stream(handle, call.stream, stream)
        if serves_backend:
            return False
        if source_counts:
            hold = source_kind.must_hold(x, source, stream, call.stream)
        if target_counts:
            hold |= target_kind.must_hold(out, target, stream, call.stream)
        # A library lets go of memory once its stream is done, but a graph can be replayed later.
        return hold or (call.on_stream and handle.gpu is not None and is_capturing(call.stream))

    if source_counts:
        found = source_kind.own_stream(x, source, &first)
        if not found:
            ask_for_stream(caller, x)
        source_counts = found != COMPLETE
        hold = found == COMPLETE  # its library knows nothing of our stream
    if source_counts and source.size and not serves_backend:
        source_guard = source_kind.guard(x, source, first)
    call.stream = first
    if target_counts:
        if not target_kind.own_stream(out, target, &second):
            ask_for_stream(caller, out)
        if target.size and not serves_backend:
            target_guard = target_kind.guard(out, target, second)
        call.stream = second
    if not handle.work.knows(call.stream):
        stream = (target_kind if target_counts else source_kind).stream_object(handle.device)
        learn_stream(handle, call.stream, stream)

    if source_counts and target_counts and not same_stream(first, second):
        if source_guard != FOREIGN and target_guard != FOREIGN:
            raise ValueError(
                f"{caller}: x is on stream {first:#x}, but out is on stream {second:#x}; make the "
                "call inside `with ncclink.stream()`, or order the two and pass stream="
            )
        keep_in_order(handle, caller, call, first)
    if source_guard == FOREIGN and source_kind.partner_stream(source, &first):
        keep_in_order(handle, caller, call, first)
    if target_guard == FOREIGN and target_kind.partner_stream(target, &second):
        keep_in_order(handle, caller, call, second)
    return hold or source_guard != GUARDED or target_guard != GUARDED


cdef int keep_in_order(Handle handle, str caller, Call* call, size_t other) except -1:
    """Puts the call after the work that `other` has when it starts, and before its later work."""
    if handle.gpu is None or not call.on_stream or same_stream(call.stream, other):
        return 0
    if is_capturing(other) != is_capturing(call.stream):
        # A capture cannot be ordered with a stream outside it, and the call belongs in the graph.
        if is_capturing(other):
            call.stream, call.partner = other, 0
    elif call.partner and not same_stream(call.partner, other):
        raise ValueError(
            f"{caller}: its arrays are on three streams; order them, and pass one as stream="
        )
    else:
        call.partner = other or LEGACY_STREAM
    return 0


cdef object partner_keeper(Handle handle, Call* call):
    """For a call that starts later. CuPy destroys a stream with its object; torch never does."""
    if not call.partner:
        return None
    return hooks_if_imported("cupy").stream_in_use(handle.device)


class UnknownStreamError(ValueError):
    """An array cannot tell its stream."""


cdef int ask_for_stream(str caller, array) except -1:
    raise UnknownStreamError(
        f"{caller}: {show(array)} cannot tell which stream it is on here; pass stream="
    )


cdef int wait_for_allocation(
    Handle handle, size_t stream, out, ArrayKind kind, Array* array
) except -1:
    """A pool hands out memory that earlier work on the current stream may still be using."""
    cdef size_t own = 0
    if handle.gpu is not None and array.device != HOST and kind.own_stream(out, array, &own):
        # Only streams that are both in a capture, or both outside, may be ordered.
        if not same_stream(own, stream) and is_capturing(own) == is_capturing(stream):
            handle.gpu.order(own, stream)
    return 0

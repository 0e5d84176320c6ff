"""Streams as other libraries give them."""

import ctypes

from .._base import _adapters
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
        names = attributes_by_type.get(type(stream)) or _adapters.ask("stream_attributes", stream)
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
    lasts = type(stream) is not int and _adapters.ask("lasts_while_held", stream)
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

"""The bridge to the operator library (`comm/native`), whose kernels call back for our groups."""

cimport cython
from libc.string cimport strncpy
from posix.dlfcn cimport dlsym

from ._call cimport ALL_REDUCE, BARRIER, REDUCE, REDUCE_SCATTER, Call
from ._group cimport current_group, open_groups
from ._handle cimport Handle
from ._launch cimport check_float8_reduction, launch
from ._nccl cimport E4M3, nccl
from ._streams cimport learn_stream

import os
import threading

from . import _adapters, _launch, _linker
from ._errors import ClosedError, Error, LibraryError, UnsupportedError
from ._paths import get_library_dir
from ._waiting import Deadline


cdef extern from "bridge.h" nogil:
    enum: FAILURE_BYTES
    ctypedef enum FailureKind:
        NO_FAILURE, BAD_VALUE, RUN_FAILED
    ctypedef struct Failure:
        FailureKind kind
        char text[FAILURE_BYTES]
    ctypedef void* Tensor
    ctypedef struct Request:
        Call call
        const char* caller
        Tensor send, recv
    ctypedef struct Member:
        int size, rank, device
        bint takes_host
        void* comm
        size_t key
        int (*run)(const Member*, Request*) noexcept nogil
    ctypedef struct Bridge:
        int (*register_ops)() noexcept nogil
        void (*unbind_comm)(void*) noexcept nogil
        Failure* (*failure)() noexcept nogil
        int (*bind)(const char*, const Member*) noexcept nogil
        void (*unbind)(const char*, size_t) noexcept nogil
        int (*find)(const char*, Member*) noexcept nogil
        int (*run_on_process_group)(const Member*, Request*) noexcept nogil
        Tensor (*retain)(Tensor) noexcept nogil
        void (*release)(Tensor) noexcept nogil

cdef str FILE = "libncclink_ops.so"
cdef const Bridge* bridge = NULL
cdef object per_thread = threading.local()
# Indexed by operation, so that no call has to decode its name.
cdef list callers = [None] * (BARRIER + 1)
# Maps a key to a function that takes the caller's name, and gives the open handle or raises.
cdef dict openers = {}


cdef bint attach(size_t library) noexcept:
    global bridge
    cdef Bridge** shared = <Bridge**>dlsym(<void*>library, "ncclinkOpsBridge") if library else NULL
    if shared != NULL:
        bridge = shared[0]
    return bridge != NULL


cdef str failure_text():
    return bridge.failure().text.decode("utf-8", "replace")


def register_operators():
    """Loads the library. torch must be in the process."""
    path = os.path.join(get_library_dir(), FILE)
    try:
        attach(_linker.open_library(path))
    except OSError as error:
        raise LibraryError(f"cannot load {path} ({error}); reinstall ncclink") from None
    if bridge.register_ops():
        raise LibraryError(failure_text())


def unbind_communicator(size_t pointer):
    """Removes every name of a handle, those that C code gave it included."""
    if bridge != NULL or attach(_linker.loaded_library(FILE)):
        with nogil:
            bridge.unbind_comm(<void*>pointer)


cdef int bind(bytes name, Member* member) except -1:
    if bridge.bind(name, member):
        raise ValueError(f"register: {failure_text()}")
    return 0


def bind_communicator(str name, size_t key, Handle handle not None, opener):
    cdef Member member = Member(
        handle.size, handle.rank, handle.device, nccl.is_host, <void*>handle.pointer, key, serve
    )
    openers[key] = opener
    bind(name.encode(), &member)


def bind_process_group(str name, size_t key, int size, int rank):
    cdef Member member = Member(size, rank, -1, True, NULL, key, bridge.run_on_process_group)
    bind(name.encode(), &member)


def unbind(size_t key, names):
    openers.pop(key, None)
    for name in names:
        bridge.unbind(name.encode(), key)


def find(str name):
    """The (size, rank) of the group with this name, whoever bound it, or None."""
    cdef Member member
    if bridge.find(name.encode(), &member):
        return None
    return member.size, member.rank


def fail_kernel(error):
    """Makes the kernel that called us fail. torch can only carry the text of `error` out."""
    cdef Failure* failure = bridge.failure()
    per_thread.error = error
    failure.kind = RUN_FAILED
    text = f"{type(error).__name__}: {error}".encode("utf-8", "replace")
    text = text[: FAILURE_BYTES - 1].decode("utf-8", "ignore").encode()
    strncpy(failure.text, text, FAILURE_BYTES)


def take_failure(str reported):
    """The exception behind torch's message `reported`, if one of our kernels failed with it."""
    cdef Failure* failure = bridge.failure()
    cdef FailureKind kind = failure.kind
    error = per_thread.__dict__.pop("error", None)
    failure.kind = NO_FAILURE
    if kind == NO_FAILURE or (text := failure_text()) not in reported:
        return None
    if kind == RUN_FAILED and error is not None:
        return error
    return (ValueError if kind == BAD_VALUE else Error)(text)


@cython.final
cdef class HeldTensor:
    cdef Tensor tensor

    def __dealloc__(self):
        bridge.release(self.tensor)


cdef HeldTensor hold(Tensor tensor):
    cdef HeldTensor held = HeldTensor.__new__(HeldTensor)
    held.tensor = bridge.retain(tensor)
    return held


cdef int run_request(size_t key, Request* request) except -1:
    cdef Call* call = &request.call
    cdef str caller = callers[<int>call.operation]
    if caller is None:
        caller = callers[<int>call.operation] = request.caller.decode()
    opener = openers.get(key)
    if opener is None:
        raise ClosedError(f"{caller}: the group is closed")
    cdef Handle handle = opener(caller)
    if open_groups and current_group() is not None:
        raise UnsupportedError(
            f"{caller}: an op cannot run inside `with ncclink.group()`, since its result would not "
            "be ready; move it out, and use ops.sendrecv for an exchange"
        )
    if call.operation == BARRIER:
        stream = call.stream if call.on_stream else None
        _launch.barrier(handle, stream, Deadline(caller, handle.timeout))
        return 0
    if call.type >= E4M3 and call.operation in (ALL_REDUCE, REDUCE, REDUCE_SCATTER):
        check_float8_reduction(handle, caller, call)
    if call.on_stream and not handle.work.knows(call.stream):
        stream = _adapters.hooks_of("torch").current_stream(handle.device)
        learn_stream(handle, call.stream, stream if stream.cuda_stream == call.stream else None)
    cdef bint was_usable = handle.refusal is None
    try:
        return launch(handle, caller, call, None, None, False)
    except BaseException:
        if was_usable and handle.refusal is not None:  # NCCL's own thread may still get to them
            handle.work.pin(hold(request.send), hold(request.recv))
        raise


cdef int serve_with_gil(size_t key, Request* request) noexcept with gil:
    try:
        return run_request(key, request)
    except BaseException as error:
        fail_kernel(error)
        return -1


cdef extern from "Python.h":
    bint python_is_running "Py_IsInitialized"() nogil


cdef int serve(const Member* member, Request* request) noexcept nogil:
    if python_is_running():
        return serve_with_gil(member.key, request)
    strncpy(bridge.failure().text, "the group ended with Python", FAILURE_BYTES)
    return -1

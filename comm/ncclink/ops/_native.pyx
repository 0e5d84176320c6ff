"""The bridge to the operator library (`comm/native`), whose kernels call back for our groups."""

cimport cython
from libc.string cimport strncpy

from .._bindings._call cimport ALL_REDUCE, BARRIER, REDUCE, REDUCE_SCATTER, Call
from .._bindings._nccl cimport E4M3, nccl
from .._bindings._operators cimport (
    BAD_VALUE,
    FAILURE_BYTES,
    NO_FAILURE,
    RUN_FAILED,
    Failure,
    FailureKind,
    Member,
    Request,
    Tensor,
    bridge,
)
from .._calls._group cimport current_group, open_groups
from .._calls._launch cimport check_float8_reduction, launch
from .._calls._streams cimport learn_stream
from .._handle._handle cimport Handle

import threading

from .._base import _adapters
from .._base._errors import ClosedError, Error, UnsupportedError
from .._base._waiting import Deadline
from .._calls import _launch

cdef object per_thread = threading.local()
# Indexed by operation, so that no call has to decode its name.
cdef list callers = [None] * (BARRIER + 1)
# Maps a key to a function that takes the caller's name, and gives the open handle or raises.
cdef dict openers = {}


cdef str failure_text():
    return bridge.failure().text.decode("utf-8", "replace")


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

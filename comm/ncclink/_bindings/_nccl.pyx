"""The table of NCCL's functions, and thin calls for the slow paths.

Handles and configs are plain addresses here; the caller vouches for them.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.string cimport memcpy
from posix.dlfcn cimport dlsym

from ._call cimport OP_ALL_REDUCE, Call, bind_data_calls, issue_call

import os
import threading

from .._base._errors import LibraryError, NcclError
from .._base._versions import OLDEST_SUPPORTED, format_version
from . import _linker, _locate


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)
    unsigned long current_thread "PyThread_get_thread_ident"() nogil

cdef str loaded_path = None
cdef list interruptions = []
cdef unsigned long main_thread = threading.main_thread().ident


def _adopt_forking_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=_adopt_forking_thread)


cdef int raise_interruption(void* unused) except -1:
    if interruptions and current_thread() == main_thread:
        raise interruptions.pop()
    return 0


cdef int run_signal_handlers() noexcept with gil:
    try:
        if not interruptions:
            PyErr_CheckSignals()
    except BaseException as error:
        interruptions.append(error)
        Py_AddPendingCall(raise_interruption, NULL)  # for when another library made the call
    return len(interruptions)


cdef int was_interrupted() noexcept nogil:
    """The host library asks this while it waits. Its own threads must never need the GIL."""
    return current_thread() == main_thread and run_signal_handlers()


cdef class _Binder:
    cdef void* library
    cdef str path

    cdef int bind(self, void* slot, const char* name) except -1:
        return 0 if self.bind_if_present(slot, name) else self.refuse(name)

    cdef int refuse(self, const char* name) except -1:
        raise LibraryError(
            f"{self.path} is not a usable NCCL: it lacks {name.decode()}; set NCCLINK_LIBRARY to "
            "the path of a libnccl.so.2, or to 'host'"
        )

    cdef bint bind_if_present(self, void* slot, const char* name) noexcept:
        cdef void* function = dlsym(self.library, name)
        memcpy(slot, &function, sizeof(function))
        return function != NULL


cdef int load() except -1:
    global nccl, loaded_path
    if loaded_path is not None:
        return 0
    cdef _Binder binder = _Binder()
    binder.path = _locate.locate()
    try:
        binder.library = <void*><size_t>_linker.open_library(binder.path)
    except OSError as error:
        raise LibraryError(
            f"cannot load NCCL from {binder.path} ({error}); set NCCLINK_LIBRARY to the path of "
            "a libnccl.so.2, or to 'host'"
        ) from None

    cdef Nccl table
    cdef int (*get_version)(int*) noexcept nogil
    cdef void (*set_interrupt_check)(int (*)() noexcept nogil) noexcept nogil
    binder.bind(&get_version, b"ncclGetVersion")
    table.library, table.version = binder.library, 0
    get_version(&table.version)
    if table.version < OLDEST_SUPPORTED:
        raise LibraryError(
            f"{binder.path} is NCCL {format_version(table.version)}, but ncclink needs "
            f"{format_version(OLDEST_SUPPORTED)} or newer; upgrade it, or set NCCLINK_LIBRARY"
        )
    binder.bind(&table.get_unique_id, b"ncclGetUniqueId")
    binder.bind(&table.get_error_string, b"ncclGetErrorString")
    binder.bind(&table.get_last_error, b"ncclGetLastError")
    binder.bind(&table.init_rank, b"ncclCommInitRankConfig")
    binder.bind(&table.split, b"ncclCommSplit")
    binder.bind(&table.finalize, b"ncclCommFinalize")
    binder.bind(&table.destroy, b"ncclCommDestroy")
    binder.bind(&table.abort, b"ncclCommAbort")
    binder.bind(&table.get_async_error, b"ncclCommGetAsyncError")
    binder.bind(&table.count, b"ncclCommCount")
    binder.bind(&table.user_rank, b"ncclCommUserRank")
    binder.bind(&table.device, b"ncclCommCuDevice")
    cdef const char* missing = bind_data_calls(&table.calls, dlsym, binder.library, table.version)
    if missing != NULL:
        binder.refuse(missing)
    binder.bind_if_present(&table.set_timeout, b"ncclinkHostSetTimeout")
    binder.bind_if_present(&table.cancel, b"ncclinkHostCancel")
    binder.bind_if_present(&table.stop, b"ncclinkHostStop")
    binder.bind_if_present(&table.retire, b"ncclinkHostRetire")
    table.is_host = binder.bind_if_present(&set_interrupt_check, b"ncclinkHostSetInterruptCheck")
    if table.is_host:
        set_interrupt_check(was_interrupted)

    found = _linker.provider(<size_t>binder.library, "ncclAllReduce")
    if loaded_path is None:  # another thread may have finished first
        nccl = table
        loaded_path = found
    return 0


def path() -> str:
    load()
    return loaded_path


def version() -> int:
    load()
    return nccl.version


def is_host() -> bool:
    load()
    return nccl.is_host


def error_for(int result, str caller) -> Exception:
    """The exception for a failed call. Make it at once: the next warning replaces the text."""
    cdef const char* warning = nccl.get_last_error(NULL)
    detail = warning.decode("utf-8", "replace").strip() if warning != NULL else ""
    message = f"{caller}: {nccl.get_error_string(result).decode('utf-8', 'replace')}"
    if detail:
        message += f"; NCCL's latest warning: {detail}"
    return TimeoutError(message) if result == TIMED_OUT else NcclError(result, message)


cpdef int check(int result, str caller) except -1:
    if result == SUCCESS or result == IN_PROGRESS:
        return 0
    raise_interruption(NULL)  # if that made the host library give up, it is the error to raise
    raise error_for(result, caller)


cpdef int async_state(size_t comm) noexcept:
    cdef int state = SUCCESS
    cdef int result = nccl.get_async_error(<void*>comm, &state)
    return state if result == SUCCESS else result


def unique_id() -> bytes:
    """Returns the 128 bytes that the ranks of one new communicator share.

    The process that made them must live until all ranks have joined.
    """
    cdef UniqueId uid
    load()
    with nogil:
        result = nccl.get_unique_id(&uid)
    check(result, "unique_id")
    return uid.data[:sizeof(UniqueId)]


def identity(size_t comm, str caller) -> tuple[int, int, int]:
    """Returns (size, rank, device)."""
    cdef int size = 0, rank = 0, device = 0
    check(nccl.count(<void*>comm, &size), caller)
    check(nccl.user_rank(<void*>comm, &rank), caller)
    check(nccl.device(<void*>comm, &device), caller)
    return size, rank, device


cdef class Slot:
    """Where NCCL stores a new handle, perhaps from its own thread after the call has returned."""

    def peek(self) -> int:
        return <size_t>self.handle

    def take(self) -> int:
        cdef void* handle = self.handle
        self.handle = NULL
        return <size_t>handle


def init_rank(Slot slot not None, int size, bytes uid not None, int rank, size_t config) -> int:
    cdef UniqueId by_value
    memcpy(by_value.data, <char*>uid, min(<size_t>len(uid), sizeof(UniqueId)))
    with nogil:
        result = nccl.init_rank(&slot.handle, size, by_value, rank, <void*>config)
    return result


def split(size_t comm, int color, int key, Slot slot not None, size_t config) -> int:
    with nogil:
        result = nccl.split(<void*>comm, color, key, &slot.handle, <void*>config)
    return result


def scale_alone(
    size_t comm, size_t data, size_t count, int nccl_type, int op, size_t stream
) -> int:
    """A premultiplied sum in place, on a communicator of one rank."""
    cdef Call call
    call.operation, call.comm, call.sizes, call.tuning = OP_ALL_REDUCE, <void*>comm, NULL, NULL
    call.send = call.recv = <char*>data
    call.count, call.type, call.op, call.root, call.stream = count, nccl_type, op, 0, stream
    with nogil:
        result = issue_call(&nccl.calls, &call, 1, 0)
    return result


cdef int end(Ending function, size_t comm) noexcept:
    with nogil:
        return function(<void*>comm)


def finalize(size_t comm) -> int:
    return end(nccl.finalize, comm)


def destroy(size_t comm) -> int:
    return end(nccl.destroy, comm)


def abort(size_t comm) -> int:
    return end(nccl.abort, comm)


def open_group() -> int:
    return nccl.calls.group_start()


def close_group() -> int:
    with nogil:
        result = nccl.calls.group_end()
    return result


def limit_host_waits(size_t comm, double seconds) -> None:
    if nccl.set_timeout != NULL:
        nccl.set_timeout(<void*>comm, seconds)


def cancel_host_waits(size_t comm) -> None:
    if nccl.cancel != NULL:
        nccl.cancel(<void*>comm)


def stop_host_waits(size_t comm) -> None:
    if nccl.stop != NULL:
        nccl.stop(<void*>comm)


def announce_host_close(size_t comm) -> None:
    if nccl.retire != NULL:
        nccl.retire(<void*>comm)

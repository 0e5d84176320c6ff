"""The functions behind `include/ncclink.h`."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF

from ._bindings._call cimport Call
from ._calls._group cimport OpenGroup, current_group, expose
from ._calls._launch cimport empty_call
from ._handle._handle cimport Handle

from ._base._arguments import show
from ._base._errors import UnsupportedError
from ._bindings import _newer
from ._communicator import open_handle
from ._config._config import Config


cdef extern from "ncclink.h":
    ctypedef struct ncclinkTurn:
        void* comm
        PyObject* reserved
    ctypedef struct ncclinkTable:
        size_t size
        int (*acquire)(object, ncclinkTurn*) except -1
        int (*release)(ncclinkTurn*, void*) except -1
        void* (*config)(object) except NULL
        void* (*function)(const char*) except NULL


cdef int acquire(comm, ncclinkTurn* turn) except -1:
    cdef str caller = "ncclinkAcquire"
    cdef OpenGroup group = current_group()
    turn.comm, turn.reserved = NULL, NULL
    cdef Handle handle = open_handle(comm, caller)
    handle.enter(caller)
    try:
        handle.settle(caller)
        if group is not None:
            group.join(handle, caller)
        expose(handle)
        previous = 0 if handle.gpu is None else <size_t>handle.gpu.enter()
    except BaseException:
        handle.lock.release()
        raise
    kept = comm, handle, previous
    Py_INCREF(kept)
    turn.comm, turn.reserved = <void*>handle.pointer, <PyObject*>kept
    return 0


cdef extern from *:
    """
    static int release_keeping_error(int (*end)(ncclinkTurn*, void*), ncclinkTurn* turn, void* s) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        int result = end(turn, s);
        if (type) PyErr_Restore(type, value, traceback);
        return type ? -1 : result;
    }
    """
    int release_keeping_error(int (*)(ncclinkTurn*, void*) except -1, ncclinkTurn*, void*) except -1


cdef int release(ncclinkTurn* turn, void* stream) except -1:
    """A C caller may be on its way out with an exception, which Python calls would trip over."""
    return release_keeping_error(end_turn, turn, stream)


cdef int end_turn(ncclinkTurn* turn, void* stream) except -1:
    cdef Handle handle
    cdef Call call = empty_call(<size_t>stream)
    cdef OpenGroup group = current_group()
    if turn.reserved == NULL:
        raise ValueError("ncclinkRelease: this turn was not acquired, or is already released")
    kept = <object>turn.reserved
    Py_DECREF(kept)
    turn.comm, turn.reserved = NULL, NULL
    _, handle, previous = kept
    try:
        if group is not None:
            return group.add_issued(handle, "ncclinkRelease", &call, None, None, False)
        handle.settle("ncclinkRelease")
        return 0 if handle.gpu is None else handle.work.note(<size_t>stream, None, None)
    finally:
        if handle.gpu is not None:
            handle.gpu.leave(<void*><size_t>previous)
        handle.lock.release()


cdef void* config(given) except NULL:
    if not isinstance(given, Config):
        raise TypeError(f"ncclinkConfig: pass an ncclink.Config, not {show(given)}")
    return <void*><size_t>given.unsafe_get_ptr()


cdef void* function(const char* name) except NULL:
    cdef size_t address = _newer.address_of(name.decode())
    if not address:
        raise UnsupportedError(f"ncclinkFunction: the loaded NCCL has no {name.decode()}")
    return <void*>address


cdef ncclinkTable table
table.size = sizeof(ncclinkTable)
table.acquire, table.release, table.config, table.function = acquire, release, config, function
TABLE = PyCapsule_New(&table, b"ncclink._capi.TABLE", NULL)

"""Thin calls to the NCCL functions that few programs use, and that an older NCCL may lack.

Handles and configs are plain addresses here; the caller vouches for them. Calls that may wait
return NCCL's result, and the others check it.
"""

from libc.stdint cimport uint64_t
from posix.dlfcn cimport dlsym

from ._nccl cimport Slot, UniqueId, check, load, nccl

import array
from collections.abc import Sequence
from typing import Final

from .._base._errors import UnsupportedError
from .._base._versions import format_version

FIRST_VERSIONS: Final[dict[str, int]] = {
    "ncclCommDeregister": 21901,
    "ncclCommGetUniqueId": 22902,
    "ncclCommGrow": 22902,
    "ncclCommInitRankScalable": 22304,
    "ncclCommMemStats": 22907,
    "ncclCommRegister": 21901,
    "ncclCommResume": 22907,
    "ncclCommRevoke": 22807,
    "ncclCommShrink": 22703,
    "ncclCommSuspend": 22907,
    "ncclCommWindowDeregister": 22703,
    "ncclCommWindowRegister": 22703,
    "ncclMemAlloc": 21901,
    "ncclMemFree": 21901,
    "ncclRedOpCreatePreMulSum": 21104,
    "ncclRedOpDestroy": 21104,
}
cdef dict found = {}

ctypedef int (*OnTwo)(size_t, void*) noexcept nogil
ctypedef int (*WithFlags)(size_t, int) noexcept nogil
ctypedef int (*Grow)(size_t, int, const char*, int, void**, size_t) noexcept nogil


def address_of(str name) -> int:
    """Of any function in the loaded NCCL, or 0."""
    load()
    return <size_t>dlsym(nccl.library, name.encode())


def has(str name) -> bool:
    if name not in found:
        load()
        found[name] = address_of(name) if nccl.version >= FIRST_VERSIONS[name] else 0
    return found[name] != 0


def require(str caller, str name) -> None:
    if not has(name):
        raise UnsupportedError(
            f"{caller}: this needs {name}, from NCCL {format_version(FIRST_VERSIONS[name])}, but "
            f"{format_version(nccl.version)} is loaded and lacks it; upgrade NCCL"
        )


cdef void* function(str name) except NULL:
    require(name, name)
    return <void*><size_t>found[name]


def init_scalable(Slot slot not None, int size, bytes ids not None, int rank, size_t config) -> int:
    cdef int count = len(ids) // sizeof(UniqueId)
    cdef const char* first = ids
    call = <int (*)(void**, int, int, int, const char*, size_t) noexcept nogil>function(
        "ncclCommInitRankScalable"
    )
    with nogil:
        result = call(&slot.handle, size, rank, count, first, config)
    return result


def shrink(size_t comm, ranks: Sequence[int], bint abort, Slot slot not None, size_t config) -> int:
    own = array.array("i", ranks)  # NCCL sorts it
    cdef size_t first = own.buffer_info()[0]
    cdef int count = len(own)
    call = <int (*)(size_t, size_t, int, void**, size_t, int) noexcept nogil>function(
        "ncclCommShrink"
    )
    with nogil:
        result = call(comm, first, count, &slot.handle, config, abort)
    return result


def grow_id(str caller, size_t comm) -> bytes:
    cdef UniqueId uid
    cdef OnTwo call = <OnTwo>function("ncclCommGetUniqueId")
    with nogil:
        result = call(comm, &uid)
    check(result, caller)
    return uid.data[:sizeof(UniqueId)]


def grow(size_t comm, int size, bytes uid, int rank, Slot slot not None, size_t config) -> int:
    cdef const char* given = NULL
    if uid is not None:
        given = uid
    cdef Grow call = <Grow>function("ncclCommGrow")
    with nogil:
        result = call(comm, size, given, rank, &slot.handle, config)
    return result


def join(slot: Slot, size: int, uid: bytes, rank: int, config: int) -> int:
    return grow(0, size, uid, rank, slot, config)


def call_with_flags(str name, size_t comm, int flags) -> int:
    """ncclCommRevoke, ncclCommSuspend or ncclCommResume, which ignores a second argument."""
    cdef WithFlags call = <WithFlags>function(name)
    with nogil:
        result = call(comm, flags)
    return result


def memory_statistic(str caller, size_t comm, int which) -> int:
    cdef uint64_t value = 0
    call = <int (*)(size_t, int, uint64_t*) noexcept nogil>function("ncclCommMemStats")
    check(call(comm, which, &value), caller)
    return value


def allocate(str caller, size_t size) -> int:
    cdef size_t pointer = 0
    call = <int (*)(size_t*, size_t) noexcept nogil>function("ncclMemAlloc")
    with nogil:
        result = call(&pointer, size)
    check(result, caller)
    return pointer


def free(size_t pointer) -> None:
    call = <int (*)(size_t) noexcept nogil>function("ncclMemFree")
    with nogil:
        call(pointer)


def register(size_t comm, size_t pointer, size_t size, Slot slot not None) -> int:
    call = <int (*)(size_t, size_t, size_t, void**) noexcept nogil>function("ncclCommRegister")
    with nogil:
        result = call(comm, pointer, size, &slot.handle)
    return result


def register_window(size_t comm, size_t pointer, size_t size, Slot slot not None, int flags) -> int:
    call = <int (*)(size_t, size_t, size_t, void**, int) noexcept nogil>function(
        "ncclCommWindowRegister"
    )
    with nogil:
        result = call(comm, pointer, size, &slot.handle, flags)
    return result


def deregister(size_t comm, size_t registration, bint is_window) -> int:
    name = "ncclCommWindowDeregister" if is_window else "ncclCommDeregister"
    cdef OnTwo call = <OnTwo>function(name)
    with nogil:
        result = call(comm, <void*>registration)
    return result


def create_premul_sum(str caller, size_t comm, int nccl_type, scalar: bytes | int) -> int:
    """`scalar` is its bytes, or its address on the device."""
    cdef int op = 0
    cdef bint on_host = isinstance(scalar, bytes)
    cdef size_t place = <size_t><const char*>scalar if on_host else <size_t>scalar
    call = <int (*)(int*, size_t, int, int, size_t) noexcept nogil>function(
        "ncclRedOpCreatePreMulSum"
    )
    check(call(&op, place, nccl_type, on_host, comm), caller)
    return op


def destroy_reduction(str caller, size_t comm, int op) -> None:
    check((<int (*)(int, size_t) noexcept nogil>function("ncclRedOpDestroy"))(op, comm), caller)

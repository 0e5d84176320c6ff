from ._call cimport DataCalls

cpdef enum:
    SUCCESS = 0
    SYSTEM_ERROR = 2
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7
    TIMED_OUT = 8

cdef struct UniqueId:
    char data[128]

ctypedef int (*Query)(void*, int*) noexcept nogil
ctypedef int (*Ending)(void*) noexcept nogil

cdef struct Nccl:
    void* library
    int version
    bint is_host
    int (*get_unique_id)(UniqueId*) noexcept nogil
    const char* (*get_error_string)(int) noexcept nogil
    const char* (*get_last_error)(void*) noexcept nogil
    int (*init_rank)(void**, int, UniqueId, int, void*) noexcept nogil
    int (*split)(void*, int, int, void**, void*) noexcept nogil
    Ending finalize, destroy, abort
    Query get_async_error, count, user_rank, device
    DataCalls calls
    # NULL except in the host library.
    void (*set_timeout)(void*, double) noexcept nogil
    void (*cancel)(void*) noexcept nogil
    void (*stop)(void*) noexcept nogil
    void (*retire)(void*) noexcept nogil

cdef Nccl nccl

cdef class Slot:
    cdef void* handle

cdef int load() except -1
cpdef int check(int result, str caller) except -1
cpdef int async_state(size_t comm) noexcept

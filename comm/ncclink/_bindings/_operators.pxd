from libc.stdint cimport int64_t

from ._call cimport Call, Failure


cdef extern from "bridge.h" nogil:
    ctypedef void* Tensor
    ctypedef struct Request:
        Call call
        int number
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
        int (*run)(int, Tensor, const char*, const int64_t*, const char*, Tensor*) noexcept nogil

cdef const Bridge* bridge

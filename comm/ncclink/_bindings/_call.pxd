cdef extern from "call.h" nogil:
    cpdef enum Operation:
        ALL_REDUCE "OP_ALL_REDUCE"
        BROADCAST "OP_BROADCAST"
        REDUCE "OP_REDUCE"
        ALL_GATHER "OP_ALL_GATHER"
        REDUCE_SCATTER "OP_REDUCE_SCATTER"
        ALL_TO_ALL "OP_ALL_TO_ALL"
        GATHER "OP_GATHER"
        SCATTER "OP_SCATTER"
        SEND "OP_SEND"
        RECV "OP_RECV"
        SEND_RECV "OP_SEND_RECV"
        BARRIER "OP_BARRIER"

    cpdef enum Defect:
        DROPS_TAIL_ALONE
        LEAKS_IF_SUSPENDED
        CRASHES_WITHOUT_COLOR

    ctypedef struct Call:
        Operation operation
        void* comm
        char* send
        char* recv
        size_t count
        int type
        int op
        int root
        int source
        size_t stream
        bint on_stream

    ctypedef struct DataCalls:
        int (*group_start)() noexcept nogil
        int (*group_end)() noexcept nogil

    const char* bind_data_calls(
        DataCalls* calls, void* (*find)(void*, const char*) noexcept nogil, void* library,
        int version,
    )
    bint release_has "has_defect"(int version, Defect defect)
    int issue_call(const DataCalls* calls, const Call* call, int size, int rank)
    size_t block_bytes(const Call* call)

cpdef enum Operation:
    ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER
    SEND, RECV

# The arguments of one NCCL call, already checked.
cdef struct Call:
    Operation operation
    void* comm
    char* send
    char* recv
    size_t count
    int type
    int op
    int root  # or the peer
    size_t stream
    bint on_stream  # False for host memory, which is complete when the call returns

cdef int issue(const Call* call, int size, int rank) noexcept nogil
cdef size_t block_bytes(const Call* call) noexcept nogil

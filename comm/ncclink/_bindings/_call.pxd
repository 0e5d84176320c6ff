# What Cython uses of the headers in `comm/shared`.
from libc.stdint cimport int64_t, uint64_t


cdef extern from "call.h" nogil:
    ctypedef enum Operation:
        OP_SEND, OP_RECV, OP_SEND_RECV, OP_BARRIER, OP_ALL_REDUCE, OP_ALL_GATHER, OP_BROADCAST
        OP_ALL_TO_ALL, OP_GATHER, OP_SCATTER, OPERATIONS
    ctypedef enum Blocks:
        NONE, ONE, EACH
    ctypedef enum Flow:
        AMONG_ALL, FROM_ROOT, TO_ROOT, ONE_PEER, TWO_PEERS
    ctypedef struct Row:
        const char* name
        Blocks input, output
        Flow flow
        bint reduces
        Operation transpose
    const Row* collectives
    bint has_root(const Row*)
    bint result_grows(const Row*)
    bint result_shrinks(const Row*)
    bint reads_input(const Row*, bint is_root)
    bint writes_output(const Row*, bint is_root)
    bint takes_dim(const Row*)
    const char* rank_argument(const Row*)

    enum:
        FAILURE_BYTES
    ctypedef enum FailureKind:
        NO_FAILURE, BAD_VALUE, UNKNOWN_NAME, RUN_FAILED, OUT_OF_MEMORY
    ctypedef struct Failure:
        FailureKind kind
        char text[FAILURE_BYTES]

    enum:
        ncclUint8, ncclUint64, ncclFloat8e4m3, ncclNumTypes, ncclSum, ncclAvg, ncclNumOps
        DTYPES, HAS_FLOAT8
    ctypedef enum Family:
        NUMBER, COMPLEX
    ctypedef struct DType:
        const char* name
        Family family
        int nccl_type
        size_t itemsize, parts
        unsigned code, lanes
    const DType* dtypes
    const char** reductions
    const char* REDUCTION_CURE
    int fit_reduction(const char* caller, const DType* dtype, int* op, Failure* failure)

    ctypedef enum Side:
        OF_INPUT, OF_OUTPUT
    bint takes_two_lists(const Row*)
    const char* list_name(const Row*, Side)
    int64_t rows_in(const Row*, const int64_t* sizes, Side, int size, int rank)
    int check_sizes(
        const char* caller, const Row*, const int64_t* sizes, const int64_t* lengths,
        int64_t row_bytes, int size, int rank, Failure*,
    )
    int check_rows(
        const char* caller, const Row*, const int64_t* sizes, Side, int64_t rows, int size,
        int rank, Failure*,
    )

    enum:
        WIDTH_BITS
    const uint64_t HASHED_SHAPE
    uint64_t pack_shape(const int64_t* lengths, int64_t dimensions)
    uint64_t with_pairs(uint64_t packed, const DType* dtype)

    enum:
        UNLABELLED, TAGGED, FORWARD, BACKWARD, RECOMPUTED
    ctypedef struct CallTuning:
        void* config
        unsigned mark
        int cluster_size
        void* owner
    ctypedef struct Call:
        Operation operation
        void* comm
        char* send
        char* recv
        size_t count, stream, partner
        const int64_t* sizes
        int type, op, root, source
        bint on_stream
        const CallTuning* tuning
        int label
        uint64_t shape
        uint64_t details[2]
    ctypedef struct DataCalls:
        int (*group_start)() noexcept nogil
        int (*group_end)() noexcept nogil
    const char* bind_data_calls(
        DataCalls* calls, void* (*find)(void*, const char*) noexcept nogil, void* library,
        int version,
    )
    int issue_call(const DataCalls* calls, const Call* call, int size, int rank)
    size_t block_bytes(const Call* call)
    size_t buffer_bytes(const Call* call, Side side, int size, int rank)

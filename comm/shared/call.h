/* One checked call, and the NCCL calls that it becomes. The Cython core shares this file, so that
 * a rank with Python and a rank without make the same calls. */
#pragma once

#include <stddef.h>

typedef enum Operation {
    OP_ALL_REDUCE, OP_BROADCAST, OP_REDUCE, OP_ALL_GATHER, OP_REDUCE_SCATTER, OP_ALL_TO_ALL,
    OP_GATHER, OP_SCATTER, OP_SEND, OP_RECV, OP_SEND_RECV, OP_BARRIER
} Operation;

typedef struct {
    Operation operation;
    void *comm;
    char *send, *recv;
    size_t count;
    int type, op;
    int root;   /* or the peer, or where OP_SEND_RECV sends */
    int source; /* where OP_SEND_RECV receives from */
    size_t stream;
    int on_stream; /* 0 for host memory, which is complete when the call returns */
} Call;

/* The known defects of NCCL's releases. */
typedef enum Defect {
    DROPS_TAIL_ALONE,     /* one rank's scaled reduction can miss its last elements */
    LEAKS_IF_SUSPENDED,   /* an abort stops freeing at the first memory that suspend gave back */
    CRASHES_WITHOUT_COLOR /* a split that fails writes through the null pointer to its child */
} Defect;

static inline int has_defect(int version, Defect defect) {
    static const struct { int first, last; } releases[] = {
        [DROPS_TAIL_ALONE] = {21901, 22906},
        /* These are in 2.30.7, the last release whose source we could read. */
        [LEAKS_IF_SUSPENDED] = {22907, 23099},
        [CRASHES_WITHOUT_COLOR] = {21801, 23099},
    };
    return releases[defect].first <= version && version <= releases[defect].last;
}

enum { REDUCTION_SUM = 0, REDUCTION_AVG = 4 }; /* premultiplied sums follow */

typedef int PlainCall(void *, void *, size_t, int, void *, void *);
/* Takes a reduction or a root after the type. */
typedef int CallWithInt(void *, void *, size_t, int, int, void *, void *);
typedef int TransferCall(void *, size_t, int, int, void *, void *);

typedef struct {
    int version;
    int (*group_start)(void), (*group_end)(void);
    CallWithInt *all_reduce, *broadcast, *reduce_scatter;
    int (*reduce)(void *, void *, size_t, int, int, int, void *, void *);
    PlainCall *all_gather;
    TransferCall *send, *recv;
    /* NULL before 2.28.3. */
    PlainCall *all_to_all;
    CallWithInt *gather, *scatter;
} DataCalls;

/* Fills `calls` through `find`. Returns the name of a function that is missing, or NULL. */
static inline const char *bind_data_calls(DataCalls *calls, void *(*find)(void *, const char *),
                                          void *library, int version) {
    const struct { void *slot; const char *name; int optional; } entries[] = {
        {&calls->group_start, "ncclGroupStart", 0}, {&calls->group_end, "ncclGroupEnd", 0},
        {&calls->all_reduce, "ncclAllReduce", 0},   {&calls->broadcast, "ncclBroadcast", 0},
        {&calls->reduce, "ncclReduce", 0},          {&calls->reduce_scatter, "ncclReduceScatter", 0},
        {&calls->all_gather, "ncclAllGather", 0},   {&calls->send, "ncclSend", 0},
        {&calls->recv, "ncclRecv", 0},              {&calls->all_to_all, "ncclAlltoAll", 1},
        {&calls->gather, "ncclGather", 1},          {&calls->scatter, "ncclScatter", 1},
    };
    calls->version = version;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        void *found = entries[i].optional && version < 22803 ? NULL : find(library, entries[i].name);
        if (!found && !entries[i].optional) return entries[i].name;
        __builtin_memcpy(entries[i].slot, &found, sizeof found);
    }
    return NULL;
}

static inline size_t block_bytes(const Call *call) {
    static const size_t type_bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return call->count * type_bytes[call->type];
}

static inline int call_failed(int result) { return result != 0 && result != 7; /* in progress */ }

static inline int data_flows(const Call *call, int source, int destination) {
    if (call->operation == OP_GATHER) return destination == call->root;
    return call->operation == OP_ALL_TO_ALL || source == call->root;
}

/* OP_SEND_RECV; and all-to-all, gather or scatter on an NCCL that lacks them. */
static inline int issue_as_transfers(const DataCalls *nccl, const Call *call, int size, int rank) {
    int pair = call->operation == OP_SEND_RECV;
    size_t send_step = pair || call->operation == OP_GATHER ? 0 : block_bytes(call);
    size_t recv_step = pair || call->operation == OP_SCATTER ? 0 : block_bytes(call);
    void *stream = (void *)call->stream;
    int result = nccl->group_start();
    if (call_failed(result)) return result;
    for (int peer = 0; peer < size; peer++) {
        char *send = call->send + peer * send_step, *recv = call->recv + peer * recv_step;
        if (!call_failed(result) && (pair ? peer == call->root : data_flows(call, rank, peer)))
            result = nccl->send(send, call->count, call->type, peer, call->comm, stream);
        if (!call_failed(result) && (pair ? peer == call->source : data_flows(call, peer, rank)))
            result = nccl->recv(recv, call->count, call->type, peer, call->comm, stream);
    }
    int ended = nccl->group_end();
    return call_failed(result) ? result : ended;
}

static inline int issue_plainly(const DataCalls *nccl, const Call *call, int size, int rank) {
    void *comm = call->comm, *stream = (void *)call->stream, *send = call->send, *recv = call->recv;
    size_t count = call->count;
    int type = call->type, op = call->op, root = call->root;
    switch (call->operation) {
    case OP_BARRIER:
    case OP_ALL_REDUCE: return nccl->all_reduce(send, recv, count, type, op, comm, stream);
    case OP_BROADCAST: return nccl->broadcast(send, recv, count, type, root, comm, stream);
    case OP_REDUCE: return nccl->reduce(send, recv, count, type, op, root, comm, stream);
    case OP_ALL_GATHER: return nccl->all_gather(send, recv, count, type, comm, stream);
    case OP_REDUCE_SCATTER: return nccl->reduce_scatter(send, recv, count, type, op, comm, stream);
    case OP_SEND: return nccl->send(send, count, type, root, comm, stream);
    case OP_RECV: return nccl->recv(recv, count, type, root, comm, stream);
    case OP_ALL_TO_ALL:
        if (!nccl->all_to_all) break;
        return nccl->all_to_all(send, recv, count, type, comm, stream);
    case OP_GATHER:
        if (!nccl->gather) break;
        return nccl->gather(send, recv, count, type, root, comm, stream);
    case OP_SCATTER:
        if (!nccl->scatter) break;
        return nccl->scatter(send, recv, count, type, root, comm, stream);
    case OP_SEND_RECV: break;
    }
    return issue_as_transfers(nccl, call, size, rank);
}

static inline int call_reduces(const Call *call) {
    return call->operation == OP_ALL_REDUCE || call->operation == OP_REDUCE ||
           call->operation == OP_REDUCE_SCATTER;
}

/* An average or a premultiplied sum on one rank. */
static inline int issue_scaled_alone(const DataCalls *nccl, Call head) {
    /* The same values, as a copy. NCCL also refuses to average float8 here. */
    if (head.op == REDUCTION_AVG) head.op = REDUCTION_SUM;
    /* The kernel takes a block for each 16 KiB, up to 32, and rounds their shares down. That loses
     * nothing from a multiple of 16 KiB, nor from less than that. */
    size_t bytes = block_bytes(&head), even = bytes - bytes % (16 << 10);
    if (head.op == REDUCTION_SUM || !has_defect(nccl->version, DROPS_TAIL_ALONE) || !even ||
        even == bytes)
        return issue_plainly(nccl, &head, 1, 0);
    Call tail = head;
    head.count = even / (bytes / head.count);
    tail.count -= head.count, tail.send += even, tail.recv += even;
    int result = nccl->group_start();
    if (call_failed(result)) return result;
    result = issue_plainly(nccl, &head, 1, 0);
    if (!call_failed(result)) result = issue_plainly(nccl, &tail, 1, 0);
    int ended = nccl->group_end();
    return call_failed(result) ? result : ended;
}

/* For OP_BARRIER this is only the all-reduce; the caller supplies its byte, and waits. */
static inline int issue_call(const DataCalls *nccl, const Call *call, int size, int rank) {
    if (size == 1 && call->op >= REDUCTION_AVG && call_reduces(call))
        return issue_scaled_alone(nccl, *call);
    return issue_plainly(nccl, call, size, rank);
}

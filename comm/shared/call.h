/* One checked call, and the NCCL calls that it becomes. The Cython core shares this file, so that
 * a rank with Python and a rank without make the same calls. */
#pragma once

#include <stdio.h>

#include "call_config.h"
#include "collectives.h"
#include "defects.h"
#include "shapes.h"
#include "sizes.h"
#include "types.h"

/* What else ranks can compare about a call: a transfer's tag, or the pass that an op runs in. */
enum { UNLABELLED, TAGGED, FORWARD, BACKWARD, RECOMPUTED };

/* A config for one call. */
typedef struct {
    const ncclCollConfig_t *config;
    uint32_t mark;    /* what ranks compare of it */
    int cluster_size; /* or -1 if that is unset */
    void *owner;      /* the Python object that holds all this */
} CallTuning;

typedef struct {
    Operation operation;
    void *comm;
    char *send, *recv;
    size_t count;         /* of one block, or of one row if there are sizes */
    const int64_t *sizes; /* NULL unless the call is uneven */
    int type, op;
    int root;   /* or the peer, or where OP_SEND_RECV sends */
    int source; /* where OP_SEND_RECV receives from */
    size_t stream;
    size_t partner; /* a stream to be in order with, before and after; 0 for none, 1 for stream 0 */
    int on_stream; /* 0 for host memory, which is complete when the call returns */
    const CallTuning *tuning; /* NULL unless NCCL's function for it takes a config */
    /* NCCL never sees the rest. */
    int label;
    uint64_t shape;      /* from pack_shape */
    uint64_t details[2]; /* of the label, for anything but a receive and for a receive; see ledger.h */
} Call;

/* NCCL's functions take the buffers, the count and the type; then any reduction and any root; then
 * the communicator and the stream. */
typedef int PlainCall(void *, void *, size_t, int, void *, void *);
typedef int CallWithInt(void *, void *, size_t, int, int, void *, void *);
typedef int CallWithInts(void *, void *, size_t, int, int, int, void *, void *);
/* Their twins take a config last. */
typedef int TunedCall(void *, void *, size_t, int, void *, void *, const void *);
typedef int TunedCallWithInt(void *, void *, size_t, int, int, void *, void *, const void *);
typedef int TunedCallWithInts(void *, void *, size_t, int, int, int, void *, void *, const void *);
typedef int TransferCall(void *, size_t, int, int, void *, void *);

typedef struct {
    int version;
    int (*group_start)(void), (*group_end)(void);
    void *functions[OPERATIONS], *twins[OPERATIONS]; /* NULL where this NCCL has none */
} DataCalls;

/* Fills `calls` through `find`. Returns the name of a function that is missing, or NULL. */
static inline const char *bind_data_calls(DataCalls *calls, void *(*find)(void *, const char *),
                                          void *library, int version) {
    calls->version = version;
    if (!(calls->group_start = find(library, "ncclGroupStart"))) return "ncclGroupStart";
    if (!(calls->group_end = find(library, "ncclGroupEnd"))) return "ncclGroupEnd";
    for (int i = 0; i < OPERATIONS; i++) {
        const Row *row = &collectives[i];
        bool exists = row->function && version >= row->since;
        calls->functions[i] = exists ? find(library, row->function) : NULL;
        if (row->function && !row->since && !calls->functions[i]) return row->function;
        char twin[32];
        snprintf(twin, sizeof twin, "%sConfig", exists ? row->function : "");
        calls->twins[i] = exists && version >= HAS_CALL_CONFIG ? find(library, twin) : NULL;
    }
    return NULL;
}

static inline size_t block_bytes(const Call *call) {
    return call->count * dtypes[call->type].itemsize;
}

static inline size_t buffer_bytes(const Call *call, Side side, int size, int rank) {
    return block_bytes(call) * rows_in(&collectives[call->operation], call->sizes, side, size, rank);
}

static inline size_t part_count(const Call *call, Side side, int size, int rank) {
    return call->sizes ? call->count * call->sizes[side * size + rank] : call->count;
}

static inline int call_failed(int result) { return result && result != ncclInProgress; }

static inline int issue_as_transfers(const DataCalls *nccl, const Call *call, int size, int rank) {
    const Row *row = &collectives[call->operation];
    TransferCall *send = nccl->functions[OP_SEND], *recv = nccl->functions[OP_RECV];
    size_t itemsize = dtypes[call->type].itemsize;
    char *from = call->send, *to = call->recv;
    bool is_root = rank == call->root;
    void *stream = (void *)call->stream;
    int result = nccl->group_start();
    if (call_failed(result)) return result;
    for (int peer = 0; peer < size; peer++) {
        bool sends = reads_input(row, is_root) && writes_output(row, peer == call->root);
        bool receives = writes_output(row, is_root) && reads_input(row, peer == call->root);
        if (row->flow == TWO_PEERS) sends = peer == call->root, receives = peer == call->source;
        size_t sent = part_count(call, OF_INPUT, size, row->input == EACH ? peer : rank);
        size_t received = part_count(call, OF_OUTPUT, size, row->output == EACH ? peer : rank);
        if (sends && !call_failed(result))
            result = send(from, sent, call->type, peer, call->comm, stream);
        if (receives && !call_failed(result))
            result = recv(to, received, call->type, peer, call->comm, stream);
        if (row->input == EACH) from += sent * itemsize;
        if (row->output == EACH) to += received * itemsize;
    }
    int ended = nccl->group_end();
    return call_failed(result) ? result : ended;
}

static inline int issue_tuned(const DataCalls *nccl, const Call *call) {
    const Row *row = &collectives[call->operation];
    void *twin = nccl->twins[call->operation];
    void *comm = call->comm, *stream = (void *)call->stream, *send = call->send, *recv = call->recv;
    const void *config = call->tuning->config;
    int type = call->type, first = row->reduces ? call->op : call->root;
    if (!twin) return ncclInvalidUsage;
    if (row->reduces && has_root(row))
        return ((TunedCallWithInts *)twin)(send, recv, call->count, type, first, call->root, comm,
                                           stream, config);
    if (row->reduces || has_root(row))
        return ((TunedCallWithInt *)twin)(send, recv, call->count, type, first, comm, stream, config);
    return ((TunedCall *)twin)(send, recv, call->count, type, comm, stream, config);
}

static inline int issue_plainly(const DataCalls *nccl, const Call *call, int size, int rank) {
    const Row *row = &collectives[call->operation];
    void *function = nccl->functions[call->operation];
    void *comm = call->comm, *stream = (void *)call->stream, *send = call->send, *recv = call->recv;
    size_t count = call->count;
    int type = call->type, op = call->op, root = call->root;
    if (call->tuning) return issue_tuned(nccl, call);
    if (!function) return issue_as_transfers(nccl, call, size, rank);
    if (row->flow == ONE_PEER)
        return ((TransferCall *)function)(row->input ? send : recv, count, type, root, comm, stream);
    if (row->reduces && has_root(row))
        return ((CallWithInts *)function)(send, recv, count, type, op, root, comm, stream);
    if (row->reduces) return ((CallWithInt *)function)(send, recv, count, type, op, comm, stream);
    if (has_root(row)) return ((CallWithInt *)function)(send, recv, count, type, root, comm, stream);
    return ((PlainCall *)function)(send, recv, count, type, comm, stream);
}

/* One broadcast or reduction for each rank's part, which is also what torch makes of it. */
static inline int issue_from_each_root(const DataCalls *nccl, const Call *call, int size, int rank) {
    bool reduces = collectives[call->operation].reduces;
    char *place = reduces ? call->send : call->recv;
    Call part = *call;
    part.operation = reduces ? OP_REDUCE : OP_BROADCAST, part.sizes = NULL;
    int result = nccl->group_start();
    if (call_failed(result)) return result;
    for (part.root = 0; part.root < size && !call_failed(result); part.root++) {
        part.count = part_count(call, OF_INPUT, size, part.root);
        part.send = !reduces && part.root == rank ? call->send : place;
        part.recv = reduces && part.root == rank ? call->recv : place;
        if (part.count) result = issue_plainly(nccl, &part, size, rank);
        place += block_bytes(&part);
    }
    int ended = nccl->group_end();
    return call_failed(result) ? result : ended;
}

/* An average or a premultiplied sum on one rank. */
static inline int issue_scaled_alone(const DataCalls *nccl, Call head) {
    /* The same values, as a copy. NCCL also refuses to average float8 here. */
    if (head.op == ncclAvg) head.op = ncclSum;
    /* The kernel takes a block for each 16 KiB, up to 32, and rounds their shares down. That loses
     * nothing from a multiple of 16 KiB, nor from less than that. */
    size_t bytes = block_bytes(&head), even = bytes - bytes % (16 << 10);
    if (head.op == ncclSum || !has_defect(nccl->version, DROPS_TAIL_ALONE) || !even ||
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
static inline int issue_call(const DataCalls *nccl, const Call *given, int size, int rank) {
    Call call = *given;
    if (call.operation == OP_BARRIER) call.operation = OP_ALL_REDUCE;
    /* Reductions were refused earlier, and the rest only moves bytes. */
    if (call.type >= ncclFloat8e4m3 && nccl->version < HAS_FLOAT8) call.type = ncclUint8;
    if (call.sizes && size == 1) call.count *= call.sizes[0], call.sizes = NULL;
    if (call.sizes && takes_dim(&collectives[call.operation]))
        return issue_from_each_root(nccl, &call, size, rank);
    if (call.sizes) return issue_as_transfers(nccl, &call, size, rank);
    /* Premultiplied sums have the codes above that of the average. */
    if (size == 1 && call.op >= ncclAvg && collectives[call.operation].reduces)
        return issue_scaled_alone(nccl, call);
    return issue_plainly(nccl, &call, size, rank);
}

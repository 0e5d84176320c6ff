/* The entry points that move data, and the checks on their arguments. */
#include "host.h"

#include "readable.h"

static ncclResult_t check_buffer(const char *name, const char *role, const void *buffer) {
    if (!buffer) return fail(ncclInvalidArgument, "%s: the %s buffer is NULL", name, role);
    if (address_is_readable(buffer)) return ncclSuccess;
    return fail(ncclInvalidArgument, "%s: the %s buffer %p is not host memory; the host library "
                                     "cannot use device memory", name, role, buffer);
}

ncclResult_t check_running(Comm *comm, const char *caller) {
    TRY(comm_ready(comm));
    const char *state = comm->revoked ? "revoked" : comm->finalized ? "finalized"
                        : !comm->segment ? "not initialised" : NULL;
    if (state) return fail(ncclInvalidUsage, "%s: the communicator is %s", caller, state);
    return comm->out_of_step ? repeat_failure(comm, ncclRemoteError) : ncclSuccess;
}

static ncclResult_t check_call(Task *task) {
    Comm *comm = task->comm;
    const void *send = task->send, *recv = task->recv;
    const Row *row = &collectives[task->call.kind];
    const char *name = kind_name(task->call.kind);
    TRY(check_running(comm, name));
    if (comm->suspended) return fail(ncclInvalidUsage, "%s: the communicator is suspended", name);
    TRY(find_factor(comm, name, &task->call, &task->factor));
    Signature call = task->call;
    if (call.root < 0 || call.root >= comm->size)
        return fail(ncclInvalidArgument, "%s: rank %d is not among the %d ranks", name, call.root,
                    comm->size);
    if (call.type < 0 || call.type >= ncclNumTypes)
        return fail(ncclInvalidArgument, "%s: unknown type %d", name, call.type);
    if (comm->size == 1 && call.op == ncclAvg && call.type >= ncclFloat8e4m3)
        return fail(ncclInvalidArgument, "%s: NCCL cannot average float8 on one rank", name);
    if (call.count == 0) return ncclSuccess;

    bool is_root = comm->rank == call.root;
    if (reads_input(row, is_root)) TRY(check_buffer(name, "send", send));
    if (writes_output(row, is_root)) TRY(check_buffer(name, "receive", recv));
    if (row->input == EACH && row->output == EACH && send == recv)
        return fail(ncclInvalidArgument, "%s cannot work in place", name);
    return ncclSuccess;
}

static ncclResult_t issue(Operation kind, const void *send, void *recv, size_t count, int type,
                          int op, int root, ncclComm_t handle, cudaStream_t stream) {
    Comm *comm;
    TRY(spoil_group(comm_acquire(handle, kind_name(kind), &comm)));
    Task task = {.comm = comm, .call = {count, kind, type, op, root}, .send = send, .recv = recv,
                 .stream = stream};
    ncclResult_t result = check_call(&task);
    if (!comm->revoked) comm_stick(comm, result);
    bool collective = collectives[kind].flow != ONE_PEER;
    if (spoil_group(result) == ncclSuccess && (count > 0 || !collective)) {
        comm->used = true;
        result = start_work(task);
    }
    comm_release(comm);
    return result;
}

#define ON ncclComm_t comm, cudaStream_t stream
#define BUFFERS const void *send, void *recv, size_t count, int type

/* Defines a collective, and its twin that takes a config. */
#define COLLECTIVE(name, kind, op, root, ...)                                            \
    EXPORT ncclResult_t nccl##name(__VA_ARGS__) {                                        \
        return issue(kind, send, recv, count, type, op, root, comm, stream);             \
    }                                                                                    \
    EXPORT ncclResult_t nccl##name##Config(__VA_ARGS__, const ncclCollConfig_t *config) { \
        TRY(check_call_config(config));                                                  \
        return issue(kind, send, recv, count, type, op, root, comm, stream);             \
    }

COLLECTIVE(AllReduce, OP_ALL_REDUCE, op, 0, BUFFERS, int op, ON)
COLLECTIVE(Broadcast, OP_BROADCAST, ncclSum, root, BUFFERS, int root, ON)
COLLECTIVE(Reduce, OP_REDUCE, op, root, BUFFERS, int op, int root, ON)
COLLECTIVE(AllGather, OP_ALL_GATHER, ncclSum, 0, BUFFERS, ON)
COLLECTIVE(ReduceScatter, OP_REDUCE_SCATTER, op, 0, BUFFERS, int op, ON)
COLLECTIVE(AlltoAll, OP_ALL_TO_ALL, ncclSum, 0, BUFFERS, ON)
COLLECTIVE(Gather, OP_GATHER, ncclSum, root, BUFFERS, int root, ON)
COLLECTIVE(Scatter, OP_SCATTER, ncclSum, root, BUFFERS, int root, ON)

EXPORT ncclResult_t ncclBcast(void *buffer, size_t count, int type, int root, ON) {
    return issue(OP_BROADCAST, buffer, buffer, count, type, ncclSum, root, comm, stream);
}

EXPORT ncclResult_t ncclSend(const void *send, size_t count, int type, int peer, ON) {
    return issue(OP_SEND, send, NULL, count, type, ncclSum, peer, comm, stream);
}

EXPORT ncclResult_t ncclRecv(void *recv, size_t count, int type, int peer, ON) {
    return issue(OP_RECV, NULL, recv, count, type, ncclSum, peer, comm, stream);
}

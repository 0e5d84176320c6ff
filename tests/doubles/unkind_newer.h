/* The part of unkind_nccl.c for the functions that an older NCCL lacks. */

/* Checks a call, records it, and returns the failure that a test has asked for. */
static int begin(const char *name, int since, ncclComm_t comm, long number) {
    forbid(version() < since, name, "this version does not have the function");
    if (comm) use_idle(comm, name);
    record("%s comm=%p number=%ld", name, (void *)comm, number);
    return injected(name);
}

#define BEGIN(...) \
    for (int failure = begin(__VA_ARGS__); failure;) return failure

int ncclCommShrink(ncclComm_t comm, int *ranks, int count, ncclComm_t *out, ncclConfig_t *config,
                   int flags) {
    int rank = comm->rank;
    BEGIN("Shrink", 22703, comm, flags);
    if (comm->sticky || unkind_async_error) return comm->sticky ? comm->sticky : unkind_async_error;
    for (int i = 0; i < count; i++) {
        forbid(ranks[i] < 0 || ranks[i] >= comm->size || ranks[i] == comm->rank, "Shrink", "bad rank");
        forbid(i && ranks[i] == ranks[i - 1], "Shrink", "a rank is listed twice");
        rank -= ranks[i] < comm->rank;
    }
    if (flags) raise_flag(comm, "Shrink"), drain(comm);
    *out = NULL;
    comm->child = new_comm(comm->size - count, rank, config);
    if (!config) comm->child->blocking = comm->blocking;
    comm->whole = comm->child->whole = 1;
    link_child(comm, 0, ++comm->children);
    comm->slot = out, comm->dividing = SHRINK;
    comm->never_ends = comm->left_unfinished == SHRINK && comm->child->size > 1;
    return now_or_at_group_end(start_quietly, comm);
}

int ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id) {
    BEGIN("CommGetUniqueId", 22902, comm, 0);
    comm->has_id = 1;
    return memset(id, 7, sizeof *id), ncclSuccess;
}

int ncclCommGrow(ncclComm_t comm, int size, ncclUniqueId *id, int rank, ncclComm_t *out,
                 ncclConfig_t *config) {
    BEGIN("Grow", 22902, comm, id != NULL);
    forbid(comm ? rank != -1 || size <= comm->size : !id || rank < 0, "Grow", "bad arguments");
    /* The first and the last rank wait for the id inside the call, in either mode. */
    if (comm && !comm->has_id && (comm->rank == 0 || comm->rank == comm->size - 1))
        for (int failure = wait_for_peer(comm); failure;) return failure;
    ncclComm_t grown = new_comm(size, comm ? comm->rank : rank, config);
    if (comm && !config) grown->blocking = comm->blocking;
    grown->grows = comm;
    grown->origin = comm ? comm->origin * 1000003 + ++comm->children : (uintptr_t)grown;
    return *out = grown, start_quietly(grown);
}

static int finish_revoke(ncclComm_t comm) {
    forbid(comm->users, "Revoke", "another thread is inside NCCL on this communicator");
    abandon(comm);
    comm->sticky = 0, comm->whole = comm->is_revoking = 1;
    return start(comm);
}

int ncclCommRevoke(ncclComm_t comm, int flags) {
    use(comm, "Revoke");
    forbid(comm->finalized, "Revoke", "called twice, or after finalize");
    forbid(version() < 22807, "Revoke", "this version does not have the function");
    record("Revoke comm=%p number=%d", (void *)comm, flags);
    for (int failure = injected("Revoke"); failure;) return failure;
    comm->revoked = comm->finalized = 1;
    raise_flag(comm, "Revoke");
    return now_or_at_group_end(finish_revoke, comm);
}

static int set_suspended(const char *name, ncclComm_t comm, int suspended) {
    BEGIN(name, 22907, comm, 0);
    forbid(comm->suspended == suspended, name, "it is in that state already");
    if (comm->has_shared) return ncclUnhandledCudaError; /* it lists memory that a child freed */
    comm->suspended = suspended; /* resume restores this rank's memory before it waits */
    return start(comm);
}

int ncclCommSuspend(ncclComm_t comm) { return set_suspended("Suspend", comm, 1); }
int ncclCommResume(ncclComm_t comm) { return set_suspended("Resume", comm, 0); }

int ncclCommMemStats(ncclComm_t comm, int which, uint64_t *value) {
    BEGIN("MemStats", 22907, comm, which);
    return *value = (uint64_t[]){300, comm->suspended, 20, 320}[which], ncclSuccess;
}

int ncclMemAlloc(void **memory, size_t size) {
    int device;
    cudaGetDevice(&device);
    BEGIN("MemAlloc", 21901, NULL, device);
    return cudaMalloc(memory, (size + 4095) / 4096 * 4096), ncclSuccess;
}

int ncclMemFree(void *memory) { return cudaFree(memory), begin("MemFree", 21901, NULL, 0); }

int ncclCommRegister(ncclComm_t comm, void *buffer, size_t size, void **handle) {
    BEGIN("Register", 21901, comm, size);
    return comm->registrations++, *handle = buffer, ncclSuccess;
}

int ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, void **window, int flags) {
    (void)size;
    BEGIN("WindowRegister", 22703, comm, flags);
    comm->registrations++;
    comm->slot = (ncclComm_t *)window, comm->child = buffer; /* stored when the call ends */
    return start(comm), ncclSuccess;
}

static int deregister(const char *name, int since, ncclComm_t comm) {
    BEGIN(name, since, comm, 0);
    forbid(comm->registrations-- <= 0, name, "nothing is registered");
    return ncclSuccess;
}

int ncclCommDeregister(ncclComm_t comm) { return deregister("Deregister", 21901, comm); }
int ncclCommWindowDeregister(ncclComm_t comm) { return deregister("WindowDeregister", 22703, comm); }

int ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int on_host, ncclComm_t comm) {
    BEGIN("RedOpCreate", 0, comm, on_host);
    forbid(comm->reductions == 256, "RedOpCreate", "too many reductions for this stand-in");
    if (type == ncclFloat32) comm->factors[comm->reductions] = *(float *)scalar;
    return *op = FIRST_OP + comm->reductions++, ncclSuccess;
}

int ncclRedOpDestroy(int op, ncclComm_t comm) {
    BEGIN("RedOpDestroy", 0, comm, op);
    forbid(comm->reductions-- <= 0, "RedOpDestroy", "no such reduction");
    return ncclSuccess;
}

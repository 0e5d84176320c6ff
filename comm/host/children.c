/* Communicators that are made from another: split, shrink and grow. */
#include "host.h"

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ull;
    return hash ^ hash >> 29;
}

/* An id that each rank works out alone, for when the parent cannot carry one. */
static ncclResult_t derive_id(const Comm *parent, uint64_t occasion, int leader, Id *id) {
    TRY(make_id(id));
    id->token = mix(mix(parent->token, occasion), leader);
    id->creator = parent->segment->members[leader].process;
    return ncclSuccess;
}

static Comm *new_child(const Comm *parent, Settings settings) {
    Comm *child = comm_new(settings, parent->device);
    if (child) child->timeout = parent->timeout;
    else fail(ncclSystemError, "out of memory");
    return child;
}

static bool is_excluded(const uint64_t *excluded, int rank) {
    return excluded[rank / 64] >> rank % 64 & 1;
}

static ncclResult_t join_survivors(Comm *parent, const uint64_t *excluded, Comm *child) {
    uint64_t ranks = SHRINK;
    int leader = -1;
    for (int peer = 0; peer < parent->size; peer++) {
        if (is_excluded(excluded, peer)) continue;
        if (leader < 0) leader = peer;
        ranks = mix(ranks, peer + 1);
        child->size++;
        child->rank += peer < parent->rank;
    }
    Record *earlier = *find_record(&parent->shrinks, ranks);
    Id id;
    TRY(derive_id(parent, mix(ranks, earlier ? earlier->count : 0), leader, &id));
    TRY(join(child, id, parent));
    return add_record(&parent->shrinks, ranks) ? ncclSuccess : fail(ncclSystemError, "out of memory");
}

ncclResult_t run_shrink(Task *task) {
    Comm *child = new_child(task->comm, task->settings);
    if (!child) return ncclSystemError;
    ncclResult_t result = join_survivors(task->comm, task->excluded, child);
    *task->child = child->handle;
    comm_release(child);
    return result;
}

typedef struct { int color, key; Id id; } Wish;

static ncclResult_t exchange_wishes(Comm *parent, const Wish *own, Wish *all) {
    Signature call = {sizeof *own, SPLIT, ncclUint8, ncclSum, 0};
    if (!parent->revoked) return run_collective(parent, call, (const char *)own, (char *)all, NULL);
    /* The ranks of a revoked parent may be out of step, so they meet afresh. */
    const uint64_t nobody[MAX_RANKS / 64] = {0};
    Comm *temporary = new_child(parent, parent->settings);
    if (!temporary) return ncclSystemError;
    ncclResult_t result = join_survivors(parent, nobody, temporary);
    if (!result) result = run_collective(temporary, call, (const char *)own, (char *)all, NULL);
    comm_retire(temporary);
    comm_release(temporary);
    return result;
}

static void join_family(Comm *parent, Comm *child) {
    if (!parent->family && (parent->family = malloc(sizeof *parent->family))) *parent->family = 1;
    if ((child->family = parent->family)) ++*child->family;
}

ncclResult_t run_split(Task *task) {
    Comm *parent = task->comm;
    Wish own = {task->color, task->key, {0}}, all[MAX_RANKS];
    TRY(make_id(&own.id));
    TRY(exchange_wishes(parent, &own, all));
    if (own.color == NCCL_NO_COLOR) return ncclSuccess;

    Comm *child = new_child(parent, task->settings);
    if (!child) return ncclSystemError;
    if (parent->settings.split_share && !parent->revoked) join_family(parent, child);
    int leader = -1;
    for (int peer = 0; peer < parent->size; peer++) {
        if (all[peer].color != own.color) continue;
        child->size++;
        child->rank += all[peer].key < own.key || (all[peer].key == own.key && peer < parent->rank);
        if (leader < 0 || all[peer].key < all[leader].key) leader = peer;
    }
    ncclResult_t result = join(child, all[leader].id, parent);
    *task->child = child->handle;
    comm_release(child);
    return result;
}

static ncclResult_t check_parent(Comm *parent) {
    TRY(comm_ready(parent));
    return parent->segment ? ncclSuccess : fail(ncclInvalidUsage, "the parent is not initialised");
}

static ncclResult_t start_child(Task task, const ncclConfig_t *config) {
    *task.child = NULL;
    if (config) TRY(read_settings(config, &task.settings));
    ncclResult_t result = submit(task);
    return result == ncclInProgress ? ncclSuccess : result; /* NCCL's answer while it runs */
}

static ncclResult_t split(Comm *parent, int color, int key, ncclComm_t *out,
                          const ncclConfig_t *config) {
    Task task = {.comm = parent, .call.kind = SPLIT, .color = color, .key = key,
                 .settings = parent->settings, .child = out};
    TRY(require(out, "the address for the communicator"));
    TRY(check_parent(parent));
    if (parent->out_of_step && !parent->revoked) return repeat_failure(parent, ncclRemoteError);
    return start_child(task, color == NCCL_NO_COLOR ? NULL : config);
}

EXPORT ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t *out,
                                  ncclConfig_t *config) {
    WITH_COMM("CommSplit", spoil_group(split(comm, color, key, out, config)));
}

static int compare_ranks(const void *a, const void *b) {
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static ncclResult_t shrink(Comm *parent, int *ranks, int count, ncclComm_t *out,
                           const ncclConfig_t *config) {
    Task task = {.comm = parent, .call.kind = SHRINK, .settings = parent->settings, .child = out};
    TRY(require(out, "the address for the communicator"));
    TRY(require(ranks, "the list of ranks to exclude"));
    if (count < 1) return fail(ncclInvalidArgument, "the list of ranks to exclude is empty");
    qsort(ranks, count, sizeof *ranks, compare_ranks); /* NCCL sorts the caller's list too */
    for (int i = 0; i < count; i++) {
        int rank = ranks[i];
        if (rank < 0 || rank >= parent->size || rank == parent->rank || (i && rank == ranks[i - 1]))
            return fail(ncclInvalidArgument, "rank %d cannot be excluded: it is the caller, listed "
                                             "twice or not among the %d", rank, parent->size);
        task.excluded[rank / 64] |= 1ull << rank % 64;
    }
    /* Where we report a lost peer, NCCL reports nothing, and so allows the shrink. */
    if (!parent->out_of_step || parent->state == ncclInProgress) TRY(check_parent(parent));
    parent->stopping = false;
    return start_child(task, config);
}

EXPORT ncclResult_t ncclCommShrink(ncclComm_t handle, int *ranks, int count, ncclComm_t *out,
                                   ncclConfig_t *config, int flags) {
    (void)flags; /* a call that has returned has left no work to abort */
    WITH_COMM("CommShrink", spoil_group(shrink(comm, ranks, count, out, config)));
}

static ncclResult_t next_grow_id(Comm *parent, Id *id) {
    TRY(check_parent(parent));
    return derive_id(parent, mix(INIT, parent->grows), 0, id);
}

static ncclResult_t give_grow_id(Comm *parent, ncclUniqueId *out) {
    Id id;
    TRY(require(out, "the address for the unique id"));
    TRY(next_grow_id(parent, &id));
    memset(out, 0, sizeof *out);
    memcpy(out, &id, sizeof id);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetUniqueId(ncclComm_t handle, ncclUniqueId *out) {
    WITH_COMM("CommGetUniqueId", give_grow_id(comm, out));
}

static ncclResult_t grow_existing(Comm *parent, int size, int rank, ncclComm_t *out,
                                  const ncclConfig_t *config) {
    Settings settings = parent->settings;
    Id id;
    if (size <= parent->size)
        return fail(ncclInvalidArgument, "%d ranks cannot grow to %d", parent->size, size);
    *out = NULL;
    if (rank != -1) return fail(ncclInvalidArgument, "an existing rank passes -1, not %d", rank);
    TRY(next_grow_id(parent, &id));
    if (config) TRY(read_settings(config, &settings));
    parent->grows++;
    return start_init(out, size, id, parent->rank, settings, parent->device);
}

static ncclResult_t grow_with(ncclComm_t handle, int size, int rank, ncclComm_t *out,
                              const ncclConfig_t *config) {
    WITH_COMM("CommGrow", grow_existing(comm, size, rank, out, config));
}

static ncclResult_t grow_new(int size, const ncclUniqueId *given, int rank, ncclComm_t *out,
                             const ncclConfig_t *config) {
    Settings settings;
    Id id;
    *out = NULL;
    TRY(require(given, "a new rank's unique id"));
    TRY(read_settings(config, &settings));
    memcpy(&id, given, sizeof id);
    return start_init(out, size, id, rank, settings, current_device());
}

EXPORT ncclResult_t ncclCommGrow(ncclComm_t handle, int size, const ncclUniqueId *id, int rank,
                                 ncclComm_t *out, ncclConfig_t *config) {
    TRY(require(out, "the address for the communicator"));
    if (size < 1) return fail(ncclInvalidArgument, "a communicator cannot have %d ranks", size);
    ncclResult_t result = handle ? grow_with(handle, size, rank, out, config)
                                 : grow_new(size, id, rank, out, config);
    return result == ncclInProgress ? ncclSuccess : spoil_group(result);
}

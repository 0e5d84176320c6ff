/* An NCCL that moves no data between ranks, records every call, reports any version, and fails as
 * the real one does. Whatever would corrupt or crash the real one ends the process here. It needs
 * the CUDA stand-in. Its ranks are imaginary: one process can hold rank 0 of 4. */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nccl_abi.h"

int cudaGetDevice(int *device);
int cudaSetDevice(int device);
int cudaMalloc(void **memory, size_t size), cudaFree(void *memory);
void standin_stall(void *stream), standin_complete_all(void);
int standin_is_capturing(void *stream);
int cudaEventCreateWithFlags(void **event), cudaEventRecord(void *event, void *stream);
int cudaEventQuery(void *event);

/* Tests set these. */
_Atomic int unkind_peer_absent; /* init, split, destroy and collectives wait inside NCCL */
_Atomic int unkind_peer_dead;   /* collectives succeed, and their stream never completes */
_Atomic int unkind_survivor_absent; /* a shrink waits, and then leaves its message behind */
_Atomic int unkind_graph_alive; /* a capture sets it; finalize and abort then wait for it */
_Atomic int unkind_calls_until_failure; /* that call fails, whichever it is */
_Atomic int unkind_async_error;
_Atomic int unkind_failure_code;
char unkind_failing_call[64];

enum { FIRST_OP = 70000 };

struct ncclComm {
    int alive, size, rank, device, blocking, sticky, finalized, shares, has_net_name;
    int revoked, suspended, captured, whole, registrations, reductions;
    _Atomic int users, polls_left;
    _Atomic int stopping;      /* NCCL's abort flag */
    _Atomic int finalizing;
    uint64_t origin;           /* the same for all the ranks of a communicator */
    int children, has_shared, has_id;
    enum { NOTHING, SPLIT, SHRINK } dividing, left_unfinished;
    int never_ends;            /* the call in progress has met what an unfinished one left */
    ncclComm_t linked, grows;  /* the child whose flag it sets too; the parent that it waits on */
    int link_dangles;
    void *stuck;               /* an event behind work that waits for a dead peer */
    int stuck_turn;            /* among all the communicators' stuck work */
    int is_revoking;
    int has_launch;
    float factors[256];
    void *stream;
    ncclComm_t *slot, child;
};

static struct ncclComm pool[64];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char log_text[1 << 22], last_error[256];
static size_t log_length;
static _Atomic int open_groups; /* in all threads */
static _Atomic int leaks, stuck_turns;
static _Thread_local struct {
    int depth, stray, error, count, endings;
    ncclComm_t comms[256];
    struct { int (*finish)(ncclComm_t); ncclComm_t comm; } ending[64];
} group;

const char *unkind_log(void) { return log_text; }
static int open_group(void) {
    open_groups++;
    return ++group.depth;
}

int unkind_open_groups(void) { return open_groups; }

int unkind_live_handles(void) {
    int count = leaks;
    for (int i = 0; i < 64; i++) count += pool[i].alive;
    return count;
}

void unkind_clear_log(void) { memset(log_text, 0, log_length), log_length = 0; }

__attribute__((format(printf, 1, 2))) static void record(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    if (log_length < sizeof log_text - 1024) {
        log_length += vsprintf(log_text + log_length, format, arguments);
        log_text[log_length++] = '\n';
    }
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

static void forbid(int condition, const char *name, const char *what) {
    if (!condition) return;
    fprintf(stderr, "unkind NCCL: %s: %s\n", name, what);
    abort();
}

static int version(void) {
    const char *text = getenv("UNKIND_VERSION");
    return text ? atoi(text) : 23007;
}

static int injected(const char *name) {
    int is_due = unkind_calls_until_failure && --unkind_calls_until_failure == 0;
    if (!is_due && strcmp(name, unkind_failing_call) != 0) return ncclSuccess;
    unkind_failing_call[0] = 0;
    sprintf(last_error, "injected failure in %s", name);
    return unkind_failure_code;
}

static void use(ncclComm_t comm, const char *name) {
    forbid(comm < pool || comm >= pool + 64 || !comm->alive, name, "the handle is not alive");
}

static void use_idle(ncclComm_t comm, const char *name) {
    use(comm, name);
    forbid(comm->users, name, "another thread is inside NCCL on this communicator");
    forbid(comm->polls_left, name, "the previous call is still in progress");
}

/* The ranks that a shrink has kept are all alive. */
static int misses_peer(ncclComm_t comm) {
    if (comm->never_ends || (comm->dividing == SHRINK && unkind_survivor_absent)) return 1;
    return unkind_peer_absent && comm->size > 1 && !comm->whole;
}

static void wait_for_graphs(ncclComm_t comm) {
    while (comm->captured && unkind_graph_alive) usleep(1000);
}

/* A member's grow waits on the parent's sockets, which only heed the parent's flag. */
static int is_held_by_parent(ncclComm_t comm) {
    if (!comm->grows || !misses_peer(comm)) return 0;
    use(comm->grows, "Grow");
    return !comm->grows->stopping;
}

static int wait_for_peer(ncclComm_t comm) {
    comm->users++;
    while (misses_peer(comm) && (!comm->stopping || is_held_by_parent(comm))) usleep(1000);
    int result = misses_peer(comm) && comm->stopping ? ncclInternalError : ncclSuccess;
    comm->users--;
    return result;
}

static void raise_flag(ncclComm_t comm, const char *name) {
    forbid(comm->link_dangles, name, "it writes to the flag of a failed child, which was freed");
    comm->stopping = 1;
}

static int is_stuck(ncclComm_t comm) {
    return comm->alive && !comm->stopping && comm->stuck && cudaEventQuery(comm->stuck) &&
           cudaEventQuery(comm->stuck); /* new work is never done when it is first asked about */
}

/* A kernel sees the abort flag only once it runs. */
static int is_queued_behind_another(ncclComm_t comm) {
    for (ncclComm_t other = pool; other < pool + 64; other++)
        if (other->stuck_turn < comm->stuck_turn && other->device == comm->device &&
            other->stream == comm->stream && is_stuck(other))
            return 1;
    return 0;
}

/* For a revoke or a shrink. It lowers the flag even if an abort has raised that too. */
static void drain(ncclComm_t comm) {
    while (is_queued_behind_another(comm)) usleep(1000);
    standin_complete_all();
    comm->stopping = comm->is_revoking = 0;
}

/* Freeing memory waits for every kernel on the device. */
static int release(ncclComm_t comm) {
    for (ncclComm_t other = pool; other < pool + 64; other++) {
        while (other != comm && other->device == comm->device && is_stuck(other)) usleep(1000);
        if (other->alive && other->linked == comm) other->link_dangles = 1;
    }
    leaks += comm->suspended;
    return comm->alive = 0, ncclSuccess;
}

/* In a group, what ends a communicator runs at the group's end. */
static int now_or_at_group_end(int (*finish)(ncclComm_t), ncclComm_t comm) {
    if (!group.depth || (version() < 22203 && comm->stopping)) return finish(comm);
    group.ending[group.endings].finish = finish;
    return group.ending[group.endings++].comm = comm, ncclSuccess;
}

/* The lowest free address is taken, so addresses are reused at once. */
static ncclComm_t new_comm(int size, int rank, const ncclConfig_t *config) {
    pthread_mutex_lock(&lock);
    ncclComm_t comm = pool;
    while (comm->alive) comm++;
    *comm = (struct ncclComm){.alive = 1, .size = size, .rank = rank, .blocking = 1};
    pthread_mutex_unlock(&lock);
    cudaGetDevice(&comm->device);
    if (config) {
        comm->blocking = config->blocking != 0;
        comm->shares = config->splitShare == 1;
        comm->has_net_name = config->netName != NULL;
    }
    if (getenv("NCCL_COMM_BLOCKING")) comm->blocking = atoi(getenv("NCCL_COMM_BLOCKING"));
    return comm;
}

static const char *hex(const void *data, size_t size, char *text) {
    for (size_t i = 0; i < size; i++) sprintf(text + 2 * i, "%02x", ((const uint8_t *)data)[i]);
    return text;
}

/* For a call that was cut short. A split or a shrink still stores its child. */
static void abandon(ncclComm_t comm) {
    if (comm->slot) *comm->slot = comm->child;
    forbid(comm->dividing && !comm->child, "Split", "a failure without a color writes through NULL");
    if (comm->dividing) comm->left_unfinished = comm->dividing;
    comm->slot = NULL, comm->dividing = NOTHING;
    comm->polls_left = comm->has_launch = comm->never_ends = 0;
}

static void complete(ncclComm_t comm) {
    int before;
    if (comm->is_revoking) drain(comm);
    if (comm->slot) *comm->slot = comm->child;
    if (comm->dividing && comm->child) comm->linked = NULL;
    comm->dividing = NOTHING, comm->grows = NULL;
    if (comm->has_launch) {
        record("launch comm=%p stream=%p", (void *)comm, comm->stream);
        cudaGetDevice(&before);
        if (before != comm->device) cudaSetDevice(comm->device);
        if (unkind_peer_dead && !comm->whole) {
            standin_stall(comm->stream);
            if (!comm->stuck) cudaEventCreateWithFlags(&comm->stuck);
            cudaEventRecord(comm->stuck, comm->stream), comm->stuck_turn = ++stuck_turns;
        }
        if (before != comm->device) cudaSetDevice(before);
    }
    comm->slot = NULL;
    comm->has_launch = 0;
}

static int start(ncclComm_t comm) {
    if (!comm->blocking) {
        comm->polls_left = 3;
        return ncclInProgress;
    }
    int result = wait_for_peer(comm);
    (result ? abandon : complete)(comm);
    return result;
}

/* Split, shrink and grow report success even while they run. */
static int start_quietly(ncclComm_t comm) {
    int result = start(comm);
    return result == ncclInProgress ? ncclSuccess : result;
}

static void link_child(ncclComm_t comm, int shares, uint64_t occasion) {
    if (!comm->child) return;
    comm->child->origin = comm->origin * 1000003 + occasion;
    comm->has_shared |= shares, comm->child->has_shared = shares;
    comm->linked = shares ? NULL : comm->child, comm->link_dangles = 0;
}

int ncclGetVersion(int *out) { return *out = version(), ncclSuccess; }
const char *ncclGetLastError(void) { return last_error; }
const char *ncclGetErrorString(int result) { return result ? "unkind error" : "no error"; }

int ncclGetUniqueId(ncclUniqueId *id) {
    static _Atomic long made;
    record("GetUniqueId");
    *id = (ncclUniqueId){0};
    sprintf(id->internal + 8, "%d-%ld", getpid(), ++made);
    id->internal[127] = -3;
    return injected("GetUniqueId");
}

int ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                           ncclConfig_t *config) {
    char id_text[257], config_text[513] = "";
    forbid(*out != NULL, "Init", "the slot for the handle is not NULL");
    ncclComm_t comm = *out = new_comm(size, rank, config);
    record("Init comm=%p size=%d rank=%d device=%d uid=x%s config=x%s", (void *)comm, size, rank,
           comm->device, hex(&id, sizeof id, id_text),
           hex(config, config ? config->size : 0, config_text));
    for (size_t i = 0; i < sizeof id; i++) comm->origin = comm->origin * 131 + id.internal[i];
    int failure = injected("Init");
    if (failure) return group.stray = open_group(), failure; /* and a handle */
    return start(comm);
}

int ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
    return *out = NULL, ncclCommInitRankConfig(out, size, id, rank, NULL);
}

int ncclCommInitRankScalable(ncclComm_t *out, int size, int rank, int count, ncclUniqueId *ids,
                             ncclConfig_t *config) {
    record("InitScalable count=%d", count);
    return *out = NULL, ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

int ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *out, ncclConfig_t *config) {
    char text[513] = "";
    use_idle(comm, "Split");
    forbid(config && config->minCTAs > config->maxCTAs, "Split", "a rejected config frees memory");
    forbid(config && config->netName && comm->shares && !comm->has_net_name && version() >= 22807,
           "Split", "the parent's netName is NULL");
    *out = NULL;
    comm->child = color == NCCL_NO_COLOR ? NULL : new_comm(comm->size, comm->rank, config);
    if (comm->child && !config) comm->child->blocking = comm->blocking;
    record("Split comm=%p color=%d key=%d child=0x%lx config=x%s", (void *)comm, color, key,
           (unsigned long)comm->child, hex(config, config ? config->size : 0, text));
    link_child(comm, comm->shares && !comm->revoked, ++comm->children * 1009ul + color);
    int failure = injected("Split");
    forbid(failure && !comm->child, "Split", "a failure without a color writes through NULL");
    if (failure) return *out = comm->child, failure;
    comm->slot = out, comm->dividing = SPLIT, comm->never_ends = comm->left_unfinished;
    return start_quietly(comm);
}

int ncclCommGetAsyncError(ncclComm_t comm, int *state) {
    use(comm, "GetAsyncError");
    int waits = misses_peer(comm) || (comm->is_revoking && is_queued_behind_another(comm));
    if (comm->polls_left && !waits && --comm->polls_left == 0) complete(comm);
    *state = comm->polls_left ? ncclInProgress : comm->sticky ? comm->sticky : unkind_async_error;
    return ncclSuccess;
}

#define QUERY(name, member)                       \
    int nccl##name(ncclComm_t comm, int *out) {   \
        use(comm, #name);                         \
        forbid(comm->polls_left, #name, "the previous call is still in progress"); \
        return *out = comm->member, ncclSuccess;  \
    }
QUERY(CommCount, size) QUERY(CommUserRank, rank) QUERY(CommCuDevice, device)

static int finalize(ncclComm_t comm) {
    for (ncclComm_t other = pool; version() >= 23100 && other < pool + 64; other++)
        while (other->alive && other->origin == comm->origin && !other->finalizing) usleep(1000);
    return comm->blocking ? ncclSuccess : start(comm);
}

int ncclCommFinalize(ncclComm_t comm) {
    use_idle(comm, "Finalize");
    record("Finalize comm=%p", (void *)comm);
    forbid(comm->finalized++, "Finalize", "called twice, or after a revoke");
    forbid(comm->suspended, "Finalize", "the communicator is suspended");
    wait_for_graphs(comm);
    int failure = injected("Finalize");
    comm->finalizing = 1;
    return failure ? failure : now_or_at_group_end(finalize, comm);
}

int ncclCommDestroy(ncclComm_t comm) {
    use_idle(comm, "Destroy");
    record("Destroy comm=%p", (void *)comm);
    int failure = comm->sticky ? comm->sticky : injected("Destroy");
    if (failure) return group.stray = open_group(), failure; /* frees nothing */
    wait_for_peer(comm);
    return release(comm);
}

static int finish_abort(ncclComm_t comm) {
    use(comm, "Abort");
    forbid(comm->users, "Abort", "another thread is inside NCCL on this communicator");
    wait_for_graphs(comm);
    abandon(comm);
    return release(comm);
}

int ncclCommAbort(ncclComm_t comm) {
    use(comm, "Abort");
    forbid(group.stray, "Abort", "a failed call left its group open, so this would only be queued");
    record("Abort comm=%p", (void *)comm);
    raise_flag(comm, "Abort");
    while (comm->polls_left && is_held_by_parent(comm)) usleep(1000);
    return now_or_at_group_end(finish_abort, comm);
}

int ncclGroupStart(void) { return record("GroupStart"), open_group(), ncclSuccess; }

int ncclGroupEnd(void) {
    if (!group.depth) return strcpy(last_error, "not in a group call"), ncclInvalidUsage;
    int device;
    cudaGetDevice(&device);
    record("GroupEnd device=%d", device);
    open_groups--;
    if (--group.depth) return ncclSuccess;
    int error = group.error ? group.error : injected("GroupEnd"), result = error;
    for (int i = 0; i < group.count; i++) {
        ncclComm_t comm = group.comms[i];
        use_idle(comm, "GroupEnd");
        forbid(comm->blocking != group.comms[0]->blocking, "GroupEnd", "the modes are mixed");
        if (error) comm->has_launch = 0;
        else result = start(comm);
    }
    for (int i = 0; i < group.endings && !error; i++)
        result = group.ending[i].finish(group.ending[i].comm);
    group.count = group.endings = group.error = group.stray = 0;
    return result;
}

/* The kernel for one rank. Each block takes an equal share, which some releases round down. */
static void reduce_alone(const float *send, float *recv, size_t count, int op, ncclComm_t comm) {
    size_t blocks = count > 32 * 4096 ? 32 : (count + 4095) / 4096, reached = count;
    if (count && op >= ncclAvg && version() >= 21901 && version() <= 22903)
        reached = (count / blocks + 3) / 4 * 4 * blocks;
    float factor = op >= FIRST_OP ? comm->factors[op - FIRST_OP] : 1;
    for (size_t i = 0; i < count && i < reached; i++) recv[i] = send[i] * factor;
}

static int issue(const char *name, int since, const void *send, void *recv, size_t count, int type,
                 int op, int root, ncclComm_t comm, void *stream, const ncclCollConfig_t *config) {
    int device;
    char config_text[513] = "";
    use_idle(comm, name);
    forbid(version() < since, name, "this version does not have the function");
    forbid(type >= (version() < 22403 ? ncclFloat8e4m3 : ncclNumTypes), name, "unknown type");
    forbid(comm->revoked || comm->suspended, name, "the communicator is revoked or suspended");
    if (standin_is_capturing(stream)) comm->captured = unkind_graph_alive = 1;
    forbid(root < 0 || root >= comm->size, name, "the root is out of range");
    cudaGetDevice(&device);
    record("%s comm=%p send=0x%lx recv=0x%lx count=%zu type=%d op=%d root=%d stream=0x%lx device=%d"
           " config=x%s", name, (void *)comm, (unsigned long)send, (unsigned long)recv, count, type,
           op, root, (unsigned long)stream, device, hex(config, config ? config->size : 0, config_text));
    int failure = comm->sticky ? comm->sticky : op >= FIRST_OP + 256 ? ncclInvalidArgument : injected(name);
    if (failure) {
        if (!comm->blocking) comm->sticky = failure;
        if (group.depth) group.error = failure;
        return failure;
    }
    if (comm->size == 1 && type == ncclFloat32 && strstr(name, "Reduce"))
        reduce_alone(send, recv, count, op, comm);
    comm->stream = stream;
    if (!group.depth) return comm->has_launch = 1, start(comm);
    if (!comm->has_launch) group.comms[group.count++] = comm;
    return comm->has_launch = 1, ncclSuccess;
}

#define BUFFERS const void *send, void *recv, size_t count, int type
#define ON ncclComm_t comm, void *stream
#define DEFINE(name, since, parameters, send, recv, op, root) \
    int nccl##name parameters { \
        return issue(#name, since, send, recv, count, type, op, root, comm, stream, NULL); \
    }
#define COLLECTIVE(name, since, op, root, ...) \
    DEFINE(name, since, (__VA_ARGS__), send, recv, op, root) \
    int nccl##name##Config(__VA_ARGS__, const ncclCollConfig_t *config) { \
        forbid(config && config->magic != NCCL_MAGIC, #name, "the config is not one"); \
        return issue(#name "Config", HAS_CALL_CONFIG, send, recv, count, type, op, root, comm, \
                     stream, config); \
    }
COLLECTIVE(AllReduce, 0, op, 0, BUFFERS, int op, ON)
COLLECTIVE(Broadcast, 0, 0, root, BUFFERS, int root, ON)
DEFINE(Bcast, 0, (void *data, size_t count, int type, int root, ON), data, data, 0, root)
COLLECTIVE(Reduce, 0, op, root, BUFFERS, int op, int root, ON)
COLLECTIVE(AllGather, 0, 0, 0, BUFFERS, ON)
COLLECTIVE(ReduceScatter, 0, op, 0, BUFFERS, int op, ON)
COLLECTIVE(AlltoAll, 22803, 0, 0, BUFFERS, ON)
COLLECTIVE(Gather, 22803, 0, root, BUFFERS, int root, ON)
COLLECTIVE(Scatter, 22803, 0, root, BUFFERS, int root, ON)
DEFINE(Send, 0, (const void *send, size_t count, int type, int peer, ON), send, NULL, 0, peer)
DEFINE(Recv, 0, (void *recv, size_t count, int type, int peer, ON), NULL, recv, 0, peer)

#include "unkind_newer.h"

int ncclSignal(int peer, int index, int context, unsigned flags, ON) {
    return (void)index, (void)context, (void)flags,
           issue("Signal", 22902, NULL, NULL, 0, 0, 0, peer, comm, stream, NULL);
}

/* The list below has this too, so its definition goes under another name. */
#define ncclSignal unused_signal
#define ABSENT(name) \
    int name(void) { return record(#name), ncclInvalidUsage; }
#include "absent.h"
ABSENT(ncclCommInitAll) ABSENT(ncclCommQueryProperties) ABSENT(ncclWinGetUserPtr)

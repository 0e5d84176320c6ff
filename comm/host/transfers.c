/* Sends and receives. Those of one group advance together, in order on each channel. No data
 * moves until both ends have posted, so no send completes before its receive begins. */
#include "host.h"

typedef struct {
    Task *sends[MAX_RANKS], *receives[MAX_RANKS]; /* the next task for each peer */
    size_t unfinished;
    ncclResult_t result;
} Progress;

typedef struct {
    bool sending;
    ChannelEnd *own, *other;
    char *ring;
} Route;

static Route route_of(Comm *comm, const Task *task) {
    bool sending = task->call.kind == OP_SEND;
    int peer = task->call.root;
    size_t index = sending ? comm->rank * comm->size + peer : peer * comm->size + comm->rank;
    Channel *channel = &comm->channels[index];
    return (Route){sending, sending ? &channel->sender : &channel->receiver,
                   sending ? &channel->receiver : &channel->sender,
                   comm->rings + index * RING_CHUNKS * comm->chunk_bytes};
}

static bool can_advance(Comm *comm, const Task *task) {
    Route route = route_of(comm, task);
    if (!task->posted) return true;
    if (!task->matched) return route.other->messages >= route.own->messages;
    return route.own->chunks < route.other->chunks + (route.sending ? RING_CHUNKS : 0);
}

/* Takes one step that can_advance has allowed, and returns whether the task is over. */
static bool advance(Comm *comm, Task *task, ncclResult_t *result) {
    Route route = route_of(comm, task);
    size_t left = task->call.count * type_bytes(task->call.type) - task->done;
    if (!task->posted) {
        route.own->calls[(route.own->messages + 1) & 1] = task->call;
        route.own->messages++;
        task->posted = true;
        return false;
    }
    if (!task->matched) {
        const Signature *theirs = &route.other->calls[route.own->messages & 1];
        char texts[2][128];
        task->matched = theirs->count == task->call.count && theirs->type == task->call.type;
        if (!task->matched)
            *result = fail(ncclInvalidUsage, "the ranks disagree: rank %d called %s but rank %d "
                           "called %s", comm->rank, describe_call(&task->call, texts[0]),
                           task->call.root, describe_call(theirs, texts[1]));
        return !task->matched || left == 0;
    }
    size_t bytes = left < comm->chunk_bytes ? left : comm->chunk_bytes;
    char *chunk = route.ring + route.own->chunks % RING_CHUNKS * comm->chunk_bytes;
    if (route.sending) memcpy(chunk, task->send + task->done, bytes);
    else memcpy(task->recv + task->done, chunk, bytes);
    route.own->chunks++;
    task->done += bytes;
    return bytes == left;
}

static bool advance_queue(Comm *comm, Progress *progress, Task **queue) {
    if (!*queue || !can_advance(comm, *queue)) return false;
    if (advance(comm, *queue, &progress->result)) {
        *queue = (*queue)->next_on_channel;
        progress->unfinished--;
    }
    return true;
}

static bool advance_all(Comm *comm, void *context) {
    Progress *progress = context;
    bool moved = false;
    for (int peer = 0; peer < comm->size; peer++) {
        moved |= advance_queue(comm, progress, &progress->sends[peer]);
        moved |= advance_queue(comm, progress, &progress->receives[peer]);
    }
    if (moved) ring(comm);
    return moved;
}

static bool blocked_on(Comm *comm, void *context, int peer) {
    const Progress *progress = context;
    const Task *send = progress->sends[peer], *receive = progress->receives[peer];
    return (send && !can_advance(comm, send)) || (receive && !can_advance(comm, receive));
}

ncclResult_t run_transfers(Comm *comm, Task *tasks) {
    Progress progress = {0};
    Task **tails[2][MAX_RANKS];
    for (int peer = 0; peer < comm->size; peer++) {
        tails[0][peer] = &progress.sends[peer];
        tails[1][peer] = &progress.receives[peer];
    }
    long unmatched_to_self = 0;
    for (Task *task = tasks; task; task = task->next) {
        if (task->call.kind != OP_SEND && task->call.kind != OP_RECV) continue;
        Task ***tail = &tails[task->call.kind == OP_RECV][task->call.root];
        **tail = task;
        *tail = &task->next_on_channel;
        progress.unfinished++;
        if (task->call.root == comm->rank) unmatched_to_self += task->call.kind == OP_SEND ? 1 : -1;
    }
    if (unmatched_to_self)
        return fail(ncclInvalidUsage, "a send to self needs its receive in the same group");
    while (progress.unfinished) TRY(await(comm, (Condition){advance_all, blocked_on, &progress, false}));
    return progress.result;
}

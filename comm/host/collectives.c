/* Collectives, in steps. In each step a rank fills its slot, waits until all have filled theirs,
 * and reads what it needs. Two sets of slots alternate: a rank can only be one step ahead of the
 * slowest, so it never overwrites what is still being read. */
#include "host.h"

static bool lags(Comm *comm, void *unused, int peer) {
    (void)unused;
    return comm->segment->members[peer].step < comm->step;
}

static bool all_arrived(Comm *comm, void *unused) {
    for (int peer = 0; peer < comm->size; peer++)
        if (lags(comm, unused, peer)) return false;
    return true;
}

/* Every rank compares the same records, so all fail together and stay in step. */
static ncclResult_t check_agreement(Comm *comm, int side) {
    const Member *members = comm->segment->members;
    for (int peer = 1; peer < comm->size; peer++) {
        const Signature *first = &members[0].calls[side], *other = &members[peer].calls[side];
        char texts[2][128];
        if (memcmp(first, other, sizeof *first) != 0)
            return fail(ncclInvalidUsage, "the ranks disagree: rank 0 called %s but rank %d "
                        "called %s", describe_call(first, texts[0]), peer,
                        describe_call(other, texts[1]));
        if (members[peer].max_ctas != members[0].max_ctas)
            return fail(ncclInvalidUsage, "the ranks disagree on maxCTAs: rank 0 has %d but rank "
                        "%d has %d", members[0].max_ctas, peer, members[peer].max_ctas);
    }
    return ncclSuccess;
}

ncclResult_t run_collective(Comm *comm, Signature call, const char *send, char *recv,
                            const Factor *factor) {
    const Row *row = row_of(call.kind);
    bool is_root = comm->rank == call.root, from_root = row->flow == FROM_ROOT;
    bool cuts = row->input == EACH, receives = writes_output(row, is_root);
    if (from_root && is_root && !cuts && send == recv) receives = false;
    int ranks = comm->size;
    int pieces = !reads_input(row, is_root) ? 0 : cuts ? ranks : 1;
    size_t block = call.count * type_bytes(call.type);
    size_t piece = (cuts ? SLOT_BYTES / ranks : SLOT_BYTES) & ~(size_t)63;
    Member *self = &comm->segment->members[comm->rank];

    for (size_t done = 0; done < block; done += piece) {
        size_t bytes = block - done < piece ? block - done : piece;
        int side = ++comm->step & 1;
        char *slots = comm->slots + (size_t)side * ranks * SLOT_BYTES;
        for (int i = 0; i < pieces; i++) {
            char *slot = slots + comm->rank * SLOT_BYTES + i * piece;
            memcpy(slot, send + i * block + done, bytes);
            if (factor && factor->present) scale(slot, bytes / type_bytes(call.type), factor);
        }
        self->calls[side] = call;
        self->step = comm->step;
        ring(comm);
        TRY(await(comm, (Condition){all_arrived, lags, NULL, true}));
        if (done == 0) TRY(check_agreement(comm, side));
        if (!receives) continue;

        const char *mine = slots + (cuts ? comm->rank * piece : 0);
        if (row->reduces) {
            reduce_slots(recv + done, mine, SLOT_BYTES, ranks, bytes / type_bytes(call.type),
                         call.type, call.op);
        } else if (from_root) {
            memcpy(recv + done, mine + call.root * SLOT_BYTES, bytes);
        } else {
            for (int peer = 0; peer < ranks; peer++)
                memcpy(recv + peer * block + done, mine + peer * SLOT_BYTES, bytes);
        }
    }
    return ncclSuccess;
}

/* A collective on a communicator of one rank. */
void run_alone(const Task *task) {
    memmove(task->recv, task->send, task->call.count * type_bytes(task->call.type));
    if (task->factor.present) scale(task->recv, task->call.count, &task->factor);
}

/* Returns once every rank has made a call of this kind. */
ncclResult_t run_barrier(Comm *comm, Kind kind) {
    char own = 0, all[MAX_RANKS];
    return run_collective(comm, (Signature){1, kind, ncclUint8, ncclSum, 0}, &own, all, NULL);
}

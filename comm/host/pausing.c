/* Revoke, suspend and resume, and the memory statistics that go with them. */
#include "host.h"

#include <sys/mman.h>
#include <unistd.h>

enum { SUSPEND_MEMORY = 1 };
enum { SUSPENDABLE, IS_SUSPENDED, PERSISTENT, TOTAL };

static ncclResult_t revoke_now(Comm *comm, int flags) {
    if (flags) return fail(ncclInvalidArgument, "ncclCommRevoke takes no flags, but got %d", flags);
    if (comm->finalized)
        return fail(ncclInvalidArgument, "the communicator is already revoked or finalized");
    comm->stopping = true;
    while (comm->busy) usleep(100);
    comm->stopping = false;
    comm->revoked = comm->finalized = true;
    comm->state = ncclSuccess;
    announce(comm, FAILED);
    return submit((Task){.comm = comm, .call.kind = NOTHING});
}

EXPORT ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
    if (!handle) return ncclSuccess;
    WITH_COMM("CommRevoke", revoke_now(comm, flags));
}

static size_t own_ring_bytes(const Comm *comm) {
    return comm->size * RING_CHUNKS * comm->chunk_bytes;
}

static void release_pages(char *start, size_t bytes) {
    uintptr_t page = getpagesize();
    uintptr_t first = ((uintptr_t)start + page - 1) & -page, last = ((uintptr_t)start + bytes) & -page;
    if (first < last) madvise((void *)first, last - first, MADV_REMOVE);
}

ncclResult_t run_suspend(Comm *comm, Kind kind) {
    TRY(run_barrier(comm, kind));
    comm->suspended = kind == SUSPEND;
    if (kind == RESUME) return ncclSuccess;
    /* After the barrier no peer needs anything that this rank wrote. */
    for (size_t side = 0; side < 2; side++)
        release_pages(comm->slots + (side * comm->size + comm->rank) * SLOT_BYTES, SLOT_BYTES);
    release_pages(comm->rings + comm->rank * own_ring_bytes(comm), own_ring_bytes(comm));
    return ncclSuccess;
}

static ncclResult_t change(Comm *comm, Kind kind, bool has_effect) {
    TRY(check_running(comm, kind_name(kind)));
    if (!has_effect) return ncclSuccess;
    if (comm->suspended == (kind == SUSPEND))
        return fail(ncclInvalidUsage, "the communicator is %s suspended",
                    comm->suspended ? "already" : "not");
    if (comm->family && *comm->family > 1)
        return fail(ncclInvalidUsage, "communicators that share resources cannot be suspended");
    return submit((Task){.comm = comm, .call.kind = kind});
}

EXPORT ncclResult_t ncclCommSuspend(ncclComm_t handle, int flags) {
    WITH_COMM("CommSuspend", change(comm, SUSPEND, flags & SUSPEND_MEMORY));
}

EXPORT ncclResult_t ncclCommResume(ncclComm_t handle) {
    WITH_COMM("CommResume", change(comm, RESUME, true));
}

static ncclResult_t statistic(Comm *comm, int which, uint64_t *out) {
    TRY(require(out, "the address for the answer"));
    TRY(comm_ready(comm));
    if (!comm->segment) return fail(ncclInvalidUsage, "the communicator is not initialised");
    uint64_t suspendable = 2 * SLOT_BYTES + own_ring_bytes(comm);
    uint64_t persistent = sizeof(Member) + comm->size * sizeof(Channel);
    switch (which) {
    case SUSPENDABLE: return *out = suspendable, ncclSuccess;
    case IS_SUSPENDED: return *out = comm->suspended, ncclSuccess;
    case PERSISTENT: return *out = persistent, ncclSuccess;
    case TOTAL: return *out = suspendable + persistent, ncclSuccess;
    }
    return fail(ncclInvalidArgument, "unknown statistic %d", which);
}

EXPORT ncclResult_t ncclCommMemStats(ncclComm_t handle, int which, uint64_t *out) {
    WITH_COMM("CommMemStats", statistic(comm, which, out));
}

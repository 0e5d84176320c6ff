/* Waiting for peers, and every reason to stop waiting. */
#include "host.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPINS 256
#define YIELD_SECONDS 300e-6

static int (*_Atomic interrupt_check)(void);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* A zombie gets pid 0: it has exited, although signals still find it. */
Process find_process(int pid) {
    char text[1024], state = 0;
    unsigned long long started = 0;
    sprintf(text, "/proc/%d/stat", pid);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        ssize_t length = read(file, text, sizeof text - 1);
        close(file);
        text[length > 0 ? length : 0] = 0;
        const char *name_end = strrchr(text, ')');
        if (name_end)
            sscanf(name_end, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s "
                             "%*s %*s %*s %llu", &state, &started);
    }
    bool gone = state == 'Z' || (kill(pid, 0) != 0 && errno == ESRCH);
    return (Process){gone ? 0 : pid, started};
}

bool process_alive(Process process) {
    Process found = find_process(process.pid);
    return found.pid && (!found.started || !process.started || found.started == process.started);
}

bool interrupted(void) {
    int (*check)(void) = interrupt_check;
    return check && check();
}

void ring(Comm *comm) {
    Segment *segment = comm->segment;
    if (!segment->sleepers) return;
    segment->bell++;
    syscall(SYS_futex, &segment->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void announce(Comm *comm, Presence presence) {
    if (!comm->segment) return;
    comm->segment->members[comm->rank].presence = presence;
    ring(comm);
}

/* Returns why a peer that we need will never come, or NULL. A peer that only gave up is named
 * last, since it probably did so because of another. */
static const char *find_lost_peer(Comm *comm, Condition condition, int *lost) {
    const char *fate = NULL;
    for (int peer = 0; condition.needs && peer < comm->size; peer++) {
        if (!condition.needs(comm, condition.context, peer)) continue;
        Member *member = &comm->segment->members[peer];
        Presence presence = member->presence;
        if (presence == ACTIVE && process_alive(member->process)) continue;
        *lost = peer;
        if (presence == ACTIVE) return "has exited or died";
        if (presence != FAILED) return "has destroyed or aborted its communicator";
        fate = "has given up after an error, or revoked its communicator";
    }
    return fate;
}

/* For a rank that has done its part, and was waiting with us. */
static bool died_waiting(Comm *comm, Condition condition, int peer) {
    if (!condition.needs || !condition.holds_all) return false;
    const Member *member = &comm->segment->members[peer];
    return !process_alive(member->process) && member->presence == ACTIVE &&
           !condition.ready(comm, condition.context);
}

static ncclResult_t reason_to_stop(Comm *comm, Condition condition, double waited, unsigned looks) {
    if (comm->cancelled) return fail(ncclInvalidUsage, "the communicator was aborted");
    if (comm->stopping) return fail(ncclInvalidUsage, "the communicator was revoked");
    if (interrupted()) return fail(ncclSystemError, "interrupted while waiting for a peer");
    int peer = 0;
    const char *fate = find_lost_peer(comm, condition, &peer);
    /* It may have done its part between our last look and leaving. */
    if (fate && condition.needs(comm, condition.context, peer))
        return fail(ncclRemoteError, "peer rank %d %s", peer, fate);
    peer = (comm->rank + looks) % comm->size; /* one at a time, since each means reading a file */
    if (died_waiting(comm, condition, peer))
        return fail(ncclRemoteError, "peer rank %d has exited or died", peer);
    if (comm->timeout > 0 && waited > comm->timeout)
        return fail(ncclTimeout, "a peer did not make the matching call within the timeout of %g s",
                    comm->timeout);
    return ncclSuccess;
}

/* Spins, then yields, then sleeps: fast with a core for each rank, and live with fewer. */
ncclResult_t await(Comm *comm, Condition condition) {
    for (int spin = 0; spin < SPINS; spin++, relax())
        if (condition.ready(comm, condition.context)) return ncclSuccess;

    double start = now(), checked = start;
    for (; now() - start < YIELD_SECONDS; sched_yield())
        if (condition.ready(comm, condition.context)) return ncclSuccess;

    Segment *segment = comm->segment;
    const struct timespec nap = {0, CHECK_MS * 1000000L};
    ncclResult_t result = ncclSuccess;
    unsigned looks = 0;
    segment->sleepers++;
    while (result == ncclSuccess) {
        uint32_t bell = segment->bell;
        if (condition.ready(comm, condition.context)) break;
        if (now() - checked < CHECK_MS * 1e-3) {
            syscall(SYS_futex, &segment->bell, FUTEX_WAIT, bell, &nap, NULL, 0);
            continue;
        }
        result = reason_to_stop(comm, condition, now() - start, ++looks);
        checked = now();
    }
    segment->sleepers--;
    if (result != ncclSuccess) {
        note_failure(comm);
        comm->out_of_step = true;
        if (comm->settings.blocking) comm->state = result;
        announce(comm, FAILED);
    }
    return result;
}

/* Extensions to NCCL's interface. A call here waits where NCCL would queue work and return, so
 * the ways out that ncclink has while it waits for a stream must reach inside the call. */

EXPORT void ncclinkHostSetInterruptCheck(int (*check)(void)) { interrupt_check = check; }

EXPORT void ncclinkHostSetTimeout(ncclComm_t handle, double seconds) {
    Comm *comm;
    if (comm_acquire(handle, "SetTimeout", &comm) != ncclSuccess) return;
    comm->timeout = seconds;
    comm_release(comm);
}

EXPORT void ncclinkHostCancel(ncclComm_t handle) {
    Comm *comm;
    if (comm_acquire(handle, "Cancel", &comm) != ncclSuccess) return;
    comm->cancelled = true;
    comm_release(comm);
}

/* Ends the call that is waiting, so that a revoke or a shrink can follow. */
EXPORT void ncclinkHostStop(ncclComm_t handle) {
    Comm *comm;
    if (comm_acquire(handle, "Stop", &comm) != ncclSuccess) return;
    comm->stopping = true;
    comm_release(comm);
}

/* Tells the peers that no more calls will come, ahead of the finalize. */
EXPORT void ncclinkHostRetire(ncclComm_t handle) {
    Comm *comm;
    if (comm_acquire(handle, "Retire", &comm) != ncclSuccess) return;
    announce(comm, FINALIZED);
    comm_release(comm);
}

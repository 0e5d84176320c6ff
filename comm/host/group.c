/* Groups. Every call is queued as a task; the outermost end runs each communicator's tasks as one
 * batch: on the calling thread if it can, else on a thread of its own. */
#include "host.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef struct Batch {
    struct Batch *next;
    Comm *comm;
    Task *first, **last;
    bool threaded;
    pthread_t thread;
    ncclResult_t result;
} Batch;

static _Thread_local struct {
    int depth;
    ncclResult_t error;
    Batch *batches;
} group;

static void free_batch(Batch *batch) {
    for (Task *task = batch->first, *next; task; task = next) {
        next = task->next;
        free(task);
    }
    comm_release(batch->comm);
    free(batch);
}

static ncclResult_t run_tasks(Comm *comm, Task *tasks) {
    bool transfers = false;
    if (comm->cancelled) return fail(ncclInvalidUsage, "the communicator was aborted");
    for (Task *task = tasks; task; task = task->next) {
        switch (task->call.kind) {
        case OP_SEND: case OP_RECV: transfers = true; break;
        case INIT: TRY(run_init(task)); break;
        case SPLIT: TRY(run_split(task)); break;
        case FINALIZE: announce(comm, FINALIZED); break;
        case SHRINK: TRY(run_shrink(task)); break;
        case SUSPEND: case RESUME: TRY(run_suspend(comm, task->call.kind)); break;
        case WINDOW: TRY(run_window(task)); break;
        case NOTHING: break;
        default: TRY(run_collective(comm, task->call, task->send, task->recv, &task->factor));
        }
    }
    return transfers ? run_transfers(comm, tasks) : ncclSuccess;
}

/* For a batch that has claimed its communicator. */
static void finish(Batch *batch, ncclResult_t result) {
    Comm *comm = batch->comm;
    batch->result = result;
    if (result != ncclSuccess) note_failure(comm);
    if (!comm->settings.blocking) comm->state = result;
    comm->busy = false;
}

static void *run_batch(void *argument) {
    Batch *batch = argument;
    finish(batch, run_tasks(batch->comm, batch->first));
    return NULL;
}

static void *run_and_free_batch(void *batch) {
    run_batch(batch);
    free_batch(batch);
    return NULL;
}

static bool claim(Batch *batch) {
    Comm *comm = batch->comm;
    /* A worker that has just published its result is about to let go. */
    while (!comm->settings.blocking && comm->busy && comm->state != ncclInProgress) sched_yield();
    if (!atomic_exchange(&comm->busy, true)) return true;
    batch->result = fail(ncclInvalidUsage, "two threads used one communicator at once");
    return false;
}

static bool start_thread(Batch *batch, pthread_t *thread, void *(*body)(void *)) {
    /* Signals belong to the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, body, batch);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) finish(batch, fail(ncclSystemError, "cannot start a thread: %s", strerror(error)));
    return !error;
}

static void join_batch(Batch *batch, Batch *all) {
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + CHECK_MS * 1000000L) / 1000000000L;
        until.tv_nsec = (until.tv_nsec + CHECK_MS * 1000000L) % 1000000000L;
        if (pthread_timedjoin_np(batch->thread, NULL, &until) == 0) return;
        if (!interrupted()) continue;
        for (Batch *other = all; other; other = other->next) other->comm->cancelled = true;
    }
}

static ncclResult_t launch_blocking(Batch *batches) {
    for (Batch *batch = batches; batch; batch = batch->next) {
        if (!claim(batch)) continue;
        if (batches->next) batch->threaded = start_thread(batch, &batch->thread, run_batch);
        else run_batch(batch);
    }
    for (Batch *batch = batches; batch; batch = batch->next)
        if (batch->threaded) join_batch(batch, batches);
    ncclResult_t result = ncclSuccess;
    for (Batch *batch = batches, *next; batch; batch = next) {
        next = batch->next;
        if (result == ncclSuccess) result = batch->result;
        free_batch(batch);
    }
    return result;
}

static ncclResult_t launch_nonblocking(Batch *batches) {
    ncclResult_t result = ncclInProgress;
    for (Batch *batch = batches, *next; batch; batch = next) {
        next = batch->next;
        if (claim(batch)) {
            pthread_t thread;
            batch->comm->state = ncclInProgress;
            if (start_thread(batch, &thread, run_and_free_batch)) {
                pthread_detach(thread);
                continue;
            }
        }
        result = batch->result;
        free_batch(batch);
    }
    return result;
}

EXPORT ncclResult_t ncclGroupStart(void) {
    group.depth++;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd(void) {
    if (group.depth == 0) return fail(ncclInvalidUsage, "ncclGroupEnd: no group is open");
    if (--group.depth > 0) return ncclSuccess;
    Batch *batches = group.batches;
    ncclResult_t error = group.error;
    group.batches = NULL;
    group.error = ncclSuccess;
    if (error == ncclSuccess && batches)
        return (batches->comm->settings.blocking ? launch_blocking : launch_nonblocking)(batches);
    for (Batch *next; batches; batches = next) {
        next = batches->next;
        comm_stick(batches->comm, error);
        free_batch(batches);
    }
    return error;
}

/* A failed call makes the open group, if there is one, drop all its work. */
ncclResult_t spoil_group(ncclResult_t result) {
    if (group.depth > 0 && result != ncclSuccess) group.error = result;
    return result;
}

static ncclResult_t enqueue(const Task *task) {
    Comm *comm = task->comm;
    if (group.batches && group.batches->comm->settings.blocking != comm->settings.blocking)
        return fail(ncclInvalidArgument, "one group cannot mix blocking and nonblocking "
                                         "communicators");
    Batch **link = &group.batches;
    while (*link && (*link)->comm != comm) link = &(*link)->next;
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (Batch){.comm = comm, .last = &(*link)->first};
        comm->references++;
    }
    Task *queued = *link ? malloc(sizeof *queued) : NULL;
    if (!queued) return fail(ncclSystemError, "out of memory");
    *queued = *task;
    *(*link)->last = queued;
    (*link)->last = &queued->next;
    return ncclSuccess;
}

ncclResult_t submit(Task task) {
    ncclGroupStart();
    ncclResult_t queued = spoil_group(enqueue(&task));
    ncclResult_t launched = ncclGroupEnd();
    return queued != ncclSuccess ? queued : launched;
}

/* Work is complete when the call is, so its stream plays no part. */
ncclResult_t start_work(Task task) {
    if (task.comm->size > 1 || collectives[task.call.kind].flow == ONE_PEER) return submit(task);
    run_alone(&task); /* like NCCL, at once, even inside a group */
    return ncclSuccess;
}

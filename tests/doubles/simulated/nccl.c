/* The simulated GPU's NCCL: the host library, with its data moved on the CUDA stand-in's streams.
 * A call returns at once, and its work waits for the peers until it is aborted, even for a dead one.
 *
 * The build gives the host library's versions of the functions below the prefix `host_`, and has the
 * linker send its calls of some inner functions to the ones here that begin with `__wrap_`. */
#include "host.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../cuda/standin.h"

#undef ncclGroupStart
#undef ncclGroupEnd
#undef ncclCommGetAsyncError
#undef ncclCommFinalize
#undef ncclCommDestroy
#undef ncclCommAbort
#undef ncclCommRevoke
#undef ncclCommShrink
#undef ncclMemAlloc
#undef ncclMemFree

ncclResult_t host_ncclCommGetAsyncError(ncclComm_t, ncclResult_t *), host_ncclCommFinalize(ncclComm_t),
    host_ncclCommDestroy(ncclComm_t), host_ncclCommAbort(ncclComm_t),
    host_ncclCommRevoke(ncclComm_t, int), host_ncclMemAlloc(void **, size_t), host_ncclMemFree(void *),
    host_ncclCommShrink(ncclComm_t, int *, int, ncclComm_t *, ncclConfig_t *, int),
    __real_await(Comm *, Condition), __real_run_split(Task *), __real_run_window(Task *),
    __real_run_suspend(Comm *, Kind);
int cudaGetDevice(int *), cudaSetDevice(int), cudaMalloc(void **, size_t), cudaFree(void *);
int cudaEventCreate(void **), cudaEventDestroy(void *), cudaEventRecord(void *, void *);
int cudaEventSynchronize(void *), cudaStreamWaitEvent(void *, void *);
int cudaThreadExchangeStreamCaptureMode(int *);

/* One communicator's calls in one group. */
typedef struct Kernel {
    struct Kernel *next;
    struct State *state;
    Comm *comm;
    Task *tasks;
    bool is_captured;
} Kernel;

typedef struct State {
    struct State *next;
    ncclComm_t handle;
    void *chain; /* NCCL runs a communicator's kernels in order, whatever their streams */
    _Atomic int queued, captured;
    Kernel *_Atomic unlaunched; /* a nonblocking communicator's, until it is polled */
} State;

static _Thread_local struct {
    int depth;
    Kernel *kernels;
} group;
static _Thread_local bool is_kernel;

/* NCCL's handles are addresses, and the host library's are serial numbers. */
__attribute__((constructor)) static void make_handles_readable(void) {
    mmap((void *)FIRST_HANDLE, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
}

static State *state_of(ncclComm_t handle) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static State *states;
    pthread_mutex_lock(&lock);
    State *state = states;
    while (state && state->handle != handle) state = state->next;
    if (!state) {
        *(state = malloc(sizeof *state)) = (State){states, handle};
        cudaEventCreate(&state->chain), states = state;
    }
    pthread_mutex_unlock(&lock);
    return state;
}

/* ---- Kernels ---- */

static bool is_stopped(Comm *comm) { return comm->cancelled || comm->stopping || comm->revoked; }

ncclResult_t __wrap_await(Comm *comm, Condition condition) {
    if (!is_kernel) return __real_await(comm, condition);
    condition.needs = NULL;
    ncclResult_t result = __real_await(comm, condition);
    if (result && comm->settings.blocking) comm->state = ncclSuccess; /* a stopped kernel reports nothing */
    return result;
}

static void run_kernel(void *context) {
    Kernel *kernel = context;
    Comm *comm = kernel->comm;
    ncclResult_t result = ncclSuccess;
    is_kernel = true;
    for (Task *task = kernel->tasks; task && !result && !is_stopped(comm); task = task->next) {
        task->next_on_channel = NULL, task->done = task->posted = task->matched = 0; /* for a replay */
        if (collectives[task->call.kind].flow == ONE_PEER) continue;
        if (comm->size == 1) run_alone(task);
        else result = run_collective(comm, task->call, task->send, task->recv, &task->factor);
    }
    if (!result && !is_stopped(comm)) result = run_transfers(comm, kernel->tasks);
    if (!result || is_stopped(comm)) return;
    /* The host library has noticed that the ranks disagree. NCCL would hang, or mix them up. */
    if (getenv("STANDIN_NOTICES_NOTHING")) return; /* with the results left as they were */
    fprintf(stderr, "simulated NCCL: %s\n", thread_error());
    abort();
}

static void free_kernel(Kernel *kernel) {
    for (Task *task = kernel->tasks, *next; task; task = next) next = task->next, free(task);
    comm_release(kernel->comm), free(kernel);
}

static void release_kernel(void *context) {
    Kernel *kernel = context;
    --*(kernel->is_captured ? &kernel->state->captured : &kernel->state->queued);
    free_kernel(kernel);
}

static size_t list_spans(const Task *task, Span *spans) {
    const Row *row = &collectives[task->call.kind];
    size_t block = task->call.count * type_bytes(task->call.type), count = 0, ranks = task->comm->size;
    bool is_root = task->comm->rank == task->call.root;
    bool stays = task->call.kind == OP_BROADCAST && is_root && task->send == task->recv;
    if (reads_input(row, is_root))
        spans[count++] = (Span){task->send, block * (row->input == EACH ? ranks : 1), false};
    if (writes_output(row, is_root) && !stays)
        spans[count++] = (Span){task->recv, block * (row->output == EACH ? ranks : 1), true};
    if (task->factor.address)
        spans[count++] = (Span){task->factor.address, type_bytes(task->call.type), false};
    for (size_t i = 0; i < count; i++) {
        if (!spans[i].size || standin_is_device_memory(spans[i].start, spans[i].size)) continue;
        fprintf(stderr, "simulated NCCL: %s of memory that no GPU has\n", row->name);
        abort();
    }
    return count;
}

static int order(void *first, void *then) {
    void *event;
    if (first == then) return 0;
    cudaEventCreate(&event);
    int error = cudaEventRecord(event, first) || cudaStreamWaitEvent(then, event);
    return cudaEventDestroy(event), error;
}

/* As in NCCL, it runs on the first call's stream, and the other streams meet that before and after. */
static ncclResult_t launch(Kernel *kernel) {
    size_t tasks = 0, span_count = 0;
    int device, error = 0;
    for (Task *task = kernel->tasks; task; task = task->next) tasks++;
    Span *spans = malloc(3 * tasks * sizeof *spans);
    void **streams = malloc(tasks * sizeof *streams), *stream = kernel->tasks->stream;
    char name[64];
    sprintf(name, "NCCL's %s%s", kind_name(kernel->tasks->call.kind), tasks > 1 ? " in a group" : "");
    cudaGetDevice(&device), cudaSetDevice(kernel->comm->device);
    tasks = 0;
    for (Task *task = kernel->tasks; task; task = task->next) {
        span_count += list_spans(task, spans + span_count);
        error |= order(streams[tasks++] = task->stream, stream);
    }
    kernel->is_captured = standin_is_capturing(stream);
    ++*(kernel->is_captured ? &kernel->state->captured : &kernel->state->queued);
    void *chain = kernel->comm->size > 1 ? kernel->state->chain : NULL;
    error |= standin_launch(stream, &(Launch){name, spans, span_count, run_kernel, release_kernel,
                                              kernel, chain, false});
    while (tasks--) error |= order(stream, streams[tasks]);
    cudaSetDevice(device), free(spans), free(streams);
    return error ? fail(ncclUnhandledCudaError, "CUDA refused the launch") : ncclSuccess;
}

/* ---- Groups ---- */

EXPORT ncclResult_t ncclGroupStart(void) { return group.depth++, host_ncclGroupStart(); }

EXPORT ncclResult_t ncclGroupEnd(void) {
    ncclResult_t result = host_ncclGroupEnd();
    if (!group.depth || --group.depth) return result;
    for (Kernel *kernel; (kernel = group.kernels);) {
        group.kernels = kernel->next;
        if (result != ncclSuccess && result != ncclInProgress) {
            comm_stick(kernel->comm, result), free_kernel(kernel);
        } else if (kernel->comm->settings.blocking) {
            result = launch(kernel);
        } else {
            kernel->comm->state = result = ncclInProgress;
            kernel->state->unlaunched = kernel;
        }
    }
    return result;
}

static Kernel *new_kernel(Comm *comm) {
    Kernel *kernel = malloc(sizeof *kernel);
    comm->references++;
    return *kernel = (Kernel){NULL, state_of(comm->handle), comm}, kernel;
}

static Kernel *add(Kernel *kernel, Task task) {
    Task **link = &kernel->tasks;
    while (*link) link = &(*link)->next;
    return *(*link = malloc(sizeof task)) = task, kernel;
}

ncclResult_t __wrap_start_work(Task task) {
    if (task.comm->size == 1 && collectives[task.call.kind].flow != ONE_PEER)
        return launch(add(new_kernel(task.comm), task));
    ncclGroupStart();
    Kernel **link = &group.kernels;
    while (*link && (*link)->comm != task.comm) link = &(*link)->next;
    if (!*link) { /* NCCL sorts a group's communicators, so that all ranks launch them in one order */
        for (link = &group.kernels; *link && (*link)->comm->token < task.comm->token;) link = &(*link)->next;
        Kernel *next = *link;
        (*link = new_kernel(task.comm))->next = next;
    }
    add(*link, task);
    return ncclGroupEnd();
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *out) {
    TRY(host_ncclCommGetAsyncError(handle, out));
    Kernel *kernel = atomic_exchange(&state_of(handle)->unlaunched, NULL);
    if (!kernel) return ncclSuccess;
    Comm *comm = kernel->comm;
    comm->references++;
    comm->state = launch(kernel);
    return comm_release(comm), ncclSuccess;
}

/* ---- Calls that wait for the kernels ---- */

static void drain(ncclComm_t handle) {
    while (state_of(handle)->queued) usleep(200);
}

/* The host library's ranks also meet in the memory through which the kernels move their data. */
ncclResult_t __wrap_run_split(Task *task) { return drain(task->comm->handle), __real_run_split(task); }
ncclResult_t __wrap_run_window(Task *task) { return drain(task->comm->handle), __real_run_window(task); }

ncclResult_t __wrap_run_suspend(Comm *comm, Kind kind) {
    return drain(comm->handle), __real_run_suspend(comm, kind);
}

/* Returns once the host knows that the kernels have ended. */
static void finish(ncclComm_t handle, bool stops, bool outlasts_graphs) {
    Comm *comm;
    if (comm_acquire(handle, "finish", &comm)) return;
    State *state = state_of(handle);
    if (stops) {
        Kernel *kernel = atomic_exchange(&state->unlaunched, NULL);
        if (kernel) free_kernel(kernel), comm->state = ncclSuccess;
        comm->stopping = true;
    }
    drain(handle);
    while (outlasts_graphs && state->captured) usleep(200);
    cudaEventSynchronize(state->chain), comm_release(comm);
}

static ncclResult_t free_buffers(ncclResult_t result) {
    enum { RELAXED = 2 };
    int mode = RELAXED;
    void *buffer;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaMalloc(&buffer, 1), cudaFree(buffer); /* which waits for all the device's work */
    return cudaThreadExchangeStreamCaptureMode(&mode), result;
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    return finish(handle, false, true), host_ncclCommFinalize(handle);
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    return finish(handle, false, true), free_buffers(host_ncclCommDestroy(handle));
}

EXPORT ncclResult_t ncclCommAbort(ncclComm_t handle) {
    return finish(handle, true, true), free_buffers(host_ncclCommAbort(handle));
}

EXPORT ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
    return finish(handle, true, false), host_ncclCommRevoke(handle, flags);
}

EXPORT ncclResult_t ncclCommShrink(ncclComm_t handle, int *ranks, int count, ncclComm_t *out,
                                   ncclConfig_t *config, int aborts) {
    return finish(handle, aborts, false), host_ncclCommShrink(handle, ranks, count, out, config, aborts);
}

/* ---- NCCL's allocator gives device memory, whereas the host library's is plain ---- */

EXPORT ncclResult_t ncclMemAlloc(void **out, size_t size) {
    TRY(host_ncclMemAlloc(out, size));
    if (*out) standin_map(*out, size);
    return ncclSuccess;
}

/* Unlike cudaFree, it does not wait for work that still uses the memory. */
EXPORT ncclResult_t ncclMemFree(void *memory) { return standin_unmap(memory), host_ncclMemFree(memory); }

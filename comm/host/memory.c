/* NCCL's allocator, and registered buffers and windows. Registration speeds nothing up here, but it
 * follows NCCL's rules, so that what passes on a CPU passes there. */
#include "host.h"

#include <pthread.h>

#include "readable.h"

#define ALIGNMENT 4096

static Record *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(take_lock, release_lock, release_lock);
}

EXPORT ncclResult_t ncclMemAlloc(void **out, size_t size) {
    if (!out) return fail(ncclUnhandledCudaError, "the address for the memory is NULL");
    *out = NULL;
    if (!size) return ncclSuccess;
    void *memory = NULL;
    Record *record = NULL;
    take_lock();
    if (posix_memalign(&memory, ALIGNMENT, size) == 0)
        record = add_record(&allocations, (uintptr_t)memory);
    if (record) record->size = size;
    release_lock();
    if (record) return *out = memory, ncclSuccess;
    free(memory);
    return fail(ncclUnhandledCudaError, "out of memory for %zu bytes", size);
}

EXPORT ncclResult_t ncclMemFree(void *memory) {
    if (!memory) return ncclSuccess;
    take_lock();
    Record **link = find_record(&allocations, (uintptr_t)memory);
    bool found = *link;
    if (found) drop_record(link);
    release_lock();
    if (!found) return fail(ncclUnhandledCudaError, "%p is not from ncclMemAlloc", memory);
    free(memory);
    return ncclSuccess;
}

static bool was_allocated_here(uintptr_t start, size_t size) {
    take_lock();
    Record *each = allocations;
    while (each && !(each->key <= start && size <= each->size && start - each->key <= each->size - size))
        each = each->next;
    release_lock();
    return each;
}

/* The handle of a registration is its record. */
static Record **find_handle(Record **list, const void *handle) {
    while (*list && *list != handle) list = &(*list)->next;
    return list;
}

static ncclResult_t forget(Record **list, const void *handle) {
    if (!handle) return ncclSuccess;
    Record **link = find_handle(list, handle);
    if (!*link) return fail(ncclInvalidUsage, "%p is not registered on this communicator", handle);
    if (--(*link)->count == 0) drop_record(link);
    return ncclSuccess;
}

static ncclResult_t register_buffer(Comm *comm, const void *buffer, void **out) {
    TRY(require(out, "the address for the handle"));
    if (!buffer || !address_is_readable(buffer))
        return fail(ncclUnhandledCudaError, "the buffer %p is not host memory", buffer);
    const char *enabled = getenv("NCCL_LOCAL_REGISTER");
    if (enabled && !atoi(enabled)) return *out = NULL, ncclSuccess;
    *out = add_record(&comm->buffers, (uintptr_t)buffer);
    return *out ? ncclSuccess : fail(ncclSystemError, "out of memory");
}

EXPORT ncclResult_t ncclCommRegister(ncclComm_t handle, void *buffer, size_t size, void **out) {
    (void)size;
    WITH_COMM("CommRegister", register_buffer(comm, buffer, out));
}

EXPORT ncclResult_t ncclCommDeregister(ncclComm_t handle, void *registration) {
    WITH_COMM("CommDeregister", forget(&comm->buffers, registration));
}

ncclResult_t run_window(Task *task) {
    TRY(run_barrier(task->comm, WINDOW));
    *task->window_out = add_record(&task->comm->windows, task->window_start);
    return *task->window_out ? ncclSuccess : fail(ncclSystemError, "out of memory");
}

static ncclResult_t register_window(Comm *comm, uintptr_t start, size_t size, Record **out) {
    TRY(require(out, "the address for the window"));
    *out = NULL;
    TRY(check_running(comm, "WindowRegister"));
    if (!start || !size) return fail(ncclInvalidArgument, "a window cannot be NULL or empty");
    const char *enabled = getenv("NCCL_WIN_ENABLE");
    if (enabled && !atoi(enabled)) return ncclSuccess;
    if (!was_allocated_here(start, size))
        return fail(ncclUnhandledCudaError, "a window needs memory from ncclMemAlloc");
    if (start % ALIGNMENT) return fail(ncclInvalidArgument, "a window must be aligned to 4096 bytes");
    Task task = {.comm = comm, .call.kind = WINDOW, .window_start = start, .window_out = out};
    ncclResult_t result = submit(task);
    return result == ncclInProgress ? ncclSuccess : result;
}

EXPORT ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void *buffer, size_t size,
                                           Record **out, int flags) {
    (void)flags;
    WITH_COMM("CommWindowRegister", register_window(comm, (uintptr_t)buffer, size, out));
}

EXPORT ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, void *window) {
    WITH_COMM("CommWindowDeregister", forget(&comm->windows, window));
}

static ncclResult_t give_start(Comm *comm, const void *window, void **out) {
    TRY(require(out, "the address for the answer"));
    Record *found = *find_handle(&comm->windows, window);
    if (window && !found) return fail(ncclInvalidArgument, "%p is no window here", window);
    *out = found ? (void *)found->key : NULL;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclWinGetUserPtr(ncclComm_t handle, void *window, void **out) {
    WITH_COMM("WinGetUserPtr", give_start(comm, window, out));
}

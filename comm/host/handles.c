/* The table of live communicators. A handle is a serial number, never an address and never
 * reused, so a destroyed one is recognised. */
#include "host.h"

#include <pthread.h>
#include <sys/mman.h>

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static Comm *table;
static uintptr_t last_handle = FIRST_HANDLE;

static void lock_table(void) { pthread_mutex_lock(&table_lock); }
static void unlock_table(void) { pthread_mutex_unlock(&table_lock); }

static void forget_parent(void) {
    table = NULL;
    unlock_table();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_table, unlock_table, forget_parent);
}

/* The caller gets one reference, and the table holds another. */
Comm *comm_new(Settings settings, int device) {
    Comm *comm = malloc(sizeof *comm);
    if (!comm) return NULL;
    *comm = (Comm){.references = 2, .settings = settings, .device = device};
    lock_table();
    comm->handle = (ncclComm_t)(last_handle += 16);
    comm->next = table;
    table = comm;
    unlock_table();
    return comm;
}

ncclResult_t comm_acquire(ncclComm_t handle, const char *caller, Comm **found) {
    if (!handle) return fail(ncclInvalidArgument, "%s: the communicator is NULL", caller);
    lock_table();
    Comm *comm = table;
    while (comm && comm->handle != handle) comm = comm->next;
    if (comm) comm->references++;
    unlock_table();
    *found = comm;
    if (comm) return ncclSuccess;
    return fail(ncclInvalidArgument, "%s: communicator %p was destroyed, or never belonged to "
                                     "this process", caller, (void *)handle);
}

void comm_release(Comm *comm) {
    if (--comm->references) return;
    if (comm->segment) munmap(comm->segment, comm->segment_bytes);
    while (comm->buffers) drop_record(&comm->buffers);
    while (comm->windows) drop_record(&comm->windows);
    while (comm->shrinks) drop_record(&comm->shrinks);
    if (comm->family && --*comm->family == 0) free(comm->family);
    free(comm->factors);
    free(comm);
}

/* Takes the communicator out of the table. The caller must hold a reference of its own. */
void comm_retire(Comm *comm) {
    lock_table();
    for (Comm **link = &table; *link; link = &(*link)->next) {
        if (*link != comm) continue;
        *link = comm->next;
        comm->references--;
        break;
    }
    unlock_table();
}

ncclResult_t comm_ready(Comm *comm) {
    ncclResult_t state = comm->state;
    if (state == ncclInProgress)
        return fail(ncclInvalidArgument, "the communicator's previous operation is still in "
                                         "progress; poll ncclCommGetAsyncError first");
    return state == ncclSuccess ? state : repeat_failure(comm, state);
}

/* A nonblocking communicator keeps its error, even one about an argument. */
ncclResult_t comm_stick(Comm *comm, ncclResult_t result) {
    if (result != ncclSuccess && !comm->settings.blocking) {
        note_failure(comm);
        comm->state = result;
    }
    return result;
}

Record **find_record(Record **list, uintptr_t key) {
    while (*list && (*list)->key != key) list = &(*list)->next;
    return list;
}

Record *add_record(Record **list, uintptr_t key) {
    Record **link = find_record(list, key);
    if (!*link && (*link = malloc(sizeof **link))) **link = (Record){.key = key};
    if (*link) (*link)->count++;
    return *link;
}

void drop_record(Record **link) {
    Record *record = *link;
    *link = record->next;
    free(record);
}

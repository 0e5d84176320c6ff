/* The entry points that create, query and end communicators. */
#include "host.h"

#include <dlfcn.h>
#include <unistd.h>

/* A program that uses CUDA expects its current device back. The driver is never loaded here. */
int current_device(void) {
    int device = 0;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver) return 0;
    int (*get_device)(int *) = (int (*)(int *))dlsym(driver, "cuCtxGetDevice");
    if (!get_device || get_device(&device) != 0) device = 0;
    dlclose(driver);
    return device;
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId *out) {
    Id id;
    TRY(require(out, "the address for the unique id"));
    TRY(make_id(&id));
    memset(out, 0, sizeof *out);
    memcpy(out, &id, sizeof id);
    return ncclSuccess;
}

/* ---- Creating ---- */

ncclResult_t run_init(Task *task) {
    task->comm->rank = task->rank;
    task->comm->size = task->size;
    return join(task->comm, task->id, task->comm);
}

static ncclResult_t check_init(ncclComm_t *out, int size, int rank) {
    TRY(require(out, "the address for the communicator"));
    *out = NULL;
    if (size < 1 || rank < 0 || rank >= size)
        return fail(ncclInvalidArgument, "rank %d is not among %d ranks", rank, size);
    if (size > MAX_RANKS)
        return fail(ncclInvalidArgument, "the host library allows %d ranks, not %d", MAX_RANKS,
                    size);
    return ncclSuccess;
}

ncclResult_t start_init(ncclComm_t *out, int size, Id id, int rank, Settings settings, int device) {
    TRY(spoil_group(check_init(out, size, rank)));
    Comm *comm = comm_new(settings, device);
    if (!comm) return spoil_group(fail(ncclSystemError, "out of memory"));
    Task task = {.comm = comm, .call.kind = INIT, .id = id, .rank = rank, .size = size};
    *out = comm->handle;
    ncclResult_t result = submit(task);
    if (result == ncclInvalidArgument) {
        comm_retire(comm);
        *out = NULL;
    }
    comm_release(comm);
    return result;
}

static ncclResult_t init(ncclComm_t *out, int size, const ncclUniqueId *given, int rank,
                         const ncclConfig_t *config, int device) {
    Settings settings;
    Id id;
    TRY(spoil_group(check_init(out, size, rank)));
    TRY(spoil_group(read_settings(config, &settings)));
    memcpy(&id, given, sizeof id);
    return start_init(out, size, id, rank, settings, device);
}

/* The calls that take no config wait even where NCCL_COMM_BLOCKING makes the result nonblocking. */
static ncclResult_t settle(ncclComm_t handle, ncclResult_t result) {
    Comm *comm;
    if (result != ncclInProgress) return result;
    TRY(comm_acquire(handle, "Init", &comm));
    while ((result = comm->state) == ncclInProgress) usleep(100);
    comm_release(comm);
    return result;
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t *config) {
    return init(out, size, &id, rank, config, current_device());
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
    ncclResult_t result = init(out, size, &id, rank, NULL, current_device());
    return settle(out ? *out : NULL, result);
}

EXPORT ncclResult_t ncclCommInitRankScalable(ncclComm_t *out, int size, int rank, int id_count,
                                             ncclUniqueId *ids, ncclConfig_t *config) {
    if (!ids || id_count < 1 || id_count > size)
        return spoil_group(fail(ncclInvalidArgument, "%d ids for %d ranks", id_count, size));
    return init(out, size, ids, rank, config, current_device());
}

EXPORT ncclResult_t ncclCommInitAll(ncclComm_t *out, int count, const int *devices) {
    if (count == 0) return ncclSuccess;
    TRY(check_init(out, count, 0));
    for (int i = 0; devices && i < count; i++)
        for (int j = 0; j < i; j++)
            if (devices[i] == devices[j])
                return fail(ncclInvalidUsage, "device %d is listed twice", devices[i]);
    ncclUniqueId id;
    TRY(ncclGetUniqueId(&id));
    ncclGroupStart();
    for (int i = 0; i < count; i++) init(&out[i], count, &id, i, NULL, devices ? devices[i] : i);
    ncclResult_t launched = ncclGroupEnd();
    for (int i = 0; i < count; i++) TRY(settle(out[i], launched));
    return ncclSuccess;
}

/* ---- Queries ---- */

static ncclResult_t answer(Comm *comm, const int *value, int *out) {
    TRY(require(out, "the address for the answer"));
    if (!comm->settings.blocking) TRY(comm_ready(comm));
    *out = *value;
    return ncclSuccess;
}

static ncclResult_t report_state(Comm *comm, ncclResult_t *out) {
    TRY(require(out, "the address for the answer"));
    *out = comm->state;
    if (*out != ncclSuccess && *out != ncclInProgress) repeat_failure(comm, *out);
    return ncclSuccess;
}

/* It has none of the capabilities, and they are all 0 when absent. */
static ncclResult_t describe(Comm *comm, ncclCommProperties_t *out) {
    TRY(require(out, "the address for the properties"));
    TRY(comm_ready(comm));
    const size_t start = offsetof(ncclCommProperties_t, rank);
    if (out->magic != NCCL_MAGIC || out->size < start)
        return fail(ncclInvalidUsage, "the properties need NCCL_COMM_PROPERTIES_INITIALIZER");
    if (out->version < 22902 || out->version > HOST_VERSION)
        return fail(ncclInvalidUsage, "the properties are those of NCCL %u, but this is %d",
                    out->version, HOST_VERSION);
    ncclCommProperties_t all = {.rank = comm->rank, .nRanks = comm->size, .cudaDev = comm->device,
                                .nvmlDev = comm->device, .nLsaTeams = 1};
    size_t end = out->version > 22903 ? sizeof all : offsetof(ncclCommProperties_t, ginType);
    memcpy((char *)out + start, (char *)&all + start, (out->size < end ? out->size : end) - start);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommQueryProperties(ncclComm_t handle, ncclCommProperties_t *out) {
    WITH_COMM("CommQueryProperties", describe(comm, out));
}

EXPORT ncclResult_t ncclCommCount(ncclComm_t handle, int *out) {
    WITH_COMM("CommCount", answer(comm, &comm->size, out));
}

EXPORT ncclResult_t ncclCommUserRank(ncclComm_t handle, int *out) {
    WITH_COMM("CommUserRank", answer(comm, &comm->rank, out));
}

EXPORT ncclResult_t ncclCommCuDevice(ncclComm_t handle, int *out) {
    WITH_COMM("CommCuDevice", answer(comm, &comm->device, out));
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *out) {
    WITH_COMM("CommGetAsyncError", report_state(comm, out));
}

/* ---- Ending ---- */

static ncclResult_t finalize(Comm *comm) {
    TRY(comm_stick(comm, comm_ready(comm)));
    if (comm->finalized)
        return comm_stick(comm, fail(ncclInvalidArgument, "the communicator is already finalized"));
    comm->finalized = true;
    return submit((Task){.comm = comm, .call.kind = FINALIZE});
}

static ncclResult_t leave(Comm *comm) {
    comm_retire(comm);
    comm->cancelled = true;
    while (comm->busy) usleep(100); /* no buffer may be touched once we return */
    announce(comm, LEFT);
    return ncclSuccess;
}

static bool others_have_finished(Comm *comm, void *unused) {
    (void)unused;
    const Member *members = comm->segment->members;
    for (int peer = 0; peer < comm->size; peer++) {
        bool local = members[peer].process.pid == members[comm->rank].process.pid;
        if (!local && members[peer].presence == ACTIVE && process_alive(members[peer].process))
            return false;
    }
    return true;
}

static ncclResult_t destroy(Comm *comm) {
    ncclResult_t ready = comm_ready(comm);
    if (ready != ncclSuccess && !comm->settings.blocking) {
        ncclGroupStart(); /* NCCL leaves its own group open here, and programs must cope */
        return ready;
    }
    if (comm->used && !comm->revoked && !comm->out_of_step && ready == ncclSuccess) {
        /* NCCL waits for the other processes too, so an order that deadlocks there does here. */
        announce(comm, FINALIZED);
        await(comm, (Condition){others_have_finished, NULL, NULL});
    }
    return leave(comm);
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    WITH_COMM("CommFinalize", finalize(comm));
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    WITH_COMM("CommDestroy", destroy(comm));
}

EXPORT ncclResult_t ncclCommAbort(ncclComm_t handle) {
    if (!handle) return ncclSuccess;
    WITH_COMM("CommAbort", leave(comm));
}

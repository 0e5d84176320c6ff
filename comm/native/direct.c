/* Groups that a program bound from C: their requests go straight to NCCL. */
#include "native.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { TIMEOUT_SECONDS = 600, SPINS = 1000 };

typedef struct Link {
    struct Link *next;
    Member member;
    DataCalls calls;
    int version;
    int (*async_error)(void *, int *);
    const char *(*error_string)(int), *(*last_warning)(void *);
    pthread_mutex_t turn; /* NCCL allows one thread at a time */
    int users;
    atomic_bool unbound, failed;
} Link;

static Link *links;
static size_t latest_key = SIZE_MAX; /* Python's keys count up from 0 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t link_left = PTHREAD_COND_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }
static void leave_links_to_the_parent(void) { links = NULL, release_lock(); }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(take_lock, release_lock, leave_links_to_the_parent);
}

static Link **locate(void *comm) {
    Link **place = &links;
    while (*place && (*place)->member.comm != comm) place = &(*place)->next;
    return place;
}

static int nccl_failed(Link *link, const char *caller, int result) {
    return fail(RUN_FAILED, "%s: %s; NCCL's latest warning: %s", caller,
                link->error_string(result), link->last_warning(NULL));
}

/* Waits until a nonblocking communicator has put its last call on the stream. */
static int settle(Link *link, const char *caller) {
    time_t deadline = 0;
    for (int spins = 0;; spins += spins < SPINS) {
        int state = ncclSuccess, result = link->async_error(link->member.comm, &state);
        if (result != ncclSuccess) state = result;
        if (state != ncclInProgress) return state ? nccl_failed(link, caller, state) : 0;
        if (!deadline) deadline = time(NULL) + TIMEOUT_SECONDS;
        if (link->unbound) return fail(RUN_FAILED, "%s: the group was unbound", caller);
        if (time(NULL) > deadline)
            return fail(RUN_FAILED, "%s: timed out after %d s waiting for the other ranks", caller,
                        TIMEOUT_SECONDS);
        if (spins < SPINS) sched_yield();
        else usleep(200);
    }
}

static int launch(Link *link, Request *request) {
    Call *call = &request->call;
    const char *caller = request->caller;
    if (link->failed)
        return fail(RUN_FAILED, "%s: the communicator failed earlier; unbind and abort it", caller);
    if (collectives[call->operation].reduces && call->type >= ncclFloat8e4m3 &&
        link->version < HAS_FLOAT8)
        return fail(BAD_VALUE, "%s: reducing float8 needs NCCL 2.24.3", caller);
    TRY(settle(link, caller));
    call->comm = link->member.comm;
    int result = issue_call(&link->calls, call, link->member.size, link->member.rank);
    if (call_failed(result)) return nccl_failed(link, caller, result);
    if (settle(link, caller) == 0) return 0;
    /* NCCL's own thread may still get to the buffers, so they are never freed. */
    retain_tensor(request->send), retain_tensor(request->recv);
    link->failed = true;
    return -1;
}

static int barrier(Link *link, Request *request) {
    Call *call = &request->call;
    int device = link->member.device;
    int64_t one = 1;
    Layout layout = {torch.uint8, call->on_stream ? torch.cuda : torch.cpu,
                     call->on_stream ? device : -1, 1, &one};
    TRY(allocate("barrier", &layout, &request->recv));
    torch.data(request->recv, &call->recv);
    call->send = call->recv, call->count = 1, call->type = ncclUint8;
    /* A peer with Python reads the sum, and must not take this rank for one of its kind. */
    int result = torch.zero(request->recv) ? torch_failed("barrier", "zero its byte") : 0;
    if (!result) result = launch(link, request);
    if (!result && call->on_stream && torch.synchronize_stream(call->stream, device))
        result = torch_failed("barrier", "wait for the stream");
    release_tensor(request->recv);
    return result;
}

static int run_directly(const Member *member, Request *request) {
    take_lock();
    Link *link = *locate(member->comm);
    if (link && link->member.key == member->key) link->users++;
    else link = NULL;
    release_lock();
    if (!link)
        return fail(RUN_FAILED, "%s: the group was unbound, or belongs to the process that this "
                                "one was forked from", request->caller);
    void *guard = NULL;
    int result;
    pthread_mutex_lock(&link->turn);
    if (request->call.on_stream && torch.enter_device(member->device, &guard))
        result = torch_failed(request->caller, "make the device current");
    else
        result = (request->call.operation == OP_BARRIER ? barrier : launch)(link, request);
    if (guard) torch.leave_device(guard);
    pthread_mutex_unlock(&link->turn);
    take_lock();
    link->users--;
    pthread_cond_broadcast(&link_left);
    release_lock();
    return result;
}

static int open_link(Link *link, void *comm, void *nccl) {
    if (!nccl && !dlsym(RTLD_DEFAULT, "ncclGetVersion"))
        nccl = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    int (*get_version)(int *) = dlsym(nccl, "ncclGetVersion");
    int (*count)(void *, int *) = dlsym(nccl, "ncclCommCount");
    int (*rank)(void *, int *) = dlsym(nccl, "ncclCommUserRank");
    int (*device)(void *, int *) = dlsym(nccl, "ncclCommCuDevice");
    link->async_error = dlsym(nccl, "ncclCommGetAsyncError");
    link->error_string = dlsym(nccl, "ncclGetErrorString");
    link->last_warning = dlsym(nccl, "ncclGetLastError");
    if (!get_version || !count || !rank || !device || !link->async_error || !link->error_string ||
        !link->last_warning || get_version(&link->version) ||
        bind_data_calls(&link->calls, dlsym, nccl, link->version))
        return fail(BAD_VALUE, "ncclinkOpsBind: found no NCCL; pass its dlopen handle");
    Member *member = &link->member;
    member->comm = comm, member->run = run_directly;
    member->takes_host = dlsym(nccl, "ncclinkHostCancel") != NULL;
    TRY(settle(link, "ncclinkOpsBind"));
    int result = count(comm, &member->size);
    if (!result) result = rank(comm, &member->rank);
    if (!result) result = device(comm, &member->device);
    return result ? nccl_failed(link, "ncclinkOpsBind", result) : 0;
}

int bind_comm(const char *name, void *comm, void *nccl) {
    if (!name || !*name || !comm)
        return fail(BAD_VALUE, "ncclinkOpsBind: pass a name and a communicator that are not empty");
    Link *fresh = calloc(1, sizeof *fresh);
    if (!fresh) return fail(RUN_FAILED, "ncclinkOpsBind: out of memory");
    if (open_link(fresh, comm, nccl)) return free(fresh), -1;
    take_lock();
    Link **place = locate(comm);
    if (!*place) {
        fresh->member.key = latest_key--;
        pthread_mutex_init(&fresh->turn, NULL);
    }
    Member member = (*place ? *place : fresh)->member;
    if (*place) free(fresh);
    else *place = fresh;
    release_lock();
    return bind_name(name, &member);
}

void unbind_comm(void *comm) {
    if (!comm) return;
    unbind_names_of(comm);
    take_lock();
    Link **place = locate(comm), *link = *place;
    if (link) {
        *place = link->next;
        link->unbound = true;
        while (link->users) pthread_cond_wait(&link_left, &lock);
        free(link);
    }
    release_lock();
}

/* The exported functions. However many copies of this file a process loads, the first serves all. */
#include "native.h"

#include <pthread.h>

#pragma GCC visibility push(default)
#include "ncclink_ops.h"
#pragma GCC visibility pop

Failure *thread_failure(void) {
    static _Thread_local Failure failure;
    return &failure;
}

static int register_once(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool registered;
    pthread_mutex_lock(&lock);
    if (!registered) registered = find_torch() == 0 && register_operators() == 0;
    int result = registered ? 0 : -1;
    pthread_mutex_unlock(&lock);
    return result;
}

static const Bridge own_bridge = {
    register_once, bind_comm, unbind_comm,          thread_failure, bind_name,
    unbind_name,   find_name, run_on_process_group, retain_tensor,  release_tensor,
    run_operator,
};

/* The dynamic linker gives a "unique" symbol one address in a process, even among libraries that
 * were loaded privately. Members may only ever be added at the end of a Bridge. */
extern EXPORT const Bridge *ncclinkOpsBridge;
__asm__(".pushsection .bss\n"
        ".balign 8\n"
        ".globl ncclinkOpsBridge\n"
        ".type ncclinkOpsBridge, %gnu_unique_object\n"
        ".size ncclinkOpsBridge, 8\n"
        "ncclinkOpsBridge: .zero 8\n"
        ".popsection");

__attribute__((constructor)) static void on_load(void) {
    if (!ncclinkOpsBridge) ncclinkOpsBridge = &own_bridge;
    ncclinkOpsBridge->register_ops(); /* fails harmlessly if torch comes later */
}

int ncclinkOpsRegister(void) { return ncclinkOpsBridge->register_ops(); }

int ncclinkOpsBind(const char *name, struct ncclComm *comm, void *nccl) {
    return ncclinkOpsRegister() ? -1 : ncclinkOpsBridge->bind_comm(name, comm, nccl);
}

void ncclinkOpsUnbind(struct ncclComm *comm) { ncclinkOpsBridge->unbind_comm(comm); }

const char *ncclinkOpsLastError(void) { return ncclinkOpsBridge->failure()->text; }

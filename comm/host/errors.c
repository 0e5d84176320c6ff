/* Error texts and the version. */
#include "host.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

static char last_error[MESSAGE_BYTES]; /* one for the process, as in NCCL */
static _Thread_local char own_error[MESSAGE_BYTES];
static pthread_mutex_t texts_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_texts(void) { pthread_mutex_lock(&texts_lock); }
static void unlock_texts(void) { pthread_mutex_unlock(&texts_lock); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_texts, unlock_texts, unlock_texts);
}

static void copy_text(char *to, const char *from) {
    lock_texts();
    memcpy(to, from, MESSAGE_BYTES);
    unlock_texts();
}

ncclResult_t fail(ncclResult_t result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(own_error, sizeof own_error, format, arguments);
    va_end(arguments);
    copy_text(last_error, own_error);
    return result;
}

void note_failure(Comm *comm) { copy_text(comm->failure, own_error); }

ncclResult_t repeat_failure(Comm *comm, ncclResult_t result) {
    copy_text(own_error, comm->failure);
    copy_text(last_error, own_error);
    return result;
}

ncclResult_t require(const void *pointer, const char *what) {
    return pointer ? ncclSuccess : fail(ncclInvalidArgument, "%s is NULL", what);
}

const char *thread_error(void) { return own_error; }

const char *kind_name(int kind) {
    static const char *const names[] = {"Init",    "Split",  "Finalize",       "Shrink",
                                        "Suspend", "Resume", "WindowRegister", "Revoke"};
    return kind < INIT ? collectives[kind].function + strlen("nccl") : names[kind - INIT];
}

const Row *row_of(int kind) { return &collectives[kind < INIT ? kind : OP_ALL_GATHER]; }

const char *describe_call(const Signature *call, char text[static 128]) {
    const Row *row = row_of(call->kind);
    int length = sprintf(text, "%s(count %llu, type %s", kind_name(call->kind),
                         (unsigned long long)call->count, dtypes[call->type].name);
    if (row->reduces) length += sprintf(text + length, ", op %s", reductions[call->op]);
    if (has_root(row)) length += sprintf(text + length, ", root %d", call->root);
    strcpy(text + length, ")");
    return text;
}

EXPORT const char *ncclGetLastError(ncclComm_t comm) {
    static _Thread_local char copy[MESSAGE_BYTES]; /* which no other thread can be rewriting */
    (void)comm;
    copy_text(copy, last_error);
    return copy;
}

EXPORT const char *ncclGetErrorString(ncclResult_t result) {
    /* Programs match on these, so they are NCCL's to the letter. */
    static const char *const texts[] = {
        "no error",
        "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "internal error - please report this issue to the NCCL developers",
        "invalid argument (run with NCCL_DEBUG=WARN for details)",
        "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "remote process exited or there was a network error",
        "NCCL operation in progress",
        "timeout",
    };
    return (unsigned)result <= ncclTimeout ? texts[result] : "unknown result code";
}

EXPORT ncclResult_t ncclGetVersion(int *version) {
    if (!version) return ncclInvalidArgument;
    *version = HOST_VERSION;
    return ncclSuccess;
}

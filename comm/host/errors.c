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
    static const char *const names[] = {"AllReduce", "Broadcast", "Reduce",  "AllGather",
                                        "ReduceScatter", "AlltoAll", "Gather", "Scatter",
                                        "Send", "Recv", "Init", "Split", "Finalize", "Shrink",
                                        "Suspend", "Resume", "WindowRegister", "Revoke"};
    return names[kind];
}

const char *describe_call(const Signature *call, char text[static 128]) {
    static const char *const types[] = {"int8", "uint8", "int32", "uint32", "int64", "uint64",
                                        "float16", "float32", "float64", "bfloat16",
                                        "float8_e4m3", "float8_e5m2"};
    static const char *const ops[] = {"sum", "prod", "max", "min", "avg"};
    int kind = call->kind;
    int length = sprintf(text, "%s(count %llu, type %s", kind_name(kind),
                         (unsigned long long)call->count, types[call->type]);
    if (kind == ALL_REDUCE || kind == REDUCE || kind == REDUCE_SCATTER)
        length += sprintf(text + length, ", op %s", ops[call->op]);
    if (kind == BROADCAST || kind == REDUCE || kind == GATHER || kind == SCATTER)
        length += sprintf(text + length, ", root %d", call->root);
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

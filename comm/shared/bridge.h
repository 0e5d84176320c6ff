/* What ncclink's Python side needs from the operator library. It is not public. */
#pragma once

#include <stdint.h>

#include "call.h"
#include "operators.h"

typedef struct Member Member;
typedef struct OpaqueTensor *Tensor;

/* A call on its way to a group. The tensors own its buffers, and may be NULL. */
typedef struct {
    Call call;
    const char *caller;
    int number; /* of the operator */
    Tensor send, recv;
} Request;

/* This rank's view of a group. */
struct Member {
    int size, rank;
    int device;     /* -1 if the group decides by itself */
    int takes_host; /* whether it takes host memory */
    void *comm;     /* NULL if it has no ncclComm_t */
    size_t key;     /* tells `run` which group this is */
    /* Returns 0, or -1 with the thread's failure set. */
    int (*run)(const Member *member, Request *request);
};

typedef struct {
    int (*register_ops)(void);
    int (*bind_comm)(const char *name, void *comm, void *nccl);
    void (*unbind_comm)(void *comm);
    Failure *(*failure)(void); /* this thread's latest */
    int (*bind)(const char *name, const Member *member);
    void (*unbind)(const char *name, size_t key);
    int (*find)(const char *name, Member *member);
    /* The `run` of a torch process group. */
    int (*run_on_process_group)(const Member *member, Request *request);
    Tensor (*retain)(Tensor tensor);
    void (*release)(Tensor tensor);
    /* The kernel of an operator without sizes, for a caller that needs no dispatcher. `numbers` are
     * the group's size, the two ranks and the dim. */
    int (*run)(int number, Tensor x, const char *group, const int64_t *numbers,
               const char *reduction, Tensor *result);
} Bridge;

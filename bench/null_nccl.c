/* An NCCL that does nothing, so that a benchmark sees only the cost of getting to it. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

long null_nanoseconds; /* how long an all-reduce spins */

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int ncclAllReduce(void) {
    if (null_nanoseconds)
        for (long end = now() + null_nanoseconds; now() < end;) {}
    return 0;
}

int ncclAllReduceConfig(void) __attribute__((alias("ncclAllReduce")));

int ncclGetVersion(int *version) { return *version = 23102, 0; }
int ncclGetUniqueId(char *id) { return memset(id, 1, 128), 0; }
const char *ncclGetErrorString(void) { return "error"; }
const char *ncclGetLastError(void) { return ""; }
static int create(int **comm, int size) { return *comm = malloc(8), **comm = size, 0; }
int ncclCommInitRank(int **comm, int size) { return create(comm, size); }
int ncclCommInitRankConfig(int **comm, int size) { return create(comm, size); }
int ncclCommInitRankScalable(int **comm, int size) { return create(comm, size); }
int ncclCommCount(int *comm, int *size) { return *size = *comm, 0; }
int ncclCommDestroy(void *comm) { return free(comm), 0; }

#define ANSWERS(name, value) \
    int name(void *comm, int *out) { return *out = value, 0; }
ANSWERS(ncclCommGetAsyncError, 0) ANSWERS(ncclCommUserRank, 0) ANSWERS(ncclCommCuDevice, 0)

#define SUCCEEDS(name) \
    int name(void) { return 0; }
SUCCEEDS(ncclBroadcast) SUCCEEDS(ncclBcast) SUCCEEDS(ncclReduce)
SUCCEEDS(ncclAllGather) SUCCEEDS(ncclReduceScatter) SUCCEEDS(ncclAlltoAll) SUCCEEDS(ncclGather)
SUCCEEDS(ncclScatter) SUCCEEDS(ncclSend) SUCCEEDS(ncclRecv) SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd) SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommAbort)

#define ABSENT(name) \
    int name(void) { return 5; }
#include "absent.h"
ABSENT(ncclCommInitAll) ABSENT(ncclCommSplit)
ABSENT(ncclCommDeregister) ABSENT(ncclCommGetUniqueId) ABSENT(ncclCommGrow) ABSENT(ncclCommMemStats)
ABSENT(ncclCommRegister) ABSENT(ncclCommResume) ABSENT(ncclCommRevoke) ABSENT(ncclCommShrink)
ABSENT(ncclCommSuspend) ABSENT(ncclCommWindowDeregister) ABSENT(ncclCommWindowRegister)
ABSENT(ncclMemAlloc) ABSENT(ncclMemFree) ABSENT(ncclRedOpCreatePreMulSum) ABSENT(ncclRedOpDestroy)
ABSENT(ncclWinGetUserPtr) ABSENT(ncclBroadcastConfig) ABSENT(ncclReduceConfig)
ABSENT(ncclAllGatherConfig) ABSENT(ncclReduceScatterConfig) ABSENT(ncclAlltoAllConfig)
ABSENT(ncclGatherConfig) ABSENT(ncclScatterConfig)

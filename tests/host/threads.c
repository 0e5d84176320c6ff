/* Drives the host library with threads for ranks, for ThreadSanitizer. See .ci/sanitize. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "nccl_abi.h"

enum { RANKS = 3, COUNT = 150000, ROUNDS = 3 };

int ncclGetUniqueId(ncclUniqueId *), ncclGroupStart(void), ncclGroupEnd(void);
int ncclCommInitRankConfig(ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *);
int ncclCommGetAsyncError(ncclComm_t, int *), ncclCommAbort(ncclComm_t), ncclCommDestroy(ncclComm_t);
int ncclCommSplit(ncclComm_t, int, int, ncclComm_t *, void *);
int ncclCommShrink(ncclComm_t, int *, int, ncclComm_t *, void *, int);
int ncclCommRevoke(ncclComm_t, int), ncclCommSuspend(ncclComm_t, int), ncclCommResume(ncclComm_t);
int ncclAllReduce(void *, void *, size_t, int, int, ncclComm_t, void *);
int ncclAlltoAll(void *, void *, size_t, int, ncclComm_t, void *);
int ncclSend(void *, size_t, int, int, ncclComm_t, void *);
int ncclRecv(void *, size_t, int, int, ncclComm_t, void *);
int ncclMemAlloc(void *, size_t), ncclMemFree(void *);
int ncclCommWindowRegister(ncclComm_t, void *, size_t, void **, int);
int ncclRedOpCreatePreMulSum(int *, void *, int, int, ncclComm_t), ncclRedOpDestroy(int, ncclComm_t);
const char *ncclGetLastError(ncclComm_t);
void ncclinkHostCancel(ncclComm_t);

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, ncclGetLastError(NULL)), exit(1)

/* The sanitizer knows memory by its address, so every rank must see a segment at the same one. */
void *__real_mmap(void *, size_t, int, int, int, off_t);

void *__wrap_mmap(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct { ino_t inode; void *base; } mapped[1024];
    struct stat facts;
    REQUIRE(fstat(file, &facts) == 0);
    pthread_mutex_lock(&lock);
    int i = 0;
    while (mapped[i].base && mapped[i].inode != facts.st_ino) i++;
    if (!mapped[i].base) mapped[i].base = __real_mmap(hint, size, access, flags, file, offset);
    mapped[i].inode = facts.st_ino;
    void *base = mapped[i].base;
    pthread_mutex_unlock(&lock);
    return base;
}

int __wrap_munmap(void) { return 0; }

static ncclUniqueId id;
static int blocking;
static pthread_barrier_t together;

static int settled(ncclComm_t comm, int result) {
    if (result != ncclSuccess && result != ncclInProgress) return result;
    while (ncclCommGetAsyncError(comm, &result) == ncclSuccess && result == ncclInProgress)
        sched_yield();
    return result;
}

#define RUN(comm, call) REQUIRE(settled(comm, call) == ncclSuccess)

static void *cancel(void *comm) { return ncclinkHostCancel(comm), NULL; }

static void *rank_main(void *argument) {
    int rank = (long)argument, two = 2, op, last = RANKS - 1, *x, *y;
    ncclConfig_t config = {20, NCCL_MAGIC, 21400, blocking};
    ncclComm_t comm, child, small;
    void *window;
    REQUIRE(!ncclMemAlloc(&x, 4 * COUNT) && !ncclMemAlloc(&y, 4 * COUNT));
    for (int i = 0; i < COUNT; i++) x[i] = rank + 1;
    int started = ncclCommInitRankConfig(&comm, RANKS, id, rank, &config);
    RUN(comm, started);
    RUN(comm, ncclCommWindowRegister(comm, x, 4 * COUNT, &window, 0));
    RUN(comm, ncclRedOpCreatePreMulSum(&op, &two, ncclInt32, 1, comm));
    RUN(comm, ncclAllReduce(x, y, COUNT, ncclInt32, op, comm, NULL));
    REQUIRE(y[COUNT - 1] == RANKS * (RANKS + 1) && !ncclRedOpDestroy(op, comm));
    RUN(comm, ncclCommSuspend(comm, 1));
    RUN(comm, ncclCommResume(comm));
    RUN(comm, ncclAlltoAll(x, y, COUNT / RANKS, ncclInt32, comm, NULL));
    RUN(comm, ncclCommSplit(comm, 0, rank, &child, NULL));

    ncclGroupStart();
    ncclSend(x, COUNT, ncclInt32, (rank + 1) % RANKS, comm, NULL);
    ncclRecv(y, COUNT, ncclInt32, (rank + last) % RANKS, comm, NULL);
    ncclAllReduce(&two, &two, 1, ncclInt32, ncclSum, child, NULL);
    RUN(child, settled(comm, ncclGroupEnd()));
    REQUIRE(y[COUNT - 1] == (rank + last) % RANKS + 1 && two == 2 * RANKS);

    REQUIRE(settled(child, ncclAllReduce(x, y, 1 + rank, ncclInt32, ncclSum, child, NULL)));
    REQUIRE(*ncclGetLastError(NULL) && !ncclCommAbort(child));

    if (rank == last) { /* it leaves while the others wait for it */
        REQUIRE(!ncclCommAbort(comm));
    } else {
        ncclAllReduce(x, y, COUNT, ncclInt32, ncclSum, comm, NULL);
        RUN(comm, ncclCommRevoke(comm, 0));
        RUN(comm, ncclCommShrink(comm, &last, 1, &small, NULL, 1));
        RUN(small, ncclAllReduce(x, y, COUNT, ncclInt32, ncclSum, small, NULL));
        REQUIRE(y[0] == RANKS * last / 2 && !ncclCommDestroy(comm));
    }
    pthread_barrier_wait(&together);
    if (rank == 0) { /* another thread ends a call that no peer answers */
        pthread_t canceller;
        pthread_create(&canceller, NULL, cancel, small);
        REQUIRE(settled(small, ncclRecv(y, 1, ncclInt32, 1, small, NULL)));
        pthread_join(canceller, NULL);
    }
    pthread_barrier_wait(&together);
    REQUIRE((rank == last || !ncclCommAbort(small)) && !ncclMemFree(x) && !ncclMemFree(y));
    return NULL;
}

int main(void) {
    pthread_barrier_init(&together, NULL, RANKS);
    for (int round = 0; round < 2 * ROUNDS; round++) {
        pthread_t threads[RANKS];
        blocking = round % 2;
        REQUIRE(!ncclGetUniqueId(&id));
        for (long rank = 0; rank < RANKS; rank++)
            pthread_create(&threads[rank], NULL, rank_main, (void *)rank);
        for (int rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    }
    return puts("no race was found") < 0;
}

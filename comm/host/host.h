/* The host library: NCCL's C interface over shared memory. Internals shared by its files.
 *
 * It returns what NCCL 2.30.7 was observed to return, with messages of its own. It reports 2.31.2,
 * so that it can take a config for one call. Beside the differences that docs/host.md gives, these
 * are on purpose. What NCCL does is in parentheses.
 *
 * ncclInvalidUsage:
 * - Ranks disagree on the collective, count, type, reduction or root. Every rank gets the error,
 *   and a blocking communicator stays usable (success, and then a hang or wrong data).
 * - A send and its receive differ, even to self (success).
 * - Ranks differ in maxCTAs. Each collective fails (an internal error or a hang).
 * - Two ranks claim one number, or disagree on the size (a hang).
 * - A collective comes after ncclCommFinalize (it runs, or fails after a minute).
 * - A collective comes while suspended, or two threads are in one communicator (undefined).
 *
 * ncclInvalidArgument:
 * - A handle is destroyed or unknown (undefined, and with size 0 a crash).
 * - A buffer is null, or an all-to-all is in place (unchecked).
 * - A group mixes blocking and nonblocking collectives (unchecked).
 * - A shrink lists a rank twice, or one out of range (a child of the wrong size).
 * - A pre-multiplied sum has a null scalar, or a shrink a null parent (a crash).
 * - A buffer is device memory, whatever NCCL_CHECK_MODE says.
 *
 * ncclRemoteError:
 * - A peer died, or ended its communicator. The message names it (the stream never completes).
 * - An id is used again, or its maker has exited. This holds for the last 256 ids of a process, and
 *   comes at once (after a minute).
 *
 * Success:
 * - ncclCommInitAll of 0, and a huge numRmaCtx (a crash).
 * - Two ranks on one device, a device that does not exist, and registering host memory (an error).
 * - A shrink after a peer died (it fails if the network has reported that).
 * - A split or shrink after one that did not finish (it can hang).
 * - Suspending after a communicator that shared its resources was closed (an error or a crash).
 *
 * Other answers:
 * - A nonblocking init that fails at once gives ncclInProgress, then the error (sometimes at once).
 * - Aborting a parent during a split may leave no child (it leaves one to abort).
 * - A split after a revoke works only if every rank has revoked (it works).
 * - A config for one call is checked, except for its algorithms.
 * - Memory statistics and suspending concern this rank's part of the shared memory.
 * - ncclCommQueryProperties gives the rank, size and device, one team, and no device API, multimem,
 *   GIN or one-sided calls. */
#pragma once

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "collectives.h"
#include "types.h"

#define HOST_VERSION 23102
#define MAX_RANKS 256
#define SLOT_BYTES (256 * 1024) /* what one rank publishes in one step of a collective */
#define RING_CHUNKS 4           /* chunks in flight between a sender and its receiver */
#define CHECK_MS 20             /* how often a waiting rank looks for a reason to give up */
#define FIRST_HANDLE ((uintptr_t)0x4e43 << 24)
#define MESSAGE_BYTES 512
#define OWN_LINE _Alignas(128)

#define TRY(call)                              \
    do {                                       \
        ncclResult_t tried = (call);           \
        if (tried != ncclSuccess) return tried; \
    } while (0)

/* An Operation, or one of these. */
typedef enum { INIT = OPERATIONS, SPLIT, FINALIZE, SHRINK, SUSPEND, RESUME, WINDOW, NOTHING } Kind;

/* What ranks must agree on. It has no padding, so memcmp compares it. */
typedef struct {
    uint64_t count;
    int32_t kind, type, op, root;
} Signature;

typedef struct {
    int32_t pid;
    uint64_t started; /* tells a process from a later one with the same pid */
} Process;

/* ---- Shared memory ---- */

typedef enum { ACTIVE, FAILED, FINALIZED, LEFT } Presence;

typedef struct {
    OWN_LINE _Atomic uint64_t step;
    Signature calls[2];
    OWN_LINE _Atomic int presence;
    int max_ctas;
    Process process;
} Member;

/* One end of the channel from a sender to a receiver; only that end writes it. */
typedef struct {
    OWN_LINE _Atomic uint64_t messages;
    _Atomic uint64_t chunks;
    Signature calls[2];
} ChannelEnd;

typedef struct {
    ChannelEnd sender, receiver;
} Channel;

typedef struct {
    OWN_LINE _Atomic uint32_t bell; /* a futex, rung only while someone sleeps */
    _Atomic uint32_t sleepers;
    Member members[];
} Segment;

/* ---- One rank's own state ---- */

typedef struct {
    bool blocking, has_network, split_share;
    int max_ctas;
} Settings;

/* The factor of a pre-multiplied sum: a copy, or the address where the collective finds it. */
typedef struct {
    bool present;
    int type;
    const void *address;
    char value[8];
} Factor;

/* A registered buffer or window, or a count of the shrinks with one set of ranks. */
typedef struct Record {
    struct Record *next;
    uintptr_t key;
    size_t size;
    int count;
} Record;

typedef struct Comm {
    struct Comm *next;
    ncclComm_t handle;
    _Atomic int references;
    Settings settings;
    int rank, size, device;

    Segment *segment;
    Channel *channels;
    char *slots, *rings;
    size_t segment_bytes, chunk_bytes;
    uint64_t step;
    uint64_t token; /* of its id, from which its ranks derive the ids of children */
    unsigned grows;

    _Atomic int state; /* what ncclCommGetAsyncError reports */
    _Atomic bool busy, cancelled, stopping, out_of_step, suspended;
    bool used, finalized, revoked;
    _Atomic double timeout;
    char failure[MESSAGE_BYTES]; /* only through note_failure and repeat_failure */
    _Atomic int *family;         /* how many share resources, or NULL */
    Record *buffers, *windows, *shrinks;
    Factor *factors;
    size_t factor_count;
} Comm;

typedef struct {
    uint64_t magic, token;
    Process creator;
} Id;

typedef struct Task {
    struct Task *next, *next_on_channel;
    Comm *comm;
    Signature call;
    cudaStream_t stream;
    union {
        struct { const char *send; char *recv; size_t done; bool posted, matched; Factor factor; };
        struct { Id id; int rank, size; };
        struct { int color, key; Settings settings; ncclComm_t *child; uint64_t excluded[MAX_RANKS / 64]; };
        struct { uintptr_t window_start; Record **window_out; };
    };
} Task;

/* errors.c */
ncclResult_t fail(ncclResult_t result, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void note_failure(Comm *comm); /* keeps this thread's latest text */
ncclResult_t repeat_failure(Comm *comm, ncclResult_t result);
ncclResult_t require(const void *pointer, const char *what);
const char *thread_error(void);
const char *kind_name(int kind);
const Row *row_of(int kind); /* for a kind that moves no data, that of the all-gather behind it */
const char *describe_call(const Signature *call, char text[static 128]);

/* settings.c */
ncclResult_t read_settings(const ncclConfig_t *config, Settings *settings);
ncclResult_t check_call_config(const ncclCollConfig_t *config);

/* handles.c */
Comm *comm_new(Settings settings, int device);
ncclResult_t comm_acquire(ncclComm_t handle, const char *caller, Comm **comm);
void comm_release(Comm *comm);
void comm_retire(Comm *comm);
ncclResult_t comm_ready(Comm *comm);
ncclResult_t comm_stick(Comm *comm, ncclResult_t result);

Record **find_record(Record **list, uintptr_t key);
Record *add_record(Record **list, uintptr_t key); /* or counts it once more; NULL without memory */
void drop_record(Record **link);

/* The body of an entry point: evaluates `expression` with `comm` held. */
#define WITH_COMM(name, expression)         \
    Comm *comm;                             \
    TRY(comm_acquire(handle, name, &comm)); \
    ncclResult_t result = (expression);     \
    comm_release(comm);                     \
    return result

/* bootstrap.c */
ncclResult_t make_id(Id *id);
ncclResult_t join(Comm *comm, Id id, const Comm *canceller);

/* waiting.c */
typedef struct {
    bool (*ready)(Comm *comm, void *context);
    bool (*needs)(Comm *comm, void *context, int peer); /* NULL: a lost peer is no error */
    void *context;
    bool holds_all; /* no rank leaves before it is ready, so one that has died never finished */
} Condition;
Process find_process(int pid);
bool process_alive(Process process);
bool interrupted(void);
void ring(Comm *comm);
void announce(Comm *comm, Presence presence);
ncclResult_t await(Comm *comm, Condition condition);

/* reduce.c */
static inline size_t type_bytes(int type) { return dtypes[type].itemsize; }
void reduce_slots(char *out, const char *first, size_t stride, int ranks, size_t count, int type,
                  int op);
void scale(char *data, size_t count, const Factor *factor);

/* factors.c */
ncclResult_t find_factor(Comm *comm, const char *caller, Signature *call, Factor *factor);

/* calls.c */
ncclResult_t check_running(Comm *comm, const char *caller);

/* collectives.c, transfers.c, lifecycle.c, children.c, pausing.c, memory.c */
ncclResult_t run_collective(Comm *comm, Signature call, const char *send, char *recv,
                            const Factor *factor);
void run_alone(const Task *task);
ncclResult_t run_barrier(Comm *comm, Kind kind);
ncclResult_t run_transfers(Comm *comm, Task *tasks);
ncclResult_t run_init(Task *task);
ncclResult_t start_init(ncclComm_t *out, int size, Id id, int rank, Settings settings, int device);
int current_device(void);
ncclResult_t run_split(Task *task);
ncclResult_t run_shrink(Task *task);
ncclResult_t run_suspend(Comm *comm, Kind kind);
ncclResult_t run_window(Task *task);

/* group.c */
EXPORT ncclResult_t ncclGroupStart(void);
EXPORT ncclResult_t ncclGroupEnd(void);
ncclResult_t submit(Task task);
ncclResult_t start_work(Task task); /* for a call that moves data */
ncclResult_t spoil_group(ncclResult_t result);

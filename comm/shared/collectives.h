/* The one table of collectives. The calls, the operators, check mode, the doctor and the host
 * library all read it. Ranks send each other a row's number, so a new row goes last. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* How many blocks a buffer holds: none, one, or one for each rank. NCCL's count is one block's. */
typedef enum { NONE, ONE, EACH } Blocks;
typedef enum { AMONG_ALL, FROM_ROOT, TO_ROOT, ONE_PEER, TWO_PEERS } Flow;
enum { MOVES, REDUCES };

/* The code, our name, NCCL's function and its first release, the input and the output, where the
 * data goes, whether it is reduced, and the transpose, which is the operator's backward. Where NCCL
 * has no function, a collective that only moves data is made of sends and receives. */
#define COLLECTIVES(X) \
  X(ALL_REDUCE, all_reduce,  "ncclAllReduce", 0,     ONE,  ONE,  AMONG_ALL, REDUCES, ALL_REDUCE) \
  X(BROADCAST,  broadcast,   "ncclBroadcast", 0,     ONE,  ONE,  FROM_ROOT, MOVES,   REDUCE) \
  X(REDUCE,     reduce,      "ncclReduce",    0,     ONE,  ONE,  TO_ROOT,   REDUCES, BROADCAST) \
  X(ALL_GATHER, all_gather,  "ncclAllGather", 0,     ONE,  EACH, AMONG_ALL, MOVES, REDUCE_SCATTER) \
  X(REDUCE_SCATTER, reduce_scatter, \
                         "ncclReduceScatter", 0,     EACH, ONE,  AMONG_ALL, REDUCES, ALL_GATHER) \
  X(ALL_TO_ALL, all_to_all,  "ncclAlltoAll",  22803, EACH, EACH, AMONG_ALL, MOVES,   ALL_TO_ALL) \
  X(GATHER,     gather,      "ncclGather",    22803, ONE,  EACH, TO_ROOT,   MOVES,   SCATTER) \
  X(SCATTER,    scatter,     "ncclScatter",   22803, EACH, ONE,  FROM_ROOT, MOVES,   GATHER) \
  X(SEND,       send,        "ncclSend",      0,     ONE,  NONE, ONE_PEER,  MOVES,   RECV) \
  X(RECV,       recv,        "ncclRecv",      0,     NONE, ONE,  ONE_PEER,  MOVES,   SEND) \
  X(SEND_RECV,  sendrecv,    NULL,            0,     ONE,  ONE,  TWO_PEERS, MOVES,   SEND_RECV) \
  X(BARRIER,    barrier,     NULL,            0,     NONE, NONE, AMONG_ALL, MOVES,   BARRIER)

/* More operators on those rows: the name, the row, the form (see operators.h) and the transpose. */
#define OTHER_OPERATORS(X) \
  X(uneven_all_gather,     ALL_GATHER,     UNEVEN, uneven_reduce_scatter) \
  X(uneven_reduce_scatter, REDUCE_SCATTER, UNEVEN, uneven_all_gather) \
  X(uneven_all_to_all,     ALL_TO_ALL,     UNEVEN, uneven_all_to_all) \
  X(reduce_from,           ALL_REDUCE,     SUMS,   copy_to) \
  X(copy_to,               ALL_REDUCE,     COPIES, reduce_from)

#define AS_CODE(code, ...) OP_##code,
typedef enum Operation { COLLECTIVES(AS_CODE) OPERATIONS } Operation;

typedef struct {
    const char *name, *function;
    int since;
    Blocks input, output;
    Flow flow;
    bool reduces;
    Operation transpose;
} Row;

#define AS_ROW(code, name, function, since, input, output, flow, reduces, transpose) \
    {#name, function, since, input, output, flow, reduces, OP_##transpose},
static const Row collectives[] = {COLLECTIVES(AS_ROW)};

#define CHECK_ROW(code, name, function, since, input, output, flow, reduces, transpose) \
    _Static_assert(!reduces || (!since && _Generic(function, char *: 1, default: 0)), \
                   #name " reduces, so it needs a function that every NCCL has");
COLLECTIVES(CHECK_ROW)

static inline bool has_root(const Row *row) { return row->flow == FROM_ROOT || row->flow == TO_ROOT; }
static inline bool result_grows(const Row *row) { return row->input == ONE && row->output == EACH; }
static inline bool result_shrinks(const Row *row) { return row->input == EACH && row->output == ONE; }

static inline bool reads_input(const Row *row, bool is_root) {
    return row->input != NONE && (is_root || row->flow != FROM_ROOT);
}

static inline bool writes_output(const Row *row, bool is_root) {
    return row->output != NONE && (is_root || row->flow != TO_ROOT);
}

/* The name of the first argument that is a rank, or NULL. TWO_PEERS also has "src". */
static inline const char *rank_argument(const Row *row) {
    return has_root(row) ? "root" : row->flow == ONE_PEER ? "peer"
           : row->flow == TWO_PEERS ? "dst" : NULL;
}

/* Whether its operator can cut or join along any dimension. */
static inline bool takes_dim(const Row *row) {
    return row->flow == AMONG_ALL && row->input != row->output;
}

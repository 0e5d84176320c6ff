/* The operators' rules for their arguments. The kernels apply them, and so does Python while it
 * traces. Each function returns 0, or -1 with `failure` set. */
#pragma once

#include <inttypes.h>
#include <string.h>

#include "bridge.h"

enum { MOST_DIMENSIONS = 64, UNKNOWN_LENGTH = -1 /* one that tracing cannot know */ };

/* A twin gives zeros, and does not communicate, if its empty token has storage of this size. */
enum { SKIP_BYTES = 3 };

/* An operator's arguments. Those that it lacks are 0. */
typedef struct {
    int number; /* of the operator */
    Operation operation;
    const char *caller, *group, *reduction;
    int64_t size, root, source, dim;
    const DType *dtype; /* of x; NULL if it is none of ours, which still moves as bytes */
    int64_t dimensions, *shape;
    int64_t rank, *sizes, lengths[2]; /* of an uneven one; see check_sizes */
    bool is_skipped;
} Arguments;

#define UNKNOWN_GROUP "%s: no open group has the name '%s'; give one that name with " \
                      "ncclink.ops.register, or ncclinkOpsBind"

static inline int check_size(const char *caller, const char *group, int64_t size, int actual,
                             Failure *failure) {
    if (size == actual) return 0;
    return REFUSE("%s: the program was made for a group of %" PRId64 " ranks, but '%s' has %d; "
                  "register a group of that size, or trace again", caller, size, group, actual);
}

static inline int check_rank(const Arguments *a, const char *name, int64_t value, Failure *failure) {
    if (value >= 0 && value < a->size) return 0;
    return REFUSE("%s: %s=%" PRId64 " is out of range; the group has %d ranks, so pass 0 to %d",
                  a->caller, name, value, (int)a->size, (int)a->size - 1);
}

static inline int check_ranks(const Arguments *a, int rank, Failure *failure) {
    const Row *row = &collectives[a->operation];
    if (check_rank(a, rank_argument(row) ?: "root", a->root, failure)) return -1;
    if (row->flow == ONE_PEER && a->root == rank)
        return REFUSE("%s: peer=%d is this rank itself, and would wait forever; use sendrecv",
                      a->caller, rank);
    if (row->flow != TWO_PEERS) return 0;
    if (check_rank(a, "src", a->source, failure)) return -1;
    if ((a->root == rank) == (a->source == rank)) return 0;
    return REFUSE("%s: only one of dst=%d and src=%d is this rank itself; a rank that sends to "
                  "itself must receive from itself", a->caller, (int)a->root, (int)a->source);
}

static inline const char *show_shape(const Arguments *a, char *text, size_t room) {
    text[0] = 0;
    for (size_t i = 0, used = 0; i < (size_t)a->dimensions && used < room; i++) {
        const char *after = a->dimensions == 1 ? "," : i + 1 < (size_t)a->dimensions ? ", " : "";
        if (a->shape[i] == UNKNOWN_LENGTH) used += snprintf(text + used, room - used, "?%s", after);
        else used += snprintf(text + used, room - used, "%" PRId64 "%s", a->shape[i], after);
    }
    return text;
}

static inline int check_shape(Arguments *a, Failure *failure) {
    char shape[400];
    int64_t axes = a->dimensions ? a->dimensions : 1;
    if (axes > MOST_DIMENSIONS)
        return REFUSE("%s: x has more than %d dimensions; reshape it", a->caller, MOST_DIMENSIONS);
    if (a->dim < -axes || a->dim >= axes)
        return REFUSE("%s: dim=%" PRId64 " is out of range; x has shape (%s), so pass %d to %d",
                      a->caller, a->dim, show_shape(a, shape, sizeof shape), (int)-axes,
                      (int)axes - 1);
    if (a->dim < 0) a->dim += axes;
    if (a->sizes || collectives[a->operation].input != EACH) return 0;
    if (a->dimensions && (a->shape[a->dim] == UNKNOWN_LENGTH || a->shape[a->dim] % a->size == 0))
        return 0;
    return REFUSE("%s: x has shape (%s), which cannot be cut into %d parts along dim %d; make that "
                  "dim a multiple of %d", a->caller, show_shape(a, shape, sizeof shape),
                  (int)a->size, (int)a->dim, (int)a->size);
}

static inline int check_uneven(Arguments *a, const Member *member, Failure *failure) {
    const Row *row = &collectives[a->operation];
    if (takes_two_lists(row)) a->rank = member ? member->rank : -1;
    else if (check_rank(a, "rank", a->rank, failure)) return -1;
    if (member && a->rank != member->rank)
        return REFUSE("%s: the program was made for rank %d, but this is rank %d of '%s'; uneven "
                      "sizes differ by rank, so trace it on each", a->caller, (int)a->rank,
                      member->rank, a->group);
    if (!a->dimensions) return REFUSE("%s: x has no axis to cut or join; give it one", a->caller);
    /* torch checks the bytes of the result when it allocates them. */
    return check_sizes(a->caller, row, a->sizes, a->lengths, 1, a->size, a->rank, failure) ||
           check_rows(a->caller, row, a->sizes, OF_INPUT, a->shape[0], a->size, a->rank, failure)
           ? -1 : 0;
}

/* Fills `call` too. While tracing, `member` is NULL for a group that has not been registered yet. */
static inline int check_arguments(Arguments *a, const Member *member, Call *call, Failure *failure) {
    static const DType other = {"unknown to NCCL", OPAQUE, ncclUint8, 1, 1, 0, 1};
    const DType *dtype = a->dtype ?: &other;
    if (member && check_size(a->caller, a->group, a->size, member->size, failure)) return -1;
    if (check_ranks(a, member ? member->rank : -1, failure) || check_shape(a, failure)) return -1;
    if (a->sizes && check_uneven(a, member, failure)) return -1;
    *call = (Call){.operation = a->operation, .type = dtype->nccl_type, .root = a->root,
                   .source = a->source, .sizes = a->sizes};
    if (operators[a->number].form == SUMS) return fit_reduction(a->caller, dtype, &call->op, failure);
    if (!a->reduction) return 0;
    while (strcmp(reductions[call->op], a->reduction) != 0)
        if (++call->op == ncclNumOps)
            return REFUSE("%s: op='%s' is not a reduction; " REDUCTION_CURE, a->caller, a->reduction);
    return fit_reduction(a->caller, dtype, &call->op, failure);
}

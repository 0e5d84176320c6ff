/* Uneven collectives, where each rank's part has its own number of rows.
 *
 * `sizes` has two entries for each rank: first the rows of each part of the input, then those of
 * the output. A call with only one list has it twice. The checks return 0, or -1 with `failure`. */
#pragma once

#include <inttypes.h>

#include "collectives.h"
#include "failure.h"

typedef enum { OF_INPUT, OF_OUTPUT } Side;

static inline bool takes_two_lists(const Row *row) { return row->input == EACH && row->output == EACH; }

static inline const char *list_name(const Row *row, Side side) {
    return !takes_two_lists(row) ? "sizes" : side == OF_INPUT ? "send_sizes" : "recv_sizes";
}

/* The rows of a whole buffer. With no `sizes`, each part counts as one. */
static inline int64_t rows_in(const Row *row, const int64_t *sizes, Side side, int size, int rank) {
    bool has_all = (side == OF_INPUT ? row->input : row->output) == EACH;
    if (!sizes) return has_all ? size : 1;
    if (!has_all) return sizes[rank];
    int64_t rows = 0;
    for (int peer = 0; peer < size; peer++) rows += sizes[side * size + peer];
    return rows;
}

/* `sizes` holds two lists of the given `lengths`, and a row has `row_bytes`. With two different
 * lists, `rank` may be -1 for one that is not known yet. */
static inline int check_sizes(const char *caller, const Row *row, const int64_t *sizes,
                              const int64_t *lengths, int64_t row_bytes, int size, int rank,
                              Failure *failure) {
    for (Side side = OF_INPUT; side <= OF_OUTPUT; side++) {
        const char *name = list_name(row, side);
        int64_t total = 0, bytes;
        if (lengths[side] != size)
            return REFUSE("%s: %s has %" PRId64 " entries; pass one for each of the %d ranks",
                          caller, name, lengths[side], size);
        for (int peer = 0; peer < size; peer++) {
            int64_t rows = sizes[side * size + peer];
            if (rows < 0)
                return REFUSE("%s: %s[%d]=%" PRId64 " is negative; pass 0 or more", caller, name,
                              peer, rows);
            if (__builtin_add_overflow(total, rows, &total) ||
                __builtin_mul_overflow(total, row_bytes, &bytes))
                return REFUSE("%s: %s add up to more than any memory holds", caller, name);
        }
    }
    if (rank < 0 || sizes[rank] == sizes[size + rank]) return 0;
    return REFUSE("%s: send_sizes[%d]=%" PRId64 " but recv_sizes[%d]=%" PRId64 "; both are what this "
                  "rank keeps, so make them equal", caller, rank, sizes[rank], rank,
                  sizes[size + rank]);
}

/* `rows` is the length of that side's array along the axis that is cut or joined. */
static inline int check_rows(const char *caller, const Row *row, const int64_t *sizes, Side side,
                             int64_t rows, int size, int rank, Failure *failure) {
    int64_t expected = rows_in(row, sizes, side, size, rank);
    const char *array = side == OF_INPUT ? "x" : "out", *name = list_name(row, side);
    if (rows == expected) return 0;
    if ((side == OF_INPUT ? row->input : row->output) == EACH)
        return REFUSE("%s: %s add up to %" PRId64 ", but %s has length %" PRId64 " along the axis "
                      "that is cut; make them match", caller, name, expected, array, rows);
    return REFUSE("%s: %s[%d]=%" PRId64 ", but this rank's %s has length %" PRId64 " along that "
                  "axis; make them match", caller, name, rank, expected, array, rows);
}

/* A shape in one number, which is equal for shapes that lay values out alike. */
#pragma once

#include <stdint.h>

#include "types.h"

enum { WIDTH_BITS = 5 };
#define HASHED_SHAPE ((uint64_t)1 << 63)

/* Each length is followed by its width in bits, so that a message can show them. A shape that is
 * too long is hashed. */
static inline uint64_t add_axis(uint64_t packed, int64_t length) {
    int width = 64 - __builtin_clzll(length);
    if (width < 1 << WIDTH_BITS && !(packed >> (63 - WIDTH_BITS - width)))
        return (packed << width | length) << WIDTH_BITS | width;
    return ((packed ^ packed >> 29) * 0x9E3779B97F4A7C15 + length) | HASHED_SHAPE;
}

/* Axes of length 1 do not count, and a flat shape, which fits any, gives 0. */
static inline uint64_t pack_shape(const int64_t *lengths, int64_t dimensions) {
    uint64_t packed = 0;
    int axes = 0;
    for (int64_t i = 0; i < dimensions; i++) {
        if (lengths[i] == 1) continue;
        if (lengths[i] < 1) return 0;
        packed = add_axis(packed, lengths[i]);
        axes++;
    }
    return axes < 2 ? 0 : packed;
}

/* torch.distributed hands over complex numbers as a last axis of two, and its call must fit ours.
 * An op has no `dtype` for a type that is not in our table. */
static inline uint64_t with_pairs(uint64_t packed, const DType *dtype) {
    return packed && dtype && dtype->family == COMPLEX ? add_axis(packed, 2) : packed;
}

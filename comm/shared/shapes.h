/* A shape in one number, which is equal for shapes that lay values out alike. */
#pragma once

#include <stdint.h>

enum { WIDTH_BITS = 5 };
#define HASHED_SHAPE ((uint64_t)1 << 63)

/* Axes of length 1 do not count, and a flat shape, which fits any, gives 0. Each length is followed
 * by its width in bits, so that a message can show them. A shape that is too long is hashed. */
static inline uint64_t pack_shape(const int64_t *lengths, int64_t dimensions) {
    uint64_t packed = 0;
    int axes = 0;
    for (int64_t i = 0; i < dimensions; i++) {
        if (lengths[i] == 1) continue;
        if (lengths[i] < 1) return 0;
        int width = 64 - __builtin_clzll(lengths[i]);
        if (width < 1 << WIDTH_BITS && !(packed >> (63 - WIDTH_BITS - width)))
            packed = (packed << width | lengths[i]) << WIDTH_BITS | width;
        else
            packed = ((packed ^ packed >> 29) * 0x9E3779B97F4A7C15 + lengths[i]) | HASHED_SHAPE;
        axes++;
    }
    return axes < 2 ? 0 : packed;
}

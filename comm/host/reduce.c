/* Arithmetic. Every rank folds the slots in rank order, so all get the same bits. */
#include "host.h"

#define BLOCK 512

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A float narrower than float32. Magnitudes above `largest` are `infinity` or NaN. */
typedef struct {
    int exponent_bits, mantissa_bits;
    uint32_t largest, infinity, overflow;
} Format;

/* As on a GPU, float16 overflows to infinity and the float8 kinds saturate. */
static const Format FLOAT16 = {5, 10, 0x7bff, 0x7c00, 0x7c00};
static const Format E4M3 = {4, 3, 0x7e, 0, 0x7e};
static const Format E5M2 = {5, 2, 0x7b, 0x7c, 0x7b};

/* The power of two between a format's exponent bias and float32's. */
static inline float rebias(Format format, int direction) {
    int gap = 128 - (1 << (format.exponent_bits - 1));
    return from_bits((uint32_t)(127 + direction * gap) << 23);
}

static inline float widen(uint32_t code, Format format) {
    int width = format.exponent_bits + format.mantissa_bits;
    uint32_t magnitude = code & ((1u << width) - 1);
    uint32_t bits = to_bits(from_bits(magnitude << (23 - format.mantissa_bits)) * rebias(format, 1));
    if (magnitude > format.largest) bits = magnitude == format.infinity ? 0x7f800000 : 0x7fc00000;
    return from_bits(bits | (code >> width) << 31);
}

static inline uint32_t round_to_even(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline uint32_t narrow(float value, Format format) {
    int width = format.exponent_bits + format.mantissa_bits;
    if (value != value) return (1u << width) - 1;
    float scaled = __builtin_fabsf(value) * rebias(format, -1);
    uint32_t code = round_to_even(to_bits(scaled), 23 - format.mantissa_bits);
    return (code > format.largest ? format.overflow : code) | to_bits(value) >> 31 << width;
}

#define SAME(value) (value)
#define LOAD_F16(code) widen(code, FLOAT16)
#define STORE_F16(value) narrow(value, FLOAT16)
#define LOAD_E4M3(code) widen(code, E4M3)
#define STORE_E4M3(value) narrow(value, E4M3)
#define LOAD_E5M2(code) widen(code, E5M2)
#define STORE_E5M2(value) narrow(value, E5M2)
#define LOAD_BF16(code) from_bits((uint32_t)(code) << 16)
#define STORE_BF16(value) ((value) != (value) ? 0x7fff : round_to_even(to_bits(value), 16))

#define FOLD(Stored, Value, LOAD, combined)                     \
    for (int rank = 1; rank < ranks; rank++) {                  \
        const Stored *in = (const Stored *)(first + rank * stride); \
        for (size_t i = 0; i < count; i++) {                    \
            Value a = total[i], b = LOAD(in[i]);                \
            total[i] = (combined);                              \
        }                                                       \
    }

/* `Wrapping` is the type that sums and products use: unsigned for integers, whose overflow would
 * otherwise be undefined. Minimum and maximum skip NaN, as NCCL's do. */
#define DEFINE_REDUCER(name, Stored, Value, Wrapping, LOAD, STORE)                             \
    static void name(char *out, const char *first, size_t stride, int ranks, size_t count,     \
                     int op) {                                                                 \
        Value total[BLOCK];                                                                    \
        for (size_t i = 0; i < count; i++) total[i] = LOAD(((const Stored *)first)[i]);        \
        switch (op) {                                                                          \
        case ncclProd: FOLD(Stored, Value, LOAD, (Wrapping)a * (Wrapping)b) break;             \
        case ncclMax: FOLD(Stored, Value, LOAD, b > a || a != a ? b : a) break;                \
        case ncclMin: FOLD(Stored, Value, LOAD, b < a || a != a ? b : a) break;                \
        default: FOLD(Stored, Value, LOAD, (Wrapping)a + (Wrapping)b)                          \
        }                                                                                      \
        if (op == ncclAvg)                                                                     \
            for (size_t i = 0; i < count; i++) total[i] = total[i] / ranks;                    \
        for (size_t i = 0; i < count; i++) {                                                   \
            Stored result = STORE(total[i]);                                                   \
            memcpy(out + i * sizeof result, &result, sizeof result);                           \
        }                                                                                      \
    }

DEFINE_REDUCER(reduce_i8, int8_t, int8_t, unsigned, SAME, SAME)
DEFINE_REDUCER(reduce_u8, uint8_t, uint8_t, unsigned, SAME, SAME)
DEFINE_REDUCER(reduce_i32, int32_t, int32_t, uint32_t, SAME, SAME)
DEFINE_REDUCER(reduce_u32, uint32_t, uint32_t, uint32_t, SAME, SAME)
DEFINE_REDUCER(reduce_i64, int64_t, int64_t, uint64_t, SAME, SAME)
DEFINE_REDUCER(reduce_u64, uint64_t, uint64_t, uint64_t, SAME, SAME)
DEFINE_REDUCER(reduce_f16, uint16_t, float, float, LOAD_F16, STORE_F16)
DEFINE_REDUCER(reduce_f32, float, float, float, SAME, SAME)
DEFINE_REDUCER(reduce_f64, double, double, double, SAME, SAME)
DEFINE_REDUCER(reduce_bf16, uint16_t, float, float, LOAD_BF16, STORE_BF16)
DEFINE_REDUCER(reduce_e4m3, uint8_t, float, float, LOAD_E4M3, STORE_E4M3)
DEFINE_REDUCER(reduce_e5m2, uint8_t, float, float, LOAD_E5M2, STORE_E5M2)

/* NCCL scales before it adds, so its average of large numbers does not overflow. */
DEFINE_REDUCER(average_bf16, uint16_t, double, double, LOAD_BF16, STORE_BF16)
DEFINE_REDUCER(average_f32, float, double, double, SAME, SAME)
DEFINE_REDUCER(average_f64, double, long double, long double, SAME, SAME)

void reduce_slots(char *out, const char *first, size_t stride, int ranks, size_t count, int type,
                  int op) {
    typedef void Reducer(char *, const char *, size_t, int, size_t, int);
    static Reducer *const reducers[ncclNumTypes] = {
        reduce_i8,  reduce_u8,  reduce_i32, reduce_u32,  reduce_i64,  reduce_u64,
        reduce_f16, reduce_f32, reduce_f64, reduce_bf16, reduce_e4m3, reduce_e5m2};
    Reducer *reducer = reducers[type];
    if (op == ncclAvg && type == ncclBfloat16) reducer = average_bf16;
    if (op == ncclAvg && type == ncclFloat32) reducer = average_f32;
    if (op == ncclAvg && type == ncclFloat64) reducer = average_f64;
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t offset = done * type_bytes(type), left = count - done;
        reducer(out + offset, first + offset, stride, ranks, left < BLOCK ? left : BLOCK, op);
    }
}

#define SCALE(type, Stored, Wrapping, LOAD, STORE)               \
    case type:                                                   \
        for (size_t i = 0; i < count; i++) {                     \
            Stored item, by;                                     \
            memcpy(&item, data + i * sizeof item, sizeof item);  \
            memcpy(&by, value, sizeof by);                       \
            Wrapping product = (Wrapping)LOAD(item) * LOAD(by);  \
            item = STORE(product);                               \
            memcpy(data + i * sizeof item, &item, sizeof item);  \
        }                                                        \
        break;

void scale(char *data, size_t count, const Factor *factor) {
    const void *value = factor->address ? factor->address : factor->value;
    switch (factor->type) {
    case ncclInt8: SCALE(ncclUint8, uint8_t, unsigned, SAME, SAME)
    case ncclInt32: SCALE(ncclUint32, uint32_t, uint32_t, SAME, SAME)
    case ncclInt64: SCALE(ncclUint64, uint64_t, uint64_t, SAME, SAME)
    SCALE(ncclFloat16, uint16_t, float, LOAD_F16, STORE_F16)
    SCALE(ncclFloat32, float, float, SAME, SAME)
    SCALE(ncclFloat64, double, double, SAME, SAME)
    SCALE(ncclBfloat16, uint16_t, float, LOAD_BF16, STORE_BF16)
    SCALE(ncclFloat8e4m3, uint8_t, float, LOAD_E4M3, STORE_E4M3)
    SCALE(ncclFloat8e5m2, uint8_t, float, LOAD_E5M2, STORE_E5M2)
    }
}

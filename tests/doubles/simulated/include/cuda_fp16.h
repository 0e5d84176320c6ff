// CUDA's two 16-bit floating-point types, as far as CuPy's wrappers of them need.
#pragma once

#include <math.h>

struct __half_raw { unsigned short x; };

// It has one bit for the sign, `fraction` bits for the fraction, and the rest for the exponent.
template <int fraction> struct Short {
    static constexpr int bias = (1 << (14 - fraction)) - 1, infinity = 0x7fff >> fraction << fraction;
    unsigned short bits;

    Short() = default;
    Short(__half_raw raw) : bits(raw.x) {}
    operator __half_raw() const { return {bits}; }

    Short(double value) {
        int exponent = value ? fmax(logb(value), 1 - bias) : 1 - bias;
        bits = exponent > bias || !isfinite(value) ? infinity | isnan(value) << (fraction - 1)
             : ((exponent + bias - 1) << fraction) + lrint(ldexp(fabs(value), fraction - exponent));
        bits |= signbit(value) ? 0x8000 : 0;
    }

    Short &operator+=(Short other) { return *this = float(*this) + other; }
    Short &operator-=(Short other) { return *this = float(*this) - other; }
    Short &operator*=(Short other) { return *this = float(*this) * other; }
    Short &operator/=(Short other) { return *this = float(*this) / other; }

    operator float() const {
        int size = bits & 0x7fff, exponent = size >> fraction ? size >> fraction : 1;
        float value = ldexp(size - ((exponent - 1) << fraction), exponent - bias - fraction);
        return (bits >> 15 ? -1 : 1) * (size < infinity ? value : size == infinity ? INFINITY : NAN);
    }
};

using half = Short<10>;
using __nv_bfloat16 = Short<7>;

#define __half_as_ushort(x) ((x).bits)
#define __bfloat16_as_ushort(x) ((x).bits)
#define __ushort_as_half(x) half(__half_raw{x})
#define __ushort_as_bfloat16(x) __nv_bfloat16(__half_raw{x})
#define __hisnan(x) ::isnan(float(x))
#define __hisinf(x) ::isinf(float(x))

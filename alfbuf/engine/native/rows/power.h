/* Logarithms and powers with no branch and no table, so that loops over them are vectorised. */
#pragma once

#include "ring.h"

typedef union {
    double real;
    u64 bits;
} DoubleBits;

#define LARGEST_DOUBLE 0x1.fffffffffffffp1023
#define LN2 0.6931471805599453

/* Returns the base-2 logarithm of a positive, finite value. */
INLINE double fast_log2(double value) {
    /* A tiny value is scaled up first, because a subnormal number lacks some of its bits. */
    bool is_tiny = value < 0x1p-900;
    DoubleBits factor = {.real = value * (is_tiny ? 0x1p200 : 1)};

    /* The value is split into a power of two, and a factor between sqrt(1/2) and sqrt(2). */
    u64 biased_exponent = (factor.bits + 0x00095F619980C433ull) >> 52;
    factor.bits -= (biased_exponent - 1023) << 52;
    DoubleBits shifted = {.bits = 0x4330000000000000ull | biased_exponent}; /* 2**52 is added */
    double exponent = shifted.real - (0x1p52 + 1023) - (is_tiny ? 200 : 0);

    /* ln(factor) is 2 * atanh(ratio), whose series has only the odd powers of the ratio. */
    double ratio = (factor.real - 1) / (factor.real + 1);
    double series = 1.0 / 17;
    for (int odd = 15; odd > 0; odd -= 2)
        series = series * (ratio * ratio) + 1.0 / odd;
    return exponent + ratio * series * (2 / LN2);
}

/* Returns base ** exponent, clamped to the range from 2**-960 to 2**960. The base must be finite
 * and not negative. A base of 0 gives 0, whatever the exponent is. */
INLINE double fast_pow(double base, double exponent) {
    double log = exponent * fast_log2(base);
    log = log < -960 ? -960 : log;
    log = log > 960 ? 960 : log;

    /* Adding 1.5 * 2**52 rounds the logarithm to an integer, which lands in the sum's last bits. */
    DoubleBits rounded = {.real = log + 0x1.8p52};
    DoubleBits power_of_two = {.bits = (rounded.bits + 1023) << 52};

    /* What the rounding left over goes through the Taylor series of exp. */
    double rest = (log - (rounded.real - 0x1.8p52)) * LN2;
    double series = 1;
    for (int order = 11; order > 0; order--)
        series = 1 + series * (rest * (1.0 / order));
    return base > 0 ? series * power_of_two.real : 0;
}

/* Returns base ** exponent by repeated squaring. An exponent below 1 gives 1. */
INLINE double integer_pow(double base, i64 exponent) {
    double result = 1;
    for (; exponent > 0; exponent >>= 1) {
        result *= exponent & 1 ? base : 1;
        base *= base;
    }
    return result;
}

/* A power function with no branch and no table, so that a loop over it is vectorised. */
#pragma once

#include "ring.h"

typedef union {
    double real;
    u64 bits;
} Real;

#define LARGEST_REAL 0x1.fffffffffffffp1023
#define LN2 0.6931471805599453

INLINE double binary_log(double value) {
    bool is_tiny = value < 0x1p-900; /* so that it has all its bits */
    Real number = {value * (is_tiny ? 0x1p200 : 1)}, exponent;
    /* Splits it into a power of two, and a factor between the roots of 1/2 and of 2. */
    u64 biased = (number.bits + 0x00095F619980C433ull) >> 52;
    number.bits -= (biased - 1023) << 52;
    exponent.bits = 0x4330000000000000ull | biased; /* 2**52 + biased */
    double ratio = (number.real - 1) / (number.real + 1), sum = 1.0 / 17;
    for (int odd = 15; odd > 0; odd -= 2)
        sum = sum * (ratio * ratio) + 1.0 / odd;
    return exponent.real - (0x1p52 + 1023) - (is_tiny ? 200 : 0) + ratio * sum * (2 / LN2);
}

/* For a finite `base` of at least 0. Gives 0 for 0, and else something from 2**-960 to 2**960. */
INLINE double power(double base, double exponent) {
    double log = exponent * binary_log(base);
    log = log < -960 ? -960 : log;
    log = log > 960 ? 960 : log;
    Real rounded = {log + 0x1.8p52}, scale; /* the sum has the nearest integer in its last bits */
    double rest = (log - (rounded.real - 0x1.8p52)) * LN2, sum = 1;
    for (int order = 11; order > 0; order--)
        sum = 1 + sum * (rest * (1.0 / order));
    scale.bits = (rounded.bits + 1023) << 52;
    return base > 0 ? sum * scale.real : 0;
}

INLINE double whole_power(double base, i64 exponent) {
    double result = 1;
    for (; exponent > 0; exponent >>= 1, base *= base)
        result *= exponent & 1 ? base : 1;
    return result;
}

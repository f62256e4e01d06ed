/* Counter-based random numbers, keyed by seed, call and sample. */
#pragma once

#include "ring.h"

#define GOLDEN 0x9E3779B97F4A7C15ull

/* What each of a sample's numbers decides. From ROUNDING on, they belong to the call's groups. */
enum { ANCHOR, GUESS, IS_NEW_GOAL, STRATEGY, GOAL_STEP, ROUNDING };

typedef struct {
    u64 unused[2], calls, also_unused, key[2];
} Generator;

/* SplitMix64's output function. */
INLINE u64 scramble(u64 word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
    word = (word ^ word >> 27) * 0x94D049BB133111EBull;
    return word ^ word >> 31;
}

INLINE u64 subkey(u64 key, u64 number) {
    return scramble(key + (number + 1) * GOLDEN);
}

/* In [0, 1). */
INLINE double uniform(u64 key, u64 number) {
    return (i64)(subkey(key, number) >> 11) * 0x1p-53;
}

INLINE u64 next_call(Generator *generator) {
    return scramble(subkey(generator->key[0], generator->calls++) ^ generator->key[1]);
}

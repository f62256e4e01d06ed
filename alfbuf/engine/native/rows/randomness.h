/* Counter-based random numbers. Each call gets a key from the buffer's generator, each sample gets
 * a key from its call's, and each random choice is a function of its sample's key. */
#pragma once

#include "ring.h"

#define GOLDEN_GAMMA 0x9E3779B97F4A7C15ull /* the increment of SplitMix64 */

/* The counters that `uniform` takes, one for each choice. */
enum {
    RANDOM_ANCHOR,      /* the env, and the target in its tree */
    RANDOM_GUESS,       /* the position that is tried before the tree */
    RANDOM_IS_NEW_GOAL, /* whether Hindsight relabels the sample */
    RANDOM_STRATEGY,    /* how it chooses the goal */
    RANDOM_GOAL_STEP,   /* the step that gives the goal */
    RANDOM_ROUNDING,    /* from here on, one for each share; these go with a group's key */
};

/* The store's array "generator". The stored format has words that this generator does not use. */
typedef struct {
    u64 unused[2];
    u64 calls;
    u64 also_unused;
    u64 key[2];
} Generator;

/* SplitMix64's output function. */
INLINE u64 mix64(u64 word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ull;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBull;
    return word ^ (word >> 31);
}

/* Returns the output of SplitMix64 that has the index `counter`, for the seed `key`. */
INLINE u64 subkey(u64 key, u64 counter) {
    return mix64(key + (counter + 1) * GOLDEN_GAMMA);
}

/* Returns a random number in [0, 1). */
INLINE double uniform(u64 key, u64 counter) {
    return (i64)(subkey(key, counter) >> 11) * 0x1p-53;
}

/* Advances the generator, and returns the key for one call. The caller holds the lock. */
INLINE u64 next_call_key(Generator *generator) {
    u64 call = generator->calls++;
    return mix64(subkey(generator->key[0], call) ^ generator->key[1]);
}

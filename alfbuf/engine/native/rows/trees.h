/* The anchor cache, and its sum trees.
 *
 * An anchor cache holds the valid anchors for one rule. For each env it has an interval of
 * positions, a bit for each slot, and a sum tree over the weights of the slots whose bits are set.
 * A node of level 0 sums FANOUT slots, whose bits make one byte. The *mass* of an env is the sum of
 * all its anchors' weights.
 */
#pragma once

#include "ring.h"

enum { FANOUT_BITS = 3, FANOUT = 1 << FANOUT_BITS, MOST_LEVELS = 11 };

/* The shape of one env's tree, as `tree_levels` in store/runtime.py gives it. */
typedef struct {
    i64 count;
    i64 starts[MOST_LEVELS + 1]; /* the index of each level's first node, and then the size */
} Levels;

typedef struct {
    const Levels *levels;
    i64 *low;  /* for each env, the first position of its interval */
    i64 *high; /* for each env, the position after its interval */
    double *trees;
    unsigned char *bits;
    double *weights; /* [envs, weights_per_env], by slot; NULL if each anchor weighs 1 */
    i64 weights_per_env;
    bool has_drops; /* whether any episode may be dropped */
    bool has_tree;  /* if not, the bits and trees are unused, and the whole interval is valid */
} AnchorCache;

/* Returns the address of a node's sum in an env's tree. Level 0 is the one just above the slots. */
INLINE double *node_of(const AnchorCache *cache, i64 env, i64 level, i64 node) {
    const Levels *levels = cache->levels;
    return cache->trees + env * levels->starts[levels->count] + levels->starts[level] + node;
}

/* Returns the address of the byte that has the bits of the slots below a node of level 0. */
INLINE unsigned char *bits_of(const AnchorCache *cache, i64 env, i64 node) {
    return cache->bits + env * cache->levels->starts[1] + node;
}

INLINE bool is_slot_marked(const AnchorCache *cache, i64 env, i64 slot) {
    return (*bits_of(cache, env, slot / FANOUT) >> (slot % FANOUT)) & 1;
}

INLINE double *weight_of(const AnchorCache *cache, i64 env, i64 slot) {
    return cache->weights + env * cache->weights_per_env + slot;
}

/* Returns the sum of the weights of an env's anchors. In an unweighted cache, that is their count.
 */
INLINE double mass_of(const AnchorCache *cache, i64 env) {
    if (!cache->has_tree) return cache->high[env] - cache->low[env];
    return *node_of(cache, env, cache->levels->count - 1, 0);
}

/* Returns the sums of a node's FANOUT children. The children of level 0 are slots, whose weights
 * count only if their bits are set, so those are worked out in `buffer`. */
INLINE const double *children_of(const AnchorCache *cache, i64 env, i64 level, i64 node,
                                 double *buffer) {
    if (level) return node_of(cache, env, level - 1, node * FANOUT);
    const double ones[FANOUT] = {1, 1, 1, 1, 1, 1, 1, 1};
    const double *weights = cache->weights ? weight_of(cache, env, node * FANOUT) : ones;
    i64 bits = *bits_of(cache, env, node);
    for (i64 i = 0; i < FANOUT; i++)
        buffer[i] = weights[i] * (int)((bits >> i) & 1);
    return buffer;
}

/* Sets a node to the sum of its children. Adding only the change would let rounding errors grow. */
INLINE void resum_node(const AnchorCache *cache, i64 env, i64 level, i64 node) {
    double buffer[FANOUT];
    const double *sums = children_of(cache, env, level, node, buffer);
    *node_of(cache, env, level, node) =
        ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

/* Sets or clears the bits of the slots from `first` to `last`, both included, and updates the sums
 * above them. */
INLINE void mark_slots(const AnchorCache *cache, i64 env, i64 first, i64 last, bool is_valid) {
    int new_bits = is_valid ? 0xFF : 0;
    int changed = 0;
    for (i64 node = first >> FANOUT_BITS; node <= last >> FANOUT_BITS; node++) {
        int from_first = 0xFF << max64(first - node * FANOUT, 0);
        int up_to_last = 0xFF >> max64(node * FANOUT + FANOUT - 1 - last, 0);
        unsigned char *bits = bits_of(cache, env, node);
        int flips = (*bits ^ new_bits) & from_first & up_to_last;
        *bits ^= flips;
        changed |= flips;
    }
    if (!changed) return;
    for (i64 level = 0; level < cache->levels->count; level++) {
        first >>= FANOUT_BITS;
        last >>= FANOUT_BITS;
        for (i64 node = first; node <= last; node++)
            resum_node(cache, env, level, node);
    }
}

/* Takes one step down a tree. With the node's children laid end to end, it returns the child in
 * which `target` falls, as an index into the level below, and makes `target` relative to it. */
INLINE i64 choose_child(const AnchorCache *cache, i64 env, i64 level, i64 node, double *target) {
    double buffer[FANOUT];
    double sums_before[FANOUT] = {0};
    const double *sums = children_of(cache, env, level, node, buffer);
    int child = 0;
    /* Counting needs no branch, and a branch on a random target would be mispredicted. */
    for (int i = 1; i < FANOUT; i++) {
        sums_before[i] = sums_before[i - 1] + sums[i - 1];
        child += sums_before[i] <= *target;
    }
    /* Rounding can carry a target past all the children. It then takes the last that has weight. */
    while (!(sums[child] > 0) && child)
        child--;
    *target -= sums_before[child];
    return node * FANOUT + child;
}

/* Returns the slot in which `target` falls, when the weights below a node are laid end to end. */
INLINE i64 slot_below(const AnchorCache *cache, i64 env, i64 level, i64 node, double target) {
    for (; level >= 0; level--)
        node = choose_child(cache, env, level, node, &target);
    return node;
}

/* Returns the first slot from `slot` on whose bit is set, or -1. The cache must be unweighted. */
INLINE i64 next_marked_slot(const AnchorCache *cache, i64 env, i64 slot) {
    i64 node = slot / FANOUT;
    for (; slot / FANOUT == node; slot++)
        if (is_slot_marked(cache, env, slot)) return slot;
    for (i64 level = 0; level < cache->levels->count; level++) {
        for (i64 sibling = node + 1; sibling % FANOUT; sibling++)
            if (*node_of(cache, env, level, sibling) > 0)
                return slot_below(cache, env, level, sibling, 0);
        node /= FANOUT;
    }
    return -1;
}

/* Chooses one of `count` envs in proportion to its mass, by a `fraction` in [0, 1). `mass_before`
 * [count + 1] has the sum of the masses before each env, and then the total. Returns the env, and
 * sets `target` to the point within that env's mass at which the fraction fell. */
INLINE i64 choose_env(const double *mass_before, i64 count, double fraction, double *target) {
    *target = fraction * mass_before[count];
    i64 env = fraction * count; /* This guess is right if the envs are filled evenly. */
    bool is_right = mass_before[env] <= *target && *target < mass_before[env + 1];
    if (!is_right) {
        env = 0;
        for (i64 left = count; left > 1; left -= left / 2)
            env += mass_before[env + left / 2] <= *target ? left / 2 : 0;
        /* Rounding can lead to an env that has no mass. */
        while (!(mass_before[env + 1] > mass_before[env]) && env)
            env--;
    }
    *target -= mass_before[env];
    return env;
}

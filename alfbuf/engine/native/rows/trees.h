/* A view is a cache of the valid anchors for one rule: for each env an interval of positions, a bit
 * for each row, and a sum tree over the weights of the rows whose bits are set. */
#pragma once

#include "ring.h"

enum { FANOUT = 8, MOST_LEVELS = 11 };

/* As `tree_levels` gives them: where each level starts, and then the tree's size. */
typedef struct {
    i64 count, starts[MOST_LEVELS + 1];
} Levels;

typedef struct {
    const Levels *levels;
    i64 *low, *high;
    double *trees;
    unsigned char *bits;
    double *weights; /* for each env, `weights_per_env`; 0 if each anchor weighs 1 */
    i64 weights_per_env;
    bool has_drops; /* whether any episode may be dropped */
    bool has_tree;  /* without one, the whole interval is valid */
} AnchorCache;

INLINE double *node_of(const AnchorCache *view, i64 env, i64 level, i64 node) {
    const Levels *levels = view->levels;
    return view->trees + env * levels->starts[levels->count] + levels->starts[level] + node;
}

INLINE unsigned char *bits_of(const AnchorCache *view, i64 env, i64 node) {
    return view->bits + env * view->levels->starts[1] + node;
}

INLINE double *weight_of(const AnchorCache *view, i64 env, i64 slot) {
    return view->weights + env * view->weights_per_env + slot;
}

INLINE double mass_of(const AnchorCache *view, i64 env) {
    if (!view->has_tree) return view->high[env] - view->low[env];
    return *node_of(view, env, view->levels->count - 1, 0);
}

/* The FANOUT weights below a node. Those of the first level are worked out in `room`. */
INLINE const double *children_of(const AnchorCache *view, i64 env, i64 level, i64 node,
                                 double *room) {
    if (level) return node_of(view, env, level - 1, node * FANOUT);
    const double ones[FANOUT] = {1, 1, 1, 1, 1, 1, 1, 1};
    const double *weights = view->weights ? weight_of(view, env, node * FANOUT) : ones;
    i64 bits = *bits_of(view, env, node);
    for (i64 at = 0; at < FANOUT; at++)
        room[at] = weights[at] * (int)(bits >> at & 1);
    return room;
}

/* Sums a node again from its children, so that no error piles up. */
INLINE void add_up(const AnchorCache *view, i64 env, i64 level, i64 node) {
    double room[FANOUT];
    const double *each = children_of(view, env, level, node, room);
    *node_of(view, env, level, node) =
        ((each[0] + each[1]) + (each[2] + each[3])) + ((each[4] + each[5]) + (each[6] + each[7]));
}

/* Sets the bits of the slots from `first` to `last`, and the sums above them. */
INLINE void mark_slots(const AnchorCache *view, i64 env, i64 first, i64 last, bool is_valid) {
    int changed = 0;
    for (i64 node = first >> 3; node <= last >> 3; node++) {
        int mask = 0xFF << most(first - node * 8, 0) & 0xFF >> most(node * 8 + 7 - last, 0);
        unsigned char *bits = bits_of(view, env, node);
        int flips = (*bits ^ -is_valid) & mask;
        *bits ^= flips, changed |= flips;
    }
    for (i64 level = 0; changed && level < view->levels->count; level++) {
        first >>= 3, last >>= 3;
        for (i64 node = first; node <= last; node++)
            add_up(view, env, level, node);
    }
}

/* Gives the child in whose share `target` falls, and makes `target` relative to that child. */
INLINE i64 descend(const AnchorCache *view, i64 env, i64 level, i64 node, double *target) {
    double room[FANOUT], before[FANOUT] = {0};
    const double *each = children_of(view, env, level, node, room);
    int child = 0;
    for (int at = 1; at < FANOUT; at++) {
        before[at] = before[at - 1] + each[at - 1];
        child += before[at] <= *target;
    }
    /* Rounding can carry a target past them all; it then takes the last that has weight. */
    while (!(each[child] > 0) && child)
        child--;
    *target -= before[child];
    return node * FANOUT + child;
}

/* The slot in whose share `target` falls, among those below a node. */
INLINE i64 slot_below(const AnchorCache *view, i64 env, i64 level, i64 node, double target) {
    for (; level >= 0; level--)
        node = descend(view, env, level, node, &target);
    return node;
}

/* The first slot from `slot` on whose bit is set, or -1. Each anchor must weigh 1. */
INLINE i64 next_marked_slot(const AnchorCache *view, i64 env, i64 slot) {
    i64 node = slot / FANOUT;
    for (; slot / FANOUT == node; slot++)
        if (*bits_of(view, env, node) >> slot % FANOUT & 1) return slot;
    for (i64 level = 0; level < view->levels->count; level++, node /= FANOUT)
        for (i64 sibling = node + 1; sibling % FANOUT; sibling++)
            if (*node_of(view, env, level, sibling) > 0)
                return slot_below(view, env, level, sibling, 0);
    return -1;
}

/* As `descend`, among `count` envs, for which `before` has the running sums and the total. */
INLINE i64 choose_env(const double *before, i64 count, double fraction, double *target) {
    *target = fraction * before[count];
    i64 env = fraction * count; /* which is right if the envs are filled evenly */
    if (!(before[env] <= *target && *target < before[env + 1])) {
        env = 0;
        for (i64 left = count; left > 1; left -= left / 2)
            env += before[env + left / 2] <= *target ? left / 2 : 0;
        while (!(before[env + 1] > before[env]) && env)
            env--;
    }
    *target -= before[env];
    return env;
}

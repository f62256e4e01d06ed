/* A plan as the driver gets it, and the rule for the shares of a batch. */
#pragma once

#include "anchors.h"
#include "instructions.h"

enum { MOST_SHARES = 4 };

/* A leaf that Normalize scales. `kind` is as in a Format. */
typedef struct {
    i64 leaf, kind, itemsize, is_compressed;
    i64 first_number, number_count; /* where its numbers lie among those of all such leaves */
} CountedLeaf;

/* The running statistics of `size` numbers. replay/moments.py describes the three arrays. */
typedef struct {
    i64 size, leaf_count;
    const CountedLeaf *leaves;
    double min_std;
    i64 is_range; /* as in plan.py */
    i64 *slot;
    double *sums;
    i64 *counted_to;
} Moments;

/* A plan, as words.py prepares it. A setting is given by its index, or -1 if there is none. */
typedef struct {
    Window window;
    AnchorRule rule;
    i64 groups, beta, shares, share_steps[MOST_SHARES], share_ratios[MOST_SHARES];
    Relabelling relabelling;
    i64 fraction, instruction_count, row_bytes;
    const Instruction *instructions;
    double *masses;
    i64 *first_undrawn;     /* for each env, if the selector is Online */
    const Moments *moments; /* if a piece is scaled */
    double clip;
} PreparedPlan;

/* Which share a group's sample comes from, counted from 1; or 0 for none. A share is spread evenly
 * from a random start, so it is exact but for its rounding. */
INLINE i64 share_of(const double *ratios, i64 shares, u64 key, i64 group, i64 order) {
    for (i64 which = 1, left = order; which <= shares; which++) {
        double ratio = ratios[which - 1], start = uniform(subkey(~key, group), ROUNDING + which);
        i64 taken = left * ratio + start;
        if ((i64)((left + 1) * ratio + start) > taken) return which;
        left -= taken;
    }
    return 0;
}

/* An anchor's chance, after a share is mixed in whose view has this `mass`. */
INLINE double mixed_probability(double probability, double ratio, double mass, bool is_in_share) {
    return ratio ? (1 - ratio) * probability + is_in_share * (ratio / mass) : probability;
}

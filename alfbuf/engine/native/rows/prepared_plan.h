/* A plan in the form that the C takes, and the rule for the shares of a batch.
 *
 * A *share* is a fraction of the batch that is drawn uniformly from each env's newest rows. A
 * *setting* is a number that the user may assign at any time. The plan holds only its index among
 * the settings that each call looks up.
 */
#pragma once

#include "anchors.h"
#include "instructions.h"

enum { MOST_SHARES = 4 };
enum { NO_SETTING = -1 };

/* A leaf whose running statistics Normalize keeps. */
typedef struct {
    i64 leaf;
    i64 kind; /* as in a LeafFormat */
    i64 itemsize;
    i64 is_compressed;
    i64 first_number; /* where its numbers begin among those of all such leaves */
    i64 number_count;
} CountedLeaf;

/* The running statistics of `size` numbers. The state is held twice, so that one copy is whole
 * while the other is updated. replay/moments.py describes the arrays. */
typedef struct {
    i64 size;
    i64 leaf_count;
    const CountedLeaf *leaves;
    double min_std;
    i64 is_range;      /* whether it keeps the least and largest values, and no mean and std */
    i64 *current_copy; /* which copy is in use: 0 or 1 */
    double *sums;      /* [2, 3, size] */
    i64 *counted_to;   /* [2, envs]: each env's first position that has not been counted */
} Moments;

/* What preparing.py makes of a `Plan`. */
typedef struct {
    Window window;
    AnchorRule rule;
    i64 groups;
    i64 beta_setting; /* NO_SETTING unless anchors are drawn by priority */
    i64 shares;
    i64 share_steps_settings[MOST_SHARES];
    i64 share_ratio_settings[MOST_SHARES];
    Relabelling relabelling;
    i64 fraction_setting; /* the fraction of the samples that get a new goal */
    i64 instruction_count;
    i64 row_bytes; /* the size of one row of all the outputs together */
    const Instruction *instructions;
    double *masses;         /* [groups]: each call leaves the groups' masses here for Python */
    i64 *first_undrawn;     /* [envs] if the selector is Online, and else NULL */
    const Moments *moments; /* NULL unless an instruction scales by running statistics */
    double clip;            /* the largest magnitude of a value that those statistics scale */
} PreparedPlan;

/* Returns the share that a sample is drawn from, counted from 1, or 0 if it is in none.
 * `index_in_group` numbers the samples of its group.
 *
 * Each share takes its ratio of the samples that the shares before it have left. It takes them at
 * even intervals from a random start, so its size is exact except for rounding.
 */
INLINE i64 choose_share(const double *ratios, i64 shares, u64 key, i64 group, i64 index_in_group) {
    i64 index_among_left = index_in_group;
    for (i64 share = 1; share <= shares; share++) {
        double ratio = ratios[share - 1];
        double start = uniform(subkey(~key, group), RANDOM_ROUNDING + share);
        i64 chosen_before = index_among_left * ratio + start;
        i64 chosen_after = (index_among_left + 1) * ratio + start;
        if (chosen_after > chosen_before) return share;
        index_among_left -= chosen_before;
    }
    return 0;
}

/* Returns an anchor's probability once a share is mixed in, which takes `ratio` of the batch
 * uniformly from `mass` anchors. */
INLINE double mixed_probability(double probability, double ratio, double mass, bool is_in_share) {
    return (1 - ratio) * probability + is_in_share * (ratio / mass);
}

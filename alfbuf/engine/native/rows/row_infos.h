/* Describing the rows of a sample, given its anchor: where each lies in its episode, and which step
 * gives it a new goal. */
#pragma once

#include "episodes.h"
#include "randomness.h"

/* One sample's anchor. Python sees it as int64 words, whose indices interface.py names. */
typedef struct {
    i64 env;
    i64 position;
    double probability;
    double weight; /* the importance weight */
    u64 seed;      /* the key of the sample's own random numbers */
} AnchorInfo;

/* One row of a batch. Python sees it as int64 words too. The offsets are from `position`. */
typedef struct {
    i64 env;
    i64 position;   /* padding has its anchor's position */
    i64 to_first;   /* the offset of the episode's first stored row */
    i64 to_last;    /* the offset of the episode's last stored row */
    i64 steps_left; /* the episode's stored steps from this row on; 0 on a final row */
    i64 flags;
    i64 to_goal; /* the offset of the step that gives the row its new goal */
    i64 edits;   /* the env's count of edits when the row was found, for the recheck */
} RowInfo;

/* The row flags. */
enum {
    IS_REAL = 1,          /* the row is not padding */
    IS_LEARNED = 2,       /* the mask: it is a step, and neither padding nor burn-in */
    IS_FIRST = 4,         /* it is the first row of its episode */
    IS_LAST = 8,          /* it is the last row of a closed episode */
    ENDS_TERMINATED = 16, /* its episode ends by termination */
    IS_CLOSED = 32,       /* its episode is closed */
    IS_RELABELLED = 64,   /* it gets a new goal */
};

/* From this bit up, the flags hold the index of the sample's goal strategy. */
enum { STRATEGY_SHIFT = 8 };

/* The goal strategies, as in plan.py. */
enum { FUTURE, FINAL, ANY_STEP, BY_USER };

/* The rows of one sample. `Window` in plan.py explains the fields. */
typedef struct {
    i64 length;
    i64 burn_in;
    i64 pads; /* whether rows outside the anchor's episode are padding */
    i64 final_rows;
} Window;

/* How Hindsight chooses among its goal strategies. */
typedef struct {
    i64 count; /* the number of strategies; 0 if nothing is relabelled */
    const i64 *strategies;
    const double *thresholds; /* the running sum of the strategies' probabilities */
} Relabelling;

/* Fills one RowInfo for each row of an anchor's window, the burn-in first. Without episodes, each
 * row is described as a step that has no neighbours. */
INLINE void describe_window(const Index *index, Window window, const AnchorInfo *anchor_info,
                            i64 edits, RowInfo *row_infos) {
    i64 env = anchor_info->env;
    i64 anchor = anchor_info->position;
    EpisodeBounds episode = {0};
    if (window.pads) episode = episode_with_ending(index, env, anchor, window.final_rows);
    for (i64 offset = -window.burn_in; offset < window.length; offset++) {
        i64 position = anchor + offset;
        bool is_inside = episode.begin <= position && position < episode.stop;
        bool is_real = is_inside || !window.pads;
        position = is_real ? position : anchor;
        RowInfo row = {.env = env, .position = position, .steps_left = 1, .edits = edits};
        /* The flags are products, because branches on them would often be mispredicted. */
        if (has_episodes(index)) {
            if (is_real && !is_inside)
                episode = episode_with_ending(index, env, position, window.final_rows);
            row.to_first = max64(episode.begin, *cursor(index, OLDEST, env)) - position;
            row.to_last = episode.stop - 1 - position;
            row.steps_left = row.to_last + 1 - episode.has_final_row;
            bool is_first = is_real & (position == episode.begin);
            bool is_last = is_real & episode.is_closed & (row.to_last == 0);
            row.flags = IS_FIRST * is_first | IS_LAST * is_last |
                        ENDS_TERMINATED * episode.is_terminated | IS_CLOSED * episode.is_closed;
        }
        bool is_learned = is_real & (offset >= 0) & (row.steps_left > 0);
        row.flags |= IS_REAL * is_real | IS_LEARNED * is_learned;
        *row_infos++ = row;
    }
}

/* Draws the step that gives a sample its new goal, and returns its offset from the anchor. */
INLINE i64 draw_goal_offset(i64 strategy, const RowInfo *anchor, u64 seed) {
    if (strategy == BY_USER) return 0;
    i64 earliest = 0;
    if (strategy == FINAL) earliest = anchor->steps_left - 1;
    if (strategy == ANY_STEP) earliest = anchor->to_first;
    return earliest + (i64)(uniform(seed, RANDOM_GOAL_STEP) * (anchor->steps_left - earliest));
}

/* Gives a sample a new goal, with the probability `fraction`. The rows of its window that are in
 * the anchor's episode then get IS_RELABELLED and `to_goal`. All rows get the strategy's index. */
INLINE void choose_goal(Relabelling relabelling, double fraction, Window window, u64 seed,
                        RowInfo *row_infos) {
    const RowInfo anchor = row_infos[window.burn_in];
    bool lacks_final_row =
        window.final_rows && anchor.flags & IS_CLOSED && anchor.steps_left > anchor.to_last;
    bool is_chosen =
        uniform(seed, RANDOM_IS_NEW_GOAL) < fraction && anchor.steps_left > 0 && !lacks_final_row;
    i64 strategy_index = 0;
    while (strategy_index < relabelling.count - 1 &&
           relabelling.thresholds[strategy_index] <= uniform(seed, RANDOM_STRATEGY))
        strategy_index++;
    i64 goal_offset = draw_goal_offset(relabelling.strategies[strategy_index], &anchor, seed);

    for (RowInfo *row = row_infos; row < row_infos + window.burn_in + window.length; row++) {
        i64 offset = row->position - anchor.position;
        bool is_relabelled = is_chosen && anchor.to_first <= offset && offset <= anchor.to_last;
        row->to_goal = is_relabelled ? goal_offset - offset : 0;
        row->flags |= IS_RELABELLED * is_relabelled | strategy_index << STRATEGY_SHIFT;
    }
}

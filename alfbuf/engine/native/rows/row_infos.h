/* From an anchor to the rows of its sample, and their goal. */
#pragma once

#include "episodes.h"
#include "randomness.h"

/* interface.py explains picks, spans and marks. */
typedef struct {
    i64 env, position;
    double probability, weight;
    u64 seed;
} AnchorInfo;

typedef struct {
    i64 env, position, to_first, to_last, steps_left, marks, to_goal, edits;
} RowInfo;

enum { IS_REAL = 1, IS_LEARNED = 2, IS_FIRST = 4, IS_LAST = 8, ENDS_TERMINATED = 16 };
enum { IS_CLOSED = 32, IS_RELABELLED = 64, STRATEGY_SHIFT = 8 };
enum { FUTURE, FINAL, ANY_STEP, BY_USER };

typedef struct {
    i64 length, burn_in, pads, final_rows;
} Window;

typedef struct {
    i64 count; /* of strategies; 0 if nothing is relabelled */
    const i64 *strategies;
    const double *thresholds;
} Relabelling;

/* Fills one span for each row of the window. Without episodes, each row stands alone. */
INLINE void locate(const Index *index, Window window, const AnchorInfo *anchor_info, i64 edits,
                   RowInfo *row_infos) {
    i64 env = anchor_info->env, anchor = anchor_info->position;
    EpisodeBounds episode = {0, 0};
    if (window.pads) episode = extent_of(index, env, anchor, window.final_rows);
    for (i64 offset = -window.burn_in; offset < window.length; offset++) {
        i64 position = anchor + offset;
        bool is_inside = episode.begin <= position && position < episode.stop;
        bool is_real = is_inside || !window.pads;
        RowInfo row_info = {env, position = is_real ? position : anchor, 0, 0, 1, 0, 0, edits};
        if (index->tags.base) {
            if (is_real && !is_inside) episode = extent_of(index, env, position, window.final_rows);
            row_info.to_first = most(episode.begin, *cursor(index, OLDEST, env)) - position;
            row_info.to_last = episode.stop - 1 - position;
            row_info.steps_left = row_info.to_last + 1 - episode.has_final_row;
            row_info.marks = IS_FIRST * (is_real & (position == episode.begin)) |
                             IS_LAST * (is_real & episode.is_closed & !row_info.to_last) |
                             ENDS_TERMINATED * episode.is_terminated |
                             IS_CLOSED * episode.is_closed;
        }
        row_info.marks |=
            IS_REAL * is_real | IS_LEARNED * (is_real & (offset >= 0) & (row_info.steps_left > 0));
        *row_infos++ = row_info;
    }
}

/* Marks the rows of a window that get a new goal, and says from which step. */
INLINE void choose_goal(Relabelling rule, double fraction, Window window, u64 seed,
                        RowInfo *row_infos) {
    RowInfo anchor = row_infos[window.burn_in];
    i64 steps = anchor.steps_left, which = 0;
    bool lacks_final_row = window.final_rows && anchor.marks & IS_CLOSED && steps > anchor.to_last;
    bool is_chosen = uniform(seed, IS_NEW_GOAL) < fraction && steps > 0 && !lacks_final_row;
    while (which < rule.count - 1 && rule.thresholds[which] <= uniform(seed, STRATEGY))
        which++;
    i64 strategy = rule.strategies[which];
    i64 earliest = strategy == FINAL ? steps - 1 : strategy == ANY_STEP ? anchor.to_first : 0;
    i64 later = uniform(seed, GOAL_STEP) * (steps - earliest);
    i64 goal = strategy == BY_USER ? 0 : earliest + later;
    for (RowInfo *row_info = row_infos; row_info < row_infos + window.burn_in + window.length;
         row_info++) {
        i64 from_anchor = row_info->position - anchor.position;
        bool gets_it = is_chosen && anchor.to_first <= from_anchor && from_anchor <= anchor.to_last;
        row_info->to_goal = gets_it ? goal - from_anchor : 0;
        row_info->marks |= IS_RELABELLED * gets_it | which << STRATEGY_SHIFT;
    }
}

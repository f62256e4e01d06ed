/* Which rows are valid anchors. plan.py explains a rule.
 *
 * An env's valid anchors are an interval of positions, less the rows that a test bars. */
#pragma once

#include "episodes.h"
#include "power.h"
#include "trees.h"

typedef struct {
    i64 behind, ahead, before, after, is_within, must_be_step, newest, must_be_first, bars_cut;
} AnchorRule;

typedef struct {
    i64 low, high;
} Interval;

typedef struct {
    Column priorities;
    double alpha, eps;
} Weighting;

#define SMALLEST_MASS 0x1p-880 /* as in plan.py */

/* Whether the weight of a priority is small enough. */
INLINE bool is_admissible(double priority, const double *alpha_and_eps) {
    double base = priority + alpha_and_eps[1];
    return base <= 1 ||
           (base <= LARGEST_REAL && alpha_and_eps[0] * binary_log(base) <= binary_log(1e280));
}

/* Only an env's oldest episode can lack its start, and only its newest can be open. */
INLINE Interval interval_of(const Index *index, const AnchorRule *rule, i64 env) {
    i64 next = *cursor(index, NEXT, env), low = *cursor(index, OLDEST, env), high = next;
    if (rule->before && low < high) {
        EpisodeBounds oldest = bounds_of(index, env, low);
        if (oldest.begin < low) low = least(low + rule->before, oldest.stop);
    }
    if (rule->after && *cursor(index, PHASE, env) != CLOSED)
        high = least(most(high - rule->after, *cursor(index, OPENED_AT, env)), high);
    low += rule->behind;
    if (rule->newest) low = most(low, next - rule->newest);
    Interval found = {low, most(high - rule->ahead, low)};
    return found;
}

INLINE bool has_test(const AnchorRule *rule) {
    return rule->is_within || rule->must_be_step || rule->must_be_first || rule->bars_cut;
}

/* The rows of an episode that pass the rule's test. */
INLINE Interval passing_rows(const AnchorRule *rule, EpisodeBounds episode) {
    Interval found = {episode.begin, episode.stop - (rule->must_be_step && episode.has_final_row)};
    if (rule->is_within) {
        found.low += rule->behind;
        found.high = least(found.high, episode.stop - rule->ahead);
    }
    if (rule->must_be_first) found.high = least(found.high, episode.begin + 1);
    return found;
}

INLINE void mark(const AnchorCache *view, const Index *index, i64 env, i64 low, i64 high,
                 bool is_valid) {
    while (low < high) {
        i64 slot = slot_of(index, low), count = least(high - low, index->max_length - slot);
        mark_slots(view, env, slot, slot + count - 1, is_valid);
        low += count;
    }
}

INLINE void weigh(const AnchorCache *view, const Index *index, Weighting by, i64 env, i64 low,
                  i64 high) {
    while (low < high) {
        i64 slot = slot_of(index, low), count = least(high - low, index->max_length - slot);
        double *weights = weight_of(view, env, slot);
        for (i64 at = 0; at < count; at++)
            weights[at] = *(double *)at_slot(&by.priorities, env, slot + at) + by.eps;
        for (i64 at = 0; at < count; at++)
            weights[at] = power(weights[at], by.alpha);
        low += count;
    }
}

/* Bars the anchors of `among` whose windows have a row in a dropped episode, or in a cut one if the
 * rule bars those. An episode is cut as it closes, which is before such a rule admits its rows. */
INLINE void bar_episodes(const AnchorCache *view, const Index *index, const AnchorRule *rule,
                         i64 env, Interval among) {
    for (i64 at = among.low - rule->behind;
         among.low < among.high && at < among.high + rule->ahead;) {
        EpisodeBounds episode = bounds_of(index, env, at);
        if (is_dropped(index, env, at) || (rule->bars_cut && is_cut(index, env, at)))
            mark(view, index, env, most(episode.begin - rule->ahead, among.low),
                 least(episode.stop + rule->behind, among.high), false);
        at = most(episode.stop, at + 1);
    }
}

/* Both ends of an interval only move up, and of the rows in it only the last can still change. */
INLINE void catch_up(const AnchorCache *view, const Index *index, const AnchorRule *rule,
                     Weighting by, i64 env) {
    Interval old = {view->low[env], view->high[env]}, now = interval_of(index, rule, env);
    view->low[env] = now.low, view->high[env] = now.high;
    if (!view->has_tree) return;
    mark(view, index, env, old.low, least(now.low, old.high), false);
    if (view->weights) weigh(view, index, by, env, most(now.low, old.high), now.high);
    Interval fresh = {most(now.low, old.high - rule->must_be_step), now.high};
    for (i64 from = fresh.low, to; from < now.high; from = to) {
        Interval valid = {from, to = now.high};
        if (has_test(rule)) {
            EpisodeBounds episode = extent_of(index, env, from, rule->must_be_step);
            valid = passing_rows(rule, episode), to = clamp(episode.stop, from + 1, now.high);
        }
        mark(view, index, env, most(valid.low, from), least(valid.high, to), true);
        mark(view, index, env, most(valid.high, from), to, false);
    }
    if (view->has_drops || rule->bars_cut) bar_episodes(view, index, rule, env, fresh);
}

INLINE bool is_anchor(const AnchorCache *view, const Index *index, i64 env, i64 position) {
    if ((u64)env >= (u64)index->envs) return false;
    if (position < view->low[env] || position >= view->high[env]) return false;
    i64 slot = slot_of(index, position);
    return !view->has_tree || *bits_of(view, env, slot / FANOUT) >> slot % FANOUT & 1;
}

INLINE i64 guess_anchor(const AnchorCache *view, i64 env, double fraction) {
    return view->low[env] + (i64)(fraction * (view->high[env] - view->low[env]));
}

/* The position in an env's interval that has this slot. */
INLINE i64 position_at(const AnchorCache *view, const Index *index, i64 env, i64 slot) {
    i64 ahead = slot - slot_of(index, view->low[env]);
    return view->low[env] + ahead + (ahead < 0 ? index->max_length : 0);
}

/* An env's first valid anchor from `position` on, or the end of its interval. Each must weigh 1. */
INLINE i64 next_anchor(const AnchorCache *view, const Index *index, i64 env, i64 position) {
    i64 high = view->high[env];
    position = clamp(position, view->low[env], high);
    if (!view->has_tree || position == high) return position;
    i64 slot = next_marked_slot(view, env, slot_of(index, position));
    if (slot < 0) slot = next_marked_slot(view, env, 0);
    if (slot < 0) return high;
    i64 found = position_at(view, index, env, slot);
    return found < position ? high : found; /* the search may have come round to older rows */
}

/* Deciding which rows are valid anchors, and keeping an anchor cache up to date.
 *
 * An env's valid anchors lie in one interval of positions. Some rules also exclude single rows
 * inside that interval, such as final rows.
 */
#pragma once

#include "episodes.h"
#include "power.h"
#include "trees.h"

/* The mirror of `AnchorRule` in plan.py, which explains each field. */
typedef struct {
    i64 window_behind;
    i64 window_ahead;
    i64 reach_behind;
    i64 reach_ahead;
    i64 is_within;
    i64 must_be_step;
    i64 newest;
    i64 must_be_first;
    i64 bars_cut;
} AnchorRule;

/* The positions from `low` up to, but not including, `high`. */
typedef struct {
    i64 low;
    i64 high;
} Interval;

/* An anchor's weight is (priority + eps) ** alpha. */
typedef struct {
    double alpha;
    double eps;
} Weighting;

/* plan.py explains these limits on one weight and on a sum of weights. */
#define LARGEST_WEIGHT 1e280
#define SMALLEST_MASS 0x1p-880

/* Returns whether the weight of a priority is at most LARGEST_WEIGHT. */
INLINE bool is_weight_in_range(double priority, const Weighting *weighting) {
    double base = priority + weighting->eps;
    if (base <= 1) return true;
    return base <= LARGEST_DOUBLE &&
           weighting->alpha * fast_log2(base) <= fast_log2(LARGEST_WEIGHT);
}

/* Returns the interval in which an env's valid anchors lie. Only two episodes can limit it: the
 * oldest, whose start may have been evicted, and the newest, which may be open. */
INLINE Interval anchor_interval(const Index *index, const AnchorRule *rule, i64 env) {
    i64 next = *cursor(index, NEXT, env);
    i64 low = *cursor(index, OLDEST, env);
    i64 high = next;
    if (rule->reach_behind && low < high) {
        EpisodeBounds oldest = episode_bounds(index, env, low);
        if (oldest.begin < low) low = min64(low + rule->reach_behind, oldest.stop);
    }
    if (rule->reach_ahead && *cursor(index, PHASE, env) != CLOSED)
        high = clamp(high - rule->reach_ahead, *cursor(index, OPENED_AT, env), high);
    low += rule->window_behind;
    if (rule->newest) low = max64(low, next - rule->newest);
    return (Interval){.low = low, .high = max64(high - rule->window_ahead, low)};
}

/* Returns whether a rule can exclude rows inside the interval. */
INLINE bool tests_each_row(const AnchorRule *rule) {
    return rule->is_within || rule->must_be_step || rule->must_be_first || rule->bars_cut;
}

/* Returns the rows of an episode that `is_within`, `must_be_step` and `must_be_first` allow. */
INLINE Interval allowed_rows(const AnchorRule *rule, EpisodeBounds episode) {
    Interval allowed = {.low = episode.begin, .high = episode.stop};
    if (rule->must_be_step && episode.has_final_row) allowed.high--;
    if (rule->is_within) {
        allowed.low += rule->window_behind;
        allowed.high = min64(allowed.high, episode.stop - rule->window_ahead);
    }
    if (rule->must_be_first) allowed.high = min64(allowed.high, episode.begin + 1);
    return allowed;
}

/* Marks an env's positions from `low` up to `high` as valid anchors, or as invalid ones. */
INLINE void mark_positions(const AnchorCache *cache, const Index *index, i64 env, i64 low, i64 high,
                           bool is_valid) {
    while (low < high) {
        i64 slot = slot_of(index, low);
        i64 count = min64(high - low, index->max_length - slot);
        mark_slots(cache, env, slot, slot + count - 1, is_valid);
        low += count;
    }
}

/* Sets the weights of an env's positions from `low` up to `high`, from their priorities. */
INLINE void compute_weights(const AnchorCache *cache, const Index *index, const Column *priorities,
                            Weighting weighting, i64 env, i64 low, i64 high) {
    while (low < high) {
        i64 slot = slot_of(index, low);
        i64 count = min64(high - low, index->max_length - slot);
        double *weights = weight_of(cache, env, slot);
        /* The strided reads have their own loop, so that the second loop is vectorised. */
        for (i64 i = 0; i < count; i++)
            weights[i] = *(double *)at_slot(priorities, env, slot + i) + weighting.eps;
        for (i64 i = 0; i < count; i++)
            weights[i] = fast_pow(weights[i], weighting.alpha);
        low += count;
    }
}

/* Marks as invalid the anchors in `among` whose windows have a row in a dropped episode, or in a
 * cut one if the rule excludes those. An episode is cut as it closes, which is before such a rule
 * admits any of its rows. */
INLINE void exclude_episodes(const AnchorCache *cache, const Index *index, const AnchorRule *rule,
                             i64 env, Interval among) {
    if (among.low >= among.high) return;
    i64 position = among.low - rule->window_behind;
    while (position < among.high + rule->window_ahead) {
        EpisodeBounds episode = episode_bounds(index, env, position);
        if (is_dropped(index, env, position) || (rule->bars_cut && is_cut(index, env, position))) {
            i64 low = max64(episode.begin - rule->window_ahead, among.low);
            i64 high = min64(episode.stop + rule->window_behind, among.high);
            mark_positions(cache, index, env, low, high, false);
        }
        position = max64(episode.stop, position + 1);
    }
}

/* Marks each of an env's `rows` as valid or invalid, by `allowed_rows` for its episode. */
INLINE void mark_by_rule(const AnchorCache *cache, const Index *index, const AnchorRule *rule,
                         i64 env, Interval rows) {
    i64 from = rows.low;
    while (from < rows.high) {
        i64 to = rows.high;
        Interval allowed = {.low = from, .high = to};
        if (tests_each_row(rule)) {
            EpisodeBounds episode = episode_with_ending(index, env, from, rule->must_be_step);
            allowed = allowed_rows(rule, episode);
            to = clamp(episode.stop, from + 1, rows.high);
        }
        mark_positions(cache, index, env, max64(allowed.low, from), min64(allowed.high, to), true);
        mark_positions(cache, index, env, max64(allowed.high, from), to, false);
        from = to;
    }
}

/* Brings one env of a cache up to date. Both ends of the interval only move up, so this looks only
 * at the rows that have left it or entered it. */
INLINE void refresh_env(const AnchorCache *cache, const Index *index, const AnchorRule *rule,
                        const Column *priorities, Weighting weighting, i64 env) {
    Interval old = {.low = cache->low[env], .high = cache->high[env]};
    Interval current = anchor_interval(index, rule, env);
    cache->low[env] = current.low;
    cache->high[env] = current.high;
    if (!cache->has_tree) return;

    mark_positions(cache, index, env, old.low, min64(current.low, old.high), false);
    if (cache->weights)
        compute_weights(cache, index, priorities, weighting, env, max64(current.low, old.high),
                        current.high);
    /* The last row of the old interval is tested again, since it may have become a final row. */
    i64 first_untested = rule->must_be_step ? old.high - 1 : old.high;
    Interval entered = {.low = max64(current.low, first_untested), .high = current.high};
    mark_by_rule(cache, index, rule, env, entered);
    if (cache->has_drops || rule->bars_cut) exclude_episodes(cache, index, rule, env, entered);
}

/* Returns whether a row is a valid anchor. Any env id and any position may be asked about. */
INLINE bool is_anchor(const AnchorCache *cache, const Index *index, i64 env, i64 position) {
    if (!is_in_range(env, index->envs)) return false;
    if (position < cache->low[env] || position >= cache->high[env]) return false;
    return !cache->has_tree || is_slot_marked(cache, env, slot_of(index, position));
}

/* Returns the position that lies a `fraction` of the way through an env's interval. It need not be
 * a valid anchor. */
INLINE i64 guess_anchor(const AnchorCache *cache, i64 env, double fraction) {
    return cache->low[env] + (i64)(fraction * (cache->high[env] - cache->low[env]));
}

/* Returns the position in an env's interval that has this slot. */
INLINE i64 position_at(const AnchorCache *cache, const Index *index, i64 env, i64 slot) {
    i64 ahead = slot - slot_of(index, cache->low[env]);
    return cache->low[env] + ahead + (ahead < 0 ? index->max_length : 0);
}

/* Returns an env's first valid anchor from `position` on, or the end of its interval if there is
 * none. The cache must be unweighted. */
INLINE i64 next_anchor(const AnchorCache *cache, const Index *index, i64 env, i64 position) {
    i64 high = cache->high[env];
    position = clamp(position, cache->low[env], high);
    if (!cache->has_tree || position == high) return position;
    i64 slot = next_marked_slot(cache, env, slot_of(index, position));
    if (slot < 0) slot = next_marked_slot(cache, env, 0);
    if (slot < 0) return high;
    i64 found = position_at(cache, index, env, slot);
    return found < position ? high : found; /* The search may have wrapped round to older rows. */
}

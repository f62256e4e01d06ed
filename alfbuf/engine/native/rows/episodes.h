/* Which episode a row is in. store/index.py and device/phases.py say the same. */
#pragma once

#include "ring.h"

typedef struct {
    i64 begin, stop;
    bool is_closed, has_final_row, is_terminated;
} EpisodeBounds;

/* An env's episode cursors, while rows are added. */
typedef struct {
    i64 episode, opened_at, phase;
    bool is_in_doubt; /* whether the next row may be the final row of an episode that was cut off */
} Progress;

INLINE int *tag_of(const Index *index, i64 env, i64 position) {
    return (int *)row_of(index, &index->tags, env, position);
}

INLINE i64 *start_of(const Index *index, i64 env, i64 episode) {
    return (i64 *)row_of(index, &index->starts, env, episode);
}

INLINE Progress progress_of(const Index *index, i64 env) {
    Progress found = {*cursor(index, EPISODE, env), *cursor(index, OPENED_AT, env),
                      *cursor(index, PHASE, env),
                      index->may_get_final_row && index->may_get_final_row[env]};
    return found;
}

/* Has the next row close the episode early. If it awaited its final row, that may still come. */
INLINE void restart_episode(const Index *index, Progress *at) {
    at->is_in_doubt |= index->may_get_final_row && at->phase & ENDING;
    if (at->phase != CLOSED) at->phase |= RESTART;
}

/* Before an episode is closed early, after its row `last`. One that terminated lacks nothing. */
INLINE void mark_cut(const Index *index, i64 env, i64 episode, i64 last) {
    if (!(*tag_of(index, env, last) & 1)) *start_of(index, env, episode) |= CUT;
}

/* Moves on by one row, writes its tag and its episode's start, and gives the tag. A final row's own
 * flags mean nothing. A file does not hold the start of an episode whose env `was_empty`. */
INLINE int tag_row(const Index *index, i64 env, i64 position, bool terminated, bool truncated,
                   bool was_empty, Progress *at) {
    if (at->phase != OPEN && at->phase != ENDING) {
        if (at->phase & RESTART) mark_cut(index, env, at->episode, position - 1);
        at->episode++;
        at->opened_at = position;
    }
    bool is_final = at->phase == ENDING || at->is_in_doubt;
    bool ends = terminated || truncated;
    at->is_in_doubt &= ends; /* if this row was a step after all, a final row follows it */
    at->phase = is_final || (ends && !index->final_rows) ? CLOSED : ends ? ENDING : OPEN;
    if (at->opened_at == position ||
        (was_empty && (*start_of(index, env, at->episode) & START_MASK) != at->opened_at))
        *start_of(index, env, at->episode) = at->opened_at;
    return *tag_of(index, env, position) =
               (at->episode & EPISODE_MASK) << 1 | (terminated && !is_final);
}

/* A whole episode starts after a cut, and none of its own rows is in doubt. Gives the doubt that
 * remains for the row after it. */
INLINE bool begin_whole_episode(const Index *index, Progress *at) {
    restart_episode(index, at);
    bool is_in_doubt = at->is_in_doubt;
    at->is_in_doubt = false;
    return is_in_doubt;
}

INLINE void end_whole_episode(Progress *at, bool is_in_doubt) {
    at->phase = CLOSED;
    at->is_in_doubt = is_in_doubt;
}

INLINE i64 episode_of(const Index *index, i64 env, i64 position) {
    i64 newest = *cursor(index, EPISODE, env);
    return newest - ((newest - (*tag_of(index, env, position) >> 1)) & EPISODE_MASK);
}

/* The `begin`, `stop` and `is_closed` of a stored row's episode. */
INLINE EpisodeBounds bounds_of(const Index *index, i64 env, i64 position) {
    EpisodeBounds found = {*cursor(index, OPENED_AT, env), *cursor(index, NEXT, env)};
    found.is_closed = *cursor(index, PHASE, env) == CLOSED;
    if (position >= found.begin) return found;
    i64 episode = episode_of(index, env, position);
    found.stop = clamp(*start_of(index, env, episode + 1) & START_MASK, position + 1, found.stop);
    found.begin = clamp(*start_of(index, env, episode) & START_MASK, 0, position);
    found.is_closed = true;
    return found;
}

INLINE bool is_dropped(const Index *index, i64 env, i64 position) {
    return *start_of(index, env, episode_of(index, env, position)) & DROPPED;
}

/* For a row of a closed episode. */
INLINE bool is_cut(const Index *index, i64 env, i64 position) {
    return *start_of(index, env, episode_of(index, env, position)) & CUT;
}

/* plan.py explains `final_rows`, under Window. */
INLINE EpisodeBounds extent_of(const Index *index, i64 env, i64 position, bool final_rows) {
    EpisodeBounds found = bounds_of(index, env, position);
    if (!found.is_closed && *cursor(index, PHASE, env) == OPEN) return found;
    /* A closed episode ends in a final row, unless its last row terminated and so needs none. */
    bool last_terminated = *tag_of(index, env, found.stop - 1) & 1;
    found.has_final_row = final_rows && found.is_closed && !last_terminated;
    i64 last_step = found.stop - 1 - found.has_final_row;
    bool is_stored = last_step >= most(found.begin, *cursor(index, OLDEST, env));
    found.is_terminated = is_stored & *tag_of(index, env, last_step);
    return found;
}

/* Recording and looking up which episode each row is in.
 *
 * Each env numbers its episodes. Each row has a *tag*, which holds the low bits of its episode's
 * number and whether the row terminated. A second ring holds the position at which each episode
 * starts. store/index.py reads the same arrays in Python.
 */
#pragma once

#include "ring.h"

/* A tag is (episode & EPISODE_MASK) << 1 | TAG_TERMINATED. */
enum { TAG_TERMINATED = 1, EPISODE_MASK = (1 << 30) - 1 };

/* An episode's start entry is a position, with these two bits above it. */
#define DROPPED (1ll << 62)
#define CUT (1ll << 61)
#define START_MASK (CUT - 1)

typedef struct {
    i64 begin; /* the position of the episode's first row, which may have been evicted */
    i64 stop;  /* the position after its last stored row */
    bool is_closed;
    bool has_final_row; /* only `episode_with_ending` sets this field and the next */
    bool is_terminated;
} EpisodeBounds;

/* A working copy of an env's episode cursors, which a write advances before it publishes them. */
typedef struct {
    i64 episode;
    i64 opened_at;
    i64 phase;
    bool may_get_final_row; /* whether the next row may be the final row of a cut episode */
} EpisodeCursors;

INLINE int *tag_entry(const Index *index, i64 env, i64 position) {
    return (int *)row_of(index, &index->tags, env, position);
}

INLINE i64 *episode_start_entry(const Index *index, i64 env, i64 episode) {
    return (i64 *)row_of(index, &index->starts, env, episode);
}

INLINE bool row_terminated(const Index *index, i64 env, i64 position) {
    return *tag_entry(index, env, position) & TAG_TERMINATED;
}

INLINE EpisodeCursors read_episode_cursors(const Index *index, i64 env) {
    return (EpisodeCursors){
        .episode = *cursor(index, EPISODE, env),
        .opened_at = *cursor(index, OPENED_AT, env),
        .phase = *cursor(index, PHASE, env),
        .may_get_final_row = index->may_get_final_row && index->may_get_final_row[env],
    };
}

/* Makes the next row begin a new episode, even if the current one has not closed. If the current
 * one was waiting for its final row, that row may still come. */
INLINE void restart_episode(const Index *index, EpisodeCursors *cursors) {
    if (index->may_get_final_row && cursors->phase & ENDING) cursors->may_get_final_row = true;
    if (cursors->phase != CLOSED) cursors->phase |= RESTART;
}

/* Marks an episode that is about to be closed early as cut. If its last row terminated, it lacks
 * nothing, and is not marked. */
INLINE void mark_cut(const Index *index, i64 env, i64 episode, i64 last_position) {
    if (!row_terminated(index, env, last_position))
        *episode_start_entry(index, env, episode) |= CUT;
}

/* Returns the phase of an episode after one more row, which `ends` it if it has a flag set. */
INLINE i64 phase_after_row(const Index *index, bool is_final_row, bool ends) {
    if (is_final_row || (ends && !index->final_rows)) return CLOSED;
    return ends ? ENDING : OPEN;
}

/* Records one new row: advances `cursors`, writes the row's tag, and writes its episode's start if
 * that is new. Returns the tag. The flags of a final row are ignored.
 *
 * `was_empty` says that the env stored no rows before this write. A file does not hold the start of
 * such an env's open episode, so the start is then written again.
 */
INLINE int tag_row(const Index *index, i64 env, i64 position, bool terminated, bool truncated,
                   bool was_empty, EpisodeCursors *cursors) {
    bool begins_episode = cursors->phase != OPEN && cursors->phase != ENDING;
    if (begins_episode) {
        if (cursors->phase & RESTART) mark_cut(index, env, cursors->episode, position - 1);
        cursors->episode++;
        cursors->opened_at = position;
    }
    bool is_final_row = cursors->phase == ENDING || cursors->may_get_final_row;
    bool ends = terminated || truncated;
    /* A row with a flag may have been a step after all, and then a final row follows it. */
    cursors->may_get_final_row &= ends;
    cursors->phase = phase_after_row(index, is_final_row, ends);

    if (cursors->opened_at == position || was_empty) {
        i64 *start = episode_start_entry(index, env, cursors->episode);
        if (cursors->opened_at == position || (*start & START_MASK) != cursors->opened_at)
            *start = cursors->opened_at;
    }
    int tag = (cursors->episode & EPISODE_MASK) << 1 | (terminated && !is_final_row);
    *tag_entry(index, env, position) = tag;
    return tag;
}

/* Prepares `cursors` for the rows of a whole episode, which cuts any open episode. None of those
 * rows is a late final row, so this clears `may_get_final_row`, and returns it for
 * `end_whole_episode` to restore. */
INLINE bool begin_whole_episode(const Index *index, EpisodeCursors *cursors) {
    restart_episode(index, cursors);
    bool may_get_final_row = cursors->may_get_final_row;
    cursors->may_get_final_row = false;
    return may_get_final_row;
}

/* Closes a whole episode, and restores what `begin_whole_episode` returned. */
INLINE void end_whole_episode(EpisodeCursors *cursors, bool may_get_final_row) {
    cursors->phase = CLOSED;
    cursors->may_get_final_row = may_get_final_row;
}

/* Returns the number of a stored row's episode. The tag has only the low bits of that number, so
 * the rest comes from the number of the env's newest episode. */
INLINE i64 episode_of(const Index *index, i64 env, i64 position) {
    i64 newest = *cursor(index, EPISODE, env);
    i64 low_bits = *tag_entry(index, env, position) >> 1;
    return newest - ((newest - low_bits) & EPISODE_MASK);
}

/* Returns the `begin`, `stop` and `is_closed` of a stored row's episode. The bounds are clamped, so
 * they contain the row even if a racing writer has overwritten its tag. */
INLINE EpisodeBounds episode_bounds(const Index *index, i64 env, i64 position) {
    EpisodeBounds newest = {
        .begin = *cursor(index, OPENED_AT, env),
        .stop = *cursor(index, NEXT, env),
        .is_closed = *cursor(index, PHASE, env) == CLOSED,
    };
    if (position >= newest.begin) return newest;
    i64 episode = episode_of(index, env, position);
    i64 next_start = *episode_start_entry(index, env, episode + 1) & START_MASK;
    i64 start = *episode_start_entry(index, env, episode) & START_MASK;
    return (EpisodeBounds){
        .begin = clamp(start, 0, position),
        .stop = clamp(next_start, position + 1, newest.stop),
        .is_closed = true,
    };
}

/* Returns whether a stored row's episode has been dropped. */
INLINE bool is_dropped(const Index *index, i64 env, i64 position) {
    return *episode_start_entry(index, env, episode_of(index, env, position)) & DROPPED;
}

/* Returns whether a stored row's episode was cut. The episode must be closed. */
INLINE bool is_cut(const Index *index, i64 env, i64 position) {
    return *episode_start_entry(index, env, episode_of(index, env, position)) & CUT;
}

/* Returns the bounds of a stored row's episode, with `has_final_row` and `is_terminated` filled in
 * too. `final_rows` is as in a Window. */
INLINE EpisodeBounds episode_with_ending(const Index *index, i64 env, i64 position,
                                         bool final_rows) {
    EpisodeBounds episode = episode_bounds(index, env, position);
    if (!episode.is_closed && *cursor(index, PHASE, env) == OPEN) return episode;
    /* A closed episode ends in a final row, unless its last row terminated and so needs none. */
    bool last_row_terminated = row_terminated(index, env, episode.stop - 1);
    episode.has_final_row = final_rows && episode.is_closed && !last_row_terminated;
    i64 last_step = episode.stop - 1 - episode.has_final_row;
    bool is_stored = last_step >= max64(episode.begin, *cursor(index, OLDEST, env));
    episode.is_terminated = is_stored & row_terminated(index, env, last_step);
    return episode;
}

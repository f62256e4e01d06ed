/* The rate limiter's rule, which engine/rate_limiter.py also states for Python. The caller holds
 * the lock. `added` is always the number of rows that have been added so far. */
#pragma once

#include "ring.h"

/* What writers and learners tell each other. */
typedef struct {
    i64 last_write; /* the rows of the last write that was asked for */
    i64 last_draw;  /* the anchors of the last batch that was asked for */
    i64 may_pass;   /* whether one write may pass, because a learner found no valid anchor */
} LimiterNotes;

typedef struct {
    double ratio; /* the anchors to draw for each row that is added */
    double tolerance;
    i64 min_size;
    i64 *drawn; /* the number of anchors drawn so far; NULL if there is no limiter */
    LimiterNotes *notes;
} RateLimiter;

/* A call that is TOO_EARLY has to wait for the other side. One that is TOO_LARGE is an error. */
typedef enum { ADMITTED, TOO_EARLY, TOO_LARGE } Verdict;

/* Returns by how many anchors the learners are behind. It is negative if they are ahead. */
INLINE double anchors_due(const RateLimiter *limiter, i64 added) {
    return limiter->ratio * (added - limiter->min_size) - *limiter->drawn;
}

/* Returns whether writes and batches of these sizes could block each other for ever. */
INLINE bool could_deadlock(const RateLimiter *limiter, i64 rows, i64 anchors) {
    return (limiter->ratio * max64(rows, 1) + max64(anchors, 1)) / 2 > limiter->tolerance;
}

/* Decides whether `rows` may be added now, and notes the size of the write. */
INLINE Verdict admit_write(const RateLimiter *limiter, i64 added, i64 rows) {
    LimiterNotes *notes = limiter->notes;
    if (added < limiter->min_size) return ADMITTED;
    if (could_deadlock(limiter, rows, notes->last_draw)) return TOO_LARGE;
    bool may_pass = notes->may_pass;
    notes->last_write = rows;
    notes->may_pass = false;
    if (may_pass || anchors_due(limiter, added + rows) <= limiter->tolerance) return ADMITTED;
    return TOO_EARLY;
}

/* Decides whether `anchors` may be drawn now, and notes the size of the batch. */
INLINE Verdict admit_draw(const RateLimiter *limiter, i64 added, i64 anchors) {
    if (could_deadlock(limiter, limiter->notes->last_write, anchors)) return TOO_LARGE;
    limiter->notes->last_draw = anchors;
    bool is_due =
        added >= limiter->min_size && anchors_due(limiter, added) - anchors >= -limiter->tolerance;
    return is_due ? ADMITTED : TOO_EARLY;
}

/* Counts the anchors of a batch that is being drawn. */
INLINE void count_draw(const RateLimiter *limiter, i64 anchors) {
    *limiter->drawn += anchors;
    limiter->notes->may_pass = false;
}

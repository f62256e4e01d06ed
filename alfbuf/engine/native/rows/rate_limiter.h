/* The limiter's rule. pace.py says the same. */
#pragma once

#include "ring.h"

typedef struct {
    i64 last_write, last_draw, may_pass;
} Notes;

typedef struct {
    double ratio, tolerance;
    i64 min_size;
    i64 *drawn; /* 0 if there is no limiter */
    Notes *notes;
} RateLimiter;

typedef enum { ADMITTED, TOO_EARLY, TOO_LARGE } Verdict;

INLINE double anchors_due(const RateLimiter *rate_limiter, i64 added) {
    return rate_limiter->ratio * (added - rate_limiter->min_size) - *rate_limiter->drawn;
}

/* Whether calls of these sizes could block each other. */
INLINE bool lacks_slack(const RateLimiter *rate_limiter, i64 rows, i64 anchors) {
    return (rate_limiter->ratio * most(rows, 1) + most(anchors, 1)) / 2 > rate_limiter->tolerance;
}

INLINE Verdict admit_write(const RateLimiter *rate_limiter, i64 added, i64 rows) {
    Notes *notes = rate_limiter->notes;
    if (added < rate_limiter->min_size) return ADMITTED;
    if (lacks_slack(rate_limiter, rows, notes->last_draw)) return TOO_LARGE;
    bool may_pass = notes->may_pass;
    notes->last_write = rows, notes->may_pass = false;
    return may_pass || anchors_due(rate_limiter, added + rows) <= rate_limiter->tolerance
               ? ADMITTED
               : TOO_EARLY;
}

INLINE Verdict admit_draw(const RateLimiter *rate_limiter, i64 added, i64 anchors) {
    if (lacks_slack(rate_limiter, rate_limiter->notes->last_write, anchors)) return TOO_LARGE;
    rate_limiter->notes->last_draw = anchors;
    bool is_due = added >= rate_limiter->min_size &&
                  anchors_due(rate_limiter, added) - anchors >= -rate_limiter->tolerance;
    return is_due ? ADMITTED : TOO_EARLY;
}

INLINE void note_draw(const RateLimiter *rate_limiter, i64 anchors) {
    *rate_limiter->drawn += anchors;
    rate_limiter->notes->may_pass = false;
}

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
} Pace;

typedef enum { ADMITTED, TOO_EARLY, TOO_LARGE } Verdict;

INLINE double anchors_due(const Pace *pace, i64 added) {
    return pace->ratio * (added - pace->min_size) - *pace->drawn;
}

/* Whether calls of these sizes could block each other. */
INLINE bool lacks_slack(const Pace *pace, i64 rows, i64 anchors) {
    return (pace->ratio * most(rows, 1) + most(anchors, 1)) / 2 > pace->tolerance;
}

INLINE Verdict admit_write(const Pace *pace, i64 added, i64 rows) {
    Notes *notes = pace->notes;
    if (added < pace->min_size) return ADMITTED;
    if (lacks_slack(pace, rows, notes->last_draw)) return TOO_LARGE;
    bool may_pass = notes->may_pass;
    notes->last_write = rows, notes->may_pass = false;
    return may_pass || anchors_due(pace, added + rows) <= pace->tolerance ? ADMITTED : TOO_EARLY;
}

INLINE Verdict admit_draw(const Pace *pace, i64 added, i64 anchors) {
    if (lacks_slack(pace, pace->notes->last_write, anchors)) return TOO_LARGE;
    pace->notes->last_draw = anchors;
    bool is_due = added >= pace->min_size && anchors_due(pace, added) - anchors >= -pace->tolerance;
    return is_due ? ADMITTED : TOO_EARLY;
}

INLINE void note_draw(const Pace *pace, i64 anchors) {
    *pace->drawn += anchors;
    pace->notes->may_pass = false;
}

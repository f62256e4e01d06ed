/* How rows are addressed. Each field of a struct that host.py fills is one 8-byte word. */
#pragma once

#ifndef bool
#include <stdbool.h>
#endif

#define INLINE static inline __attribute__((always_inline))

typedef long long i64;
typedef unsigned long long u64;

/* As in store/index.py. */
enum { OLDEST, NEXT, EPISODE, OPENED_AT, PHASE, CURSORS };
enum { CLOSED = 0, OPEN = 1, ENDING = 2, RESTART = 4, EPISODE_MASK = (1 << 30) - 1 };
#define DROPPED (1ll << 62)
#define CUT (1ll << 61)
#define START_MASK (CUT - 1)

/* The signals, as in store/runtime.py. */
enum {
    STOPS,
    QUEUE_CLOSED,
    LOADS,
    LEASES_IN_USE,
    NEWEST_CLAIM,
    LEASES_WITHHELD,
    HAS_DROPS,
    IS_INHERITED
};

/* An array [envs, max_length, ...], with its strides in bytes. `base` is 0 if there is none. */
typedef struct {
    char *base;
    i64 env_stride, slot_stride, row_bytes;
} Column;

/* A file's rings are unrolled, as in store/unrolled.py. Of one env, it holds the `count` items from
 * the number `low` on, and the first of those is item `first` of the whole array. */
typedef struct {
    i64 first, low, count;
} Stretch;

typedef struct {
    i64 envs, max_length;
    i64 *cursors; /* [CURSORS, envs] */
    Column tags, starts;
    i64 final_rows;
    i64 *may_get_final_row; /* [envs], as in store/writers.py; 0 unless the caller gives the final
                               rows */
} Index;

INLINE i64 least(i64 one, i64 other) {
    return one < other ? one : other;
}
INLINE i64 most(i64 one, i64 other) {
    return one > other ? one : other;
}
INLINE i64 clamp(i64 value, i64 low, i64 high) {
    return least(most(value, low), high);
}

INLINE i64 *cursor(const Index *index, int which, i64 env) {
    return index->cursors + which * index->envs + env;
}

/* Any number gives a slot, so even a position that a racing writer garbled is safe to read at. */
INLINE i64 slot_of(const Index *index, i64 position) {
    u64 length = index->max_length;
    return length & (length - 1) ? (u64)position % length : position & (length - 1);
}

/* Which of a stretch's rows is nearest to a position. */
INLINE i64 row_in(Stretch stretch, i64 position) {
    return most(least(position - stretch.low, stretch.count - 1), 0);
}

INLINE char *at_slot(const Column *column, i64 env, i64 slot) {
    return column->base + env * column->env_stride + slot * column->slot_stride;
}

INLINE char *row_of(const Index *index, const Column *column, i64 env, i64 position) {
    return at_slot(column, env, slot_of(index, position));
}

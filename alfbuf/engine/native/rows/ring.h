/* The index of a store, and how a row is found from its env id and position.
 *
 * structs.py mirrors the structs that Python fills, and tests/engine/test_structs.py checks that
 * the mirrors and the constants agree with these headers. Every field of such a struct takes 8
 * bytes, so its flags are i64s.
 */
#pragma once

#ifndef bool
#include <stdbool.h>
#endif

#define INLINE static inline __attribute__((always_inline))

typedef long long i64;
typedef unsigned long long u64;

/* An env's cursors, and the phases of its newest episode. store/index.py explains both. */
enum { OLDEST, NEXT, EPISODE, OPENED_AT, PHASE, CURSORS };
enum { CLOSED = 0, OPEN = 1, ENDING = 2, RESTART = 4 };

/* An array [envs, max_length, ...]. Its strides count bytes. */
typedef struct {
    char *base; /* NULL if the store has no such array */
    i64 env_stride;
    i64 slot_stride;
    i64 row_bytes;
} Column;

/* A file holds a ring "unrolled": as one flat array, with each env's items oldest first (see
 * store/unrolled.py). This is the range of that array that belongs to one env. */
typedef struct {
    i64 first; /* the index in the flat array of the env's oldest item */
    i64 low;   /* the position, or the byte address, of that item */
    i64 count;
} UnrolledRange;

/* Says which positions each env stores, and which episode each of them is in. */
typedef struct {
    i64 envs;
    i64 max_length;
    i64 *cursors;   /* [CURSORS, envs] */
    Column tags;    /* an int32 for each row; see episodes.h */
    Column starts;  /* an int64 for each episode; see episodes.h */
    i64 final_rows; /* whether an episode's last step is followed by a final row */
    /* For each env, whether its next row may be the final row of an episode that was cut. It is
     * NULL unless the caller writes the final rows. See store/writers.py. */
    i64 *may_get_final_row;
} Index;

INLINE i64 min64(i64 one, i64 other) {
    return one < other ? one : other;
}

INLINE i64 max64(i64 one, i64 other) {
    return one > other ? one : other;
}

/* If `low` is above `high`, the result is `high`. */
INLINE i64 clamp(i64 value, i64 low, i64 high) {
    return min64(max64(value, low), high);
}

/* `multiple` must be a power of two. */
INLINE i64 round_up(i64 value, i64 multiple) {
    return (value + multiple - 1) & -multiple;
}

/* Returns whether 0 <= value < count, for a count that is not negative. */
INLINE bool is_in_range(i64 value, i64 count) {
    return (u64)value < (u64)count;
}

/* Returns whether all of `count` ids are those of the store's envs. */
INLINE bool are_envs(const Index *index, const i64 *ids, i64 count) {
    for (i64 i = 0; i < count; i++)
        if (!is_in_range(ids[i], index->envs)) return false;
    return true;
}

INLINE bool has_episodes(const Index *index) {
    return index->tags.base;
}

/* Returns the address of one of an env's cursors, such as OLDEST. */
INLINE i64 *cursor(const Index *index, int which, i64 env) {
    return index->cursors + which * index->envs + env;
}

/* Returns the slot of a position. Any number gives a slot inside the ring, so it is safe to read
 * even at a position that a racing writer has garbled. */
INLINE i64 slot_of(const Index *index, i64 position) {
    u64 length = index->max_length;
    bool is_power_of_two = !(length & (length - 1));
    return is_power_of_two ? position & (length - 1) : (u64)position % length;
}

/* Returns the offset, within an unrolled range, of the item that is nearest to a position. */
INLINE i64 nearest_item(UnrolledRange range, i64 position) {
    return max64(min64(position - range.low, range.count - 1), 0);
}

/* Returns the address of the row in a slot. */
INLINE char *at_slot(const Column *column, i64 env, i64 slot) {
    return column->base + env * column->env_stride + slot * column->slot_stride;
}

/* Returns the address of the row at a position. */
INLINE char *row_of(const Index *index, const Column *column, i64 env, i64 position) {
    return at_slot(column, env, slot_of(index, position));
}

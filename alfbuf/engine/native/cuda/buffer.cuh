/* What the kernels share. driver.py fills these structs.
 *
 * A call is a few launches in a row. No kernel waits for another thread, so their order within a
 * launch never matters, and the tests can run them on the host in any. */
#pragma once

#include "../rows/program.h"

enum { MOST_POINTERS = 256, MOST_SETTINGS = 64 };

/* As in control.py. */
enum { BAD_ENV = 1, ENV_TWICE, BAD_PRIORITY, NO_FINAL_OBSERVATION, LOSSY_VALUE, NEVER_STORED };
enum { NO_ANCHOR = NEVER_STORED + 1, BAD_WEIGHTS, NOT_AN_ANCHOR, FAULT_BITS = 8 };

/* What a view was last brought up to date for, in one env. */
typedef struct {
    i64 loads, newest;
    double alpha, eps;
} Stamp;

/* The arrays of a view. Unlike the host's, each has weights of its own, and is kept for good. */
typedef struct Cache {
    Stamp *stamps;
    i64 *low, *high;
    double *trees;
    unsigned char *bits;
    double *weights;
    const struct Cache *next; /* among those with weights */
} Cache;

/* What the host reads and sets while kernels may be running. A checked call takes the number
 * `serial`, which stands in `current` for its later launches, and in `refused` if it is bad. */
typedef struct {
    u64 faults[2]; /* the first of calls that read back, and of those that do not */
    u64 serial, current, refused, key;
    const Cache *weighted;
    double settings[MOST_SETTINGS]; /* With priorities, alpha and eps come first. */
} Control;

typedef struct {
    Index index;
    i64 leaves;
    const Column *columns;
    i64 terminated, truncated, first_observation, observations, adds_final_rows;
    Column priorities;
    double *largest_priority;
    Generator *generator;
    const i64 *signals, *horizon, *edits;
    Levels levels;
    Control *control;
    u64 *last_writes; /* for each env, the serial of the last call that named it */
    unsigned *owners; /* for each row, 0 or the last of an update's duplicates */
} Buffer;

#define KERNEL(name, Arguments)                                                                    \
    extern "C" __global__ void name(const __grid_constant__ Arguments call, i64 level)

/* Each thread takes some of the numbers below `count`. */
#define FOR_EACH(number, count)                                                                    \
    for (i64 number = blockIdx.x * (i64)blockDim.x + threadIdx.x; number < (count);                \
         number += gridDim.x * (i64)blockDim.x)

INLINE bool is_first_thread() { return !(blockIdx.x | blockIdx.y | threadIdx.x); }

INLINE void note_fault(Control *control, i64 is_deferred, int kind, i64 detail) {
    atomicCAS(&control->faults[is_deferred], 0ull, (u64)detail << FAULT_BITS | kind);
}

INLINE void refuse(Control *control, i64 is_deferred, int kind, i64 detail) {
    control->refused = control->serial;
    note_fault(control, is_deferred, kind, detail);
}

/* For the launch that checks. */
INLINE void begin_check(Control *control) {
    if (is_first_thread()) control->current = control->serial;
}

/* For the launches after it. */
INLINE bool was_refused(Control *control) {
    if (is_first_thread()) control->serial = control->current + 1;
    return control->refused == control->current;
}

INLINE bool is_priority(const Control *control, double value) {
    return value >= 0 && is_admissible(value, control->settings);
}

/* Numbers that are not negative have the order of their bits. */
INLINE void raise_largest(const Buffer *buffer, double priority) {
    Real number = {priority};
    if (priority > *buffer->largest_priority)
        atomicMax((u64 *)buffer->largest_priority, number.bits);
}

INLINE View view_of(const Buffer *buffer, const Cache *cache, const Rule *rule) {
    bool has_drops = buffer->signals[HAS_DROPS];
    bool has_tree = cache->weights || has_drops || rule->is_within || rule->must_be_step;
    i64 slots = (buffer->index.max_length + FANOUT - 1) & -FANOUT;
    View view = {&buffer->levels, cache->low, cache->high, cache->trees, cache->bits,
                 cache->weights,  slots,      has_drops,   has_tree};
    return view;
}

/* Rows are copied in *units*: the widest words, up to 16 bytes, that every address allows. */
INLINE int unit_shift(const Column *column, const char *one, const char *other) {
    u64 all = column->row_bytes | (u64)column->base | (u64)one | (u64)other;
    return all & 1 ? 0 : all & 2 ? 1 : all & 4 ? 2 : all & 8 ? 3 : 4;
}

struct alignas(16) Wide {
    u64 halves[2];
};

template <typename Unit> INLINE void copy_as(char *to, const char *from, i64 unit) {
    ((Unit *)to)[unit] = from ? ((const Unit *)from)[unit] : Unit{};
}

/* With no `from`, it writes zeros. */
INLINE void copy_unit(char *to, const char *from, i64 unit, int shift) {
    if (shift == 4) copy_as<Wide>(to, from, unit);
    else if (shift == 3) copy_as<u64>(to, from, unit);
    else if (shift == 2) copy_as<unsigned>(to, from, unit);
    else if (shift == 1) copy_as<unsigned short>(to, from, unit);
    else copy_as<unsigned char>(to, from, unit);
}

/* A GPU divides 32-bit numbers much faster. */
INLINE i64 quotient(i64 number, i64 divisor) {
    return (number | divisor) >> 32 ? number / divisor : (unsigned)number / (unsigned)divisor;
}

/* A write whose inputs have been checked. write.c makes one, and append.c stores it. */
#pragma once

#include "bytes.h"

/* The rows of a write's `extents`, an int64 array [EXTENT_ROWS, envs]. The caller says in LENGTHS
 * how many steps each env gets, and is told in FIRSTS which position the first of them got. */
enum { LENGTHS, FIRSTS, EXTENT_ROWS };

/* The rows that a write adds to one env. */
typedef struct {
    i64 env;
    i64 length; /* the number of rows; if it is above `Write.steps`, the last is a final row */
    i64 most_rows_kept; /* if there are more rows than this, only the newest are copied */
    i64 first_position; /* set when the positions are claimed */
    const char **final_observation; /* its leaves, if there is a final row */
} EnvWrite;

/* Returns the index of the first row that is copied. The rows before it would not fit the ring. */
static inline i64 first_kept_row(const EnvWrite *env_write) {
    return max64(env_write->length - env_write->most_rows_kept, 0);
}

/* Returns the position after the new rows. */
static inline i64 stop_position(const EnvWrite *env_write) {
    return env_write->first_position + env_write->length;
}

/* The bytes that a write adds to one env's ring of bytes. */
typedef struct {
    i64 size_alone;         /* their size if the first row shares no packet with a stored row */
    i64 size;               /* their real size, which is set when the addresses are claimed */
    i64 size_within_length; /* the size of the last `max_length` rows alone */
    i64 address; /* that of the first byte, which is set when the addresses are claimed */
} EnvBytes;

/* What each env's rings must be able to hold before a write can be made. */
typedef struct {
    i64 rows;
    i64 bytes;
    bool wraps; /* whether a growing ring is about to reuse slots for the first time */
} SpaceNeeded;

enum { ANY_LOADS = -1 };

typedef struct {
    const Store *store;
    long mode;
    i64 env_count;
    i64 steps; /* the length of the inputs' time axis, or 1 if they have none */
    i64 rows;  /* the rows of all envs together, with the final rows */
    EnvWrite *env_writes;
    const char **leaves;      /* each [env_count, steps, ...]; a byte field's holds ByteValues */
    const char *terminated;   /* one of the leaves */
    const char *truncated;    /* another, or `terminated` again if the record has no such flag */
    const double *priorities; /* [env_count, steps], or NULL */
    double largest_priority;
    bool may_be_new_writer; /* false if it is known to be the last writer of all its envs */
    i64 bytes;              /* how many there are to copy in all */
    SpaceNeeded needed;     /* set when the status is TOO_SMALL */

    /* The rest is only for a store that has byte fields. */
    EnvBytes *env_bytes;      /* [env_count] */
    i64 loads;                /* the signal LOADS at encoding; ANY_LOADS without references */
    uint32_t *reference_crcs; /* one for each byte field */
} Write;

/* Returns the values of a byte field in one row of `env_writes[env_index]`. In a final row, it
 * returns NULL for a field that is not part of the observation. */
static inline ByteValue *values_of_row(const Write *write, i64 leaf, i64 env_index, i64 row) {
    i64 first = (env_index * write->steps + row) * values_in_row(write->store, leaf);
    if (row < write->steps) return (ByteValue *)write->leaves[leaf] + first;
    i64 observation_leaf = leaf - write->store->first_observation_leaf;
    if (!is_in_range(observation_leaf, write->store->observation_leaf_count)) return NULL;
    return (ByteValue *)write->env_writes[env_index].final_observation[observation_leaf];
}

/* write.c */

bool parse_write(Binding *binding, Scratch *scratch, PyObject *record, PyObject *env_ids,
                 PyObject *final, PyObject *priorities, PyObject *extents, Write *write);

/* encoding.c and byte_writes.c, in the order in which a write calls them. */

Status encode_write(Binding *binding, Scratch *scratch, Write *write);
bool measure_write(Binding *binding, Scratch *scratch, Write *write);
Status claim_addresses(Write *write, i64 pin);
void evict_for_bytes(const Write *write);
void reserve_bytes(const Write *write);
void copy_byte_rows(const Write *write);
void commit_bytes(const Write *write);

/* shared_packets.c */

bool has_video(const Store *store);
void mark_repeats(const Write *write, i64 env_index);
i64 mark_stored_repeats(const Write *write, i64 env_index, bool may_repeat);

/* A write whose inputs have been checked. write.c makes one, and append.c stores it. */
#pragma once

#include "bytes.h"

enum { LENGTHS, FIRSTS, EXTENTS };

/* The rows for one env. If there is one more than `steps`, that is a final row. */
typedef struct {
    i64 env, length;
    i64 most_kept;      /* of more rows than this, only the last are written */
    i64 base;           /* the position of the first, once that is claimed */
    const char **final; /* the leaves of the final observation */
} Part;

static inline i64 first_kept(const Part *part) {
    return most(part->length - part->most_kept, 0);
}

/* A part's share of the ring of bytes. */
typedef struct {
    i64 size_alone;         /* if its first row repeats nothing that is stored */
    i64 size;               /* what it takes, once that is claimed */
    i64 size_within_length; /* of its last `max_length` rows */
    i64 address;            /* of its first byte, once that is claimed */
} BytePart;

/* What each env must have room for, before a write can be made. */
typedef struct {
    i64 rows, bytes;
    bool wraps; /* whether a growing ring is to reuse slots for the first time */
} Demand;

enum { ANY_LOADS = -1 };

typedef struct {
    const Store *store;
    long mode;
    i64 count, steps, rows;
    Part *parts;
    const char **leaves;                /* each [count, steps, ...] */
    const char *terminated, *truncated; /* two of the leaves, or one twice */
    const double *priorities;           /* [count, steps], or NULL */
    double largest_priority;
    bool is_new_writer; /* false if it is known to be the last writer of all its envs */
    i64 bytes;          /* to copy, in all */
    Demand demand;      /* if the rings are TOO_SMALL */

    /* Only for a store with a ring of bytes. */
    BytePart *byte_parts;
    i64 loads;                /* the count of loads when its values were encoded, if that matters */
    uint32_t *reference_crcs; /* room for one for each field */
} Write;

/* A field's values in one row of a part. NULL for a final row's fields beside its observation. */
static inline ByteValue *value_of(const Write *write, i64 leaf, i64 part, i64 row) {
    i64 first = (part * write->steps + row) * values_in_row(write->store, leaf);
    if (row < write->steps) return (ByteValue *)write->leaves[leaf] + first;
    u64 observation = leaf - write->store->first_observation;
    if (observation >= (u64)write->store->observations) return NULL;
    return (ByteValue *)write->parts[part].final[observation];
}

bool open_write(Engine *self, Scratch *scratch, PyObject *const *arguments, Write *write);
bool check_priorities(Engine *self, Scratch *scratch, const double *values, i64 count, long mode,
                      double *largest);

/* encoding.c and placing.c, in the order in which a write calls them. */

int encode_write(Engine *self, Scratch *scratch, Write *write);
bool measure_write(Engine *self, Scratch *scratch, Write *write);
Status claim_addresses(Write *write, i64 pin);
void retire_bytes(const Write *write);
void reserve_bytes(const Write *write);
void copy_byte_rows(const Write *write);
void commit_bytes(const Write *write);

/* repeats.c */

bool has_video(const Store *store);
void mark_repeats(const Write *write, i64 part);
i64 mark_stored_repeats(const Write *write, i64 part, bool may_repeat);

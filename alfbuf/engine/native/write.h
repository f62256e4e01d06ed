/* A write whose inputs have been checked. write.c makes one, and append.c stores it. */
#pragma once

#include "host.h"

enum { LENGTHS, MOST_KEPT, FIRSTS, EXTENTS };

/* The rows for one env. If there is one more than `steps`, that is a final row. */
typedef struct {
    i64 env, length;
    i64 most_kept;      /* of more rows than this, only the last are written */
    i64 base;           /* the position of the first, once that is claimed */
    const char **final; /* the leaves of the final observation */
} Part;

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
} Write;

bool open_write(Engine *self, Scratch *scratch, PyObject *const *arguments, Write *write);
bool check_priorities(Engine *self, Scratch *scratch, const double *values, i64 count, long mode,
                      double *largest);

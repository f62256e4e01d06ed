/* One call that makes a batch. draws.c picks its anchors, fill.c copies its rows, and sample.c
 * calls both. */
#pragma once

#include "host.h"

typedef struct {
    const Store *store;
    const Program *program;
    const double *settings, *alpha_and_eps;
    i64 count, size, width; /* samples in all, and in each group; the rows of each */
    Pick *picks;
    Span *spans;
    char **outputs;
    u64 key;
    View views[1 + MOST_SHARES]; /* that of all valid anchors, and then one for each share */
    double *running_masses;      /* for each view and group: a sum before each env, and the total */
} Batch;

Status find_anchors(Batch *batch);
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid);
void set_importance_weights(const Batch *batch);
void locate_samples(const Batch *batch, Index index, const i64 *edits, i64 from, i64 to);
bool pieces_fit(const Batch *batch, PyObject *arrays);
void fill_samples(const void *batch, int64_t from, int64_t to);

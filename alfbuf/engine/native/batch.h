/* The state of one call that makes a batch. draws.c chooses its anchors, fill.c copies its rows,
 * and sample.c calls both. */
#pragma once

#include "host.h"

/* An env's oldest anchor that Online has not given yet. */
typedef struct {
    i64 age; /* how many rows it lies before the env's next position; 0 if there is none */
    i64 env;
} UndrawnAnchor;

/* What Normalize scales one batch by. Each array has an entry for each number of the statistics. */
typedef struct {
    double *means;
    double *stds;
    double *inverse_stds;
    double clip;
} Scale;

/* `Batch.caches` has the cache of all valid anchors at this index. That of share n is at n. */
enum { ALL_ANCHORS = 0 };

typedef struct {
    const Store *store;
    const PreparedPlan *prepared;
    const double *settings;     /* the values that the plan's settings have for this call */
    const Weighting *weighting; /* NULL unless anchors are drawn by priority */
    i64 count;                  /* the samples of all groups together */
    i64 group_size;             /* the samples of one group */
    i64 window_rows;            /* the rows of one sample, with its burn-in */
    AnchorInfo *anchor_infos;   /* [count] */
    RowInfo *row_infos;         /* [count, window_rows] */
    char **outputs;
    u64 key; /* the key of the call's random numbers */
    AnchorCache caches[1 + MOST_SHARES];
    double *running_masses;      /* for each cache and group, the array that `choose_env` takes */
    UndrawnAnchor *undrawn_heap; /* [envs], if the selector is Online */
    Scale scale;
} Batch;

/* Returns whether a sample's anchor is valid, as of the last `refresh_anchors`. */
INLINE bool has_valid_anchor(const Batch *batch, i64 sample) {
    const AnchorInfo *anchor = &batch->anchor_infos[sample];
    return is_anchor(&batch->caches[ALL_ANCHORS], &batch->store->index, anchor->env,
                     anchor->position);
}

/* sample.c */
bool init_batch(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                Batch *batch);

/* draws.c and online.c */
Status refresh_anchors(Batch *batch);
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid);
void describe_given_anchors(const Batch *batch);
void draw_online(const Batch *batch);
void set_importance_weights(const Batch *batch);

/* fill.c */
void describe_samples(const Batch *batch, Index index, const i64 *edits, i64 from, i64 to);
bool instructions_fit(const Batch *batch, PyObject *arrays);
JobFunction fill_samples;

/* moments.c */
Status find_scale(Binding *binding, Scratch *scratch, const Moments *moments, Scale *scale);
void scale_out(const Batch *batch, const Instruction *instruction, const RowCopy *copies,
               int count);

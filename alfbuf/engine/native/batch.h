/* One call that makes a batch. draws.c picks its anchors, fill.c copies its rows, and sample.c
 * calls both. */
#pragma once

#include "host.h"

/* An env's oldest anchor that Online has not given yet, `age` rows before the env's next. */
typedef struct {
    i64 age, env;
} Waiting;

/* What one batch is scaled by. Each array has an entry for each number of the statistics. */
typedef struct {
    double *means, *stds, *inverses;
    double clip;
} Scale;

typedef struct {
    const Store *store;
    const PreparedPlan *prepared;
    const double *settings, *alpha_and_eps;
    i64 count, size, width; /* samples in all, and in each group; the rows of each */
    AnchorInfo *anchor_infos;
    RowInfo *row_infos;
    char **outputs;
    u64 key;
    AnchorCache views[1 + MOST_SHARES]; /* that of all valid anchors, and then one for each share */
    double *running_masses; /* for each view and group: a sum before each env, and the total */
    Waiting *waiting;       /* room for one of each env, if the selector is Online */
    Scale scale;
} Batch;

bool open_batch(Engine *self, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                Batch *batch);
Status find_anchors(Batch *batch);
void draw_anchors(const Batch *batch, i64 from, i64 to, bool keeps_valid);
void keep_anchors(const Batch *batch);
void draw_online(const Batch *batch);
void set_importance_weights(const Batch *batch);
void locate_samples(const Batch *batch, Index index, const i64 *edits, i64 from, i64 to);
int find_scale(Engine *self, Scratch *scratch, const Moments *moments, Scale *scale);
void scale_out(const Batch *batch, const Instruction *piece, const Place *places, int count);
bool instructions_fit(const Batch *batch, PyObject *arrays);
void fill_samples(const void *batch, int64_t from, int64_t to);

/* The calls of anchors.c, passes.c, online.c, moments.c and goals.c. */

int find_intervals(Engine *self, Scratch *scratch, PyObject *const *arguments);
int count_anchors(Engine *self, Scratch *scratch, PyObject *const *arguments);
int test_anchors(Engine *self, Scratch *scratch, PyObject *const *arguments);
int find_ranks(Engine *self, Scratch *scratch, PyObject *const *arguments);
int locate_rows(Engine *self, Scratch *scratch, PyObject *const *arguments);
int choose_goals(Engine *self, Scratch *scratch, PyObject *const *arguments);
int take_key(Engine *self, Scratch *scratch, PyObject *const *arguments);
int find_runs(Engine *self, Scratch *scratch, PyObject *const *arguments);
int locate_numbers(Engine *self, Scratch *scratch, PyObject *const *arguments);
int shuffle_numbers(Engine *self, Scratch *scratch, PyObject *const *arguments);
int take_new(Engine *self, Scratch *scratch, PyObject *const *arguments);
int find_statistics(Engine *self, Scratch *scratch, PyObject *const *arguments);
int relabels_terminated(Engine *self, Scratch *scratch, PyObject *const *arguments);
int put_rewards(Engine *self, Scratch *scratch, PyObject *const *arguments);

/* Questions about the index, which anchors.py asks and explains. Their caller holds the lock.
 * They read no rows, so they also serve the host's copy of an index that lies on a device. */
#include "batch.h"

static AnchorCache view_for(const Engine *self, PyObject *rule) {
    return current_cache(&self->store, array_data(rule), NULL);
}

int find_intervals(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Index *index = &self->store.index;
    const AnchorRule *rule = array_data(arguments[0]);
    i64 *low = array_data(arguments[1]);
    i64 *high = array_data(arguments[2]);
    for (i64 env = 0; env < index->envs; env++) {
        Interval interval = interval_of(index, rule, env);
        low[env] = interval.low;
        high[env] = interval.high;
    }
    return DONE;
}

int count_anchors(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    AnchorCache view = view_for(self, arguments[0]);
    i64 *counts = array_data(arguments[1]);
    for (i64 env = 0; env < self->store.index.envs; env++)
        counts[env] = mass_of(&view, env);
    return DONE;
}

int test_anchors(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    AnchorCache view = view_for(self, arguments[0]);
    const i64 *envs = array_data(arguments[1]);
    const i64 *positions = array_data(arguments[2]);
    bool *are_valid = array_data(arguments[3]);
    i64 count = array_size(arguments[3]);
    for (i64 at = 0; at < count; at++)
        are_valid[at] = is_anchor(&view, &self->store.index, envs[at], positions[at]);
    return DONE;
}

/* Turns the number of an anchor within its env into its position. */
int find_ranks(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    AnchorCache view = view_for(self, arguments[0]);
    const i64 *envs = array_data(arguments[1]);
    const i64 *ranks = array_data(arguments[2]);
    i64 *positions = array_data(arguments[3]);
    i64 count = array_size(arguments[3]);
    for (i64 at = 0; at < count; at++) {
        i64 env = envs[at];
        positions[at] = view.low[env] + ranks[at];
        if (!view.has_tree) continue;
        i64 slot = slot_below(&view, env, view.levels->count - 1, 0, ranks[at]);
        positions[at] = position_at(&view, &self->store.index, env, slot);
    }
    return DONE;
}

/* Fills a span for each of some rows, as for a batch of single steps. */
int locate_rows(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    const i64 *envs = array_data(arguments[0]);
    const i64 *positions = array_data(arguments[1]);
    RowInfo *row_infos = array_data(arguments[2]);
    Window step = {.length = 1, .final_rows = store->index.final_rows};
    i64 count = array_size(arguments[1]);
    for (i64 at = 0; at < count; at++) {
        AnchorInfo anchor_info = {.env = envs[at], .position = positions[at]};
        locate(&store->index, step, &anchor_info, store->edits[anchor_info.env], &row_infos[at]);
    }
    return DONE;
}

/* Fills an array with the key of one call, and then the numbers that follow from it. */
int take_key(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    u64 *numbers = array_data(arguments[0]);
    i64 count = array_size(arguments[0]);
    numbers[0] = next_call(self->store.generator);
    for (i64 at = 1; at < count; at++)
        numbers[at] = subkey(numbers[0], at);
    return DONE;
}

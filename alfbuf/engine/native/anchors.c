/* Answers to questions about the index, which engine/anchors.py asks. The caller holds the lock.
 * They read no rows, so they also work on the host's copy of an index that lies on a device. */
#include "batch.h"

/* Returns the unweighted cache for a rule, which is given as an int64 array of its fields. */
static AnchorCache cache_for(const Binding *binding, PyObject *rule) {
    return current_cache(&binding->store, array_data(rule), NULL);
}

/* Fills in the interval of positions in which each env's valid anchors lie. It goes from `low` up
 * to, but not including, `high`. */
int call_find_intervals(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *low_array,
                        PyObject *high_array) {
    const Index *index = &binding->store.index;
    const AnchorRule *anchor_rule = array_data(rule);
    i64 *low = array_data(low_array);
    i64 *high = array_data(high_array);
    for (i64 env = 0; env < index->envs; env++) {
        Interval interval = anchor_interval(index, anchor_rule, env);
        low[env] = interval.low;
        high[env] = interval.high;
    }
    return DONE;
}

/* Fills in how many valid anchors each env has. */
int call_count_anchors(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *count_array) {
    AnchorCache cache = cache_for(binding, rule);
    i64 *counts = array_data(count_array);
    for (i64 env = 0; env < binding->store.index.envs; env++)
        counts[env] = mass_of(&cache, env);
    return DONE;
}

/* Fills in whether each of some rows is a valid anchor. */
int call_test_anchors(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *env_array,
                      PyObject *position_array, PyObject *valid_array) {
    AnchorCache cache = cache_for(binding, rule);
    const i64 *envs = array_data(env_array);
    const i64 *positions = array_data(position_array);
    bool *are_valid = array_data(valid_array);
    i64 count = array_size(valid_array);
    for (i64 i = 0; i < count; i++)
        are_valid[i] = is_anchor(&cache, &binding->store.index, envs[i], positions[i]);
    return DONE;
}

/* Fills in the positions of some anchors, given the number of each among its env's valid anchors.
 * If the cache has a tree, they are numbered in the order of their slots. */
int call_find_ranks(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *env_array,
                    PyObject *rank_array, PyObject *position_array) {
    AnchorCache cache = cache_for(binding, rule);
    const i64 *envs = array_data(env_array);
    const i64 *ranks = array_data(rank_array);
    i64 *positions = array_data(position_array);
    i64 count = array_size(position_array);
    for (i64 i = 0; i < count; i++) {
        i64 env = envs[i];
        if (cache.has_tree) {
            i64 slot = slot_below(&cache, env, cache.levels->count - 1, 0, ranks[i]);
            positions[i] = position_at(&cache, &binding->store.index, env, slot);
        } else {
            positions[i] = cache.low[env] + ranks[i];
        }
    }
    return DONE;
}

/* Fills a RowInfo for each of some rows, as if each were a sample of one step. */
int call_locate_rows(Binding *binding, Scratch *scratch, PyObject *env_array,
                     PyObject *position_array, PyObject *row_info_array) {
    const Store *store = &binding->store;
    const i64 *envs = array_data(env_array);
    const i64 *positions = array_data(position_array);
    RowInfo *row_infos = array_data(row_info_array);
    Window one_step = {.length = 1, .final_rows = store->index.final_rows};
    i64 count = array_size(position_array);
    for (i64 i = 0; i < count; i++) {
        AnchorInfo anchor = {.env = envs[i], .position = positions[i]};
        describe_window(&store->index, one_step, &anchor, store->edits[anchor.env], &row_infos[i]);
    }
    return DONE;
}

/* Advances the generator by one call. The array gets that call's key, followed by its subkeys. */
int call_take_key(Binding *binding, Scratch *scratch, PyObject *key_array) {
    u64 *keys = array_data(key_array);
    i64 count = array_size(key_array);
    keys[0] = next_call_key(binding->store.generator);
    for (i64 i = 1; i < count; i++)
        keys[i] = subkey(keys[0], i);
    return DONE;
}

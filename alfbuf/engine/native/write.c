/* Checking the arguments of `append`, and turning them into a Write.
 *
 * Each function here returns false on anything unusual. The call is then REFUSED, and Python
 * converts the inputs or raises the error.
 */
#include "write.h"

/* Returns whether `count` env ids, which are all in range, are distinct. */
static bool are_distinct(Scratch *scratch, const i64 *ids, i64 count, i64 envs) {
    bool is_rising = true;
    for (i64 i = 1; i < count; i++)
        is_rising &= ids[i - 1] < ids[i];
    if (is_rising) return true;

    bool *is_seen = scratch_alloc(scratch, envs, sizeof(bool));
    if (!is_seen) return false;
    memset(is_seen, 0, envs * sizeof(bool));
    for (i64 i = 0; i < count; i++) {
        if (is_seen[ids[i]]) return false;
        is_seen[ids[i]] = true;
    }
    return true;
}

/* Makes an EnvWrite for each env id. `env_ids` is None for all envs, one int, or distinct ids. */
static bool parse_env_ids(Scratch *scratch, PyObject *env_ids, Write *write) {
    i64 envs = write->store->index.envs;
    i64 count = envs;
    const i64 *ids = NULL;
    if (env_ids != Py_None) {
        LeadingAxes leading = {.count = PyLong_CheckExact(env_ids) ? 0 : 1, .sizes = {UNKNOWN}};
        ids = read_leaf_copy(scratch, env_ids, &INT64_FORMAT, &leading);
        if (!ids) return false;
        count = count_leading_rows(&leading);
    }
    EnvWrite *env_writes = scratch_alloc(scratch, count, sizeof(EnvWrite));
    if (!env_writes) return false;
    write->env_count = count;
    write->env_writes = env_writes;
    for (i64 i = 0; i < count; i++) {
        if (ids && !is_in_range(ids[i], envs)) return false;
        env_writes[i].env = ids ? ids[i] : i;
    }
    return !ids || are_distinct(scratch, ids, count, envs);
}

/* Sets the length of each EnvWrite: from `extents`, or to all the steps if that is None. */
static bool parse_extents(Scratch *scratch, PyObject *extents, Write *write) {
    const i64 *lengths = NULL;
    if (extents != Py_None) {
        LeadingAxes leading = {.count = 2, .sizes = {EXTENT_ROWS, write->env_count}};
        const i64 *values = read_leaf_copy(scratch, extents, &INT64_FORMAT, &leading);
        if (!values) return false;
        lengths = values + LENGTHS * write->env_count;
    }
    for (i64 i = 0; i < write->env_count; i++) {
        EnvWrite *env_write = &write->env_writes[i];
        env_write->length = lengths ? clamp(lengths[i], 0, write->steps) : write->steps;
        env_write->most_rows_kept = most_rows_per_env(write->store);
        write->rows += env_write->length;
    }
    return true;
}

/* Returns whether an env's last step in this write ends an episode. */
static bool ends_episode(const Write *write, i64 env_index) {
    i64 last_step = (env_index + 1) * write->steps - 1;
    return write->terminated[last_step] | write->truncated[last_step] |
           (write->mode & WHOLE_EPISODE);
}

/* Reads the leaves of an observation. Returns an array of them, or NULL. */
static const char **read_observation(Binding *binding, Scratch *scratch, PyObject *observation,
                                     LeadingAxes leading) {
    const Store *store = &binding->store;
    const LeafFormat *formats = store->formats + store->first_observation_leaf;
    i64 count = store->observation_leaf_count;
    const char **leaves = scratch_alloc(scratch, count, sizeof(char *));
    if (!leaves) return NULL;
    bool is_read = read_record(scratch, observation, binding->observation_structure, formats, count,
                               &leading, leaves);
    return is_read ? leaves : NULL;
}

/* Returns the leaves of one env's observation, given leaves that have a row for each env. */
static const char **observation_in_batch(const Store *store, Scratch *scratch, const char **batch,
                                         i64 env_index) {
    const Column *columns = store->columns + store->first_observation_leaf;
    const char **leaves = scratch_alloc(scratch, store->observation_leaf_count, sizeof(char *));
    if (!leaves) return NULL;
    for (i64 leaf = 0; leaf < store->observation_leaf_count; leaf++)
        leaves[leaf] = batch[leaf] + env_index * columns[leaf].row_bytes;
    return leaves;
}

/* Adds a final row to each env whose last step ends an episode. `final` is either a batch of
 * observations with the axes `step_axes`, or a list with one for each env. It is read only if some
 * episode ends, and of a list only the items that are needed are read. */
static bool parse_final_observations(Binding *binding, Scratch *scratch, PyObject *final,
                                     LeadingAxes step_axes, Write *write) {
    i64 first_ending = 0;
    while (first_ending < write->env_count && !ends_episode(write, first_ending))
        first_ending++;
    if (first_ending == write->env_count) return true;

    PyObject *const *items = NULL;
    if (step_axes.count && !step_axes.is_converted)
        items =
            items_for_each_env(scratch, final, binding->observation_structure, write->env_count);
    const char **batch = items ? NULL : read_observation(binding, scratch, final, step_axes);
    if (!items && !batch) return false;

    for (i64 i = first_ending; i < write->env_count; i++) {
        if (!ends_episode(write, i)) continue;
        EnvWrite *env_write = &write->env_writes[i];
        if (items)
            env_write->final_observation =
                read_observation(binding, scratch, items[i], (LeadingAxes){0});
        else
            env_write->final_observation = observation_in_batch(write->store, scratch, batch, i);
        if (!env_write->final_observation) return false;
        env_write->length++;
        write->rows++;
    }
    return true;
}

/* Returns whether any step of the write has a flag set. */
static bool has_flagged_step(const Write *write) {
    char any = 0;
    for (i64 i = 0; i < write->env_count * write->steps; i++)
        any |= write->terminated[i] | write->truncated[i];
    return any;
}

/* Reads the priorities, which have the same leading axes as the record's leaves. */
static bool parse_priorities(Binding *binding, Scratch *scratch, PyObject *priorities,
                             LeadingAxes leading, Write *write) {
    write->priorities = read_leaf_copy(scratch, priorities, &FLOAT64_FORMAT, &leading);
    if (!write->priorities) return false;
    return check_priorities(binding, scratch, write->priorities, write->env_count * write->steps,
                            write->mode, &write->largest_priority);
}

/* Fills `write`, whose `store` and `mode` are set already, from the arguments of `append`. An
 * exception may or may not be set if it returns false. */
bool parse_write(Binding *binding, Scratch *scratch, PyObject *record, PyObject *env_ids,
                 PyObject *final, PyObject *priorities, PyObject *extents, Write *write) {
    const Store *store = &binding->store;
    bool is_converted = write->mode & CONVERTED;
    bool has_time = is_converted || write->mode & TIME_AXIS;
    if (!parse_env_ids(scratch, env_ids, write)) return false;

    /* If the env id is a single int, the leaves have no axis for the envs. */
    LeadingAxes step_axes = {
        .count = PyLong_CheckExact(env_ids) ? 0 : 1,
        .sizes = {write->env_count},
        .is_converted = is_converted,
    };
    LeadingAxes record_axes = step_axes;
    if (has_time) record_axes.sizes[record_axes.count++] = UNKNOWN;
    write->leaves = scratch_alloc(scratch, store->leaf_count, sizeof(char *));
    if (!write->leaves) return false;
    if (!read_record(scratch, record, binding->structure, store->formats, store->leaf_count,
                     &record_axes, write->leaves))
        return false;
    write->steps = has_time ? record_axes.sizes[record_axes.count - 1] : 1;

    bool must_fit = write->mode & (NO_OVERWRITE | MUST_FIT);
    if (must_fit && write->steps > most_rows_per_env(store)) return false;
    if (!parse_extents(scratch, extents, write)) return false;

    if (has_episodes(&store->index)) {
        write->terminated = write->leaves[store->terminated_leaf];
        write->truncated =
            store->truncated_leaf < 0 ? write->terminated : write->leaves[store->truncated_leaf];
    }
    if (final != Py_None) {
        bool takes_final =
            is_converted ? store->observation_leaf_count > 0 : store->adds_final_rows && !has_time;
        if (!takes_final || !write->steps) return false;
        if (!parse_final_observations(binding, scratch, final, step_axes, write)) return false;
    } else if (!is_converted && store->adds_final_rows && has_flagged_step(write)) {
        return false; /* An episode ends, and its final observation is missing. */
    }
    return priorities == Py_None ||
           parse_priorities(binding, scratch, priorities, record_axes, write);
}

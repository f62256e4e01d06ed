/* Checking the arguments of `append`. On anything unusual it gives up, and Python takes over. */
#include "write.h"

static bool open_env_ids(Scratch *scratch, PyObject *given, Write *write) {
    i64 envs = write->store->index.envs;
    Outer outer = {PyLong_CheckExact(given) ? 0 : 1, {-1}};
    const i64 *ids = given == Py_None ? NULL : copy_of_leaf(scratch, given, &INTEGER, &outer);
    if (given != Py_None && !ids) return false;
    write->count = !ids ? envs : outer.count ? outer.sizes[0] : 1;
    if (!(write->parts = scratch_take(scratch, write->count, sizeof(Part)))) return false;
    bool is_rising = true;
    for (i64 at = 0; at < write->count; at++) {
        write->parts[at].env = ids ? ids[at] : at;
        if (ids && (u64)ids[at] >= (u64)envs) return false;
        is_rising &= !ids || !at || ids[at - 1] < ids[at];
    }
    if (is_rising) return true;
    char *is_seen = scratch_take(scratch, envs, 1);
    if (is_seen) memset(is_seen, 0, envs);
    for (i64 at = 0; is_seen && at < write->count; at++)
        if (is_seen[ids[at]]++) return false;
    return is_seen;
}

/* Gives a final row to each part that ends an episode. `outer` has the axes of one step. */
static bool open_finals(Engine *self, Scratch *scratch, PyObject *given, Outer outer,
                        Write *write) {
    const Store *store = &self->store;
    const Format *formats = store->formats + store->first_observation;
    PyObject *outline = self->observation_outline, *const *each = NULL;
    const char **batch = NULL;
    for (i64 at = 0; at < write->count; at++) {
        i64 last = (at + 1) * write->steps - 1, count = store->observations;
        if (!(write->terminated[last] | write->truncated[last] | (write->mode & WHOLE_EPISODE)))
            continue;
        if (!each && !batch && outer.count && !outer.is_converted)
            each = items_for_each_env(scratch, given, outline, write->count);
        if (!each && !batch) {
            if (!(batch = scratch_take(scratch, count, sizeof(char *)))) return false;
            if (!open_record(scratch, given, outline, formats, count, &outer, batch)) return false;
        }
        const char **final = write->parts[at].final = scratch_take(scratch, count, sizeof(char *));
        if (!final) return false;
        if (each && !open_record(scratch, each[at], outline, formats, count, &(Outer){0}, final))
            return false;
        for (i64 leaf = 0; batch && leaf < count; leaf++)
            final[leaf] =
                batch[leaf] + at * store->columns[store->first_observation + leaf].row_bytes;
        write->parts[at].length++, write->rows++;
    }
    return true;
}

static bool has_endings(const Write *write) {
    char any = 0;
    for (i64 at = 0; at < write->count * write->steps; at++)
        any |= write->terminated[at] | write->truncated[at];
    return any;
}

bool check_priorities(Engine *self, Scratch *scratch, const double *values, i64 count, long mode,
                      double *largest) {
    bool are_sound = self->store.priorities.base;
    double found = 0;
    for (i64 at = 0; at < count; at++) {
        are_sound &= (values[at] >= 0) & (values[at] < INFINITY);
        found = values[at] > found ? values[at] : found;
    }
    *largest = found;
    if (!are_sound || mode & CONVERTED || !Py_SIZE(self->weighting)) return are_sound;
    const double *alpha_and_eps = read_settings(scratch, self->weighting);
    return alpha_and_eps && is_admissible(found, alpha_and_eps);
}

static bool open_extents(Scratch *scratch, PyObject *given, Write *write) {
    Outer outer = {2, {EXTENTS, write->count}};
    const i64 *rows = given == Py_None ? NULL : copy_of_leaf(scratch, given, &INTEGER, &outer);
    for (i64 at = 0; at < write->count; at++) {
        Part *part = &write->parts[at];
        write->rows += part->length = rows ? clamp(rows[at], 0, write->steps) : write->steps;
        part->most_kept = longest_ring(write->store);
    }
    return rows || given == Py_None;
}

bool open_write(Engine *self, Scratch *scratch, PyObject *const *arguments, Write *write) {
    PyObject *record = arguments[0], *env_ids = arguments[1], *final = arguments[3];
    PyObject *priorities = arguments[4], *extents = arguments[5];
    const Store *store = &self->store;
    if (!open_env_ids(scratch, env_ids, write)) return false;
    bool is_converted = write->mode & CONVERTED, has_time = is_converted || write->mode & TIME_AXIS;
    Outer step = {!PyLong_CheckExact(env_ids), {write->count}, is_converted}, all = step;
    if (has_time) all.sizes[all.count++] = -1;
    write->leaves = scratch_take(scratch, store->leaves, sizeof(char *));
    if (!write->leaves || !open_record(scratch, record, self->outline, store->formats,
                                       store->leaves, &all, write->leaves))
        return false;
    write->steps = has_time ? all.sizes[all.count - 1] : 1;
    bool must_fit = write->mode & (NO_OVERWRITE | MUST_FIT);
    if (must_fit && write->steps > longest_ring(store)) return false;
    if (!open_extents(scratch, extents, write)) return false;
    if (store->index.tags.base) {
        write->terminated = write->leaves[store->terminated];
        write->truncated =
            write->leaves[store->truncated < 0 ? store->terminated : store->truncated];
    }
    if (final != Py_None) {
        bool may_have_final =
            is_converted ? store->observations : store->adds_final_rows && !has_time;
        if (!may_have_final || !write->steps || !open_finals(self, scratch, final, step, write))
            return false;
    } else if (!is_converted && store->adds_final_rows && has_endings(write)) {
        return false;
    }
    if (priorities == Py_None) return true;
    return (write->priorities = copy_of_leaf(scratch, priorities, &DOUBLE, &all)) &&
           check_priorities(self, scratch, write->priorities, write->count * write->steps,
                            write->mode, &write->largest_priority);
}

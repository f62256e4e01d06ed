/* What Hindsight needs after a batch has been filled. None of it reads rows or takes the lock. */
#include "batch.h"

static i64 count_row_infos(PyObject *row_info_array) {
    return array_bytes(row_info_array) / (i64)sizeof(RowInfo);
}

static bool has_flags(const RowInfo *row_info, i64 flags) {
    return (row_info->flags & flags) == flags;
}

/* Chooses new goals for a batch whose row infos were filled by a plan without the relabelling. */
int call_choose_goals(Binding *binding, Scratch *scratch, PyObject *prepared,
                      PyObject *anchor_infos, PyObject *row_info_array) {
    Batch batch;
    if (!init_batch(binding, scratch, prepared, anchor_infos, &batch)) return RAISED;
    const PreparedPlan *plan = batch.prepared;
    RowInfo *row_infos = array_data(row_info_array);
    for (i64 sample = 0; sample < batch.count; sample++)
        choose_goal(plan->relabelling, batch.settings[plan->fraction_setting], plan->window,
                    batch.anchor_infos[sample].seed, row_infos + sample * batch.window_rows);
    return DONE;
}

/* Returns whether any row of an episode that terminated has got a new goal. */
int call_relabels_terminated(Binding *binding, Scratch *scratch, PyObject *row_info_array) {
    const RowInfo *row_infos = array_data(row_info_array);
    i64 count = count_row_infos(row_info_array);
    bool is_found = false;
    for (i64 row = 0; row < count; row++)
        is_found |= has_flags(&row_infos[row], IS_RELABELLED | ENDS_TERMINATED);
    return is_found;
}

/* Replaces the reward of each relabelled step by the discounted sum of its new rewards.
 * `given_rewards` is what the user's function returned, with `limit` rewards for each row of the
 * batch. The call is REFUSED if Python has to convert those. */
int call_put_rewards(Binding *binding, Scratch *scratch, PyObject *row_info_array,
                     PyObject *given_rewards, PyObject *leaf_object, PyObject *output_array,
                     PyObject *limit_object, PyObject *gamma_object) {
    const RowInfo *row_infos = array_data(row_info_array);
    i64 leaf = PyLong_AsLongLong(leaf_object);
    char *output = array_data(output_array);
    i64 limit = PyLong_AsLongLong(limit_object);
    double gamma = PyFloat_AsDouble(gamma_object);
    if (PyErr_Occurred()) return RAISED;

    const LeafFormat *format = &binding->store.formats[leaf];
    i64 count = count_row_infos(row_info_array);
    LeadingAxes leading = {.count = 1, .sizes = {count * limit}};
    const char *rewards = read_leaf(scratch, given_rewards, format, &leading);
    if (!rewards) return PyErr_Occurred() ? RAISED : REFUSED;

    i64 numbers = binding->store.columns[leaf].row_bytes / format->itemsize; /* in one reward */
    bool is_double = format->itemsize == sizeof(double);
    for (i64 row = 0; row < count; row++) {
        i64 steps = min64(row_infos[row].steps_left, limit);
        if (!has_flags(&row_infos[row], IS_RELABELLED | IS_REAL) || steps <= 0) continue;
        for (i64 number = 0; number < numbers; number++) {
            i64 first = row * limit * numbers + number;
            double sum = load_float(rewards, first, is_double);
            double discount = gamma;
            for (i64 step = 1; step < steps; step++) {
                sum += discount * load_float(rewards, first + step * numbers, is_double);
                discount *= gamma;
            }
            store_float(output, row * numbers + number, is_double, sum);
        }
    }
    return DONE;
}

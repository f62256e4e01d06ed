/* What Hindsight needs after a batch is filled. None of it reads rows, or takes the lock. */
#include "batch.h"

static i64 count_row_infos(PyObject *row_infos) {
    return array_bytes(row_infos) / (i64)sizeof(RowInfo);
}

/* For a relabelling that was not in the plan by which the spans were filled. */
int choose_goals(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    Batch batch;
    if (!open_batch(self, scratch, arguments[0], arguments[1], &batch)) return -1;
    const PreparedPlan *prepared = batch.prepared;
    RowInfo *row_infos = array_data(arguments[2]);
    for (i64 at = 0; at < batch.count; at++)
        choose_goal(prepared->relabelling, batch.settings[prepared->fraction], prepared->window,
                    batch.anchor_infos[at].seed, row_infos + at * batch.width);
    return DONE;
}

/* Whether an episode that terminated got a new goal. */
int relabels_terminated(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const RowInfo *row_infos = array_data(arguments[0]);
    i64 count = count_row_infos(arguments[0]);
    i64 both = IS_RELABELLED | ENDS_TERMINATED;
    bool is_found = false;
    for (i64 at = 0; at < count; at++)
        is_found |= (row_infos[at].marks & both) == both;
    return is_found;
}

/* Gives each relabelled step the discounted sum of its new rewards, of which it has `limit`. Those
 * are as a user's function gave them. If Python has to convert them, the call is REFUSED. */
int put_rewards(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const RowInfo *row_infos = array_data(arguments[0]);
    i64 leaf = PyLong_AsLongLong(arguments[2]);
    char *output = array_data(arguments[3]);
    i64 limit = PyLong_AsLongLong(arguments[4]);
    double gamma = PyFloat_AsDouble(arguments[5]);
    if (PyErr_Occurred()) return -1;

    const Format *format = &self->store.formats[leaf];
    i64 count = count_row_infos(arguments[0]);
    Outer outer = {.count = 1, .sizes = {count * limit}};
    const char *rewards = open_leaf(scratch, arguments[1], format, &outer);
    if (!rewards) return PyErr_Occurred() ? -1 : REFUSED;

    i64 numbers = self->store.columns[leaf].row_bytes / format->itemsize;
    bool is_double = format->itemsize == sizeof(double);
    i64 both = IS_RELABELLED | IS_REAL;
    for (i64 row = 0; row < count; row++) {
        i64 steps =
            (row_infos[row].marks & both) == both ? least(row_infos[row].steps_left, limit) : 0;
        for (i64 at = 0; steps > 0 && at < numbers; at++) {
            double sum = load_real(rewards, row * limit * numbers + at, is_double);
            double weight = gamma;
            for (i64 step = 1; step < steps; step++, weight *= gamma)
                sum += weight * load_real(rewards, (row * limit + step) * numbers + at, is_double);
            store_real(output, row * numbers + at, is_double, sum);
        }
    }
    return DONE;
}

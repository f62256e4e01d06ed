/* Taking a queue's oldest rows. They are removed first, and a pin keeps writers off their slots. */
#include "host.h"

typedef struct {
    const Store *store;
    i64 count, first;
    char **outputs;
} Take;

static void copy_items(const Take *take) {
    const Store *store = take->store;
    Place places[MOST_PLACES];
    for (i64 from = 0; from < take->count; from += MOST_PLACES) {
        int count = least(take->count - from, MOST_PLACES);
        for (int at = 0; at < count; at++)
            places[at] = (Place){0, slot_of(&store->index, take->first + from + at), from + at};
        for (i64 leaf = 0; leaf < store->leaves; leaf++)
            copy_out(store->columns[leaf], take->outputs[leaf], places, count);
    }
}

int take(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    Take take = {store, PyLong_AsLongLong(arguments[0]),
                 .outputs = open_outputs(scratch, arguments[1])};
    if (PyErr_Occurred()) return -1;
    if (!lock_take(store->lock)) return BUSY;
    i64 *oldest = cursor(&store->index, OLDEST, 0), bytes = take.count * store->row_bytes;
    if (*cursor(&store->index, NEXT, 0) - (take.first = *oldest) < take.count)
        return lock_release(store->lock), EMPTY;
    Claim claim = {0};
    if (is_long_copy(store, bytes))
        survey_tickets(store), claim = take_ticket(store, 0, take.first);
    if (!claim.ticket) copy_items(&take);
    lock_notify(store->lock);
    set_cursor(oldest, take.first + take.count);
    lock_release(store->lock);
    if (!claim.ticket) return DONE;
    PyThreadState *thread = bytes >= VERY_LONG_COPY ? PyEval_SaveThread() : NULL;
    copy_items(&take);
    claim.ticket->is_copying = false;
    if (thread) PyEval_RestoreThread(thread);
    if (finish_copy(store, claim)) {
        lock_notify(store->lock);
        return_ticket(store, claim);
        lock_release(store->lock);
    }
    return DONE;
}

/* Taking a queue's oldest rows. They are removed first, and a pin keeps writers off their slots
 * and their bytes. */
#include "bytes.h"

typedef struct {
    const Store *store;
    i64 count, first;
    char **outputs;
    Fetch fetch; /* for the fields of no fixed size */
} Take;

static bool add_destinations(Take *take, PyObject *outputs) {
    const ByteRing *bytes = &take->store->bytes;
    i64 in_all = 0;
    for (i64 at = 0; at < bytes->leaf_count; at++)
        in_all += take->count * values_in_row(take->store, bytes->leaves[at]);
    if (!open_fetch(&take->fetch, bytes->leaf_count, in_all)) return false;
    for (i64 at = 0; at < bytes->leaf_count; at++) {
        i64 leaf = bytes->leaves[at];
        i64 values = take->count * values_in_row(take->store, leaf);
        if (!add_destination(&take->fetch, leaf, PySequence_Fast_GET_ITEM(outputs, leaf), values))
            return false;
    }
    return true;
}

/* Under the lock. */
static bool want_values(Take *take) {
    const ByteRing *bytes = &take->store->bytes;
    for (i64 at = 0; at < bytes->leaf_count; at++) {
        i64 leaf = bytes->leaves[at];
        for (i64 position = take->first; position < take->first + take->count; position++) {
            for (i64 slot = 0; slot < values_in_row(take->store, leaf); slot++) {
                Handle handle = handle_at(take->store, leaf, 0, position, slot);
                if (!want_value(&take->fetch, &take->fetch.destinations[at], 0, handle))
                    return false;
            }
        }
    }
    return true;
}

static void copy_items(const Take *take) {
    const Store *store = take->store;
    Place places[MOST_PLACES];
    for (i64 from = 0; from < take->count; from += MOST_PLACES) {
        int count = least(take->count - from, MOST_PLACES);
        for (int at = 0; at < count; at++) {
            i64 slot = slot_of(&store->index, take->first + from + at);
            places[at] = (Place){.env = 0, .slot = slot, .flat = from + at};
        }
        for (i64 leaf = 0; leaf < store->leaves; leaf++)
            if (store->formats[leaf].packing == FIXED)
                copy_out(store->columns[leaf], take->outputs[leaf], places, count);
    }
    copy_values(&take->fetch, 0, take->fetch.count);
}

static void copy_pinned_items(const Take *take, Claim claim, i64 bytes) {
    const Store *store = take->store;
    PyThreadState *thread = bytes >= VERY_LONG_COPY ? PyEval_SaveThread() : NULL;
    copy_items(take);
    claim.lease->is_copying = false;
    if (thread) PyEval_RestoreThread(thread);
    if (!finish_copy(store, claim)) return;
    lock_notify(store->lock);
    return_lease(store, claim);
    lock_release(store->lock);
}

int take(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    Take take = {.store = store,
                 .count = PyLong_AsLongLong(arguments[0]),
                 .outputs = open_outputs(scratch, arguments[1]),
                 .fetch = {.store = store, .scratch = scratch}};
    if (PyErr_Occurred() || !add_destinations(&take, arguments[1])) return -1;
    if (!lock_store(store)) return BUSY;
    i64 *oldest = cursor(&store->index, OLDEST, 0);
    take.first = *oldest;
    bool has_enough = *cursor(&store->index, NEXT, 0) - take.first >= take.count;
    if (!has_enough || !want_values(&take)) {
        lock_release(store->lock);
        return has_enough ? -1 : EMPTY;
    }
    i64 bytes = take.count * store->row_bytes + take.fetch.bytes;
    Claim claim = {0};
    if (is_long_copy(store, bytes)) {
        survey_leases(store);
        claim = take_lease(store, 0, take.first);
    }
    if (!claim.lease) copy_items(&take);
    lock_notify(store->lock);
    set_cursor(oldest, take.first + take.count);
    lock_release(store->lock);
    if (claim.lease) copy_pinned_items(&take, claim, bytes);
    return deliver_values(&take.fetch, self->codecs) ? DONE : -1;
}

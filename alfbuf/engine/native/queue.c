/* Taking a queue's oldest rows.
 *
 * A short copy is made under the lock. For a long one, the rows are removed first and copied
 * afterwards, and meanwhile a lease *pins* them, which keeps writers off their slots and their
 * bytes.
 */
#include "bytes.h"

enum { QUEUE_ENV = 0 }; /* A queue has only one env. */

typedef struct {
    const Store *store;
    i64 count;
    i64 first_position;
    char **outputs; /* one for each leaf */
    Fetch fetch;    /* reads the byte fields */
} Take;

/* Prepares the fetch, with one destination for each byte field. */
static bool add_destinations(Take *take, PyObject *outputs) {
    const ByteRing *bytes = &take->store->bytes;
    i64 all_values = 0;
    for (i64 field = 0; field < bytes->leaf_count; field++)
        all_values += take->count * values_in_row(take->store, bytes->leaves[field]);
    if (!init_fetch(&take->fetch, bytes->leaf_count, all_values)) return false;
    for (i64 field = 0; field < bytes->leaf_count; field++) {
        i64 leaf = bytes->leaves[field];
        i64 values = take->count * values_in_row(take->store, leaf);
        if (!add_destination(&take->fetch, leaf, PySequence_Fast_GET_ITEM(outputs, leaf), values))
            return false;
    }
    return true;
}

/* Requests every value of the rows' byte fields from the fetch. The caller holds the lock. */
static bool request_values(Take *take) {
    const ByteRing *bytes = &take->store->bytes;
    for (i64 field = 0; field < bytes->leaf_count; field++) {
        i64 leaf = bytes->leaves[field];
        Destination *destination = &take->fetch.destinations[field];
        for (i64 row = 0; row < take->count; row++) {
            for (i64 i = 0; i < values_in_row(take->store, leaf); i++) {
                Handle handle =
                    handle_at(take->store, leaf, QUEUE_ENV, take->first_position + row, i);
                if (!request_value(&take->fetch, destination, QUEUE_ENV, handle)) return false;
            }
        }
    }
    return true;
}

/* Copies the FIXED leaves to their outputs, and the requested bytes to the fetch. It needs no GIL.
 */
static void copy_items(const Take *take) {
    const Store *store = take->store;
    RowCopy copies[MOST_ROW_COPIES];
    for (i64 from = 0; from < take->count; from += MOST_ROW_COPIES) {
        int count = min64(take->count - from, MOST_ROW_COPIES);
        for (int i = 0; i < count; i++) {
            i64 slot = slot_of(&store->index, take->first_position + from + i);
            copies[i] = (RowCopy){.env = QUEUE_ENV, .slot = slot, .flat_index = from + i};
        }
        for (i64 leaf = 0; leaf < store->leaf_count; leaf++)
            if (store->formats[leaf].storage == FIXED)
                copy_out(store->columns[leaf], take->outputs[leaf], copies, count);
    }
    copy_values(&take->fetch, 0, take->fetch.read_count);
}

/* Copies the rows outside the lock, and then takes the lock to return the lease that pinned them.
 */
static void copy_pinned_items(const Take *take, Claim claim, i64 bytes) {
    const Store *store = take->store;
    PyThreadState *thread = release_gil_for(bytes);
    copy_items(take);
    claim.lease->is_copying = false;
    regain_gil(thread);
    if (!relock_after_copy(store, claim)) return;
    lock_notify(store->lock);
    return_lease(store, claim);
    lock_release(store->lock);
}

/* Moves the queue's oldest `count` rows to the outputs, or returns EMPTY if it has fewer. */
int call_take(Binding *binding, Scratch *scratch, PyObject *count, PyObject *outputs) {
    const Store *store = &binding->store;
    Take take = {
        .store = store,
        .count = PyLong_AsLongLong(count),
        .outputs = output_pointers(scratch, outputs),
        .fetch = {.store = store, .scratch = scratch},
    };
    if (PyErr_Occurred() || !add_destinations(&take, outputs)) return RAISED;

    if (!lock_store(store)) return BUSY;
    i64 *oldest = cursor(&store->index, OLDEST, QUEUE_ENV);
    take.first_position = *oldest;
    bool has_enough = *cursor(&store->index, NEXT, QUEUE_ENV) - take.first_position >= take.count;
    if (!has_enough || !request_values(&take)) {
        lock_release(store->lock);
        return has_enough ? RAISED : EMPTY;
    }
    i64 bytes = take.count * store->row_bytes + take.fetch.bytes;
    Claim claim = {0};
    if (is_long_copy(store, bytes)) {
        reap_and_sum_leases(store);
        claim = take_lease(store, 0, take.first_position);
    }
    if (!claim.lease) copy_items(&take);
    lock_notify(store->lock);
    set_cursor(oldest, take.first_position + take.count);
    lock_release(store->lock);

    if (claim.lease) copy_pinned_items(&take, claim, bytes);
    return deliver_values(&take.fetch, binding->codecs) ? DONE : RAISED;
}

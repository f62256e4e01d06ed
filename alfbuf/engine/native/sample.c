/* Making a batch. `make_batch` has the steps.
 *
 * The lock is held to bring the anchor caches up to date, and for draws by priority. Rows are
 * copied without it, and then rechecked. An env's oldest position moves before a slot is reused, so
 * a sample whose lowest position is still stored was not overrun. The other samples are read again.
 */
#include "batch.h"

/* How often overrun samples may be copied again outside the lock, before they are copied under it.
 */
enum { TRIES_WITHOUT_LOCK = 2 };

/* Where a batch's anchors come from. */
typedef enum {
    DRAWN,            /* the call draws them */
    GIVEN,            /* the caller gives them, and the call is REFUSED if one is not valid */
    GIVEN_OR_REDRAWN, /* the caller gives them, and the call replaces any that is not valid */
} AnchorSource;

/* Returns the C struct that belongs to Python's `PreparedPlan`. */
static const PreparedPlan *struct_of(PyObject *prepared) {
    PyObject *native_plan = PyTuple_GET_ITEM(prepared, PREPARED_PLAN_CODE);
    return PyLong_AsVoidPtr(PyTuple_GET_ITEM(native_plan, NATIVE_PLAN_ADDRESS));
}

/* Sets up a batch with as many samples as the array `anchor_infos` has, and looks up the plan's
 * settings. Returns false with an exception set. */
bool init_batch(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                Batch *batch) {
    const PreparedPlan *plan = struct_of(prepared);
    i64 envs = binding->store.index.envs;
    i64 count = array_size(anchor_infos) / (sizeof(AnchorInfo) / sizeof(i64));
    *batch = (Batch){
        .store = &binding->store,
        .prepared = plan,
        .count = count,
        .group_size = count / plan->groups,
        .window_rows = plan->window.burn_in + plan->window.length,
        .anchor_infos = array_data(anchor_infos),
        .scale = {.clip = plan->clip},
    };
    batch->running_masses =
        scratch_alloc(scratch, (1 + plan->shares) * (envs + plan->groups), sizeof(double));
    if (!batch->running_masses) return false;
    if (plan->first_undrawn) {
        batch->undrawn_heap = scratch_alloc(scratch, envs, sizeof(UndrawnAnchor));
        if (!batch->undrawn_heap) return false;
    }
    PyObject *native_plan = PyTuple_GET_ITEM(prepared, PREPARED_PLAN_CODE);
    batch->settings = read_settings(scratch, PyTuple_GET_ITEM(native_plan, NATIVE_PLAN_SETTINGS));
    if (!batch->settings) return false;
    if (plan->beta_setting != NO_SETTING) {
        batch->weighting = read_weighting(binding, scratch);
        if (!batch->weighting) return false;
    }
    return true;
}

/* Brings the anchor caches up to date, and asks the rate limiter. Returns DONE if anchors can be
 * drawn now, and else why not. The caller holds the lock. */
static Status check_can_draw(Batch *batch, long mode) {
    const Store *store = batch->store;
    const RateLimiter *limiter = &store->rate_limiter;
    Status status = refresh_anchors(batch);
    if (status == BUSY || !is_limited(store, mode)) return status;
    Verdict verdict = admit_draw(limiter, rows_added(&store->index), batch->count);
    if (status == REFUSED || verdict == TOO_LARGE) return REFUSED;
    if (status == EMPTY) {
        /* This batch needs more rows, but the limiter may be holding the writers back until it is
         * drawn. One write is let past the limiter, or both sides would wait for ever. */
        if (verdict == ADMITTED && !limiter->notes->may_pass) {
            lock_notify(store->lock);
            limiter->notes->may_pass = true;
        }
        return EMPTY;
    }
    return verdict == TOO_EARLY ? HELD_BACK : DONE;
}

/* Returns DONE if the batch may be made now. The batch then has its random key, and the rate
 * limiter has counted it. The caller holds the lock. */
static Status admit_batch(Batch *batch, long mode, AnchorSource source) {
    const Store *store = batch->store;
    Status status = check_can_draw(batch, mode);
    if (status != DONE) return status;
    if (source == GIVEN) {
        for (i64 sample = 0; sample < batch->count; sample++)
            if (!has_valid_anchor(batch, sample)) return REFUSED;
    }
    if (batch->count)
        batch->key =
            mode & KEYED ? mix64(batch->anchor_infos[0].seed) : next_call_key(store->generator);
    if (store->rate_limiter.drawn && mode & COUNTED) {
        lock_notify(store->lock);
        count_draw(&store->rate_limiter, batch->count);
    }
    return DONE;
}

/* Copies the cursors and the counts of edits, for use after the lock is released, and returns an
 * index over the copy. Like the unweighted caches, the copy is private to this process, and is
 * guarded by the GIL. The caller holds the lock. */
static Index take_snapshot(Binding *binding) {
    const Store *store = &binding->store;
    Index index = store->index;
    if (binding->snapshot_version != store->lock->version) {
        memcpy(store->cursors_snapshot, index.cursors, CURSORS * index.envs * sizeof(i64));
        memcpy(store->edits_snapshot, store->edits, index.envs * sizeof(i64));
        binding->snapshot_version = store->lock->version;
    }
    index.cursors = store->cursors_snapshot;
    return index;
}

/* Rechecks one sample, down to the lowest position that its transforms may have read. Call it after
 * an acquire fence. */
INLINE bool was_overrun(const Batch *batch, i64 sample) {
    const RowInfo *rows = batch->row_infos + sample * batch->window_rows;
    i64 lowest = rows[0].position;
    i64 reach = batch->prepared->rule.reach_behind;
    if (reach) {
        for (i64 i = 0; i < batch->window_rows; i++)
            lowest = min64(lowest, rows[i].position + max64(rows[i].to_first, -reach));
    }
    return !is_intact(batch->store, rows[0].env, lowest, rows[0].edits);
}

/* Returns the first sample that was overrun, or the batch's count if none was. The caller issues an
 * acquire fence first. It takes its structs by value, so that the compiler need not read them again
 * after each atomic load. */
static i64 first_overrun(Batch batch, const Store store) {
    batch.store = &store;
    i64 sample = 0;
    while (sample < batch.count && !was_overrun(&batch, sample))
        sample++;
    return sample;
}

/* Removes from a list of samples those that pass the recheck, and returns how many are left. */
static i64 keep_overrun(const Batch *batch, i64 *samples, i64 count) {
    i64 left = 0;
    atomic_thread_fence(memory_order_acquire);
    for (i64 i = 0; i < count; i++)
        if (was_overrun(batch, samples[i])) samples[left++] = samples[i];
    return left;
}

/* Describes the rows of some samples again. An anchor that is still valid is kept. Any other is
 * drawn again, and if the anchors were GIVEN, the result is REFUSED. The caller holds the lock. */
static Status draw_again(Batch *batch, const i64 *samples, i64 count, AnchorSource source) {
    const Store *store = batch->store;
    Status status = refresh_anchors(batch);
    batch->key = next_call_key(store->generator);
    for (i64 i = 0; i < count && status == DONE; i++) {
        i64 sample = samples[i];
        if (source == GIVEN && !has_valid_anchor(batch, sample)) status = REFUSED;
        draw_anchors(batch, sample, sample + 1, true);
        describe_samples(batch, store->index, store->edits, sample, sample + 1);
    }
    return status;
}

/* Reads the overrun samples from `first` on again, until none is left. A long copy is made outside
 * the lock at first. A copy under the lock cannot be overrun, so that is always the last try. */
static Status reread_overrun_samples(Batch *batch, Scratch *scratch, i64 first,
                                     AnchorSource source) {
    const Store *store = batch->store;
    i64 count = batch->count - first;
    i64 *samples = scratch_alloc(scratch, count, sizeof(i64));
    if (!samples) return RAISED;
    for (i64 i = 0; i < count; i++)
        samples[i] = first + i;
    for (int tries = 0;; tries++) {
        count = keep_overrun(batch, samples, count);
        if (!count) return DONE;
        if (!lock_store(store)) return BUSY;
        Status status = draw_again(batch, samples, count, source);
        i64 bytes = count * batch->window_rows * batch->prepared->row_bytes;
        bool copies_outside_lock = tries < TRIES_WITHOUT_LOCK && is_long_copy(store, bytes);
        if (copies_outside_lock) lock_release(store->lock);
        if (status == DONE) {
            for (i64 i = 0; i < count; i++)
                fill_samples(batch, samples[i], samples[i] + 1);
        }
        if (!copies_outside_lock) lock_release(store->lock);
        if (!copies_outside_lock || status != DONE) return status;
    }
}

/* Fills the batch's AnchorInfos, and releases the lock, which the caller has taken. Draws by
 * priority use a cache that all processes share, so they come before the release. Uniform draws use
 * this process's own, so they come after it. */
static void choose_anchors_and_unlock(const Batch *batch, AnchorSource source) {
    bool keeps_valid = source == GIVEN_OR_REDRAWN;
    bool draws_after_release = false;
    if (source == DRAWN && batch->prepared->first_undrawn)
        draw_online(batch);
    else if (source == GIVEN)
        describe_given_anchors(batch);
    else if (batch->weighting)
        draw_anchors(batch, 0, batch->count, keeps_valid);
    else
        draws_after_release = true;
    lock_release(batch->store->lock);
    if (draws_after_release) draw_anchors(batch, 0, batch->count, keeps_valid);
}

/* Fills the row infos and the outputs for a batch's anchors, and rechecks what it has read.
 * `snapshot` is the index as it was when the anchors were chosen. The caller does not hold the
 * lock.
 */
static Status read_at_anchors(Binding *binding, Scratch *scratch, Batch *batch, Index snapshot,
                              AnchorSource source) {
    const Store *store = &binding->store;
    describe_samples(batch, snapshot, store->edits_snapshot, 0, batch->count);
    Status status = DONE;
    if (batch->prepared->moments) {
        status = find_scale(binding, scratch, batch->prepared->moments, &batch->scale);
        if (status != DONE) return status;
    }
    run_job(fill_samples, batch, batch->count,
            batch->count * batch->window_rows * batch->prepared->row_bytes);

    atomic_thread_fence(memory_order_acquire);
    i64 first = first_overrun(*batch, *store);
    if (first < batch->count) status = reread_overrun_samples(batch, scratch, first, source);
    set_importance_weights(batch);
    return status;
}

/* Asks the rate limiter for a batch, chooses its anchors, and reads it. */
static Status make_batch(Binding *binding, Scratch *scratch, PyObject *prepared,
                         PyObject *anchor_infos, PyObject *row_infos, PyObject *outputs, long mode,
                         AnchorSource source) {
    const Store *store = &binding->store;
    Batch batch;
    if (!init_batch(binding, scratch, prepared, anchor_infos, &batch)) return RAISED;
    batch.row_infos = array_data(row_infos);
    batch.outputs = output_pointers(scratch, outputs);
    if (!batch.outputs || !instructions_fit(&batch, outputs)) return RAISED;

    if (!lock_store(store)) return BUSY;
    Status status = admit_batch(&batch, mode, source);
    if (status != DONE || !batch.count) {
        lock_release(store->lock);
        return status;
    }
    Index snapshot = take_snapshot(binding);
    choose_anchors_and_unlock(&batch, source);

    status = read_at_anchors(binding, scratch, &batch, snapshot, source);
    return status == BUSY && mode & COUNTED ? BUSY_BUT_COUNTED : status;
}

/* Draws anchors, and fills the row infos and the outputs for them. */
int call_sample(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                PyObject *row_infos, PyObject *outputs, PyObject *mode) {
    /* Online holds the lock throughout, so that no new row is lost to a writer. The lock is
     * recursive, so `make_batch` can still take it. */
    bool holds_lock = struct_of(prepared)->first_undrawn;
    if (holds_lock && !lock_store(&binding->store)) return BUSY;
    Status status = make_batch(binding, scratch, prepared, anchor_infos, row_infos, outputs,
                               PyLong_AsLong(mode), DRAWN);
    if (holds_lock) lock_release(binding->store.lock);
    return status;
}

/* Fills the row infos and the outputs for the anchors that the caller has put in `anchor_infos`. */
int call_read(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
              PyObject *row_infos, PyObject *outputs, PyObject *mode) {
    long mode_bits = PyLong_AsLong(mode);
    AnchorSource source = mode_bits & REDRAW ? GIVEN_OR_REDRAWN : GIVEN;
    return make_batch(binding, scratch, prepared, anchor_infos, row_infos, outputs, mode_bits,
                      source);
}

/* Fills only the anchor infos, and reads no rows. For an empty batch, it only finds the masses. */
int call_draw(Binding *binding, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
              PyObject *mode) {
    Batch batch;
    if (!init_batch(binding, scratch, prepared, anchor_infos, &batch)) return RAISED;
    if (!lock_store(&binding->store)) return BUSY;
    Status status = admit_batch(&batch, PyLong_AsLong(mode), DRAWN);
    if (status == DONE) draw_anchors(&batch, 0, batch.count, false);
    lock_release(binding->store.lock);
    if (status == DONE) set_importance_weights(&batch);
    return status;
}

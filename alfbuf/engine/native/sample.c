/* Making a batch. The lock is held to bring the caches up to date, and for draws by priority.
 * Rows are copied without it, and then rechecked: an env's oldest position moves before a slot is
 * reused, so a sample whose lowest position is still stored was not overrun. The others are mended.
 */
#include "batch.h"

enum { TRIES_WITHOUT_LOCK = 2 };

static const PreparedPlan *program_of(PyObject *prepared) {
    return PyLong_AsVoidPtr(PyTuple_GET_ITEM(PyTuple_GET_ITEM(prepared, 3), 0));
}

bool open_batch(Engine *self, Scratch *scratch, PyObject *prepared, PyObject *anchor_infos,
                Batch *batch) {
    PyObject *code = PyTuple_GET_ITEM(prepared, 3);
    const PreparedPlan *plan = program_of(prepared);
    i64 count = array_size(anchor_infos) / (sizeof(AnchorInfo) / 8), envs = self->store.index.envs;
    *batch = (Batch){&self->store, plan, .count = count, .size = count / plan->groups,
                     .anchor_infos = array_data(anchor_infos)};
    batch->width = plan->window.burn_in + plan->window.length;
    batch->running_masses =
        scratch_take(scratch, (1 + plan->shares) * (envs + plan->groups), sizeof(double));
    if (plan->first_undrawn && !(batch->waiting = scratch_take(scratch, envs, sizeof(Waiting))))
        return false;
    return batch->running_masses &&
           (batch->settings = read_settings(scratch, PyTuple_GET_ITEM(code, 1))) &&
           (plan->beta < 0 || (batch->alpha_and_eps = read_settings(scratch, self->weighting)));
}

/* Under the lock: whether the batch may be drawn now. If so, it is counted and gets its key. */
static Status admit(Batch *batch, long mode, bool are_given) {
    const Store *store = batch->store;
    Status found = find_anchors(batch);
    if (found == BUSY) return BUSY;
    Verdict verdict = ADMITTED;
    if (is_limited(store, mode))
        verdict = admit_draw(&store->rate_limiter, rows_added(&store->index), batch->count);
    if (found == REFUSED || verdict == TOO_LARGE) return REFUSED;
    if (found == EMPTY && verdict == ADMITTED && is_limited(store, mode) &&
        !store->rate_limiter.notes->may_pass) {
        lock_notify(store->lock);
        store->rate_limiter.notes->may_pass = true;
    }
    if (found == EMPTY || verdict == TOO_EARLY) return found == EMPTY ? EMPTY : HELD_BACK;
    for (const AnchorInfo *anchor_info = batch->anchor_infos;
         are_given && anchor_info < batch->anchor_infos + batch->count; anchor_info++)
        if (!(mode & REDRAW) &&
            !is_anchor(&batch->views[0], &store->index, anchor_info->env, anchor_info->position))
            return REFUSED;
    if (batch->count)
        batch->key =
            mode & KEYED ? scramble(batch->anchor_infos->seed) : next_call(store->generator);
    if (store->rate_limiter.drawn && mode & COUNTED)
        lock_notify(store->lock), note_draw(&store->rate_limiter, batch->count);
    return DONE;
}

/* Under the lock: the index as it is now. Like the counting views, it is guarded by the GIL. */
static Index take_snapshot(Engine *self) {
    const Store *store = &self->store;
    Index index = store->index;
    if (self->snapshot_version != store->lock->version) {
        memcpy(store->snapshot, index.cursors, CURSORS * index.envs * sizeof(i64));
        memcpy(store->snapshot + CURSORS * index.envs, store->edits, index.envs * sizeof(i64));
        self->snapshot_version = store->lock->version;
    }
    index.cursors = store->snapshot;
    return index;
}

INLINE bool was_overrun(const Batch *batch, i64 sample) {
    const RowInfo *row_infos = batch->row_infos + sample * batch->width;
    i64 lowest = row_infos->position, reach = batch->prepared->rule.before;
    for (const RowInfo *row_info = row_infos; reach && row_info < row_infos + batch->width;
         row_info++)
        lowest = least(lowest, row_info->position + most(row_info->to_first, -reach));
    return !is_intact(batch->store, row_infos->env, lowest, row_infos->edits);
}

/* It takes copies, which the compiler need not read again after each atomic load. */
static i64 first_overrun(Batch batch, const Store store) {
    i64 at = 0;
    batch.store = &store;
    while (at < batch.count && !was_overrun(&batch, at))
        at++;
    return at;
}

/* Under the lock: finds the rows of some samples again. An anchor that is still valid is kept. */
static Status draw_again(Batch *batch, i64 *which, i64 count, bool may_redraw) {
    const Store *store = batch->store;
    Status status = find_anchors(batch);
    batch->key = next_call(store->generator);
    for (i64 *at = which; status == DONE && at < which + count; at++) {
        const AnchorInfo *anchor_info = &batch->anchor_infos[*at];
        if (!may_redraw &&
            !is_anchor(&batch->views[0], &store->index, anchor_info->env, anchor_info->position))
            status = REFUSED;
        draw_anchors(batch, *at, *at + 1, true);
        locate_samples(batch, store->index, store->edits, *at, *at + 1);
    }
    return status;
}

/* Does the overrun samples from `first` on again, until none is left. Long copies are made outside
 * the lock, but for the last try. */
static int mend(Batch *batch, Scratch *scratch, i64 first, bool may_redraw) {
    const Store *store = batch->store;
    i64 count = batch->count - first, *which = scratch_take(scratch, count, sizeof(i64));
    if (!which) return -1;
    for (i64 at = 0; at < count; at++)
        which[at] = first + at;
    for (int tries = 0;; tries++) {
        i64 left = 0;
        atomic_thread_fence(memory_order_acquire);
        for (i64 at = 0; at < count; at++)
            if (was_overrun(batch, which[at])) which[left++] = which[at];
        if (!(count = left)) return DONE;
        if (!lock_store(store)) return BUSY;
        Status status = draw_again(batch, which, count, may_redraw);
        bool leaves_lock = tries < TRIES_WITHOUT_LOCK &&
                           is_long_copy(store, count * batch->width * batch->prepared->row_bytes);
        if (leaves_lock) lock_release(store->lock);
        for (i64 at = 0; status == DONE && at < count; at++)
            fill_samples(batch, which[at], which[at] + 1);
        if (!leaves_lock) lock_release(store->lock);
        if (!leaves_lock || status != DONE) return status;
    }
}

static int make_batch(Engine *self, Scratch *scratch, PyObject *const *arguments, bool are_given) {
    const Store *store = &self->store;
    long mode = PyLong_AsLong(arguments[4]);
    Batch batch;
    if (!open_batch(self, scratch, arguments[0], arguments[1], &batch)) return -1;
    if (!(batch.outputs = open_outputs(scratch, arguments[3]))) return -1;
    if (!instructions_fit(&batch, arguments[3])) return -1;
    batch.row_infos = array_data(arguments[2]);

    if (!lock_store(store)) return BUSY;
    int status = admit(&batch, mode, are_given);
    if (status != DONE || !batch.count) return lock_release(store->lock), status;
    Index snapshot = take_snapshot(self);
    bool is_cache_shared = batch.alpha_and_eps;
    bool is_online = batch.prepared->first_undrawn && !are_given;
    bool are_valid = are_given && !(mode & REDRAW);
    if (is_online)
        draw_online(&batch);
    else if (are_valid)
        keep_anchors(&batch);
    else if (is_cache_shared)
        draw_anchors(&batch, 0, batch.count, are_given);
    lock_release(store->lock);

    if (!is_online && !are_valid && !is_cache_shared)
        draw_anchors(&batch, 0, batch.count, are_given);
    locate_samples(&batch, snapshot, snapshot.cursors + CURSORS * snapshot.envs, 0, batch.count);
    batch.scale.clip = batch.prepared->clip;
    if (batch.prepared->moments) {
        status = find_scale(self, scratch, batch.prepared->moments, &batch.scale);
        if (status != DONE) return status;
    }
    run_in_parts(fill_samples, &batch, batch.count,
                 batch.count * batch.width * batch.prepared->row_bytes);

    atomic_thread_fence(memory_order_acquire);
    i64 first = first_overrun(batch, *store);
    if (first < batch.count) status = mend(&batch, scratch, first, !are_given || mode & REDRAW);
    set_importance_weights(&batch);
    return status;
}

int sample(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    /* Online holds the lock throughout, so that no new row is lost to a writer. */
    bool holds_lock = program_of(arguments[0])->first_undrawn;
    if (holds_lock && !lock_store(&self->store)) return BUSY;
    int status = make_batch(self, scratch, arguments, false);
    if (holds_lock) lock_release(self->store.lock);
    return status;
}

int read_at(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    return make_batch(self, scratch, arguments, true);
}

int draw(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    Batch batch;
    if (!open_batch(self, scratch, arguments[0], arguments[1], &batch)) return -1;
    if (!lock_store(&self->store)) return BUSY;
    Status status = admit(&batch, PyLong_AsLong(arguments[2]), false);
    if (status == DONE) draw_anchors(&batch, 0, batch.count, false);
    lock_release(self->store.lock);
    if (status == DONE) set_importance_weights(&batch);
    return status;
}

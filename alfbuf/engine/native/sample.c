/* Making a batch. The lock is held to bring the caches up to date, and for draws by priority.
 * Rows are copied without it, and then rechecked: an env's oldest position moves before a slot is
 * reused, so a sample whose lowest position is still stored was not overrun. The others are mended.
 */
#include "batch.h"

enum { TRIES_WITHOUT_LOCK = 2 };

static const Program *program_of(PyObject *program) {
    return PyLong_AsVoidPtr(PyTuple_GET_ITEM(PyTuple_GET_ITEM(program, 3), 0));
}

bool open_batch(Engine *self, Scratch *scratch, PyObject *program, PyObject *picks, Batch *batch) {
    PyObject *code = PyTuple_GET_ITEM(program, 3);
    const Program *plan = program_of(program);
    i64 count = array_size(picks) / (sizeof(Pick) / 8), envs = self->store.index.envs;
    *batch = (Batch){&self->store, plan, .count = count, .size = count / plan->groups,
                     .picks = array_data(picks)};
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
        verdict = admit_draw(&store->pace, rows_added(&store->index), batch->count);
    if (found == REFUSED || verdict == TOO_LARGE) return REFUSED;
    if (found == EMPTY && verdict == ADMITTED && is_limited(store, mode) &&
        !store->pace.notes->may_pass) {
        lock_notify(store->lock);
        store->pace.notes->may_pass = true;
    }
    if (found == EMPTY || verdict == TOO_EARLY) return found == EMPTY ? EMPTY : HELD_BACK;
    for (const Pick *pick = batch->picks; are_given && pick < batch->picks + batch->count; pick++)
        if (!(mode & REDRAW) &&
            !is_anchor(&batch->views[0], &store->index, pick->env, pick->position))
            return REFUSED;
    if (batch->count)
        batch->key = mode & KEYED ? scramble(batch->picks->seed) : next_call(store->generator);
    if (store->pace.drawn && mode & COUNTED)
        lock_notify(store->lock), note_draw(&store->pace, batch->count);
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
    const Span *spans = batch->spans + sample * batch->width;
    i64 lowest = spans->position, reach = batch->program->rule.before;
    for (const Span *span = spans; reach && span < spans + batch->width; span++)
        lowest = least(lowest, span->position + most(span->to_first, -reach));
    return !is_intact(batch->store, spans->env, lowest, spans->edits);
}

/* It takes copies, which the compiler need not read again after each atomic load. */
static i64 first_overrun(Batch batch, const Store store) {
    i64 at = 0;
    batch.store = &store;
    while (at < batch.count && !was_overrun(&batch, at)) at++;
    return at;
}

/* Under the lock: finds the rows of some samples again. An anchor that is still valid is kept. */
static Status draw_again(Batch *batch, i64 *which, i64 count, bool may_redraw) {
    const Store *store = batch->store;
    Status status = find_anchors(batch);
    batch->key = next_call(store->generator);
    for (i64 *at = which; status == DONE && at < which + count; at++) {
        const Pick *pick = &batch->picks[*at];
        if (!may_redraw && !is_anchor(&batch->views[0], &store->index, pick->env, pick->position))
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
    for (i64 at = 0; at < count; at++) which[at] = first + at;
    for (int tries = 0;; tries++) {
        i64 left = 0;
        atomic_thread_fence(memory_order_acquire);
        for (i64 at = 0; at < count; at++)
            if (was_overrun(batch, which[at])) which[left++] = which[at];
        if (!(count = left)) return DONE;
        if (!lock_store(store)) return BUSY;
        Status status = draw_again(batch, which, count, may_redraw);
        bool leaves_lock = tries < TRIES_WITHOUT_LOCK &&
                           is_long_copy(store, count * batch->width * batch->program->row_bytes);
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
    if (!pieces_fit(&batch, arguments[3])) return -1;
    batch.spans = array_data(arguments[2]);

    if (!lock_store(store)) return BUSY;
    int status = admit(&batch, mode, are_given);
    if (status != DONE || !batch.count) return lock_release(store->lock), status;
    Index snapshot = take_snapshot(self);
    bool is_view_shared = batch.alpha_and_eps;
    bool is_online = batch.program->first_undrawn && !are_given;
    bool are_valid = are_given && !(mode & REDRAW);
    if (is_online) draw_online(&batch);
    else if (are_valid) keep_anchors(&batch);
    else if (is_view_shared) draw_anchors(&batch, 0, batch.count, are_given);
    lock_release(store->lock);

    if (!is_online && !are_valid && !is_view_shared)
        draw_anchors(&batch, 0, batch.count, are_given);
    locate_samples(&batch, snapshot, snapshot.cursors + CURSORS * snapshot.envs, 0, batch.count);
    batch.scale.clip = batch.program->clip;
    if (batch.program->moments) {
        status = find_scale(self, scratch, batch.program->moments, &batch.scale);
        if (status != DONE) return status;
    }
    run_in_parts(fill_samples, &batch, batch.count,
                 batch.count * batch.width * batch.program->row_bytes);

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

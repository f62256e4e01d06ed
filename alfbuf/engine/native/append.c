/* The write protocol: claim positions, retire the slots to reuse, copy, then commit. A writer that
 * dies at any point has added nothing. */
#include "rows/checksums.h"
#include "write.h"

/* A doubt is 0 or 1, but for this value while the write that ends it is being committed. */
enum { DOUBT_ENDS = 2 };

enum { PARTS_AHEAD = 16, LARGE_ROW = 1 << 11, LARGER_THAN_CACHES = 1 << 26 };

static bool has_other_writer(const Writers *writers, i64 env) {
    return writers->last[env] != *writers->own_id && writers->last[env] != ANYONE;
}

/* Whether another writer has written into an episode that this one left open. */
static bool takes_turns(const Write *write) {
    const Writers writers = write->store->writers;
    if (!write->store->index.tags.base || write->mode & WHOLE_EPISODE) return false;
    for (const Part *part = write->parts, *end = part + write->count; part < end; part++)
        if (has_other_writer(&writers, part->env) && writers.left_open[part->env]) return true;
    return false;
}

/* For rings that grow: whether they can take the write as they are. */
static bool has_room_for_rows(Write *write) {
    const Store *store = write->store;
    const Index *index = &store->index;
    i64 rows = 0, last_stop = 0;
    for (const Part *part = write->parts, *end = part + write->count; part < end; part++) {
        i64 next = *cursor(index, NEXT, part->env);
        if (store->claims[part->env]) next = most(next, store->reserved[part->env]);
        rows = most(rows, next + part->length - *cursor(index, OLDEST, part->env));
        last_stop = most(last_stop, next + part->length);
    }
    bool is_full = rows > index->max_length;
    write->demand.rows = rows;
    write->demand.wraps = !is_full && last_stop > index->max_length && !store->capacity->may_wrap;
    return !is_full && !write->demand.wraps;
}

static Status claim_positions(Write *write, Claim *claim) {
    const Store *store = write->store;
    const Index copy = store->index, *index = &copy;
    bool keeps_all = write->mode & NO_OVERWRITE;
    if (keeps_all && store->signals[QUEUE_CLOSED]) return ENDED;
    if (store->signals[IS_INHERITED] || *store->is_clean) return REFUSED;
    const i64 *last_writers = store->writers.last, own_id = *store->writers.own_id;
    i64 is_new_writer = false;
    InFlight others = survey_leases(store);
    if (store->grows && !has_room_for_rows(write)) return TOO_SMALL;
    bool has_claims = store->signals[LEASES_IN_USE], is_behind = false, is_blocked = false;
    for (Part *part = write->parts, *end = part + write->count; part < end; part++) {
        i64 next = part->base = *cursor(index, NEXT, part->env);
        if (has_claims && store->claims[part->env]) {
            is_behind = true, part->base = store->reserved[part->env];
            is_blocked |= part->base < 0 || part->base + part->length - next > index->max_length;
        }
        i64 lowest_kept = part->base + part->length - index->max_length;
        if (keeps_all && lowest_kept > *cursor(index, OLDEST, part->env)) return FULL;
        is_blocked |= lowest_kept > others.pin;
        is_new_writer |= last_writers[part->env] ^ own_id;
    }
    write->is_new_writer = is_new_writer;
    if (is_new_writer && takes_turns(write)) return REFUSED;
    if (is_blocked) return BUSY;
    Status room = write->byte_parts ? claim_addresses(write, others.pin) : DONE;
    if (room != DONE) return room;
    if (is_limited(store, write->mode)) {
        i64 added = rows_added(index) + others.rows;
        Verdict verdict = admit_write(&store->rate_limiter, added, write->count * write->steps);
        if (verdict != ADMITTED) return verdict == TOO_EARLY ? HELD_BACK : REFUSED;
    }
    if (is_behind || is_long_copy(store, write->bytes))
        *claim = take_lease(store, write->rows, NO_PIN);
    return is_behind && !claim->lease ? BUSY : DONE;
}

static void retire(const Write *write, Claim claim) {
    const Store *store = write->store;
    const Index copy = store->index, *index = &copy;
    lock_notify(store->lock);
    if (write->byte_parts) retire_bytes(write);
    for (const Part *part = write->parts, *end = part + write->count; part < end; part++) {
        i64 stop = part->base + part->length, *oldest = cursor(index, OLDEST, part->env);
        set_cursor(oldest,
                   clamp(stop - index->max_length, *oldest, *cursor(index, NEXT, part->env)));
        if (claim.lease) store->claims[part->env] |= claim.bit, store->reserved[part->env] = stop;
    }
    if (write->byte_parts) reserve_bytes(write);
    atomic_thread_fence(memory_order_release); /* whoever sees a new byte sees the retirement */
}

static void copy_steps(const Write *write, const Place *places, int count) {
    i64 rows = write->store->index.envs * write->store->index.max_length;
    for (i64 leaf = 0; leaf < write->store->leaves; leaf++) {
        if (write->store->formats[leaf].packing != FIXED) continue;
        Column column = write->store->columns[leaf];
        bool is_read_soon = write->mode & NO_OVERWRITE || write->store->checksums.base ||
                            column.row_bytes * rows < LARGER_THAN_CACHES;
        if (column.row_bytes < LARGE_ROW || is_read_soon)
            copy_in(column, write->leaves[leaf], places, count);
        else
            stream_in(column, write->leaves[leaf], places, count);
    }
}

/* It is zero but for its observation. */
static void copy_final_row(const Store *store, const Part *part) {
    for (i64 leaf = 0; leaf < store->leaves; leaf++) {
        if (store->formats[leaf].packing != FIXED) continue;
        const Column *column = &store->columns[leaf];
        char *row = row_of(&store->index, column, part->env, part->base + part->length - 1);
        u64 observation = leaf - store->first_observation;
        if (observation < (u64)store->observations)
            memcpy(row, part->final[observation], column->row_bytes);
        else
            memset(row, 0, column->row_bytes);
    }
}

static void copy_rows(const Write *write) {
    const Index index = write->store->index;
    const Part *parts = write->parts;
    Place places[MOST_PLACES];
    int count = 0;
    for (i64 at = 0, steps = write->steps, envs = write->count; at < envs; at++) {
        const Part part = parts[at];
        for (i64 row = first_kept(&part); row < least(part.length, steps); row++) {
            if (count == MOST_PLACES) copy_steps(write, places, count), count = 0;
            places[count++] = (Place){part.env, slot_of(&index, part.base + row), at * steps + row};
        }
        if (part.length > steps) copy_final_row(write->store, &part);
    }
    copy_steps(write, places, count);
}

/* A selector's own rings get their initial values. */
static void fill_extras(const Write *write) {
    const Store *store = write->store;
    for (i64 extra = 0; extra < store->extras; extra++) {
        const Column *column = &store->columns[store->leaves + extra];
        for (const Part *part = write->parts; part < write->parts + write->count; part++)
            for (i64 row = first_kept(part); row < part->length; row++)
                memcpy(row_of(&store->index, column, part->env, part->base + row),
                       store->initial_rows[extra], column->row_bytes);
    }
}

/* With episodes, the term of a row's place is added at the commit, where its tag is known. */
VECTORISED static void sum_up_rows(const Write *write) {
    const Store *store = write->store;
    for (const Part *part = write->parts; part < write->parts + write->count; part++) {
        for (i64 row = first_kept(part); row < part->length; row++) {
            i64 slot = slot_of(&store->index, part->base + row);
            u64 sum = store->index.tags.base ? 0 : place_term(part->base + row, 0, 0);
            for (i64 leaf = 0; leaf < store->leaves; leaf++) {
                const Column *column = &store->columns[leaf];
                sum += leaf_term(store->salts[leaf], at_slot(column, part->env, slot),
                                 column->row_bytes);
            }
            *(u64 *)at_slot(&store->checksums, part->env, slot) = sum;
        }
    }
}

static void set_priorities(const Write write) {
    const Index index = write.store->index;
    const Column column = write.store->priorities;
    double *largest = write.store->largest_priority;
    if (write.priorities && write.largest_priority > *largest) *largest = write.largest_priority;
    for (i64 at = 0; at < write.count; at++)
        for (i64 row = 0; row < write.parts[at].length; row++)
            *(double *)row_of(&index, &column, write.parts[at].env, write.parts[at].base + row) =
                write.priorities ? write.priorities[at * write.steps + least(row, write.steps - 1)]
                                 : *largest;
}

/* Writes the tags and episode starts of a part, and moves `progress` past it. */
INLINE void tag_rows(const Write *write, const Index *index, i64 at, Progress *progress) {
    const Part part = write->parts[at];
    const Column *checksums = &write->store->checksums;
    bool was_empty = *cursor(index, OLDEST, part.env) == part.base;
    bool is_whole = write->mode & WHOLE_EPISODE;
    bool remains_in_doubt = is_whole && begin_whole_episode(index, progress);
    for (i64 row = 0, step = at * write->steps; row < part.length; row++, step++) {
        i64 position = part.base + row, is_step = row < write->steps;
        int tag = tag_row(index, part.env, position, is_step && write->terminated[step],
                          is_step && write->truncated[step], was_empty, progress);
        if (checksums->base && row >= first_kept(&part))
            *(u64 *)row_of(index, checksums, part.env, position) +=
                place_term(position, tag, progress->opened_at);
    }
    if (is_whole) end_whole_episode(progress, remains_in_doubt);
}

/* Makes this the env's writer, and has its first row begin a new episode. Each store here
 * is safe by itself, so a death between them needs no journal. */
static void take_over(const Store *store, i64 env) {
    const Index *index = &store->index;
    i64 *phase = cursor(index, PHASE, env);
    if (has_other_writer(&store->writers, env) && *phase != CLOSED) {
        if (index->may_get_final_row && *phase & ENDING) index->may_get_final_row[env] = true;
        atomic_signal_fence(memory_order_seq_cst);
        set_cursor(phase, *phase | RESTART);
    }
    store->writers.last[env] = *store->writers.own_id;
    store->writers.left_open[env] = *phase != CLOSED;
}

/* New cursors go through a journal, which the lock's next holder finishes after a death. */
static void commit(const Write write) {
    const Store *store = write.store;
    const Index index = store->index;
    bool ends_doubts = false;
    i64 *words = store->journal_words, *values = store->journal_values, length = 0;
#define STAGE(which, value)                                                                        \
    (words[length] = which * index.envs + part.env, values[length++] = value)
    if (store->priorities.base) set_priorities(write);
    if (write.byte_parts) commit_bytes(&write);
    for (i64 at = 0; write.is_new_writer && index.tags.base && at < write.count; at++)
        if (write.parts[at].length) take_over(store, write.parts[at].env);
    for (i64 at = 0; at < write.count; at++) {
        const Part part = write.parts[at],
                   *later = &write.parts[least(at + PARTS_AHEAD, write.count - 1)];
        STAGE(NEXT, part.base + part.length);
        if (first_kept(&part)) STAGE(OLDEST, part.base + first_kept(&part));
        if (!index.tags.base || !part.length) continue;
        __builtin_prefetch(tag_of(&index, later->env, later->base));
        Progress old = progress_of(&index, part.env), new = old;
        tag_rows(&write, &index, at, &new);
        if (__builtin_expect(old.is_in_doubt | new.is_in_doubt, false)) {
            index.may_get_final_row[part.env] = new.is_in_doubt ? true : DOUBT_ENDS;
            ends_doubts = true;
        }
        if (new.episode != old.episode)
            STAGE(EPISODE, new.episode), STAGE(OPENED_AT, new.opened_at);
        if (new.phase != old.phase) {
            STAGE(PHASE, new.phase);
            store->writers.left_open[part.env] = new.phase != CLOSED;
        }
    }
#undef STAGE
    atomic_store_explicit(&store->lock->is_mid_change, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    *store->journal_length = length;
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 at = 0; at < length; at++)
        set_cursor(index.cursors + words[at], values[at]);
    atomic_signal_fence(memory_order_seq_cst);
    *store->journal_length = 0;
    atomic_store_explicit(&store->lock->is_mid_change, false, memory_order_release);
    /* A doubt ends last, so a death can only make it cost one more row. */
    for (const Part *part = write.parts; ends_doubts && part < write.parts + write.count; part++)
        if (part->length && index.may_get_final_row[part->env] == DOUBT_ENDS)
            index.may_get_final_row[part->env] = false;
}

/* DONE if all claims before this one are committed, BUSY if some are not, REFUSED after a gap. */
static Status check_turn(const Write *write) {
    const Store *store = write->store;
    Status status = DONE;
    for (const Part *part = write->parts; part < write->parts + write->count; part++) {
        if (*cursor(&store->index, NEXT, part->env) == part->base) continue;
        if (store->reserved[part->env] < 0) return REFUSED;
        status = BUSY;
    }
    return status;
}

static Status commit_in_turn(Write *write, Claim claim) {
    const Store *store = write->store;
    Status turn;
    for (double began = 0;;) {
        if (!finish_copy(store, claim)) return BUSY;
        if (check_turn(write) == BUSY) survey_leases(store);
        if ((turn = check_turn(write)) != BUSY ||
            now() - (began = began ?: now()) > LOCK_WAIT_SECONDS)
            break;
        uint32_t seen = store->lock->version;
        lock_release(store->lock);
        lock_wait(store->lock, seen);
    }
    write->is_new_writer = true; /* another may have come while the lock was left */
    if (turn == DONE && takes_turns(write)) turn = REFUSED;
    bool is_closed = write->mode & NO_OVERWRITE && store->signals[QUEUE_CLOSED];
    if (turn == DONE && !is_closed) {
        lock_notify(store->lock);
        commit(*write);
        for (i64 at = 0; at < write->count; at++)
            store->claims[write->parts[at].env] &= ~claim.bit;
    } else {
        drop_claim(store, claim.bit);
    }
    return_lease(store, claim);
    lock_release(store->lock);
    return is_closed ? ENDED : turn == DONE ? DONE : BUSY;
}

static Status attempt_write(void *call) {
    Write *write = call;
    const Store *store = write->store;
    Claim claim = {0};
    Status status = claim_positions(write, &claim);
    if (status != DONE) return lock_release(store->lock), status;
    retire(write, claim);
    if (claim.lease) lock_release(store->lock);
    bool frees_python = claim.lease && write->bytes >= VERY_LONG_COPY;
    PyThreadState *thread = frees_python ? PyEval_SaveThread() : NULL;
    copy_rows(write);
    if (write->byte_parts) copy_byte_rows(write);
    fill_extras(write);
    if (store->checksums.base) sum_up_rows(write);
    if (claim.lease) claim.lease->is_copying = false; /* a load need not wait for the GIL too */
    if (thread) PyEval_RestoreThread(thread);
    if (claim.lease) return commit_in_turn(write, claim);
    commit(*write);
    return lock_release(store->lock), DONE;
}

/* The write is then tried again, on the new binding. */
static int make_room(Engine *self, Demand demand) {
    PyObject *result = PyObject_CallMethod(self->driver, "make_room", "LLi", demand.rows,
                                           demand.bytes, demand.wraps);
    Py_XDECREF(result);
    return result ? BUSY : -1;
}

int append(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    Write write = {&self->store, PyLong_AsLong(arguments[2])};
    if (!open_write(self, scratch, arguments, &write)) return PyErr_Occurred() ? -1 : REFUSED;
    write.bytes = write.rows * self->store.row_bytes;
    if (self->store.bytes.leaf_count) {
        int encoding = encode_write(self, scratch, &write);
        if (encoding != DONE) return encoding;
        if (!measure_write(self, scratch, &write)) return -1;
    }
    Status status = while_busy(&self->store, attempt_write, &write);
    if (status == OUTDATED) return BUSY;
    if (status == TOO_SMALL) return make_room(self, write.demand);
    for (i64 at = 0; status == DONE && arguments[5] != Py_None && at < write.count; at++)
        ((i64 *)array_data(arguments[5]))[FIRSTS * write.count + at] = write.parts[at].base;
    return status;
}

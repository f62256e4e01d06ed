/* The write protocol. `attempt_write` has its four steps:
 *
 * 1. Under the lock, *claim* the positions that the new rows will get.
 * 2. Under the lock, *evict* the rows whose slots will be reused.
 * 3. *Copy* the rows. A long copy releases the lock meanwhile, and holds a lease; see leases.c.
 * 4. Under the lock, *commit*: record the episodes and priorities, and publish the new cursors.
 *
 * A writer that dies at any point has added either all of its rows or none. Each
 * `atomic_signal_fence` keeps the compiler from reordering stores whose order matters after a
 * death.
 */
#include "rows/checksums.h"
#include "write.h"

/* An env's `may_get_final_row` is true if its episode was cut off, as by a load, just when a final
 * row was due. Its next row may then be that final row. While the write that clears the flag is
 * being committed, the flag has this value, which also counts as true in case the writer dies. */
enum { BEING_CLEARED = 2 };

enum {
    ENVS_AHEAD = 16,     /* how far ahead a commit prefetches tags */
    LARGE_ROW = 1 << 11, /* rows of this size may be written past the processor's caches, */
    LARGER_THAN_CACHES = 1 << 26, /* if their column has at least this many bytes */
};

static bool has_other_writer(const Writers *writers, i64 env) {
    return writers->last[env] != *writers->own_id && writers->last[env] != ANYONE;
}

/* Returns whether another writer has written into an episode that this writer left open. */
static bool was_interrupted(const Write *write) {
    const Writers writers = write->store->writers;
    if (!has_episodes(&write->store->index) || write->mode & WHOLE_EPISODE) return false;
    for (i64 i = 0; i < write->env_count; i++) {
        i64 env = write->env_writes[i].env;
        if (has_other_writer(&writers, env) && writers.left_open[env]) return true;
    }
    return false;
}

/* Returns whether growing rings can take the write as they are, and sets `write->needed`. */
static bool has_room_for_rows(Write *write) {
    const Store *store = write->store;
    const Index *index = &store->index;
    i64 most_rows = 0;
    i64 last_stop = 0;
    for (i64 i = 0; i < write->env_count; i++) {
        i64 env = write->env_writes[i].env;
        i64 first = *cursor(index, NEXT, env);
        if (store->claims[env]) first = max64(first, store->reserved[env]);
        i64 stop = first + write->env_writes[i].length;
        most_rows = max64(most_rows, stop - *cursor(index, OLDEST, env));
        last_stop = max64(last_stop, stop);
    }
    bool is_full = most_rows > index->max_length;
    write->needed.rows = most_rows;
    write->needed.wraps = !is_full && last_stop > index->max_length && !store->capacity->may_wrap;
    return !is_full && !write->needed.wraps;
}

/* Sets each env's `first_position`, and the write's `may_be_new_writer`. Rows go after any that
 * other writers are still copying, and `follows_claim` then becomes true.
 *
 * Returns FULL if it would overwrite rows and may not, REFUSED if another writer has interrupted an
 * episode, and BUSY if it needs slots that somebody is still copying to or from.
 */
static Status assign_positions(Write *write, i64 pin, bool *follows_claim) {
    const Store *store = write->store;
    const Index index = store->index;
    const i64 *last_writers = store->writers.last;
    const i64 own_id = *store->writers.own_id;
    const bool has_claims = store->signals[LEASES_IN_USE];
    const bool may_overwrite = !(write->mode & NO_OVERWRITE);
    EnvWrite *const end = write->env_writes + write->env_count;
    bool may_be_new_writer = false;
    bool is_blocked = false;
    for (EnvWrite *env_write = write->env_writes; env_write < end; env_write++) {
        i64 env = env_write->env;
        i64 next = *cursor(&index, NEXT, env);
        env_write->first_position = next;
        if (has_claims && store->claims[env]) {
            *follows_claim = true;
            env_write->first_position = store->reserved[env];
            bool follows_gap = env_write->first_position == CLAIM_DROPPED;
            is_blocked |= follows_gap || stop_position(env_write) - next > index.max_length;
        }
        i64 lowest_kept = stop_position(env_write) - index.max_length;
        if (!may_overwrite && lowest_kept > *cursor(&index, OLDEST, env)) return FULL;
        is_blocked |= lowest_kept > pin;
        may_be_new_writer |= last_writers[env] != own_id;
    }
    write->may_be_new_writer = may_be_new_writer;
    if (may_be_new_writer && was_interrupted(write)) return REFUSED;
    return is_blocked ? BUSY : DONE;
}

/* Step 1: decides whether the write can be made now, and gives it its positions and addresses. It
 * takes a lease, in `claim`, if the copy is long, or if the commit has to wait for another
 * writer's. */
static Status claim_positions(Write *write, Claim *claim) {
    const Store *store = write->store;
    if (write->mode & NO_OVERWRITE && store->signals[QUEUE_CLOSED]) return ENDED;
    /* Python raises for an inherited copy, and marks a clean folder as dirty before any write. */
    if (store->signals[IS_INHERITED] || *store->is_clean) return REFUSED;
    InFlight others = reap_and_sum_leases(store);
    if (store->grows && !has_room_for_rows(write)) return TOO_SMALL;

    bool follows_claim = false;
    Status status = assign_positions(write, others.pin, &follows_claim);
    if (status == DONE && write->env_bytes) status = claim_addresses(write, others.pin);
    if (status != DONE) return status;

    if (is_limited(store, write->mode)) {
        i64 added = rows_added(&store->index) + others.rows;
        Verdict verdict = admit_write(&store->rate_limiter, added, write->env_count * write->steps);
        if (verdict == TOO_EARLY) return HELD_BACK;
        if (verdict == TOO_LARGE) return REFUSED;
    }
    if (follows_claim || is_long_copy(store, write->bytes))
        *claim = take_lease(store, write->rows, NO_PIN);
    return follows_claim && !claim->lease ? BUSY : DONE;
}

/* Step 2: moves each env's oldest position past the rows that the write will overwrite. With a
 * lease, it also records the claim where other writers see it. */
static void evict(const Write *write, Claim claim) {
    const Store *store = write->store;
    const Index index = store->index;
    const EnvWrite *const end = write->env_writes + write->env_count;
    lock_notify(store->lock);
    if (write->env_bytes) evict_for_bytes(write);
    for (const EnvWrite *env_write = write->env_writes; env_write < end; env_write++) {
        i64 env = env_write->env;
        i64 stop = stop_position(env_write);
        i64 *oldest = cursor(&index, OLDEST, env);
        set_cursor(oldest, clamp(stop - index.max_length, *oldest, *cursor(&index, NEXT, env)));
        if (claim.lease) {
            store->claims[env] |= claim.bit;
            store->reserved[env] = stop;
        }
    }
    if (write->env_bytes) reserve_bytes(write);
    atomic_thread_fence(memory_order_release); /* Whoever sees a new byte also sees the eviction. */
}

/* Copies some steps into the column of each FIXED leaf. */
static void copy_steps(const Write *write, const RowCopy *copies, int count) {
    const Store *store = write->store;
    i64 rows = store->index.envs * store->index.max_length;
    for (i64 leaf = 0; leaf < store->leaf_count; leaf++) {
        if (store->formats[leaf].storage != FIXED) continue;
        Column column = store->columns[leaf];
        /* A queue's rows are taken soon, and a folder's are read at once for their checksums. */
        bool is_read_soon = write->mode & NO_OVERWRITE || store->checksums.base ||
                            column.row_bytes * rows < LARGER_THAN_CACHES;
        if (column.row_bytes < LARGE_ROW || is_read_soon)
            copy_in(column, write->leaves[leaf], copies, count);
        else
            stream_in(column, write->leaves[leaf], copies, count);
    }
}

/* Writes the FIXED leaves of an env's final row: its observation, and zeros in the other fields. */
static void copy_final_row(const Store *store, const EnvWrite *env_write) {
    for (i64 leaf = 0; leaf < store->leaf_count; leaf++) {
        if (store->formats[leaf].storage != FIXED) continue;
        const Column *column = &store->columns[leaf];
        char *row = row_of(&store->index, column, env_write->env, stop_position(env_write) - 1);
        i64 observation_leaf = leaf - store->first_observation_leaf;
        if (is_in_range(observation_leaf, store->observation_leaf_count))
            memcpy(row, env_write->final_observation[observation_leaf], column->row_bytes);
        else
            memset(row, 0, column->row_bytes);
    }
}

/* Copies the FIXED leaves of all the rows that are kept, up to MOST_ROW_COPIES rows at a time. */
static void copy_fixed_leaves(const Write *write) {
    const Index index = write->store->index;
    const EnvWrite *env_writes = write->env_writes;
    const i64 env_count = write->env_count;
    const i64 steps = write->steps;
    RowCopy copies[MOST_ROW_COPIES];
    int count = 0;
    for (i64 i = 0; i < env_count; i++) {
        const EnvWrite env_write = env_writes[i];
        for (i64 row = first_kept_row(&env_write); row < min64(env_write.length, steps); row++) {
            if (count == MOST_ROW_COPIES) {
                copy_steps(write, copies, count);
                count = 0;
            }
            copies[count++] = (RowCopy){
                .env = env_write.env,
                .slot = slot_of(&index, env_write.first_position + row),
                .flat_index = i * steps + row,
            };
        }
        if (env_write.length > steps) copy_final_row(write->store, &env_write);
    }
    copy_steps(write, copies, count);
}

/* Gives the new rows their initial values in the rings that a selector keeps for itself. */
static void fill_selector_rings(const Write *write) {
    const Store *store = write->store;
    for (i64 ring = 0; ring < store->selector_ring_count; ring++) {
        const Column *column = &store->columns[store->leaf_count + ring];
        for (i64 i = 0; i < write->env_count; i++) {
            const EnvWrite *env_write = &write->env_writes[i];
            for (i64 row = first_kept_row(env_write); row < env_write->length; row++)
                memcpy(
                    row_of(&store->index, column, env_write->env, env_write->first_position + row),
                    store->initial_rows[ring], column->row_bytes);
        }
    }
}

/* Sets the checksums of the new rows. With episodes, the term for a row's position depends on its
 * tag, so `tag_rows` adds that term later. */
VECTORISED static void compute_checksums(const Write *write) {
    const Store *store = write->store;
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvWrite *env_write = &write->env_writes[i];
        for (i64 row = first_kept_row(env_write); row < env_write->length; row++) {
            i64 position = env_write->first_position + row;
            i64 slot = slot_of(&store->index, position);
            u64 sum = has_episodes(&store->index) ? 0 : position_term(position, 0, 0);
            for (i64 leaf = 0; leaf < store->leaf_count; leaf++) {
                const Column *column = &store->columns[leaf];
                sum += leaf_term(store->salts[leaf], at_slot(column, env_write->env, slot),
                                 column->row_bytes);
            }
            *(u64 *)at_slot(&store->checksums, env_write->env, slot) = sum;
        }
    }
}

/* Step 3: fills the claimed slots. It needs no GIL, and with a lease it needs no lock. */
static void copy_rows(const Write *write) {
    copy_fixed_leaves(write);
    if (write->env_bytes) copy_byte_rows(write);
    fill_selector_rings(write);
    if (write->store->checksums.base) compute_checksums(write);
}

/* Gives the new rows the write's priorities, or else the largest so far. A final row gets the same
 * priority as the step before it. */
static void set_priorities(const Write write) {
    const Index index = write.store->index;
    const Column column = write.store->priorities;
    double *largest = write.store->largest_priority;
    if (write.priorities && write.largest_priority > *largest) *largest = write.largest_priority;
    for (i64 i = 0; i < write.env_count; i++) {
        const EnvWrite *env_write = &write.env_writes[i];
        for (i64 row = 0; row < env_write->length; row++) {
            i64 step = i * write.steps + min64(row, write.steps - 1);
            double *priority =
                (double *)row_of(&index, &column, env_write->env, env_write->first_position + row);
            *priority = write.priorities ? write.priorities[step] : *largest;
        }
    }
}

/* Writes the tags and episode starts for one env's new rows, and advances `cursors` past them. */
INLINE void tag_rows(const Write *write, const Index *index, i64 env_index,
                     EpisodeCursors *cursors) {
    const EnvWrite env_write = write->env_writes[env_index];
    const Column *checksums = &write->store->checksums;
    bool was_empty = *cursor(index, OLDEST, env_write.env) == env_write.first_position;
    bool is_whole_episode = write->mode & WHOLE_EPISODE;
    bool may_get_final_row = false;
    if (is_whole_episode) may_get_final_row = begin_whole_episode(index, cursors);
    for (i64 row = 0; row < env_write.length; row++) {
        i64 position = env_write.first_position + row;
        i64 step = env_index * write->steps + row;
        bool is_step = row < write->steps;
        bool terminated = is_step && write->terminated[step];
        bool truncated = is_step && write->truncated[step];
        int tag =
            tag_row(index, env_write.env, position, terminated, truncated, was_empty, cursors);
        if (checksums->base && row >= first_kept_row(&env_write))
            *(u64 *)row_of(index, checksums, env_write.env, position) +=
                position_term(position, tag, cursors->opened_at);
    }
    if (is_whole_episode) end_whole_episode(cursors, may_get_final_row);
}

/* Makes this writer the env's last writer. If another writer left an episode open there, the next
 * row will begin a new one. Each store here is safe by itself, so a death between them needs no
 * journal. */
static void take_over_env(const Store *store, i64 env) {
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

/* The cursors that a commit is going to set. The two arrays are the store's, but their entries
 * count only once `publish` has stored their length there too. */
typedef struct {
    i64 *indices; /* into the flat array of cursors */
    i64 *values;
    i64 length;
} Journal;

INLINE void stage_cursor(Journal *journal, const Index *index, int which, i64 env, i64 value) {
    journal->indices[journal->length] = which * index->envs + env;
    journal->values[journal->length] = value;
    journal->length++;
}

/* Tags one env's new rows, and stages the episode cursors that they change. Returns whether it has
 * touched the env's `may_get_final_row`. */
INLINE bool stage_episodes(const Write *write, const Index *index, i64 env_index,
                           Journal *journal) {
    i64 env = write->env_writes[env_index].env;
    const EpisodeCursors old = read_episode_cursors(index, env);
    EpisodeCursors new = old;
    tag_rows(write, index, env_index, &new);
    bool is_touched = old.may_get_final_row | new.may_get_final_row;
    if (__builtin_expect(is_touched, false))
        index->may_get_final_row[env] = new.may_get_final_row ? true : BEING_CLEARED;
    if (new.episode != old.episode) {
        stage_cursor(journal, index, EPISODE, env, new.episode);
        stage_cursor(journal, index, OPENED_AT, env, new.opened_at);
    }
    if (new.phase != old.phase) {
        stage_cursor(journal, index, PHASE, env, new.phase);
        write->store->writers.left_open[env] = new.phase != CLOSED;
    }
    return is_touched;
}

/* Sets the staged cursors. The write counts as made once the journal's length is stored: if the
 * writer dies after that, the lock's next holder sees `is_mid_change`, and sets the rest. */
INLINE void publish(const Store *store, const Index *index, Journal journal) {
    atomic_store_explicit(&store->lock->is_mid_change, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    *store->journal_length = journal.length;
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 i = 0; i < journal.length; i++)
        set_cursor(index->cursors + journal.indices[i], journal.values[i]);
    atomic_signal_fence(memory_order_seq_cst);
    *store->journal_length = 0;
    atomic_store_explicit(&store->lock->is_mid_change, false, memory_order_release);
}

/* Clears each `may_get_final_row` that is BEING_CLEARED. This comes after the cursors are
 * published, so the worst that a death can do is to have one more row treated as a final row. */
INLINE void finish_clearing(const Write *write, const Index *index) {
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvWrite *env_write = &write->env_writes[i];
        if (env_write->length && index->may_get_final_row[env_write->env] == BEING_CLEARED)
            index->may_get_final_row[env_write->env] = false;
    }
}

/* Step 4: makes the copied rows visible. */
static void commit(const Write write) {
    const Store *store = write.store;
    const Index index = store->index;
    Journal journal = {.indices = store->journal_indices, .values = store->journal_values};
    if (store->priorities.base) set_priorities(write);
    if (write.env_bytes) commit_bytes(&write);
    if (write.may_be_new_writer && has_episodes(&index)) {
        for (i64 i = 0; i < write.env_count; i++)
            if (write.env_writes[i].length) take_over_env(store, write.env_writes[i].env);
    }

    bool may_need_clearing = false;
    for (i64 i = 0; i < write.env_count; i++) {
        const EnvWrite env_write = write.env_writes[i];
        i64 first_kept = first_kept_row(&env_write);
        stage_cursor(&journal, &index, NEXT, env_write.env, stop_position(&env_write));
        if (first_kept)
            stage_cursor(&journal, &index, OLDEST, env_write.env,
                         env_write.first_position + first_kept);
        if (!has_episodes(&index) || !env_write.length) continue;
        const EnvWrite *later = &write.env_writes[min64(i + ENVS_AHEAD, write.env_count - 1)];
        __builtin_prefetch(tag_entry(&index, later->env, later->first_position));
        if (stage_episodes(&write, &index, i, &journal)) may_need_clearing = true;
    }
    publish(store, &index, journal);
    if (may_need_clearing) finish_clearing(&write, &index);
}

/* Returns DONE if all the claims before this write's have been committed, and BUSY if some are
 * still going on. Returns REFUSED if one has been dropped, which leaves a gap before the write. */
static Status check_turn(const Write *write) {
    const Store *store = write->store;
    Status status = DONE;
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvWrite *env_write = &write->env_writes[i];
        if (*cursor(&store->index, NEXT, env_write->env) == env_write->first_position) continue;
        if (store->reserved[env_write->env] == CLAIM_DROPPED) return REFUSED;
        status = BUSY;
    }
    return status;
}

/* Returns whether a wait has lasted for LOCK_WAIT_SECONDS. `began` must be 0 at first. The first
 * call sets it, so that a write which never waits never reads the clock. */
static bool has_waited_enough(double *began) {
    if (!*began) *began = now();
    return now() - *began > LOCK_WAIT_SECONDS;
}

/* After a copy outside the lock, takes the lock again and waits for the write's turn to commit.
 * Returns true with the lock held, and with `turn` as `check_turn` last gave it. Returns false,
 * with neither the lock nor the lease, if `relock_after_copy` fails. */
static bool wait_for_turn(const Write *write, Claim claim, Status *turn) {
    const Store *store = write->store;
    double began = 0;
    while (relock_after_copy(store, claim)) {
        if (check_turn(write) == BUSY) reap_and_sum_leases(store); /* Those ahead may be dead. */
        *turn = check_turn(write);
        if (*turn != BUSY || has_waited_enough(&began)) return true;
        uint32_t version = store->lock->version;
        lock_release(store->lock);
        lock_wait(store->lock, version);
    }
    return false;
}

/* Step 4 for a write that holds a lease. It takes the lock, and releases both. If the write cannot
 * be committed, its claim is dropped, and it is BUSY, so that it begins again. */
static Status commit_in_turn(Write *write, Claim claim) {
    const Store *store = write->store;
    Status turn;
    if (!wait_for_turn(write, claim, &turn)) return BUSY;
    write->may_be_new_writer = true; /* Another writer may have come while the lock was released. */
    Status status = turn == DONE && !was_interrupted(write) ? DONE : BUSY;
    if (write->mode & NO_OVERWRITE && store->signals[QUEUE_CLOSED]) status = ENDED;
    if (status == DONE) {
        lock_notify(store->lock);
        commit(*write);
        for (i64 i = 0; i < write->env_count; i++)
            store->claims[write->env_writes[i].env] &= ~claim.bit;
    } else {
        drop_claim(store, claim.bit);
    }
    return_lease(store, claim);
    lock_release(store->lock);
    return status;
}

/* Tries the write once. The caller has taken the lock, and this function releases it. */
static Status attempt_write(Write *write) {
    const Store *store = write->store;
    Claim claim = {0};
    Status status = claim_positions(write, &claim);
    if (status != DONE) {
        lock_release(store->lock);
        return status;
    }
    evict(write, claim);

    PyThreadState *thread = NULL;
    if (claim.lease) {
        lock_release(store->lock);
        thread = release_gil_for(write->bytes);
    }
    copy_rows(write);
    if (claim.lease) {
        claim.lease->is_copying = false; /* A load waits for this, and need not wait for the GIL. */
        regain_gil(thread);
        return commit_in_turn(write, claim);
    }
    commit(*write);
    lock_release(store->lock);
    return DONE;
}

/* Tries the write again and again while it is BUSY, for up to LOCK_WAIT_SECONDS. If this thread
 * held the lock before the call, nobody else can make progress, so it tries only once. */
static Status retry_while_busy(Write *write) {
    const Store *store = write->store;
    double began = 0;
    while (lock_store(store)) {
        uint32_t version = store->lock->version;
        bool is_nested = lock_is_nested(store->lock);
        Status status = attempt_write(write);
        if (status != BUSY || is_nested || has_waited_enough(&began)) return status;
        lock_wait(store->lock, version);
    }
    return BUSY;
}

/* Asks Python to grow the rings. Returns BUSY, so that the write is tried on the new binding. */
static Status make_room(Binding *binding, SpaceNeeded needed) {
    PyObject *result = PyObject_CallMethod(binding->engine, "make_room", "LLi", needed.rows,
                                           needed.bytes, needed.wraps);
    Py_XDECREF(result);
    return result ? BUSY : RAISED;
}

/* Adds the rows of one write as a single commit. `Engine.append` describes the arguments. */
int call_append(Binding *binding, Scratch *scratch, PyObject *record, PyObject *env_ids,
                PyObject *mode, PyObject *final, PyObject *priorities, PyObject *extents) {
    const Store *store = &binding->store;
    Write write = {.store = store, .mode = PyLong_AsLong(mode)};
    if (!parse_write(binding, scratch, record, env_ids, final, priorities, extents, &write))
        return PyErr_Occurred() ? RAISED : REFUSED;
    write.bytes = write.rows * store->row_bytes;
    if (store->bytes.leaf_count) {
        Status status = encode_write(binding, scratch, &write);
        if (status != DONE) return status;
        if (!measure_write(binding, scratch, &write)) return RAISED;
    }

    Status status = retry_while_busy(&write);
    if (status == OUTDATED) return BUSY;
    if (status == TOO_SMALL) return make_room(binding, write.needed);
    if (status == DONE && extents != Py_None) {
        i64 *first_positions = (i64 *)array_data(extents) + FIRSTS * write.env_count;
        for (i64 i = 0; i < write.env_count; i++)
            first_positions[i] = write.env_writes[i].first_position;
    }
    return status;
}

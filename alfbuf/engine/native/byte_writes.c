/* The parts of append.c's protocol that concern the ring of bytes. `env_index` is always an index
 * into the write's `env_writes` and `env_bytes`. */
#include "write.h"

typedef struct {
    i64 whole; /* the bytes of all the row's values */
    i64 own;   /* those that it does not share with the row before it */
} RowSize;

static RowSize size_of_row(const Write *write, i64 env_index, i64 row) {
    const Store *store = write->store;
    RowSize size = {0};
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        const ByteValue *values = values_of_row(write, leaf, env_index, row);
        if (!values) continue;
        for (i64 i = 0; i < values_in_row(store, leaf); i++) {
            size.whole += values[i].size;
            if (!values[i].is_repeat) size.own += values[i].size;
        }
    }
    return size;
}

/* Sets the sizes in one EnvBytes. If the rows have more than `most_bytes`, it lowers
 * `most_rows_kept`, so that only the newest are copied. Returns the size of the largest row. */
static i64 measure_env(Write *write, i64 env_index, i64 most_bytes) {
    EnvWrite *env_write = &write->env_writes[env_index];
    EnvBytes sizes = {0};
    i64 largest_row = 0;
    i64 newer_bytes = 0;
    /* This goes from the newest row back. The oldest row that is kept can share nothing. */
    for (i64 newer_rows = 0; newer_rows < env_write->length; newer_rows++) {
        RowSize row = size_of_row(write, env_index, env_write->length - 1 - newer_rows);
        sizes.size_alone = row.whole + newer_bytes;
        newer_bytes += row.own;
        if (newer_rows < most_rows_per_env(write->store))
            sizes.size_within_length = sizes.size_alone;
        if (sizes.size_alone > most_bytes)
            env_write->most_rows_kept = min64(env_write->most_rows_kept, newer_rows);
        largest_row = max64(largest_row, row.whole);
    }
    write->env_bytes[env_index] = sizes;
    return largest_row;
}

/* Works out how many bytes each env gets, before the lock is taken. Returns false, with an
 * exception set, if the write could never fit. */
bool measure_write(Binding *binding, Scratch *scratch, Write *write) {
    const Store *store = write->store;
    bool must_keep_all_rows = write->mode & (NO_OVERWRITE | WHOLE_EPISODE);
    i64 most_bytes = store->bytes.grows ? LLONG_MAX : store->bytes.room;
    write->env_bytes = scratch_alloc(scratch, write->env_count, sizeof(EnvBytes));
    write->reference_crcs = scratch_alloc(scratch, store->bytes.leaf_count, sizeof(uint32_t));
    if (!write->env_bytes || !write->reference_crcs) return false;

    i64 needed = 0;
    for (i64 i = 0; i < write->env_count; i++) {
        mark_repeats(write, i);
        i64 largest_row = measure_env(write, i, most_bytes);
        i64 all_rows = write->env_bytes[i].size_alone;
        needed = max64(needed, must_keep_all_rows ? all_rows : largest_row);
        write->bytes += all_rows;
    }
    if (needed <= most_bytes) return true;
    Py_XDECREF(
        PyObject_CallMethod(binding->engine, "refuse_size", "Li", needed, must_keep_all_rows));
    return false;
}

/* Returns where a row's start is stored. No value of that row, or of a later one, has a lower
 * address. */
static i64 *row_start(const Store *store, i64 env, i64 position) {
    return (i64 *)row_of(&store->index, &store->bytes.starts, env, position);
}

/* Returns the address after an env's new bytes. */
static i64 end_address(const EnvBytes *env_bytes) {
    return env_bytes->address + env_bytes->size;
}

/* Returns the address after an env's committed bytes. Once nobody needs any of those bytes,
 * addresses begin again at 0. */
static i64 committed_end(const Store *store, i64 env, i64 pin) {
    i64 next = *cursor(&store->index, NEXT, env);
    bool is_empty = min64(*cursor(&store->index, OLDEST, env), pin) >= next;
    return is_empty && !store->claims[env] ? 0 : store->bytes.ends[env];
}

/* Tells readers that a writer has found no room in an env, as store/stalls.py does in Python. */
static void note_stall(const Store *store, i64 env) {
    i64 stamp = *cursor(&store->index, OLDEST, env) + *cursor(&store->index, NEXT, env) + 1;
    if (store->bytes.stalls[env] == stamp) return;
    lock_notify(store->lock);
    store->bytes.stalls[env] = stamp;
}

/* Returns the room that an env needs in order to keep its newest `max_length` rows after the write.
 * `committed` is its `committed_end`. */
static i64 bytes_to_keep(const Store *store, const EnvWrite *env_write, const EnvBytes *env_bytes,
                         i64 committed) {
    i64 env = env_write->env;
    i64 first = max64(*cursor(&store->index, OLDEST, env),
                      stop_position(env_write) - store->index.max_length);
    if (first >= env_write->first_position) return env_bytes->size_within_length;
    bool is_committed = first < *cursor(&store->index, NEXT, env);
    i64 lowest = is_committed ? *row_start(store, env, first) : committed;
    return end_address(env_bytes) - lowest;
}

/* Lets an env's first new row share packets with its newest stored row, and returns the bytes that
 * this saves. They are shared only if the stored row outlives the write, because then none of its
 * bytes is reused during the copy. */
static i64 share_with_newest(const Write *write, i64 env_index) {
    const Store *store = write->store;
    const EnvWrite *env_write = &write->env_writes[env_index];
    const EnvBytes *env_bytes = &write->env_bytes[env_index];
    i64 newest = env_write->first_position - 1;
    bool keeps_its_slot = *cursor(&store->index, OLDEST, env_write->env) <= newest &&
                          env_write->length < store->index.max_length && !first_kept_row(env_write);
    i64 saved = mark_stored_repeats(write, env_index, keeps_its_slot);
    if (!saved || store->bytes.grows) return saved;
    i64 lowest_kept = env_bytes->address + env_bytes->size_alone - saved - store->bytes.room;
    bool keeps_its_bytes = lowest_kept <= *row_start(store, env_write->env, newest);
    return keeps_its_bytes ? saved : mark_stored_repeats(write, env_index, false);
}

/* Gives each env's bytes their addresses, once its rows have their positions. `pin` is as in
 * InFlight. Returns DONE, or else why the write cannot be made now. The caller holds the lock. */
Status claim_addresses(Write *write, i64 pin) {
    const Store *store = write->store;
    const ByteRing *bytes = &store->bytes;
    if (write->loads != ANY_LOADS && write->loads != store->signals[LOADS]) return OUTDATED;
    bool shares_packets = has_video(store);
    bool is_full = false;
    bool is_blocked = false;
    write->needed.bytes = 0;
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvWrite *env_write = &write->env_writes[i];
        EnvBytes *env_bytes = &write->env_bytes[i];
        i64 env = env_write->env;
        i64 committed = committed_end(store, env, pin);
        if (committed == STALE) return TOO_SMALL;
        bool follows_claim = store->claims[env];
        /* Video rows in flight may share bytes of any age, so their env takes one write at a time.
         */
        if (follows_claim && shares_packets) return BUSY;
        env_bytes->address = follows_claim ? bytes->reserved[env] : committed;
        env_bytes->size =
            env_bytes->size_alone - (shares_packets ? share_with_newest(write, i) : 0);

        /* Bytes that somebody is still copying, in or out, cannot be reused. */
        i64 lowest_kept = end_address(env_bytes) - bytes->room;
        if (follows_claim && lowest_kept > committed) is_blocked = true;
        if (pin != NO_PIN && lowest_kept > *row_start(store, env, pin)) is_blocked = true;

        i64 needed = bytes_to_keep(store, env_write, env_bytes, committed);
        write->needed.bytes = max64(write->needed.bytes, needed);
        bool lacks_room = write->mode & NO_OVERWRITE && !bytes->grows && needed > bytes->room;
        if (lacks_room && follows_claim) {
            /* A stall tells readers that no more rows will come, but here some are on their way. */
            is_blocked = true;
        } else if (lacks_room) {
            note_stall(store, env);
            is_full = true;
        }
    }
    if (bytes->grows && write->needed.bytes > bytes->room) return TOO_SMALL;
    if (is_full) return FULL;
    return is_blocked ? BUSY : DONE;
}

/* Evicts the rows whose bytes the write will reuse. Call it under the lock, before the claim's bit
 * is set. */
void evict_for_bytes(const Write *write) {
    const Store *store = write->store;
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvBytes *env_bytes = &write->env_bytes[i];
        i64 env = write->env_writes[i].env;
        i64 lowest_kept = end_address(env_bytes) - store->bytes.room;
        i64 next = *cursor(&store->index, NEXT, env);
        i64 *oldest = cursor(&store->index, OLDEST, env);
        i64 first = *oldest;
        while (first < next && *row_start(store, env, first) < lowest_kept)
            first++;
        set_cursor(oldest, first);
        /* This changes the end only where `committed_end` has gone back to 0. */
        if (!store->claims[env]) store->bytes.ends[env] = env_bytes->address;
    }
}

/* Tells later writers where their addresses begin. Call it under the lock, after the claim's bit is
 * set, so that a death leaves no gap among the addresses. */
void reserve_bytes(const Write *write) {
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 i = 0; i < write->env_count; i++)
        write->store->bytes.reserved[write->env_writes[i].env] = end_address(&write->env_bytes[i]);
}

/* Moves each env's end past its new bytes. Call it under the lock, before the rows are published. A
 * death between the two leaves only some unused addresses. */
void commit_bytes(const Write *write) {
    for (i64 i = 0; i < write->env_count; i++)
        write->store->bytes.ends[write->env_writes[i].env] = end_address(&write->env_bytes[i]);
}

/* Stores a value at an address, and returns its handle. The handle's CRC goes on from `crc`. It is
 * worked out from the stored bytes, because the caller's own could change meanwhile. */
static Handle put_value(const Store *store, i64 env, i64 address, const ByteValue *value,
                        uint32_t crc) {
    enum { CACHED_BYTES = 1 << 16 }; /* This many are still in the cache when the CRC reads them. */
    i64 done = 0;
    while (done < value->size) {
        ByteRange range =
            locate_bytes(store, env, address + done, min64(value->size - done, CACHED_BYTES));
        memcpy(range.start, value->data + done, range.size);
        crc = extend_crc(crc, range.start, range.size);
        done += range.size;
    }
    return make_handle(address, value, crc);
}

/* Returns the CRC of a field's reference, including the byte that says whether it is set. The CRC
 * of a relative value goes on from this one, so it also detects a damaged reference. */
static uint32_t crc_of_reference(const Store *store, i64 leaf) {
    const char *reference = store->bytes.references[leaf];
    return reference ? extend_crc(0, reference, format_bytes(&store->formats[leaf]) + 1) : 0;
}

/* Stores one row's values from `address` on, and sets its handles and its start. Returns the
 * address after them. If `may_repeat`, a repeated packet only gets the handle that the row before
 * has. */
static i64 put_row(const Write *write, i64 env_index, i64 row, i64 address, bool may_repeat) {
    static const ByteValue empty = {0};
    const Store *store = write->store;
    i64 env = write->env_writes[env_index].env;
    i64 position = write->env_writes[env_index].first_position + row;
    i64 start = address;
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        const ByteValue *values = values_of_row(write, leaf, env_index, row);
        for (i64 i = 0; i < values_in_row(store, leaf); i++) {
            const ByteValue *value = values ? &values[i] : &empty;
            Handle handle;
            if (value->is_repeat && may_repeat) {
                handle = handle_at(store, leaf, env, position - 1, i);
                start = min64(start, handle.address);
            } else {
                uint32_t crc = value->is_relative ? write->reference_crcs[field] : 0;
                handle = put_value(store, env, address, value, crc);
                address += value->size;
            }
            memcpy(handle_entry(store, leaf, env, position, i), &handle, sizeof handle);
        }
    }
    *row_start(store, env, position) = start;
    return address;
}

/* Returns the address of an env's first row that is kept. If earlier rows are skipped, the rest
 * take the last of the claimed addresses. */
static i64 first_kept_address(const Write *write, i64 env_index) {
    const EnvWrite *env_write = &write->env_writes[env_index];
    const EnvBytes *env_bytes = &write->env_bytes[env_index];
    i64 first_kept = first_kept_row(env_write);
    if (!first_kept) return env_bytes->address;
    i64 address = end_address(env_bytes);
    for (i64 row = first_kept; row < env_write->length; row++) {
        RowSize size = size_of_row(write, env_index, row);
        address -= row == first_kept ? size.whole : size.own;
    }
    return address;
}

/* Stores the byte fields of all the rows that are kept. It needs no GIL. */
void copy_byte_rows(const Write *write) {
    const ByteRing *bytes = &write->store->bytes;
    for (i64 field = 0; field < bytes->leaf_count; field++)
        write->reference_crcs[field] = crc_of_reference(write->store, bytes->leaves[field]);
    for (i64 i = 0; i < write->env_count; i++) {
        const EnvWrite *env_write = &write->env_writes[i];
        i64 address = first_kept_address(write, i);
        for (i64 row = first_kept_row(env_write); row < env_write->length; row++) {
            bool follows_skipped_row = row > 0 && row == first_kept_row(env_write);
            address = put_row(write, i, row, address, !follows_skipped_row);
        }
    }
}

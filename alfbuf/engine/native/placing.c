/* The steps of append.c's protocol that concern the ring of bytes. */
#include "write.h"

/* The bytes of a row: all of them, and those that it does not share with the row before it. */
typedef struct {
    i64 whole, own;
} RowSize;

static RowSize size_of_row(const Write *write, i64 part, i64 row) {
    const Store *store = write->store;
    RowSize size = {0};
    for (i64 at = 0; at < store->bytes.leaf_count; at++) {
        i64 leaf = store->bytes.leaves[at];
        const ByteValue *values = value_of(write, leaf, part, row);
        for (i64 slot = 0; values && slot < values_in_row(store, leaf); slot++) {
            size.whole += values[slot].size;
            if (!values[slot].is_repeat) size.own += values[slot].size;
        }
    }
    return size;
}

/* Sums up each part's bytes. Of more than the room holds, the newest rows are kept. False, with an
 * exception set, if the write could never fit. */
bool measure_write(Engine *self, Scratch *scratch, Write *write) {
    const Store *store = write->store;
    bool keeps_all = write->mode & (NO_OVERWRITE | WHOLE_EPISODE);
    i64 needed = 0;
    i64 most_bytes = store->bytes.grows ? LLONG_MAX : store->bytes.room;
    write->byte_parts = scratch_take(scratch, write->count, sizeof(BytePart));
    write->reference_crcs = scratch_take(scratch, store->bytes.leaf_count, sizeof(uint32_t));
    if (!write->byte_parts || !write->reference_crcs) return false;
    for (i64 at = 0; at < write->count; at++) {
        Part *part = &write->parts[at];
        BytePart sum = {0};
        mark_repeats(write, at);
        for (i64 newer_rows = 0, newer_bytes = 0; newer_rows < part->length; newer_rows++) {
            RowSize row = size_of_row(write, at, part->length - 1 - newer_rows);
            sum.size_alone = row.whole + newer_bytes;
            newer_bytes += row.own;
            if (newer_rows < longest_ring(store)) sum.size_within_length = sum.size_alone;
            if (sum.size_alone > most_bytes) part->most_kept = least(part->most_kept, newer_rows);
            needed = most(needed, keeps_all ? sum.size_alone : row.whole);
        }
        write->byte_parts[at] = sum;
        write->bytes += sum.size_alone;
    }
    if (needed <= most_bytes) return true;
    Py_XDECREF(PyObject_CallMethod(self->driver, "refuse_size", "Li", needed, keeps_all));
    return false;
}

static i64 *row_start(const Store *store, i64 env, i64 position) {
    return (i64 *)row_of(&store->index, &store->bytes.starts, env, position);
}

/* The address after an env's committed bytes. It is 0 again once nobody needs any of them. */
static i64 committed_end(const Store *store, i64 env, i64 pin) {
    i64 next = *cursor(&store->index, NEXT, env);
    bool is_empty = least(*cursor(&store->index, OLDEST, env), pin) >= next;
    return is_empty && !store->claims[env] ? 0 : store->bytes.ends[env];
}

/* As `note` in store/stalls.py. */
static void note_stall(const Store *store, i64 env) {
    i64 stamp = *cursor(&store->index, OLDEST, env) + *cursor(&store->index, NEXT, env) + 1;
    if (store->bytes.stalls[env] == stamp) return;
    lock_notify(store->lock);
    store->bytes.stalls[env] = stamp;
}

/* The bytes of the rows that `max_length` would keep of a part's env after the write. */
static i64 bytes_to_keep(const Store *store, const Part *part, const BytePart *own, i64 committed) {
    i64 stop = part->base + part->length;
    i64 first = most(*cursor(&store->index, OLDEST, part->env), stop - store->index.max_length);
    if (first >= part->base) return own->size_within_length;
    bool is_committed = first < *cursor(&store->index, NEXT, part->env);
    i64 lowest = is_committed ? *row_start(store, part->env, first) : committed;
    return own->address + own->size - lowest;
}

/* The bytes that a part saves by sharing packets with its env's newest row. It does so only if that
 * row outlives the write, since then nothing that they share is reused meanwhile. */
static i64 share_with_newest(const Write *write, i64 at) {
    const Store *store = write->store;
    const Part *part = &write->parts[at];
    const BytePart *own = &write->byte_parts[at];
    bool keeps_its_slot = *cursor(&store->index, OLDEST, part->env) < part->base &&
                          part->length < store->index.max_length && !first_kept(part);
    i64 saved = mark_stored_repeats(write, at, keeps_its_slot);
    if (!saved || store->bytes.grows) return saved;
    i64 lowest_kept = own->address + own->size_alone - saved - store->bytes.room;
    bool keeps_its_bytes = lowest_kept <= *row_start(store, part->env, part->base - 1);
    return keeps_its_bytes ? saved : mark_stored_repeats(write, at, false);
}

/* Under the lock, once the parts have positions: gives them addresses. */
Status claim_addresses(Write *write, i64 pin) {
    const Store *store = write->store;
    const ByteRing *bytes = &store->bytes;
    bool is_full = false, is_blocked = false;
    bool shares_packets = has_video(store);
    if (write->loads != ANY_LOADS && write->loads != store->signals[LOADS]) return OUTDATED;
    write->demand.bytes = 0;
    for (i64 at = 0; at < write->count; at++) {
        const Part *part = &write->parts[at];
        BytePart *own = &write->byte_parts[at];
        i64 env = part->env, committed = committed_end(store, env, pin);
        if (committed == STALE) return TOO_SMALL;
        bool is_behind = store->claims[env];
        /* The rows in flight may need bytes of any age, so their env takes one write at a time. */
        if (is_behind && shares_packets) return BUSY;
        own->address = is_behind ? bytes->reserved[env] : committed;
        own->size = own->size_alone - (shares_packets ? share_with_newest(write, at) : 0);
        i64 lowest_kept = own->address + own->size - bytes->room;
        /* Bytes that someone is still copying, in or out, cannot be taken from them. */
        is_blocked |= is_behind && lowest_kept > committed;
        is_blocked |= pin != NO_PIN && lowest_kept > *row_start(store, env, pin);
        i64 needed = bytes_to_keep(store, part, own, committed);
        write->demand.bytes = most(write->demand.bytes, needed);
        if (bytes->grows || !(write->mode & NO_OVERWRITE) || needed <= bytes->room) continue;
        /* A stall tells readers that no more rows will come, so none may be on their way. */
        if (!is_behind) note_stall(store, env);
        is_full |= !is_behind;
        is_blocked = true;
    }
    if (bytes->grows && write->demand.bytes > bytes->room) return TOO_SMALL;
    return is_full ? FULL : is_blocked ? BUSY : DONE;
}

/* Under the lock, before the claim's bit is set: retires the rows whose bytes will be reused. */
void retire_bytes(const Write *write) {
    const Store *store = write->store;
    for (i64 at = 0; at < write->count; at++) {
        const BytePart *own = &write->byte_parts[at];
        i64 env = write->parts[at].env, end = own->address + own->size;
        i64 *oldest = cursor(&store->index, OLDEST, env), next = *cursor(&store->index, NEXT, env);
        i64 first = *oldest;
        while (first < next && *row_start(store, env, first) < end - store->bytes.room)
            first++;
        set_cursor(oldest, first);
        if (!store->claims[env]) store->bytes.ends[env] = own->address;
    }
}

/* Under the lock, after the claim's bit is set, so that a death leaves no gap among addresses. */
void reserve_bytes(const Write *write) {
    atomic_signal_fence(memory_order_seq_cst);
    for (i64 at = 0; at < write->count; at++) {
        const BytePart *own = &write->byte_parts[at];
        write->store->bytes.reserved[write->parts[at].env] = own->address + own->size;
    }
}

/* Under the lock, before the rows are published. A death in between leaves only a gap. */
void commit_bytes(const Write *write) {
    for (i64 at = 0; at < write->count; at++) {
        const BytePart *own = &write->byte_parts[at];
        write->store->bytes.ends[write->parts[at].env] = own->address + own->size;
    }
}

/* The CRC is that of the stored bytes, which the caller cannot change meanwhile. */
static Handle put_value(const Store *store, i64 env, i64 address, const ByteValue *value,
                        uint32_t crc) {
    enum { CACHED_BYTES = 1 << 16 };
    for (i64 done = 0; done < value->size;) {
        i64 most_bytes = least(value->size - done, CACHED_BYTES);
        Location location = locate_bytes(store, env, address + done, most_bytes);
        memcpy(location.start, value->data + done, location.size);
        crc = extend_crc(crc, location.start, location.size);
        done += location.size;
    }
    return handle_for(address, value, crc);
}

/* A relative value's CRC goes on from that of the reference, with its last byte. */
static uint32_t crc_of_reference(const Store *store, i64 leaf) {
    const char *reference = store->bytes.references[leaf];
    return reference ? extend_crc(0, reference, plain_size(&store->formats[leaf]) + 1) : 0;
}

/* Writes a row's bytes from `address` on, its handles and its start. Gives the address after it. */
static i64 put_row(const Write *write, i64 at, i64 row, i64 address, bool may_repeat) {
    static const ByteValue empty = {0};
    const Store *store = write->store;
    i64 env = write->parts[at].env;
    i64 position = write->parts[at].base + row;
    i64 start = address;
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        const ByteValue *values = value_of(write, leaf, at, row);
        for (i64 slot = 0; slot < values_in_row(store, leaf); slot++) {
            const ByteValue *value = values ? &values[slot] : &empty;
            Handle handle;
            if (value->is_repeat && may_repeat) {
                handle = handle_at(store, leaf, env, position - 1, slot);
                start = least(start, handle.address);
            } else {
                uint32_t crc = value->is_relative ? write->reference_crcs[field] : 0;
                handle = put_value(store, env, address, value, crc);
                address += value->size;
            }
            memcpy(place_of_handle(store, leaf, env, position, slot), &handle, sizeof handle);
        }
    }
    *row_start(store, env, position) = start;
    return address;
}

/* The rows that a part keeps take the last of its addresses. */
static i64 first_kept_address(const Write *write, i64 at) {
    const Part *part = &write->parts[at];
    const BytePart *own = &write->byte_parts[at];
    if (!first_kept(part)) return own->address;
    i64 address = own->address + own->size;
    for (i64 row = first_kept(part); row < part->length; row++) {
        RowSize size = size_of_row(write, at, row);
        address -= row == first_kept(part) ? size.whole : size.own;
    }
    return address;
}

/* Writes the bytes of the rows that are kept, and their handles. */
void copy_byte_rows(const Write *write) {
    const ByteRing *bytes = &write->store->bytes;
    for (i64 field = 0; field < bytes->leaf_count; field++)
        write->reference_crcs[field] = crc_of_reference(write->store, bytes->leaves[field]);
    for (i64 at = 0; at < write->count; at++) {
        const Part *part = &write->parts[at];
        i64 address = first_kept_address(write, at);
        for (i64 row = first_kept(part); row < part->length; row++) {
            bool has_row_before = row == 0 || row > first_kept(part);
            address = put_row(write, at, row, address, has_row_before);
        }
    }
}

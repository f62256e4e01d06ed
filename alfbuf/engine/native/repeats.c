/* The rows of one block of video share its packets. video/frames.py says what a row holds.
 *
 * A write brings every packet that each of its frames needs. A packet is a *repeat* if the row
 * before has the same bytes, and then only its handle is stored. So a frame never depends on a
 * writer's guess of what the buffer holds.
 */
#include "write.h"

/* A row's first value is its header, whose first byte is its distance to the key frame. */
enum { HEADER };

static bool is_video(const Store *store, i64 leaf) {
    return store->formats[leaf].packing == VIDEO;
}

bool has_video(const Store *store) {
    for (i64 at = 0; at < store->bytes.leaf_count; at++)
        if (is_video(store, store->bytes.leaves[at])) return true;
    return false;
}

/* Only rows that follow one another in a block share packets. So the rows that name a packet lie
 * within one block's length, and none keeps older bytes in use. */
static bool follows(const ByteValue *row, const char *earlier_header) {
    return row[HEADER].size && row[HEADER].data[0] == earlier_header[0] + 1;
}

static bool are_equal(const ByteValue *one, const ByteValue *other) {
    return one->size == other->size &&
           (one->data == other->data || !memcmp(one->data, other->data, one->size));
}

/* For each row of a part but its first. */
void mark_repeats(const Write *write, i64 part) {
    const Store *store = write->store;
    for (i64 at = 0; at < store->bytes.leaf_count; at++) {
        i64 leaf = store->bytes.leaves[at];
        for (i64 row = 1; is_video(store, leaf) && row < write->parts[part].length; row++) {
            const ByteValue *earlier = value_of(write, leaf, part, row - 1);
            ByteValue *values = value_of(write, leaf, part, row);
            if (!values || !earlier[HEADER].size || !follows(values, earlier[HEADER].data))
                continue;
            for (i64 slot = HEADER + 1; slot < values_in_row(store, leaf); slot++)
                values[slot].is_repeat =
                    values[slot].size && are_equal(&values[slot], &earlier[slot]);
        }
    }
}

static bool is_stored_at(const Store *store, i64 env, Handle handle, const ByteValue *value) {
    if (!value->size || length_of(handle) != value->size) return false;
    for (i64 done = 0; done < value->size;) {
        Location location = locate_bytes(store, env, handle.address + done, value->size - done);
        if (memcmp(location.start, value->data + done, location.size)) return false;
        done += location.size;
    }
    return true;
}

/* Under the lock: marks the repeats in a part's first row, and gives their size. The env's newest
 * row must be the one before it. Unless it `may_repeat`, the row has none. */
i64 mark_stored_repeats(const Write *write, i64 part, bool may_repeat) {
    const Store *store = write->store;
    i64 env = write->parts[part].env;
    i64 newest = write->parts[part].base - 1;
    i64 size = 0;
    for (i64 at = 0; at < store->bytes.leaf_count; at++) {
        i64 leaf = store->bytes.leaves[at];
        if (!is_video(store, leaf) || !write->parts[part].length) continue;
        ByteValue *values = value_of(write, leaf, part, 0);
        Handle header = may_repeat ? handle_at(store, leaf, env, newest, HEADER) : (Handle){0};
        bool goes_on =
            length_of(header) && follows(values, locate_bytes(store, env, header.address, 1).start);
        for (i64 slot = HEADER + 1; slot < values_in_row(store, leaf); slot++) {
            values[slot].is_repeat =
                goes_on &&
                is_stored_at(store, env, handle_at(store, leaf, env, newest, slot), &values[slot]);
            if (values[slot].is_repeat) size += values[slot].size;
        }
    }
    return size;
}

/* The rows of one block of video share its packets. video/frames.py says what a row holds.
 *
 * A write brings every packet that each of its frames needs. A packet is a *repeat* if the row
 * before has the same bytes, and then only its handle is stored. Since repeats are found by
 * comparing bytes, no frame depends on a writer's guess of what the buffer holds.
 */
#include "write.h"

/* A row's first value is its header, whose first byte is the distance to the key frame. */
enum { HEADER, FIRST_PACKET };

static bool is_video(const Store *store, i64 leaf) {
    return store->formats[leaf].storage == VIDEO;
}

bool has_video(const Store *store) {
    for (i64 field = 0; field < store->bytes.leaf_count; field++)
        if (is_video(store, store->bytes.leaves[field])) return true;
    return false;
}

/* Returns whether a row is the next in its block after the row that has `earlier_header`. Only such
 * rows share packets. So the rows that use a packet lie within one block's length, and none keeps
 * older bytes in use. */
static bool continues_block(const ByteValue *row, const char *earlier_header) {
    return row[HEADER].size && row[HEADER].data[0] == earlier_header[0] + 1;
}

static bool are_equal(const ByteValue *one, const ByteValue *other) {
    return one->size == other->size &&
           (one->data == other->data || !memcmp(one->data, other->data, one->size));
}

/* Sets `is_repeat` in all of an env's new rows except the first, by comparing each with the one
 * before it. */
void mark_repeats(const Write *write, i64 env_index) {
    const Store *store = write->store;
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        if (!is_video(store, leaf)) continue;
        for (i64 row = 1; row < write->env_writes[env_index].length; row++) {
            const ByteValue *earlier = values_of_row(write, leaf, env_index, row - 1);
            ByteValue *values = values_of_row(write, leaf, env_index, row);
            if (!values || !earlier[HEADER].size || !continues_block(values, earlier[HEADER].data))
                continue;
            for (i64 i = FIRST_PACKET; i < values_in_row(store, leaf); i++)
                values[i].is_repeat = values[i].size && are_equal(&values[i], &earlier[i]);
        }
    }
}

/* Returns whether a handle's stored bytes equal a value that is not empty. */
static bool equals_stored(const Store *store, i64 env, Handle handle, const ByteValue *value) {
    if (!value->size || length_of(handle) != value->size) return false;
    i64 done = 0;
    while (done < value->size) {
        ByteRange range = locate_bytes(store, env, handle.address + done, value->size - done);
        if (memcmp(range.start, value->data + done, range.size)) return false;
        done += range.size;
    }
    return true;
}

/* Sets `is_repeat` in an env's first new row, by comparing it with the env's newest stored row,
 * which must come just before it. Unless `may_repeat`, it marks no packet as a repeat. Returns the
 * bytes of the repeats. The caller holds the lock. */
i64 mark_stored_repeats(const Write *write, i64 env_index, bool may_repeat) {
    const Store *store = write->store;
    const EnvWrite *env_write = &write->env_writes[env_index];
    if (!env_write->length) return 0;
    i64 env = env_write->env;
    i64 newest = env_write->first_position - 1;
    i64 size = 0;
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        if (!is_video(store, leaf)) continue;
        ByteValue *values = values_of_row(write, leaf, env_index, 0);
        Handle header = may_repeat ? handle_at(store, leaf, env, newest, HEADER) : (Handle){0};
        bool is_same_block =
            length_of(header) &&
            continues_block(values, locate_bytes(store, env, header.address, 1).start);
        for (i64 i = FIRST_PACKET; i < values_in_row(store, leaf); i++) {
            values[i].is_repeat =
                is_same_block &&
                equals_stored(store, env, handle_at(store, leaf, env, newest, i), &values[i]);
            if (values[i].is_repeat) size += values[i].size;
        }
    }
    return size;
}

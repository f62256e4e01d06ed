/* Reading the values that handles stand for. A read has four steps:
 *
 * 1. `request_value` notes each value, and allocates a `bytes` object for it.
 * 2. `copy_values` fills those objects. It needs neither the GIL nor the lock.
 * 3. The caller makes sure that no writer has overrun them.
 * 4. `deliver_values` puts them into the outputs, and decodes them if the output wants that.
 *
 * A value that is requested several times, as in a frame stack, is copied and decoded only once. A
 * function here that returns false or NULL has set an exception.
 */
#include "bytes.h"

/* One request for a value. */
struct ValueRead {
    const Destination *destination;
    i64 env;
    Handle handle;
    char *output;             /* where the value goes */
    const ValueRead *earlier; /* an earlier request for the same value, or NULL */
    PyObject *copy; /* the `bytes` object; NULL if the value is empty, or `earlier` has it */
};

static bool refuse_arrays(void) {
    PyErr_SetString(PyExc_ValueError, "the arrays do not fit the values that are read");
    return false;
}

static bool refuse_damage(const char *message) {
    set_alfbuf_error("FormatError", "%s", message);
    return false;
}

/* Allocates for at most so many outputs, and so many values in all. The fetch's `store` and
 * `scratch` are set already, and the rest of it is zero. */
bool init_fetch(Fetch *fetch, i64 outputs, i64 values) {
    i64 table_size = 1;
    while (table_size < 2 * values)
        table_size *= 2;
    fetch->destinations = scratch_alloc(fetch->scratch, outputs, sizeof(Destination));
    fetch->reads = scratch_alloc(fetch->scratch, values, sizeof(ValueRead));
    fetch->table = scratch_alloc(fetch->scratch, table_size, sizeof(ValueRead *));
    if (!fetch->destinations || !fetch->reads || !fetch->table) return false;
    memset(fetch->table, 0, table_size * sizeof(ValueRead *));
    fetch->table_mask = table_size - 1;
    return true;
}

/* Returns whether `leaf` is one of the store's leaves, and is stored in this way. */
static bool is_stored_as(const Store *store, i64 leaf, i64 storage) {
    return is_in_range(leaf, store->leaf_count) && store->formats[leaf].storage == storage;
}

/* Adds an output that is to get so many values of a leaf. An array of objects gets their stored
 * bytes. Its `leaf` may be -1, but a video's packets are then not checked against their checksums.
 * Any other array gets the decoded values of a compressed leaf. */
Destination *add_destination(Fetch *fetch, i64 leaf, PyObject *output, i64 values) {
    const Store *store = fetch->store;
    bool is_decoded = !object_items(output, NULL);
    bool fits;
    if (is_decoded)
        fits = is_stored_as(store, leaf, COMPRESSED) &&
               array_bytes(output) == values * format_bytes(&store->formats[leaf]);
    else
        fits = array_size(output) == values;
    if (!fits) {
        refuse_arrays();
        return NULL;
    }
    Destination *added = &fetch->destinations[fetch->destination_count++];
    *added = (Destination){
        .leaf = is_decoded ? leaf : -1,
        .is_decoded = is_decoded,
        .checks_crc = is_stored_as(store, leaf, VIDEO),
        .next_output = array_data(output),
    };
    return added;
}

static bool are_same_value(const ValueRead *one, const ValueRead *other) {
    return one->handle.address == other->handle.address && one->env == other->env &&
           one->handle.word == other->handle.word &&
           one->destination->leaf == other->destination->leaf;
}

/* Returns the table's entry that holds an earlier request for the same value, or else the empty
 * entry where this request belongs. */
static ValueRead **table_entry(const Fetch *fetch, const ValueRead *read) {
    u64 hash = mix64(read->handle.address + read->env * GOLDEN_GAMMA);
    for (;; hash++) {
        ValueRead **entry = &fetch->table[hash & fetch->table_mask];
        if (!*entry || are_same_value(*entry, read)) return entry;
    }
}

/* Checks that a value lies inside its env's range of an unrolled ring. Only a damaged one does not.
 */
static bool check_in_range(UnrolledRange range, Handle handle) {
    i64 length = length_of(handle);
    u64 offset = (u64)handle.address - (u64)range.low;
    bool fits = length <= range.count && offset <= (u64)(range.count - length);
    if (fits || !length) return true;
    return refuse_damage("the file is damaged: a value lies outside its stored bytes");
}

/* Gives a destination its own copy of its field's reference, of `size` bytes, unless it has one
 * already. The copy is made before the recheck, so that the recheck covers it too. */
static bool copy_reference(Fetch *fetch, Destination *destination, i64 size) {
    const char *reference = fetch->store->bytes.references[destination->leaf];
    if (!reference || destination->reference) return true;
    destination->reference = scratch_alloc(fetch->scratch, size, 1);
    if (!destination->reference) return false;
    BEGIN_RECHECKED_READS;
    memcpy(destination->reference, reference, size);
    END_RECHECKED_READS;
    return true;
}

/* Requests the next value of a destination. Any handle is safe to read at, even one that a racing
 * writer has garbled. */
bool request_value(Fetch *fetch, Destination *destination, i64 env, Handle handle) {
    const Store *store = fetch->store;
    i64 output_bytes = sizeof(PyObject *);
    if (destination->is_decoded) output_bytes = format_bytes(&store->formats[destination->leaf]);
    ValueRead *read = &fetch->reads[fetch->read_count++];
    *read = (ValueRead){
        .destination = destination,
        .env = env,
        .handle = handle,
        .output = destination->next_output,
    };
    destination->next_output += output_bytes;
    bool is_empty = !handle.word;
    if (is_empty) return true;

    ValueRead **entry = table_entry(fetch, read);
    read->earlier = *entry;
    if (read->earlier) return true;
    *entry = read;

    if (store->bytes.unrolled && !check_in_range(store->bytes.unrolled[env], handle)) return false;
    i64 length = min64(length_of(handle), store->bytes.room);
    fetch->bytes += length;
    read->copy = scratch_hold(fetch->scratch, PyBytes_FromStringAndSize(NULL, length));
    if (!read->copy) return false;
    if (destination->is_decoded && is_relative(handle))
        return copy_reference(fetch, destination, output_bytes);
    return true;
}

/* Returns the stored bytes of a value that follow its first `done`, as far as they are contiguous.
 */
static ByteRange locate_value(const Fetch *fetch, const ValueRead *read, i64 done) {
    i64 left = PyBytes_GET_SIZE(read->copy) - done;
    i64 address = (u64)read->handle.address + done;
    const ByteRing *bytes = &fetch->store->bytes;
    if (!bytes->unrolled) return locate_bytes(fetch->store, read->env, address, left);
    if (!left) return (ByteRange){0};
    const UnrolledRange range = bytes->unrolled[read->env];
    i64 offset = range.first + (address - range.low);
    return (ByteRange){.start = bytes->memory + offset, .size = left};
}

/* Copies the stored bytes for the requests of a Fetch from `first` up to `stop`. The values lie far
 * apart, so the start of each is prefetched. */
void copy_values(const void *job, int64_t first, int64_t stop) {
    enum { VALUES_AHEAD = 4, BYTES_AHEAD = 1024 };
    const Fetch *fetch = job;
    BEGIN_RECHECKED_READS;
    for (i64 i = first; i < stop; i++) {
        if (i + VALUES_AHEAD < stop && fetch->reads[i + VALUES_AHEAD].copy) {
            ByteRange later = locate_value(fetch, &fetch->reads[i + VALUES_AHEAD], 0);
            for (i64 byte = 0; byte < min64(later.size, BYTES_AHEAD); byte += CACHE_LINE)
                __builtin_prefetch(later.start + byte);
        }
        const ValueRead *read = &fetch->reads[i];
        if (!read->copy) continue;
        i64 done = 0;
        while (done < PyBytes_GET_SIZE(read->copy)) {
            ByteRange range = locate_value(fetch, read, done);
            memcpy(PyBytes_AS_STRING(read->copy) + done, range.start, range.size);
            done += range.size;
        }
    }
    END_RECHECKED_READS;
}

static bool matches_crc(const ValueRead *read) {
    uint32_t crc = extend_crc(0, PyBytes_AS_STRING(read->copy), PyBytes_GET_SIZE(read->copy));
    return crc == crc_of(read->handle);
}

/* Puts a value's `bytes` object into an array of objects. */
static bool deliver_bytes(const ValueRead *read) {
    if (read->destination->checks_crc && read->copy && !matches_crc(read))
        return refuse_damage("a stored packet of video is damaged: it fails its checksum");
    PyObject *copy = read->earlier ? read->earlier->copy : read->copy;
    PyObject *bytes = copy ? Py_NewRef(copy) : PyBytes_FromStringAndSize("", 0);
    if (!bytes) return false;
    Py_XSETREF(*(PyObject **)read->output, bytes);
    return true;
}

/* Decodes a value into the `size` bytes of its output. An empty value, as padding has, gives zeros.
 */
static bool deliver_decoded(const ValueRead *read, PyObject *decode, i64 size) {
    if (read->earlier) {
        memcpy(read->output, read->earlier->output, size);
        return true;
    }
    if (!read->copy) {
        memset(read->output, 0, size);
        return true;
    }
    PyObject *decoded = PyObject_CallOneArg(decode, read->copy);
    Py_buffer buffer;
    bool has_buffer = decoded && PyObject_GetBuffer(decoded, &buffer, PyBUF_SIMPLE) == 0;
    Py_XDECREF(decoded);
    if (!has_buffer) return false;

    const char *reference = is_relative(read->handle) ? read->destination->reference : NULL;
    bool fits = buffer.len == size;
    if (!fits)
        refuse_arrays();
    else if (reference)
        copy_xored(read->output, buffer.buf, reference, size);
    else
        memcpy(read->output, buffer.buf, size);
    PyBuffer_Release(&buffer);
    return fits;
}

/* Fills the outputs from the copies. Call it only once those are known to be intact, because no
 * decoder may see torn bytes. */
bool deliver_values(const Fetch *fetch, PyObject *codecs) {
    const Destination *current = NULL; /* the destination that `decode` and `size` belong to */
    PyObject *decode = NULL;
    i64 size = 0;
    for (const ValueRead *read = fetch->reads; read < fetch->reads + fetch->read_count; read++) {
        if (!read->destination->is_decoded) {
            if (!deliver_bytes(read)) return false;
            continue;
        }
        if (read->destination != current) {
            current = read->destination;
            size = format_bytes(&fetch->store->formats[current->leaf]);
            PyObject *codec = PyTuple_GET_ITEM(codecs, current->leaf);
            decode = scratch_hold(fetch->scratch, PyObject_GetAttrString(codec, "decode"));
        }
        if (!decode || !deliver_decoded(read, decode, size)) return false;
    }
    return true;
}

/* Returns whether a position is stored. It takes no lock, so the answer may be out of date. */
static bool is_stored(const Index *index, i64 env, i64 position) {
    BEGIN_RECHECKED_READS;
    bool is_within =
        *cursor(index, OLDEST, env) <= position && position < *cursor(index, NEXT, env);
    END_RECHECKED_READS;
    return is_within;
}

static i64 count_handles(PyObject *array) {
    return max64(array_bytes(array), 0) / sizeof(Handle);
}

/* Requests the values of an array of handles, for one output. Each of `rows` has an equal part of
 * the handles. The values of a row that is not stored read as empty. */
static bool request_output(Fetch *fetch, GivenRows rows, i64 leaf, PyObject *handle_array,
                           PyObject *output) {
    i64 row_count = rows.env_count * rows.rows_per_env;
    i64 handles_per_row = count_handles(handle_array) / row_count;
    Destination *destination = add_destination(fetch, leaf, output, handles_per_row * row_count);
    if (!destination) return false;
    const Handle *handles = array_data(handle_array);
    for (i64 row = 0; row < row_count; row++) {
        i64 env = rows.envs[row / rows.rows_per_env];
        bool is_row_stored = is_stored(&fetch->store->index, env, rows.positions[row]);
        for (i64 i = 0; i < handles_per_row; i++) {
            Handle handle = is_row_stored ? handles[row * handles_per_row + i] : (Handle){0};
            if (!request_value(fetch, destination, env, handle)) return false;
        }
    }
    return true;
}

/* Fills each output with the values of one array of handles. Returns whether the values passed the
 * recheck, which is made only if `edits` is not None. If they did not, the outputs are left as they
 * were. */
int call_copy_values(Binding *binding, Scratch *scratch, PyObject *leaf_list, PyObject *handles,
                     PyObject *outputs, PyObject *env_ids, PyObject *positions, PyObject *edits) {
    const Store *store = &binding->store;
    i64 output_count = Py_SIZE(outputs);
    LeadingAxes leaf_axis = {.count = 1, .sizes = {output_count}};
    LeadingAxes env_axis = {.count = 1, .sizes = {UNKNOWN}};
    const i64 *leaves = read_leaf_copy(scratch, leaf_list, &INT64_FORMAT, &leaf_axis);
    const i64 *envs = read_leaf_copy(scratch, env_ids, &INT64_FORMAT, &env_axis);
    i64 env_count = env_axis.sizes[0];
    if (!leaves || !envs || Py_SIZE(handles) != output_count ||
        !are_envs(&store->index, envs, env_count)) {
        refuse_arrays();
        return RAISED;
    }
    GivenRows rows = {
        .envs = envs,
        .positions = array_data(positions),
        .env_count = env_count,
        .rows_per_env = env_count ? array_size(positions) / env_count : 0,
    };
    if (!rows.rows_per_env) return true;

    Fetch fetch = {.store = store, .scratch = scratch};
    i64 values = 0;
    for (i64 i = 0; i < output_count; i++)
        values += count_handles(PyList_GET_ITEM(handles, i));
    if (!init_fetch(&fetch, output_count, values)) return RAISED;
    for (i64 i = 0; i < output_count; i++)
        if (!request_output(&fetch, rows, leaves[i], PyList_GET_ITEM(handles, i),
                            PyList_GET_ITEM(outputs, i)))
            return RAISED;
    run_job(copy_values, &fetch, fetch.read_count, fetch.bytes);
    if (edits != Py_None && !are_intact(store, rows, array_data(edits))) return false;
    return deliver_values(&fetch, binding->codecs) ? true : RAISED;
}

/* Reading the values that handles stand for. Each distinct one is copied and decoded once. */
#include "bytes.h"

struct Wanted {
    const Destination *destination;
    i64 env;
    Handle handle;
    char *place;        /* in the output */
    const Wanted *same; /* an earlier one with this value, if there is any */
    PyObject *copy;     /* else the `bytes` for it, unless it is empty */
};

static bool refuse_arrays(void) {
    PyErr_SetString(PyExc_ValueError, "the arrays do not fit the values that are read");
    return false;
}

static bool refuse_damage(const char *message) {
    PyObject *kind = import_attribute("alfbuf.errors", "FormatError");
    if (kind) PyErr_SetString(kind, message);
    Py_XDECREF(kind);
    return false;
}

/* For at most so many outputs, and values in all. `store` and `scratch` are set already. */
bool open_fetch(Fetch *fetch, i64 outputs, i64 values) {
    i64 slots = 1;
    while (slots < 2 * values)
        slots *= 2;
    fetch->destinations = scratch_take(fetch->scratch, outputs, sizeof(Destination));
    fetch->wanted = scratch_take(fetch->scratch, values, sizeof(Wanted));
    fetch->table = scratch_take(fetch->scratch, slots, sizeof(Wanted *));
    if (!fetch->destinations || !fetch->wanted || !fetch->table) return false;
    memset(fetch->table, 0, slots * sizeof(Wanted *));
    fetch->table_mask = slots - 1;
    return true;
}

/* An array for so many values. If it holds objects, `leaf` may be -1. */
Destination *add_destination(Fetch *fetch, i64 leaf, PyObject *output, i64 values) {
    const Store *store = fetch->store;
    bool is_decoded = !open_objects(output, NULL), fits;
    if (is_decoded) {
        fits = (u64)leaf < (u64)store->leaves && store->formats[leaf].packing == COMPRESSED &&
               array_bytes(output) == values * plain_size(&store->formats[leaf]);
    } else {
        fits = array_size(output) == values;
    }
    if (!fits) {
        refuse_arrays();
        return NULL;
    }
    Destination *added = &fetch->destinations[fetch->destination_count++];
    *added = (Destination){
        .leaf = is_decoded ? leaf : -1,
        .is_decoded = is_decoded,
        .is_checked = (u64)leaf < (u64)store->leaves && store->formats[leaf].packing == VIDEO,
        .next_place = array_data(output),
    };
    return added;
}

static bool are_same(const Wanted *one, const Wanted *other) {
    return one->handle.address == other->handle.address && one->env == other->env &&
           one->handle.word == other->handle.word &&
           one->destination->leaf == other->destination->leaf;
}

/* The table's slot that holds a value like this one, or else the free one where it belongs. */
static Wanted **slot_for(const Fetch *fetch, const Wanted *wanted) {
    u64 at = scramble(wanted->handle.address + wanted->env * GOLDEN);
    while (fetch->table[at & fetch->table_mask] &&
           !are_same(fetch->table[at & fetch->table_mask], wanted))
        at++;
    return &fetch->table[at & fetch->table_mask];
}

/* Only a damaged handle names bytes that an unrolled ring lacks. Then an exception is set. */
static bool lies_within(Stretch stretch, i64 address, i64 length) {
    u64 offset = (u64)address - (u64)stretch.low;
    bool fits = length <= stretch.count && offset <= (u64)(stretch.count - length);
    if (fits || !length) return true;
    return refuse_damage("the file is damaged: a value lies outside its stored bytes");
}

/* Makes room for a copy of the destination's next value. Any handle is safe to read at. */
bool want_value(Fetch *fetch, Destination *destination, i64 env, Handle handle) {
    const Store *store = fetch->store;
    i64 leaf = destination->leaf;
    i64 size = sizeof(PyObject *);
    if (destination->is_decoded) size = plain_size(&store->formats[leaf]);
    Wanted *wanted = &fetch->wanted[fetch->count++];
    *wanted = (Wanted){
        .destination = destination, .env = env, .handle = handle, .place = destination->next_place};
    destination->next_place += size;
    if (!handle.word) return true;
    Wanted **slot = slot_for(fetch, wanted);
    wanted->same = *slot;
    if (wanted->same) return true;
    *slot = wanted;
    i64 length = least(length_of(handle), store->bytes.room);
    const Stretch *stretches = store->bytes.stretches;
    if (stretches && !lies_within(stretches[env], handle.address, length_of(handle))) return false;
    fetch->bytes += length;
    wanted->copy = hold(fetch->scratch, PyBytes_FromStringAndSize(NULL, length));
    if (!wanted->copy) return false;
    bool needs_reference =
        destination->is_decoded && is_relative(handle) && store->bytes.references[leaf];
    if (!needs_reference || destination->reference) return true;
    destination->reference = scratch_take(fetch->scratch, size, 1);
    if (!destination->reference) return false;
    BEGIN_RECHECKED_READS;
    memcpy(destination->reference, store->bytes.references[leaf], size);
    END_RECHECKED_READS;
    return true;
}

/* Where a value goes on, after its first `done` bytes. */
static Location locate_value(const Fetch *fetch, const Wanted *wanted, i64 done) {
    i64 left = PyBytes_GET_SIZE(wanted->copy) - done;
    i64 address = (u64)wanted->handle.address + done;
    const ByteRing *bytes = &fetch->store->bytes;
    if (!bytes->stretches) return locate_bytes(fetch->store, wanted->env, address, left);
    if (!left) return (Location){0};
    const Stretch stretch = bytes->stretches[wanted->env];
    i64 offset = stretch.first + (address - stretch.low);
    return (Location){.start = bytes->memory + offset, .size = left};
}

/* It needs no GIL. The values lie far apart, so each is asked for some way ahead. */
void copy_values(const void *job, int64_t first, int64_t stop) {
    enum { VALUES_AHEAD = 4, BYTES_AHEAD = 1024, LINE = 64 };
    const Fetch *fetch = job;
    BEGIN_RECHECKED_READS;
    for (i64 at = first; at < stop; at++) {
        const Wanted *wanted = &fetch->wanted[at];
        if (at + VALUES_AHEAD < stop && wanted[VALUES_AHEAD].copy) {
            Location later = locate_value(fetch, &wanted[VALUES_AHEAD], 0);
            for (i64 byte = 0; byte < least(later.size, BYTES_AHEAD); byte += LINE)
                __builtin_prefetch(later.start + byte);
        }
        for (i64 done = 0; wanted->copy && done < PyBytes_GET_SIZE(wanted->copy);) {
            Location location = locate_value(fetch, wanted, done);
            memcpy(PyBytes_AS_STRING(wanted->copy) + done, location.start, location.size);
            done += location.size;
        }
    }
    END_RECHECKED_READS;
}

static bool has_its_crc(const Wanted *wanted) {
    uint32_t crc = extend_crc(0, PyBytes_AS_STRING(wanted->copy), PyBytes_GET_SIZE(wanted->copy));
    return crc == wanted->handle.word >> 32;
}

static bool deliver_bytes(const Wanted *wanted) {
    if (wanted->destination->is_checked && wanted->copy && !has_its_crc(wanted))
        return refuse_damage("a stored packet of video is damaged: it fails its checksum");
    PyObject *copy = wanted->same ? wanted->same->copy : wanted->copy;
    PyObject *bytes = copy ? Py_NewRef(copy) : PyBytes_FromStringAndSize("", 0);
    if (bytes) Py_XSETREF(*(PyObject **)wanted->place, bytes);
    return bytes;
}

/* An empty value, as of padding, is zeros. */
static bool deliver_decoded(const Wanted *wanted, PyObject *decode, i64 size) {
    if (wanted->same) return memcpy(wanted->place, wanted->same->place, size);
    if (!wanted->copy) return memset(wanted->place, 0, size);
    PyObject *decoded = PyObject_CallOneArg(decode, wanted->copy);
    Py_buffer plain;
    bool is_decoded = decoded && PyObject_GetBuffer(decoded, &plain, PyBUF_SIMPLE) == 0;
    Py_XDECREF(decoded);
    if (!is_decoded) return false;
    const char *reference = is_relative(wanted->handle) ? wanted->destination->reference : NULL;
    bool fits = plain.len == size || refuse_arrays();
    if (fits && reference)
        copy_xored(wanted->place, plain.buf, reference, size);
    else if (fits)
        memcpy(wanted->place, plain.buf, size);
    PyBuffer_Release(&plain);
    return fits;
}

/* Fills the outputs. No decoder may see bytes before they are known to be intact. */
bool deliver_values(const Fetch *fetch, PyObject *codecs) {
    const Destination *current = NULL;
    PyObject *decode = NULL;
    i64 size = 0;
    for (const Wanted *wanted = fetch->wanted; wanted < fetch->wanted + fetch->count; wanted++) {
        if (!wanted->destination->is_decoded) {
            if (!deliver_bytes(wanted)) return false;
            continue;
        }
        if (wanted->destination != current) {
            current = wanted->destination;
            size = plain_size(&fetch->store->formats[current->leaf]);
            PyObject *codec = PyTuple_GET_ITEM(codecs, current->leaf);
            decode = hold(fetch->scratch, PyObject_GetAttrString(codec, "decode"));
        }
        if (!decode || !deliver_decoded(wanted, decode, size)) return false;
    }
    return true;
}

/* The rows that a read's handles belong to: `width` positions in each of `count` envs. */
typedef struct {
    const i64 *envs, *positions;
    i64 count, width;
} Rows;

static bool is_stored(const Index *index, i64 env, i64 position) {
    BEGIN_RECHECKED_READS;
    bool is_within =
        *cursor(index, OLDEST, env) <= position && position < *cursor(index, NEXT, env);
    END_RECHECKED_READS;
    return is_within;
}

static i64 handles_in(PyObject *array) {
    return most(array_bytes(array), 0) / sizeof(Handle);
}

/* Each row has as many of the handles. A row that is not stored reads as empty. */
static bool want_output(Fetch *fetch, Rows rows, i64 leaf, PyObject *handles, PyObject *output) {
    i64 each = handles_in(handles) / (rows.count * rows.width);
    Destination *destination = add_destination(fetch, leaf, output, each * rows.count * rows.width);
    if (!destination) return false;
    const Handle *handle = array_data(handles);
    for (i64 row = 0; row < rows.count * rows.width; row++) {
        i64 env = rows.envs[row / rows.width];
        bool is_there = is_stored(&fetch->store->index, env, rows.positions[row]);
        for (i64 at = 0; at < each; at++, handle++)
            if (!want_value(fetch, destination, env, is_there ? *handle : (Handle){0}))
                return false;
    }
    return true;
}

/* Gives whether the values were intact. If not, the outputs are left as they were. */
int read_values(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Store *store = &self->store;
    PyObject *handles = arguments[1], *outputs = arguments[2], *edits = arguments[5];
    Outer leaf_axis = {.count = 1, .sizes = {Py_SIZE(outputs)}};
    Outer env_axis = {.count = 1, .sizes = {-1}};
    const i64 *leaves = copy_of_leaf(scratch, arguments[0], &INTEGER, &leaf_axis);
    const i64 *envs = copy_of_leaf(scratch, arguments[3], &INTEGER, &env_axis);
    bool are_sound = leaves && envs && Py_SIZE(handles) == Py_SIZE(outputs);
    for (i64 at = 0; are_sound && at < env_axis.sizes[0]; at++)
        are_sound = (u64)envs[at] < (u64)store->index.envs;
    if (!are_sound) {
        refuse_arrays();
        return -1;
    }
    Rows rows = {.envs = envs, .positions = array_data(arguments[4]), .count = env_axis.sizes[0]};
    rows.width = rows.count ? array_size(arguments[4]) / rows.count : 0;
    if (!rows.width) return true;

    Fetch fetch = {.store = store, .scratch = scratch};
    i64 values = 0;
    for (i64 at = 0; at < Py_SIZE(handles); at++)
        values += handles_in(PyList_GET_ITEM(handles, at));
    if (!open_fetch(&fetch, Py_SIZE(outputs), values)) return -1;
    for (i64 at = 0; at < Py_SIZE(outputs); at++)
        if (!want_output(&fetch, rows, leaves[at], PyList_GET_ITEM(handles, at),
                         PyList_GET_ITEM(outputs, at)))
            return -1;
    run_in_parts(copy_values, &fetch, fetch.count, fetch.bytes);
    if (edits != Py_None &&
        !are_intact(store, envs, rows.positions, array_data(edits), rows.count, rows.width))
        return false;
    return deliver_values(&fetch, self->codecs) ? true : -1;
}

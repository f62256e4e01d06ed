/* From the inputs of fields of no fixed size to the bytes that a write stores.
 *
 * Frames of one game share most of their pixels. So a lossless field keeps its first value as a
 * *reference*, and stores a later one XORed with it wherever that makes it plainer.
 */
#include "write.h"

static i64 rows_in(const Outer *outer) {
    i64 rows = 1;
    for (int axis = 0; axis < outer->count; axis++)
        rows *= outer->sizes[axis];
    return rows;
}

static bool set_value(ByteValue *value, const char *data, i64 size, bool is_encoded) {
    *value = (ByteValue){.data = data, .size = size, .is_encoded = is_encoded};
    return data && size <= INT32_MAX;
}

/* Takes over a new reference to `bytes`, which may be NULL. */
static bool set_to_bytes(Scratch *scratch, ByteValue *value, PyObject *bytes) {
    return hold(scratch, bytes) && PyBytes_Check(bytes) &&
           set_value(value, PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes), true);
}

/* What Python has converted: each is `bytes`, or the 0 that it fills final rows with. */
static ByteValue *open_encoded(Scratch *scratch, PyObject *const *items, i64 count) {
    ByteValue *values = scratch_take(scratch, count, sizeof(ByteValue));
    for (i64 at = 0; values && at < count; at++) {
        if (PyLong_CheckExact(items[at]))
            set_value(&values[at], "", 0, true);
        else if (!set_to_bytes(scratch, &values[at], Py_NewRef(items[at])))
            return NULL;
    }
    return values;
}

/* Likewise for video: each is a tuple of at most `width` values, or 0. */
static ByteValue *open_frames(Scratch *scratch, PyObject *const *items, i64 count, i64 width) {
    ByteValue *values = scratch_take(scratch, count * width, sizeof(ByteValue));
    for (i64 at = 0; values && at < count; at++) {
        bool is_tuple = PyTuple_CheckExact(items[at]);
        i64 given = is_tuple ? Py_SIZE(items[at]) : 0;
        if (!(is_tuple || PyLong_CheckExact(items[at])) || given > width) return NULL;
        for (i64 slot = 0; slot < width; slot++) {
            ByteValue *value = &values[at * width + slot];
            if (slot >= given)
                set_value(value, "", 0, true);
            else if (!set_to_bytes(scratch, value, Py_NewRef(PyTuple_GET_ITEM(items[at], slot))))
                return NULL;
        }
    }
    return values;
}

static ByteValue *open_compressed(Scratch *scratch, PyObject *leaf, const Format *format,
                                  Outer *outer) {
    const char *data = open_leaf(scratch, leaf, format, outer);
    if (!data) return NULL;
    i64 count = rows_in(outer), size = plain_size(format);
    ByteValue *values = scratch_take(scratch, count, sizeof(ByteValue));
    for (i64 at = 0; values && at < count; at++)
        set_value(&values[at], data + at * size, size, false);
    return values;
}

/* One row of a text or ragged field, as the caller gave it. */
static bool open_row(Scratch *scratch, PyObject *row, const Format *format, ByteValue *value) {
    bool is_open;
    if (format->packing == TEXT) {
        is_open = PyUnicode_Check(row) && set_to_bytes(scratch, value, PyUnicode_AsUTF8String(row));
    } else {
        Outer items = {.count = 1, .sizes = {-1}};
        const char *data = open_leaf(scratch, row, format, &items);
        is_open = data && set_value(value, data, items.sizes[0] * plain_size(format), true);
    }
    return is_open && value->size <= LARGEST_VALUE;
}

/* The items of some lists or tuples, one after another, if each has `*size`, which may be -1. */
static PyObject **items_of_each(Scratch *scratch, PyObject **lists, i64 count, i64 *size) {
    PyObject **items = NULL;
    for (i64 at = 0; at < count; at++) {
        if (!PyList_CheckExact(lists[at]) && !PyTuple_CheckExact(lists[at])) return NULL;
        PyObject *own = hold(scratch, PySequence_Tuple(lists[at]));
        if (own && *size < 0) *size = Py_SIZE(own);
        if (!own || Py_SIZE(own) != *size) return NULL;
        if (!items) items = scratch_take(scratch, count * *size, sizeof(PyObject *));
        if (!items) return NULL;
        memcpy(items + at * *size, PySequence_Fast_ITEMS(own), *size * sizeof(PyObject *));
    }
    return items;
}

static ByteValue *open_rows(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer) {
    PyObject **rows = &leaf;
    i64 count = 1;
    for (int axis = 0; axis < outer->count; axis++) {
        rows = items_of_each(scratch, rows, count, &outer->sizes[axis]);
        if (!rows) return NULL;
        count *= outer->sizes[axis];
    }
    ByteValue *values = scratch_take(scratch, count, sizeof(ByteValue));
    for (i64 at = 0; values && at < count; at++)
        if (!open_row(scratch, rows[at], format, &values[at])) return NULL;
    return values;
}

const char *open_byte_leaf(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer) {
    PyObject *const *encoded = outer->is_converted ? open_objects(leaf, outer) : NULL;
    ByteValue *values;
    if (format->packing == VIDEO)
        values = encoded ? open_frames(scratch, encoded, rows_in(outer), format->shape[0]) : NULL;
    else if (encoded)
        values = open_encoded(scratch, encoded, rows_in(outer));
    else if (format->packing == COMPRESSED)
        values = open_compressed(scratch, leaf, format, outer);
    else
        values = open_rows(scratch, leaf, format, outer);
    if (!values) PyErr_Clear();
    return (const char *)values;
}

VECTORISED void copy_xored(char *restrict to, const char *restrict from,
                           const char *restrict reference, i64 size) {
    for (i64 at = 0; at < size; at++)
        to[at] = from[at] ^ reference[at];
}

/* How often a byte differs from the one before it. Counters of one byte are the quickest. */
VECTORISED static i64 count_changes(const char *data, i64 size) {
    enum { LANES = 64 };
    i64 changes = 0, at = 1;
    while (at + LANES <= size) {
        unsigned char repeats[LANES] = {0};
        for (int round = 0; round < UCHAR_MAX && at + LANES <= size; round++, at += LANES) {
            for (int lane = 0; lane < LANES; lane++)
                repeats[lane] += data[at + lane] == data[at + lane - 1];
            changes += LANES;
        }
        for (int lane = 0; lane < LANES; lane++)
            changes -= repeats[lane];
    }
    for (; at < size; at++)
        changes += data[at] != data[at - 1];
    return changes;
}

/* New `bytes` for a codec: the value, or its XOR with `reference` if that changes less often. */
static PyObject *plainer(const char *data, const char *reference, i64 size, bool *is_relative) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, size);
    if (!result) return NULL;
    char *copy = PyBytes_AS_STRING(result);
    if (reference) copy_xored(copy, data, reference, size);
    *is_relative = reference && count_changes(copy, size) < 0.9 * count_changes(data, size);
    if (!*is_relative) memcpy(copy, data, size);
    return result;
}

/* `plainer` for those who measure values without storing them. */
PyObject *plainer_of(PyObject *module, PyObject *arguments) {
    Py_buffer value, reference;
    if (!PyArg_ParseTuple(arguments, "y*y*", &value, &reference)) return NULL;
    bool is_relative;
    PyObject *result = plainer(value.buf, reference.len >= value.len ? reference.buf : NULL,
                               value.len, &is_relative);
    PyBuffer_Release(&value);
    PyBuffer_Release(&reference);
    return result;
}

/* Under the lock. The byte after a reference says whether it has been set. */
static void set_reference(const Write *write, i64 leaf) {
    char *reference = write->store->bytes.references[leaf];
    i64 size = plain_size(&write->store->formats[leaf]);
    for (i64 at = 0; reference && !reference[size] && at < write->count; at++) {
        const ByteValue *value = write->parts[at].length ? value_of(write, leaf, at, 0) : NULL;
        if (!value || value->is_encoded) continue;
        memcpy(reference, value->data, size);
        atomic_thread_fence(memory_order_release);
        reference[size] = true;
    }
}

static bool has_references(const ByteRing *bytes) {
    for (i64 at = 0; at < bytes->leaf_count; at++)
        if (bytes->references[bytes->leaves[at]]) return true;
    return false;
}

/* Only a load or a clear changes a reference once it is set, and both count as loads. The lock
 * makes sure that none is under way when that count is read. */
static bool fix_references(Write *write) {
    const Store *store = write->store;
    write->loads = ANY_LOADS;
    if (!has_references(&store->bytes)) return true;
    if (!lock_store(store)) return false;
    for (i64 at = 0; at < store->bytes.leaf_count; at++)
        set_reference(write, store->bytes.leaves[at]);
    write->loads = store->signals[LOADS];
    lock_release(store->lock);
    return true;
}

static bool encode_value(Scratch *scratch, PyObject *encode, const char *reference,
                         ByteValue *value) {
    bool is_relative;
    BEGIN_RECHECKED_READS;
    PyObject *plain = plainer(value->data, reference, value->size, &is_relative);
    END_RECHECKED_READS;
    if (!plain) return false;
    PyObject *encoded = PyObject_CallOneArg(encode, plain);
    Py_DECREF(plain);
    if (!set_to_bytes(scratch, value, encoded)) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "a codec must give bytes");
        return false;
    }
    value->is_relative = is_relative;
    return true;
}

static bool encode_leaf(Engine *self, Scratch *scratch, const Write *write, i64 leaf) {
    PyObject *codec = PyTuple_GET_ITEM(self->codecs, leaf);
    PyObject *encode = hold(scratch, PyObject_GetAttrString(codec, "encode"));
    if (!encode) return false;
    const char *reference = write->store->bytes.references[leaf];
    for (i64 at = 0; at < write->count; at++) {
        for (i64 row = 0; row < write->parts[at].length; row++) {
            ByteValue *value = value_of(write, leaf, at, row);
            if (value && !value->is_encoded && !encode_value(scratch, encode, reference, value))
                return false;
        }
    }
    return true;
}

/* DONE, BUSY, or -1 with an exception set. */
int encode_write(Engine *self, Scratch *scratch, Write *write) {
    const Store *store = write->store;
    if (!fix_references(write)) return BUSY;
    for (i64 at = 0; at < store->bytes.leaf_count; at++) {
        i64 leaf = store->bytes.leaves[at];
        bool has_codec = store->formats[leaf].packing == COMPRESSED;
        if (has_codec && !encode_leaf(self, scratch, write, leaf)) return -1;
    }
    return DONE;
}

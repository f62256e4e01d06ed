/* Turning the inputs of byte fields into the bytes that a write stores.
 *
 * The frames of one game share most of their pixels. So a lossless compressed field keeps its first
 * value as a *reference*. A later value is XORed with the reference before it is encoded, if that
 * makes it simpler. Such a value is called *relative*.
 */
#include "write.h"

static const ByteValue EMPTY_VALUE = {.data = "", .is_encoded = true};

/* Fills `value`, and returns false if it is too large. */
static bool set_value(ByteValue *value, const char *data, i64 size, bool is_encoded) {
    *value = (ByteValue){.data = data, .size = size, .is_encoded = is_encoded};
    return size <= INT32_MAX;
}

/* Makes `value` the contents of a `bytes` object, whose reference it steals. Returns false if the
 * object is NULL, of another type or too large. */
static bool set_to_bytes(Scratch *scratch, ByteValue *value, PyObject *bytes) {
    return scratch_hold(scratch, bytes) && PyBytes_Check(bytes) &&
           set_value(value, PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes), true);
}

/* Reads values that Python has encoded already. Each item is `bytes`, or the 0 that Python fills
 * final rows with. */
static ByteValue *read_encoded(Scratch *scratch, PyObject *const *items, i64 count) {
    ByteValue *values = scratch_alloc(scratch, count, sizeof(ByteValue));
    if (!values) return NULL;
    for (i64 i = 0; i < count; i++) {
        if (PyLong_CheckExact(items[i]))
            values[i] = EMPTY_VALUE;
        else if (!set_to_bytes(scratch, &values[i], Py_NewRef(items[i])))
            return NULL;
    }
    return values;
}

/* Reads the frames of a video, which Python has encoded. Each item is a tuple of `bytes`, or 0.
 * Each row is padded with empty values up to `values_per_row`. */
static ByteValue *read_video_frames(Scratch *scratch, PyObject *const *items, i64 count,
                                    i64 values_per_row) {
    ByteValue *values = scratch_alloc(scratch, count * values_per_row, sizeof(ByteValue));
    if (!values) return NULL;
    for (i64 row = 0; row < count; row++) {
        PyObject *frame = items[row];
        bool is_tuple = PyTuple_CheckExact(frame);
        i64 given = is_tuple ? Py_SIZE(frame) : 0;
        if (!(is_tuple || PyLong_CheckExact(frame)) || given > values_per_row) return NULL;
        for (i64 i = 0; i < values_per_row; i++) {
            ByteValue *value = &values[row * values_per_row + i];
            if (i >= given)
                *value = EMPTY_VALUE;
            else if (!set_to_bytes(scratch, value, Py_NewRef(PyTuple_GET_ITEM(frame, i))))
                return NULL;
        }
    }
    return values;
}

/* Points a ByteValue at each plain row that a caller gave for a compressed field. They are encoded
 * later, by `encode_write`. */
static ByteValue *read_values_to_compress(Scratch *scratch, PyObject *leaf,
                                          const LeafFormat *format, LeadingAxes *leading) {
    const char *data = read_leaf(scratch, leaf, format, leading);
    if (!data) return NULL;
    i64 count = count_leading_rows(leading);
    i64 size = format_bytes(format);
    ByteValue *values = scratch_alloc(scratch, count, sizeof(ByteValue));
    if (!values) return NULL;
    for (i64 i = 0; i < count; i++)
        set_value(&values[i], data + i * size, size, /* is_encoded */ false);
    return values;
}

/* Reads one row of a text field, which is a str, or of a ragged field, which is an array. */
static bool read_text_or_ragged_row(Scratch *scratch, PyObject *row, const LeafFormat *format,
                                    ByteValue *value) {
    bool is_read;
    if (format->storage == TEXT) {
        is_read = PyUnicode_Check(row) && set_to_bytes(scratch, value, PyUnicode_AsUTF8String(row));
    } else {
        LeadingAxes item_axis = {.count = 1, .sizes = {UNKNOWN}, .most_bytes = LARGEST_VALUE};
        const char *data = read_leaf(scratch, row, format, &item_axis);
        is_read = data && set_value(value, data, item_axis.sizes[0] * format_bytes(format), true);
    }
    return is_read && value->size <= LARGEST_VALUE;
}

/* Returns the items of `count` lists or tuples, one list after another. Each list must have `*size`
 * items, or it returns NULL. If that size is UNKNOWN, the first list sets it. */
static PyObject **concatenate_items(Scratch *scratch, PyObject **lists, i64 count, i64 *size) {
    PyObject **items = NULL;
    for (i64 i = 0; i < count; i++) {
        if (!PyList_CheckExact(lists[i]) && !PyTuple_CheckExact(lists[i])) return NULL;
        PyObject *tuple = scratch_hold(scratch, PySequence_Tuple(lists[i]));
        if (!tuple) return NULL;
        if (*size == UNKNOWN) *size = Py_SIZE(tuple);
        if (Py_SIZE(tuple) != *size) return NULL;
        if (!items) items = scratch_alloc(scratch, count * *size, sizeof(PyObject *));
        if (!items) return NULL;
        memcpy(items + i * *size, PySequence_Fast_ITEMS(tuple), *size * sizeof(PyObject *));
    }
    return items;
}

/* Reads a text or ragged field that is given as nested lists, with one level for each leading axis.
 */
static ByteValue *read_nested_lists(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                                    LeadingAxes *leading) {
    PyObject **rows = &leaf;
    i64 count = 1;
    for (int axis = 0; axis < leading->count; axis++) {
        rows = concatenate_items(scratch, rows, count, &leading->sizes[axis]);
        if (!rows) return NULL;
        count *= leading->sizes[axis];
    }
    ByteValue *values = scratch_alloc(scratch, count, sizeof(ByteValue));
    if (!values) return NULL;
    for (i64 i = 0; i < count; i++)
        if (!read_text_or_ragged_row(scratch, rows[i], format, &values[i])) return NULL;
    return values;
}

/* Does for a byte field what `read_leaf` does for a FIXED leaf. It returns an array that has a
 * ByteValue wherever the column will have a Handle, or NULL if Python has to look at the leaf. */
const char *read_byte_leaf(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                           LeadingAxes *leading) {
    PyObject *const *encoded = leading->is_converted ? object_items(leaf, leading) : NULL;
    ByteValue *values = NULL;
    if (format->storage == VIDEO) {
        if (encoded)
            values =
                read_video_frames(scratch, encoded, count_leading_rows(leading), format->shape[0]);
    } else if (encoded) {
        values = read_encoded(scratch, encoded, count_leading_rows(leading));
    } else if (format->storage == COMPRESSED) {
        values = read_values_to_compress(scratch, leaf, format, leading);
    } else {
        values = read_nested_lists(scratch, leaf, format, leading);
    }
    if (!values) PyErr_Clear();
    return (const char *)values;
}

VECTORISED void copy_xored(char *restrict to, const char *restrict from,
                           const char *restrict reference, i64 size) {
    for (i64 i = 0; i < size; i++)
        to[i] = from[i] ^ reference[i];
}

/* Returns how many bytes differ from the byte before them, which hints at how badly they compress.
 * Counters of one byte vectorise best, so it uses those, and empties them before they overflow. */
VECTORISED static i64 count_changes(const char *data, i64 size) {
    enum { LANES = 64 };
    i64 changes = 0;
    i64 offset = 1;
    while (offset + LANES <= size) {
        unsigned char repeats[LANES] = {0};
        for (int round = 0; round < UCHAR_MAX && offset + LANES <= size; round++) {
            for (int lane = 0; lane < LANES; lane++)
                repeats[lane] += data[offset + lane] == data[offset + lane - 1];
            changes += LANES;
            offset += LANES;
        }
        for (int lane = 0; lane < LANES; lane++)
            changes -= repeats[lane];
    }
    for (; offset < size; offset++)
        changes += data[offset] != data[offset - 1];
    return changes;
}

/* A value is stored as relative if that leaves it less than this fraction of its changes. */
static const double RELATIVE_BELOW = 0.9;

/* Returns new `bytes` for a codec to encode: the value XORed with `reference` if that is simpler,
 * and else the value itself. `is_relative` says which. The reference may be NULL. */
static PyObject *xor_if_simpler(const char *data, const char *reference, i64 size,
                                bool *is_relative) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, size);
    if (!result) return NULL;
    char *copy = PyBytes_AS_STRING(result);
    *is_relative = false;
    if (reference) {
        copy_xored(copy, data, reference, size);
        *is_relative = count_changes(copy, size) < RELATIVE_BELOW * count_changes(data, size);
    }
    if (!*is_relative) memcpy(copy, data, size);
    return result;
}

/* Offers `xor_if_simpler` to Python, which also encodes values outside a write. */
PyObject *python_xor_if_simpler(PyObject *module, PyObject *arguments) {
    Py_buffer value;
    Py_buffer reference;
    if (!PyArg_ParseTuple(arguments, "y*y*", &value, &reference)) return NULL;
    bool is_relative;
    PyObject *result = xor_if_simpler(value.buf, reference.len >= value.len ? reference.buf : NULL,
                                      value.len, &is_relative);
    PyBuffer_Release(&value);
    PyBuffer_Release(&reference);
    return result;
}

/* If a field's reference has not been set yet, this sets it to the first value in the write. The
 * byte after a reference says whether it has been set. The caller holds the lock. */
static void set_reference(const Write *write, i64 leaf) {
    char *reference = write->store->bytes.references[leaf];
    if (!reference) return;
    i64 size = format_bytes(&write->store->formats[leaf]);
    char *is_set = &reference[size];
    for (i64 i = 0; i < write->env_count && !*is_set; i++) {
        const ByteValue *value =
            write->env_writes[i].length ? values_of_row(write, leaf, i, 0) : NULL;
        if (!value || value->is_encoded) continue;
        memcpy(reference, value->data, size);
        atomic_thread_fence(memory_order_release);
        *is_set = true;
    }
}

static bool has_references(const ByteRing *bytes) {
    for (i64 field = 0; field < bytes->leaf_count; field++)
        if (bytes->references[bytes->leaves[field]]) return true;
    return false;
}

/* Sets any references that are missing, and notes the count of loads in `write->loads`. Returns
 * false if it could not take the lock.
 *
 * Once a reference is set, only a load or a clear changes it, and both count as loads. The lock
 * makes sure that neither is under way when the count is read.
 */
static bool prepare_references(Write *write) {
    const Store *store = write->store;
    write->loads = ANY_LOADS;
    if (!has_references(&store->bytes)) return true;
    if (!lock_store(store)) return false;
    for (i64 field = 0; field < store->bytes.leaf_count; field++)
        set_reference(write, store->bytes.leaves[field]);
    write->loads = store->signals[LOADS];
    lock_release(store->lock);
    return true;
}

/* Replaces a value by what the codec's `encode` makes of it. Returns false with an exception set.
 */
static bool encode_value(Scratch *scratch, PyObject *encode, const char *reference,
                         ByteValue *value) {
    bool is_relative;
    BEGIN_RECHECKED_READS;
    PyObject *plain = xor_if_simpler(value->data, reference, value->size, &is_relative);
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

/* Encodes those values of a compressed field that Python has not encoded already. */
static bool encode_leaf(Binding *binding, Scratch *scratch, const Write *write, i64 leaf) {
    PyObject *codec = PyTuple_GET_ITEM(binding->codecs, leaf);
    PyObject *encode = scratch_hold(scratch, PyObject_GetAttrString(codec, "encode"));
    if (!encode) return false;
    const char *reference = write->store->bytes.references[leaf];
    for (i64 i = 0; i < write->env_count; i++) {
        for (i64 row = 0; row < write->env_writes[i].length; row++) {
            ByteValue *value = values_of_row(write, leaf, i, row);
            if (!value || value->is_encoded) continue;
            if (!encode_value(scratch, encode, reference, value)) return false;
        }
    }
    return true;
}

/* Encodes all the compressed fields of a write, outside the lock. Returns DONE, BUSY or RAISED. */
Status encode_write(Binding *binding, Scratch *scratch, Write *write) {
    const Store *store = write->store;
    if (!prepare_references(write)) return BUSY;
    for (i64 field = 0; field < store->bytes.leaf_count; field++) {
        i64 leaf = store->bytes.leaves[field];
        bool has_codec = store->formats[leaf].storage == COMPRESSED;
        if (has_codec && !encode_leaf(binding, scratch, write, leaf)) return RAISED;
    }
    return DONE;
}

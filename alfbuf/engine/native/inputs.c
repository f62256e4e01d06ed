/* Reading the inputs that need no help from Python, which converts or rejects the rest. */
#include "arrays.h"
#include "dlpack.h"

/* An input's values, where they lie. */
typedef struct {
    const char *data;
    Format format;
    const i64 *strides; /* in bytes; NULL if the values are aligned, and side by side */
} Values;

/* Memory or an object that a call holds until it ends. */
struct Loan {
    Loan *next;
    Block *block;
    PyObject *object;
};

const Format INTEGER = {'i', 8}, DOUBLE = {'f', 8};

static PyTypeObject *tensor_type, *array_type, *scalar_type;
const Exchange *exchange;
static PyObject *dtype_name;

/* Methods of torch's C types that take no arguments. */
static struct {
    PyObject *is_neg, *numpy, *untyped_storage, *data_ptr;
} methods;

PyObject *import_attribute(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

static PyTypeObject *import_type(const char *module_name, const char *name) {
    return (PyTypeObject *)import_attribute(module_name, name);
}

#define FIND(type, name) (methods.name = PyObject_GetAttrString((PyObject *)type, #name))

int inputs_init(void) {
    PyTypeObject *storage_type;
    bool is_ready = (tensor_type = import_type("torch", "Tensor")) &&
                    (storage_type = import_type("torch", "UntypedStorage")) &&
                    (array_type = import_type("numpy", "ndarray")) &&
                    (scalar_type = import_type("numpy", "generic")) &&
                    (dtype_name = PyUnicode_InternFromString("dtype")) &&
                    FIND(tensor_type, is_neg) && FIND(tensor_type, numpy) &&
                    FIND(tensor_type, untyped_storage) && FIND(storage_type, data_ptr);
    if (!is_ready) return -1;
    PyObject *capsule =
        PyObject_GetAttrString((PyObject *)tensor_type, "__dlpack_c_exchange_api__");
    const Exchange *found = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (found && found->major == 1 && found->view) exchange = found;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return 0;
}

void scratch_open(Scratch *scratch) {
    scratch->loans = NULL;
    scratch->used = 0;
}

void scratch_close(Scratch *scratch) {
    for (Loan *loan = scratch->loans, *next; loan; loan = next) {
        next = loan->next;
        Py_XDECREF(loan->object);
        if (loan->block) release_block(loan->block);
    }
}

/* The loan is noted at the start of the block itself. */
static void *borrow_block(Scratch *scratch, size_t size) {
    Block *block = take_block(sizeof(Loan) + size);
    if (!block) return NULL;
    Loan *loan = block_data(block);
    *loan = (Loan){.next = scratch->loans, .block = block};
    scratch->loans = loan;
    return loan + 1;
}

/* NULL, with an exception set, if there is no memory. */
void *scratch_take(Scratch *scratch, i64 count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > MOST_BYTES) return PyErr_NoMemory();
    bytes = (bytes + 7) & -8;
    if (bytes > sizeof scratch->room - scratch->used) return borrow_block(scratch, bytes);
    char *start = scratch->room + scratch->used;
    scratch->used += bytes;
    return start;
}

/* Takes over a new reference, which may be NULL. */
PyObject *hold(Scratch *scratch, PyObject *object) {
    Loan *loan = object ? scratch_take(scratch, 1, sizeof(Loan)) : NULL;
    if (!loan) {
        Py_XDECREF(object);
        return NULL;
    }
    *loan = (Loan){.next = scratch->loans, .object = object};
    scratch->loans = loan;
    return object;
}

/* A tensor takes three of these calls, so they go straight to the method's C function. */
static PyObject *call(PyObject *object, PyObject *method) {
    if (Py_IS_TYPE(method, &PyMethodDescr_Type) &&
        Py_TYPE(object)->tp_base == PyDescr_TYPE(method)) {
        const PyMethodDef *definition = ((PyMethodDescrObject *)method)->d_method;
        if (definition->ml_flags == METH_NOARGS) return definition->ml_meth(object, NULL);
    }
    return PyObject_CallOneArg(method, object);
}

/* Takes over a new reference, which may be NULL. */
static bool is_false(PyObject *result) {
    Py_XDECREF(result);
    return result == Py_False;
}

/* NULL if the storage has no memory. */
static const char *start_of_storage(PyObject *storage) {
    PyObject *number = call(storage, methods.data_ptr);
    const char *start = number && PyLong_Check(number) ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return start;
}

static i64 product(const i64 *sizes, i64 count) {
    i64 result = 1;
    while (count--)
        result *= sizes[count];
    return result;
}

static uintptr_t bytes_of(const Format *format) {
    return product(format->shape, format->ndim) * format->itemsize;
}

static bool read_dtype(const Dtype *dtype, Format *format) {
    format->kind = dtype->kind;
    format->itemsize = itemsize_of(dtype);
    return format->itemsize && dtype->byte_order != (PY_LITTLE_ENDIAN ? '>' : '<');
}

static bool open_array(const Array *array, Values *values) {
    *values = (Values){
        .data = array->data,
        .format = {.ndim = array->ndim, .shape = array->shape},
        .strides = ~array->flags & CONTIGUOUS_AND_ALIGNED ? array->strides : NULL,
    };
    return read_dtype(array->dtype, &values->format);
}

static bool open_scalar(Scratch *scratch, PyObject *leaf, Values *values) {
    PyObject *dtype = hold(scratch, PyObject_GetAttr(leaf, dtype_name));
    Py_buffer view;
    if (!dtype || !read_dtype((Dtype *)dtype, &values->format)) return false;
    if (PyObject_GetBuffer(leaf, &view, PyBUF_SIMPLE) < 0) return false;
    values->data = view.buf; /* which lies in the scalar itself */
    PyBuffer_Release(&view);
    return true;
}

/* Python's own numbers, as bools, int64s or float64s, whichever is of the kind that is wanted. */
static bool open_numbers(Scratch *scratch, PyObject **items, i64 count, i64 kind, Values *values) {
    char *data = scratch_take(scratch, count, 8);
    for (i64 at = 0; data && at < count; at++) {
        PyObject *item = items[at];
        bool is_integer = PyLong_CheckExact(item), is_real = is_integer || PyFloat_CheckExact(item);
        if (kind == 'b' && PyBool_Check(item))
            data[at] = item == Py_True;
        else if (kind == 'i' && is_integer)
            ((i64 *)data)[at] = PyLong_AsLongLong(item);
        else if (kind == 'f' && is_real)
            ((double *)data)[at] = PyFloat_AsDouble(item);
        else
            return false;
    }
    values->data = data, values->format.kind = kind, values->format.itemsize = kind == 'b' ? 1 : 8;
    return data && !PyErr_Occurred();
}

static bool is_contiguous(const TensorView *view) {
    uint64_t expected = 1;
    for (int axis = view->ndim - 1; view->strides && axis >= 0; expected *= view->shape[axis--])
        if (view->shape[axis] != 1 && (uint64_t)view->strides[axis] != expected) return false;
    return true;
}

static bool open_view(Scratch *scratch, const TensorView *view, Values *values) {
    if (view->device_type != DLPACK_CPU || view->lanes != 1) return false;
    if (view->type_code >= sizeof DLPACK_KINDS || view->bits < 8) return false;
    const Format format = {
        .kind = DLPACK_KINDS[view->type_code],
        .itemsize = view->bits / 8,
        .ndim = view->ndim,
        .shape = (i64 *)view->shape,
    };
    if (format.kind == 'c') return false; /* it may be a lazy conjugate of what its memory holds */
    *values = (Values){.data = view->data + view->byte_offset, .format = format};
    bool is_aligned = !((uintptr_t)values->data & (format.itemsize - 1));
    if (is_aligned && is_contiguous(view)) return true;
    i64 *strides = view->strides ? scratch_take(scratch, view->ndim, sizeof(i64)) : NULL;
    if (!strides) return false;
    for (int axis = 0; axis < view->ndim; axis++)
        strides[axis] = view->strides[axis] * (u64)format.itemsize;
    values->strides = strides;
    return true;
}

/* Whether all the values of a tensor, whose strides are never negative, lie in its storage. */
static bool lies_within(const Values *values, const char *start, uintptr_t size) {
    const Format *format = &values->format;
    uintptr_t extent = bytes_of(format);
    if (extent && values->strides) {
        extent = format->itemsize;
        for (int axis = 0; axis < format->ndim; axis++)
            extent += (format->shape[axis] - 1) * (uintptr_t)values->strides[axis];
    }
    uintptr_t offset = (uintptr_t)values->data - (uintptr_t)start;
    return offset <= size && extent <= size - offset;
}

/* A tensor's memory is held through its storage, since another thread may assign its `data`. */
static bool open_tensor(Scratch *scratch, PyObject *leaf, Values *values) {
    /* A negated tensor is a lazy view whose memory holds other values. */
    if (!is_false(call(leaf, methods.is_neg))) return false;
    PyObject *storage = hold(scratch, call(leaf, methods.untyped_storage));
    TensorView view;
    if (!storage || (exchange && exchange->view(leaf, &view) < 0)) return false;
    /* Autograd's zeros have no memory, nor do freed tensors and the stand-ins of tracers. */
    const char *start = start_of_storage(storage);
    Py_ssize_t size = start ? PyObject_Size(storage) : 0;
    if (size <= 0) return false;
    if (exchange && !open_view(scratch, &view, values)) return false;
    /* A long copy gives up the GIL, and torch does not resize what NumPy has a view of. */
    if (!exchange || bytes_of(&values->format) >= VERY_LONG_COPY) {
        PyObject *array = hold(scratch, call(leaf, methods.numpy));
        if (!array || Py_TYPE(array) != array_type) return false;
        if (!open_array((Array *)array, values)) return false;
    }
    return lies_within(values, start, size);
}

static bool open_values(Scratch *scratch, PyObject *leaf, i64 kind, Values *values) {
    PyTypeObject *type = Py_TYPE(leaf);
    if (type == array_type) return open_array((Array *)leaf, values);
    if (type == tensor_type) return open_tensor(scratch, leaf, values);
    if (type == &PyList_Type) {
        values->format.ndim = 1, values->format.shape = (i64 *)&((PyVarObject *)leaf)->ob_size;
        return open_numbers(scratch, PySequence_Fast_ITEMS(leaf), Py_SIZE(leaf), kind, values);
    }
    if (PyObject_TypeCheck(leaf, scalar_type)) return open_scalar(scratch, leaf, values);
    return open_numbers(scratch, &leaf, 1, kind, values);
}

static bool shape_fits(const Format *given, const Format *wanted, Outer *outer) {
    if (outer->count < 0) outer->count = clamp(given->ndim - wanted->ndim, 0, 2);
    if (given->ndim != outer->count + wanted->ndim) return false;
    for (int axis = 0; axis < outer->count; axis++) {
        if (outer->sizes[axis] < 0) outer->sizes[axis] = given->shape[axis];
        if (outer->sizes[axis] != given->shape[axis]) return false;
    }
    for (int axis = 0; axis < wanted->ndim; axis++)
        if (given->shape[outer->count + axis] != wanted->shape[axis]) return false;
    return true;
}

/* False if a finite number became infinite. */
VECTORISED static bool narrow(float *to, const double *from, i64 count) {
    int has_infinity = false;
    for (i64 at = 0; at < count; at++) {
        to[at] = from[at];
        has_infinity |= fabsf(to[at]) == INFINITY;
    }
    for (i64 at = 0; has_infinity && at < count; at++)
        if (isinf(to[at]) && !isinf(from[at])) return false;
    return true;
}

/* Between float32 and float64, which gymnasium's rewards need on every step. */
static const char *convert_floats(Scratch *scratch, const char *values, i64 count, i64 itemsize) {
    char *converted = scratch_take(scratch, count, itemsize);
    if (!converted) return NULL;
    if (itemsize == sizeof(float))
        return narrow((float *)converted, (const double *)values, count) ? converted : NULL;
    for (i64 at = 0; at < count; at++)
        ((double *)converted)[at] = ((const float *)values)[at];
    return converted;
}

/* A leaf's values side by side, in the format that is wanted, or NULL if Python has to look. */
const char *open_leaf(Scratch *scratch, PyObject *leaf, const Format *wanted, Outer *outer) {
    Values values = {0};
    const Format *given = &values.format;
    if (!open_values(scratch, leaf, wanted->kind, &values) || !shape_fits(given, wanted, outer)) {
        PyErr_Clear();
        return NULL;
    }
    bool is_same_kind = given->kind == wanted->kind || (outer->is_converted && wanted->kind == 'x');
    bool is_same_size = given->itemsize == wanted->itemsize;
    bool is_other_float =
        given->kind == 'f' && given->itemsize + wanted->itemsize == sizeof(float) + sizeof(double);
    if (!is_same_kind || !(is_same_size || is_other_float)) return NULL;
    if (is_same_size && !values.strides) return values.data;
    i64 count = product(given->shape, given->ndim);
    if (values.strides) {
        char *packed = scratch_take(scratch, count, given->itemsize);
        if (!packed) return NULL;
        pack(packed, values.data, given, values.strides);
        values.data = packed;
    }
    if (is_same_size) return values.data;
    return convert_floats(scratch, values.data, count, wanted->itemsize);
}

/* For 8-byte numbers that are checked before use, so that no other thread may change them. */
void *copy_of_leaf(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer) {
    const char *values = open_leaf(scratch, leaf, format, outer);
    i64 count = product(outer->sizes, most(outer->count, 0));
    void *copy = values ? scratch_take(scratch, count, 8) : NULL;
    return copy ? memcpy(copy, values, 8 * count) : NULL;
}

/* Holds the leaves of `record`, if it has the structure of `outline`, and moves `leaves` on. */
static bool flatten(Scratch *scratch, PyObject *record, PyObject *outline, PyObject ***leaves) {
    if (!hold(scratch, Py_XNewRef(record))) return false;
    if (PyDict_Check(outline)) {
        bool fits = PyDict_Check(record) && PyDict_GET_SIZE(record) == PyDict_GET_SIZE(outline);
        PyObject *key, *inner;
        for (Py_ssize_t at = 0; fits && PyDict_Next(outline, &at, &key, &inner);)
            fits = flatten(scratch, PyDict_GetItemWithError(record, key), inner, leaves);
        return fits;
    }
    if (!PyTuple_Check(outline) && !PyList_Check(outline)) return (*(*leaves)++ = record);
    bool is_alike = Py_TYPE(record) == Py_TYPE(outline);
    PyObject *items = is_alike ? hold(scratch, PySequence_Tuple(record)) : NULL;
    bool fits = items && Py_SIZE(items) == Py_SIZE(outline);
    for (Py_ssize_t at = 0; fits && at < Py_SIZE(outline); at++)
        fits = flatten(scratch, PyTuple_GET_ITEM(items, at), PySequence_Fast_GET_ITEM(outline, at),
                       leaves);
    return fits;
}

/* Fills `leaves`. A record that is converted is a list of them already. */
bool open_record(Scratch *scratch, PyObject *record, PyObject *outline, const Format *formats,
                 i64 count, Outer *outer, const char **leaves) {
    PyObject **objects = scratch_take(scratch, count, sizeof(PyObject *)), **end = objects;
    if (!objects) return false;
    if (outer->is_converted) {
        if (!PyList_Check(record) || Py_SIZE(record) != count) return false;
        objects = PySequence_Fast_ITEMS(record);
    } else if (!flatten(scratch, record, outline, &end)) {
        return PyErr_Clear(), false;
    }
    for (i64 leaf = 0; leaf < count; leaf++) {
        const Format *format = &formats[leaf];
        if (format->packing == FIXED)
            leaves[leaf] = open_leaf(scratch, objects[leaf], format, outer);
        else
            leaves[leaf] = open_byte_leaf(scratch, objects[leaf], format, outer);
        if (!leaves[leaf]) return false;
    }
    return true;
}

/* The items of a list, or of an array of objects, with one observation for each env. Or NULL. */
PyObject *const *items_for_each_env(Scratch *scratch, PyObject *items, PyObject *outline,
                                    i64 envs) {
    const Array *array = Py_TYPE(items) == array_type ? (Array *)items : NULL;
    bool is_list = PyList_CheckExact(items) && !PyList_Check(outline);
    if (!is_list && !(array && array->dtype->kind == 'O' && array->ndim == 1)) return NULL;
    items = hold(scratch, PySequence_Tuple(items));
    return items && Py_SIZE(items) == envs ? PySequence_Fast_ITEMS(items) : NULL;
}

/* The items of a contiguous array of objects with the axes `outer`, or with any if that is NULL. */
PyObject *const *open_objects(PyObject *leaf, Outer *outer) {
    const Array *array = (Array *)leaf;
    if (Py_TYPE(leaf) != array_type || array->dtype->kind != 'O') return NULL;
    if (~array->flags & CONTIGUOUS_AND_ALIGNED) return NULL;
    Format given = {.ndim = array->ndim, .shape = array->shape};
    return !outer || shape_fits(&given, &(Format){0}, outer) ? (PyObject **)array->data : NULL;
}

/* The arrays below come from our own Python code, so they are contiguous and large enough. */

void *array_data(PyObject *array) {
    return ((Array *)array)->data;
}

i64 array_size(PyObject *array) {
    return product(((Array *)array)->shape, ((Array *)array)->ndim);
}

/* -1 for anything but a contiguous array of numbers. */
i64 array_bytes(PyObject *array) {
    Values values;
    bool is_plain = Py_TYPE(array) == array_type && open_array((Array *)array, &values);
    return is_plain && !values.strides ? (i64)bytes_of(&values.format) : -1;
}

char **open_outputs(Scratch *scratch, PyObject *arrays) {
    char **outputs = scratch_take(scratch, Py_SIZE(arrays), sizeof(char *));
    for (i64 at = 0; outputs && at < Py_SIZE(arrays); at++)
        outputs[at] = array_data(PySequence_Fast_GET_ITEM(arrays, at));
    return outputs;
}

/* The values that a tuple of `Setting`s have now. */
double *read_settings(Scratch *scratch, PyObject *settings) {
    double *values = scratch_take(scratch, Py_SIZE(settings), sizeof(double));
    for (i64 at = 0; values && at < Py_SIZE(settings); at++) {
        PyObject *const *setting = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(settings, at));
        PyObject *value = hold(scratch, PyObject_GetAttr(setting[0], setting[1]));
        if (!value || ((values[at] = PyFloat_AsDouble(value)) == -1 && PyErr_Occurred()))
            return NULL;
    }
    return values;
}

/* Recognising the inputs that can be copied as they are. Python converts or rejects the rest. */
#include "dlpack.h"
#include "host.h"

/* The first fields of NumPy's dtype and array, which are the same in all its releases. */
typedef struct {
    PyObject_HEAD
    PyTypeObject *scalar_type;
    char kind, type, byte_order;
} Dtype;

typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    i64 *shape, *strides;
    PyObject *base;
    Dtype *dtype;
    int flags;
} Array;

enum { CONTIGUOUS_AND_ALIGNED = 0x101 };

/* An input's values, side by side. */
typedef struct {
    const char *data;
    Format format;
} Values;

/* Memory or an object that a call holds until it ends. */
struct Loan {
    Loan *next;
    void *memory;
    PyObject *object;
};

const Format INTEGER = {'i', 8}, DOUBLE = {'f', 8};

static PyTypeObject *tensor_type, *array_type, *scalar_type;
static const Exchange *exchange; /* NULL in a torch that does not have it */
static PyObject *dtype_name;
static struct {
    PyObject *is_neg, *numpy, *untyped_storage, *data_ptr, *nbytes;
} methods;

static PyTypeObject *import_type(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return (PyTypeObject *)value;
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
                    FIND(tensor_type, untyped_storage) && FIND(storage_type, data_ptr) &&
                    FIND(storage_type, nbytes);
    if (!is_ready) return -1;
    PyObject *capsule =
        PyObject_GetAttrString((PyObject *)tensor_type, "__dlpack_c_exchange_api__");
    const Exchange *found = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (found && found->major == 1 && found->view) exchange = found;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return 0;
}

void scratch_open(Scratch *scratch) { scratch->loans = NULL, scratch->used = 0; }

void scratch_close(Scratch *scratch) {
    for (Loan *loan = scratch->loans, *next; loan; loan = next) {
        next = loan->next;
        Py_XDECREF(loan->object);
        PyMem_Free(loan->memory);
    }
}

/* NULL, with an exception set, if there is no memory. */
void *scratch_take(Scratch *scratch, i64 count, size_t size) {
    if ((double)count * size > 0x1p60) return PyErr_NoMemory();
    size = (count * size + 7) & -8;
    if (size <= sizeof scratch->room - scratch->used)
        return scratch->room + (scratch->used += size) - size;
    Loan *loan = PyMem_Malloc(sizeof(Loan) + size);
    if (!loan) return PyErr_NoMemory();
    *loan = (Loan){scratch->loans, .memory = loan};
    return (scratch->loans = loan) + 1;
}

/* Takes over a new reference, which may be NULL. */
PyObject *hold(Scratch *scratch, PyObject *object) {
    Loan *loan = object ? scratch_take(scratch, 1, sizeof(Loan)) : NULL;
    if (!loan) {
        Py_XDECREF(object);
        return NULL;
    }
    *loan = (Loan){scratch->loans, .object = object};
    scratch->loans = loan;
    return object;
}

static PyObject *call(Scratch *scratch, PyObject *object, PyObject *method) {
    return hold(scratch, PyObject_CallOneArg(method, object));
}

static uintptr_t call_for_number(Scratch *scratch, PyObject *object, PyObject *method) {
    PyObject *number = call(scratch, object, method);
    return number && PyLong_Check(number) ? PyLong_AsSize_t(number) : 0;
}

static i64 product(const i64 *sizes, i64 count) {
    i64 result = 1;
    while (count--) result *= sizes[count];
    return result;
}

static uintptr_t bytes_of(const Format *format) {
    return product(format->shape, format->ndim) * format->itemsize;
}

static bool read_dtype(const Dtype *dtype, Format *format) {
    static const char sizes[128] = {['?'] = 1,
                                    ['b'] = 1,
                                    ['B'] = 1,
                                    ['h'] = 2,
                                    ['H'] = 2,
                                    ['e'] = 2,
                                    ['i'] = 4,
                                    ['I'] = 4,
                                    ['f'] = 4,
                                    ['l'] = sizeof(long),
                                    ['L'] = sizeof(long),
                                    ['q'] = 8,
                                    ['Q'] = 8,
                                    ['d'] = 8,
                                    ['F'] = 8,
                                    ['D'] = 16};
    format->kind = dtype->kind, format->itemsize = sizes[dtype->type & 127];
    return format->itemsize && dtype->byte_order != (PY_LITTLE_ENDIAN ? '>' : '<');
}

static bool open_array(const Array *array, Values *values) {
    *values = (Values){array->data, {.ndim = array->ndim, .shape = array->shape}};
    return !(~array->flags & CONTIGUOUS_AND_ALIGNED) && read_dtype(array->dtype, &values->format);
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
        if (kind == 'b' && PyBool_Check(item)) data[at] = item == Py_True;
        else if (kind == 'i' && is_integer) ((i64 *)data)[at] = PyLong_AsLongLong(item);
        else if (kind == 'f' && is_real) ((double *)data)[at] = PyFloat_AsDouble(item);
        else return false;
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

/* A tensor's memory is held through its storage, since another thread may assign its `data`. */
static bool open_tensor(Scratch *scratch, PyObject *leaf, Values *values) {
    /* A negated or complex tensor may be a lazy view whose memory holds other values. */
    if (call(scratch, leaf, methods.is_neg) != Py_False) return false;
    PyObject *storage = call(scratch, leaf, methods.untyped_storage);
    TensorView view;
    if (!storage || (exchange && exchange->view(leaf, &view) < 0)) return false;
    /* Autograd's zeros have no memory, nor do freed tensors and the stand-ins of torch's tracers.
     */
    uintptr_t start = call_for_number(scratch, storage, methods.data_ptr);
    uintptr_t size = start ? call_for_number(scratch, storage, methods.nbytes) : 0;
    if (!size) return false;
    bool is_large =
        exchange && product((i64 *)view.shape, view.ndim) * view.bits / 8 >= VERY_LONG_COPY;
    if (!exchange || is_large) { /* torch does not resize what NumPy has a view of */
        PyObject *array = call(scratch, leaf, methods.numpy);
        if (!array || Py_TYPE(array) != array_type || !open_array((Array *)array, values))
            return false;
    } else {
        if (view.device_type != DLPACK_CPU || view.lanes != 1 ||
            view.type_code >= sizeof DLPACK_KINDS)
            return false;
        values->data = view.data + view.byte_offset;
        values->format =
            (Format){DLPACK_KINDS[view.type_code], view.bits / 8, view.ndim, (i64 *)view.shape};
        bool is_aligned = !((uintptr_t)values->data & (values->format.itemsize - 1));
        if (values->format.kind == 'c' || !is_aligned || !is_contiguous(&view)) return false;
    }
    uintptr_t offset = (uintptr_t)values->data - start;
    return offset <= size && bytes_of(&values->format) <= size - offset;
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

/* The values of a leaf in the format that is wanted, or NULL if Python has to look at it. */
const char *open_leaf(Scratch *scratch, PyObject *leaf, const Format *wanted, Outer *outer) {
    Values values = {0};
    Format *given = &values.format;
    if (!open_values(scratch, leaf, wanted->kind, &values) || !shape_fits(given, wanted, outer))
        return PyErr_Clear(), NULL;
    bool is_same_kind = given->kind == wanted->kind || (outer->is_converted && wanted->kind == 'x');
    if (is_same_kind && given->itemsize == wanted->itemsize) return values.data;
    /* Floats are converted here, since gymnasium's rewards need it on every step. */
    if (!is_same_kind || given->kind != 'f' || given->itemsize + wanted->itemsize != 12)
        return NULL;
    i64 count = product(given->shape, given->ndim);
    char *converted = scratch_take(scratch, count, wanted->itemsize);
    if (!converted) return NULL;
    if (wanted->itemsize == 4)
        return narrow((float *)converted, (const double *)values.data, count) ? converted : NULL;
    for (i64 at = 0; at < count; at++) ((double *)converted)[at] = ((const float *)values.data)[at];
    return converted;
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
            fits = flatten(scratch, PyDict_GetItem(record, key), inner, leaves);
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
        else leaves[leaf] = open_byte_leaf(scratch, objects[leaf], format, outer);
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

void *array_data(PyObject *array) { return ((Array *)array)->data; }

i64 array_size(PyObject *array) { return product(((Array *)array)->shape, ((Array *)array)->ndim); }

/* -1 for anything but a contiguous array of numbers. */
i64 array_bytes(PyObject *array) {
    Values values;
    bool is_plain = Py_TYPE(array) == array_type && open_array((Array *)array, &values);
    return is_plain ? (i64)bytes_of(&values.format) : -1;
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

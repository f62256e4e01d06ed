/* Recognising the inputs that can be copied as they are. Python converts or rejects the rest. */
#include "core.h"
#include "dlpack.h"

static PyObject *tensor_type, *array_type, *scalar_type;
static const Exchange *exchange; /* NULL in a torch that does not have it */
static struct {
    PyObject *dtype, *is_neg, *_is_zerotensor, *numpy;
} names;

static PyObject *import_from(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

int sources_init(void) {
    bool ready = (tensor_type = import_from("torch", "Tensor")) &&
                 (array_type = import_from("numpy", "ndarray")) &&
                 (scalar_type = import_from("numpy", "generic")) && INTERN(dtype) &&
                 INTERN(is_neg) && INTERN(_is_zerotensor) && INTERN(numpy);
    if (!ready) return -1;
    PyObject *capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__");
    const Exchange *found = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (found && found->major == 1 && found->view) exchange = found;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return 0;
}

static bool flatten_dict(PyObject *record, PyObject *outline, PyObject *leaves, Py_ssize_t *count) {
    bool fits = PyDict_Check(record) && PyDict_GET_SIZE(record) == PyDict_GET_SIZE(outline);
    PyObject *key, *inner;
    for (Py_ssize_t at = 0; fits && PyDict_Next(outline, &at, &key, &inner);) {
        PyObject *item = Py_XNewRef(PyDict_GetItem(record, key));
        fits = item && flatten_record(item, inner, leaves, count);
        Py_XDECREF(item);
    }
    return fits;
}

static bool flatten_sequence(PyObject *record, PyObject *outline, PyObject *leaves,
                             Py_ssize_t *count) {
    PyObject *items = Py_TYPE(record) == Py_TYPE(outline) ? PySequence_Tuple(record) : NULL;
    bool fits = items && PyTuple_GET_SIZE(items) == Py_SIZE(outline);
    for (Py_ssize_t at = 0; fits && at < Py_SIZE(outline); at++)
        fits = flatten_record(PyTuple_GET_ITEM(items, at), PySequence_Fast_GET_ITEM(outline, at),
                              leaves, count);
    Py_XDECREF(items);
    return fits;
}

bool flatten_record(PyObject *record, PyObject *outline, PyObject *leaves, Py_ssize_t *count) {
    if (PyDict_Check(outline)) return flatten_dict(record, outline, leaves, count);
    if (PyTuple_Check(outline) || PyList_Check(outline))
        return flatten_sequence(record, outline, leaves, count);
    if (*count == PyTuple_GET_SIZE(leaves)) return false;
    PyTuple_SET_ITEM(leaves, (*count)++, Py_NewRef(record));
    return true;
}

/* Whether a new reference is to `expected`. Drops the reference. */
static bool is(PyObject *result, PyObject *expected) {
    bool same = result == expected;
    Py_XDECREF(result);
    return same;
}

static bool shape_fits(const Py_ssize_t *shape, int ndim, const Column *column, Outer *outer) {
    int own = column->rows.ndim - 1;
    if (ndim != outer->count + own) return false;
    for (int axis = 0; axis < outer->count; axis++) {
        if (outer->sizes[axis] == -1) outer->sizes[axis] = shape[axis];
        if (outer->sizes[axis] != shape[axis]) return false;
    }
    for (int axis = 0; axis < own; axis++)
        if (shape[outer->count + axis] != column->rows.shape[1 + axis]) return false;
    return true;
}

static bool stores(const Column *column, char kind, Py_ssize_t itemsize) {
    return column->kind == kind && column->rows.itemsize == itemsize;
}

/* float64 into float32 is done here, since gymnasium's rewards need it on every step. */
static bool type_fits(Source *source, const Column *column, char kind, Py_ssize_t itemsize) {
    source->narrows = kind == 'f' && itemsize == 8 && stores(column, 'f', 4);
    source->stride = column->row_bytes * (source->narrows ? 2 : 1);
    return source->narrows || stores(column, kind, itemsize);
}

static bool open_array(Source *source, PyObject *leaf, const Column *column, Outer *outer) {
    Py_buffer *view = &source->view;
    bool is_scalar = Py_TYPE(leaf) != (PyTypeObject *)array_type;
    /* NumPy takes a while to spell out a format, so it is asked only if the dtype is another. */
    bool is_same =
        column->kind != 'x' && is(PyObject_GetAttr(leaf, names.dtype), column->dtype);
    if (PyObject_GetBuffer(leaf, view, PyBUF_C_CONTIGUOUS | (is_same ? 0 : PyBUF_FORMAT)) < 0)
        return false;
    source->data = view->buf;
    if (is_scalar && view->ndim != 0) return false; /* a date or a string, shown as its bytes */
    char kind = is_same ? column->kind : kind_of(view);
    if (outer->checked && column->kind == 'x' && kind == 'i') kind = 'x';
    return type_fits(source, column, kind, view->itemsize) &&
           shape_fits(view->shape, view->ndim, column, outer);
}

static bool open_number(Source *source, PyObject *leaf, const Column *column, Outer *outer) {
    source->data = (const char *)&source->number;
    if (!shape_fits(NULL, 0, column, outer)) return false;
    if (PyBool_Check(leaf)) {
        source->number.truth = leaf == Py_True;
        return type_fits(source, column, 'b', 1);
    }
    if (column->kind == 'f') {
        source->number.real = PyFloat_AsDouble(leaf);
        return !PyErr_Occurred() && type_fits(source, column, 'f', 8);
    }
    if (!PyLong_CheckExact(leaf)) return false;
    source->number.integer = PyLong_AsLongLong(leaf);
    return !PyErr_Occurred() && type_fits(source, column, 'i', 8);
}

static bool is_contiguous(const TensorView *view) {
    uint64_t expected = 1;
    for (int axis = view->ndim - 1; view->strides && axis >= 0; expected *= view->shape[axis--])
        if (view->shape[axis] != 1 && (uint64_t)view->strides[axis] != expected) return false;
    return true;
}

static bool open_tensor(Source *source, PyObject *leaf, const Column *column, Outer *outer) {
    if (!exchange) {
        /* Zeros that have no memory are left to `as_array`. */
        if (!is(PyObject_CallMethodNoArgs(leaf, names._is_zerotensor), Py_False)) return false;
        PyObject *array = PyObject_CallMethodNoArgs(leaf, names.numpy);
        bool usable = array && open_array(source, array, column, outer);
        Py_XDECREF(array);
        return usable;
    }
    /* A complex or negated tensor may be a lazy view whose memory holds other values. */
    TensorView view;
    if (column->kind == 'c' || !is(PyObject_CallMethodNoArgs(leaf, names.is_neg), Py_False) ||
        exchange->view(leaf, &view) < 0 || view.device_type != DLPACK_CPU || !view.data ||
        view.type_code >= sizeof DLPACK_KINDS || view.lanes != 1)
        return false;
    source->data = view.data + view.byte_offset;
    return type_fits(source, column, DLPACK_KINDS[view.type_code], view.bits / 8) &&
           shape_fits(view.shape, view.ndim, column, outer) && is_contiguous(&view);
}

bool source_open(Source *source, PyObject *leaf, const Column *column, Outer *outer) {
    PyObject *type = (PyObject *)Py_TYPE(leaf);
    bool usable = false;
    if (type == tensor_type)
        usable = open_tensor(source, leaf, column, outer);
    else if (PyFloat_CheckExact(leaf) || PyLong_CheckExact(leaf) || PyBool_Check(leaf))
        usable = open_number(source, leaf, column, outer);
    else if (type == array_type || PyObject_TypeCheck(leaf, (PyTypeObject *)scalar_type))
        usable = open_array(source, leaf, column, outer);
    if (!usable) PyErr_Clear();
    return usable;
}

/* New arrays and tensors. An output's array and its tensor are each a user of one block, which is
 * therefore reused only when both are gone, with all their views. */
#include "arrays.h"
#include "dlpack.h"

enum { MOST_AXES = 64 };

typedef struct {
    int ndim;
    i64 sizes[MOST_AXES];
} Shape;

static void **numpy_functions;
static PyObject *from_numpy, *bfloat16, *int64_dtype, *float32_dtype, *bool_dtype;

static bool add_axes(Shape *shape, PyObject *sizes) {
    if (!PyTuple_Check(sizes) || shape->ndim + PyTuple_GET_SIZE(sizes) > MOST_AXES) {
        PyErr_Format(PyExc_ValueError, "a shape is a tuple of at most %d sizes", MOST_AXES);
        return false;
    }
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(sizes); axis++) {
        i64 size = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, axis));
        if (size < 0) {
            if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a size is negative");
            return false;
        }
        shape->sizes[shape->ndim++] = size;
    }
    return true;
}

static void release_capsule(PyObject *capsule) {
    release_block(PyCapsule_GetPointer(capsule, NULL));
}

/* Its base is a capsule that holds its block. */
static PyObject *make_array(const Shape *shape, PyObject *dtype) {
    size_t bytes = itemsize_of((Dtype *)dtype);
    if (!bytes) return PyErr_Format(PyExc_TypeError, "an output cannot be of %R", dtype);
    for (int axis = 0; axis < shape->ndim; axis++)
        if (__builtin_mul_overflow(bytes, shape->sizes[axis], &bytes)) return PyErr_NoMemory();
    Block *block = take_block(bytes);
    if (!block) return NULL;
    PyObject *capsule = PyCapsule_New(block, NULL, release_capsule);
    if (!capsule) {
        release_block(block);
        return NULL;
    }
    NewFromDescr *new_from_descr = numpy_functions[NEW_FROM_DESCR];
    SetBaseObject *set_base = numpy_functions[SET_BASE_OBJECT];
    PyObject *array = new_from_descr(numpy_functions[ARRAY_TYPE], Py_NewRef(dtype), shape->ndim,
                                     shape->sizes, NULL, block_data(block), WRITEABLE, NULL);
    if (!array)
        Py_DECREF(capsule);
    else if (set_base(array, capsule) < 0)
        Py_CLEAR(array);
    return array;
}

static void release_view(OwnedView *view) {
    release_block(view->owner);
    free(view);
}

static PyObject *tensor_through_python(PyObject *array, bool is_bfloat16) {
    PyObject *tensor = PyObject_CallOneArg(from_numpy, array);
    if (tensor && is_bfloat16)
        Py_SETREF(tensor, PyObject_CallMethod(tensor, "view", "O", bfloat16));
    return tensor;
}

/* Over an array that `make_array` made. That of a bfloat16 tensor holds int16s. */
static PyObject *make_tensor(PyObject *object, bool is_bfloat16) {
    if (!exchange) return tensor_through_python(object, is_bfloat16);
    const Array *array = (Array *)object;
    OwnedView *owned = malloc(sizeof(OwnedView) + 2 * array->ndim * sizeof(int64_t));
    if (!owned) return PyErr_NoMemory();
    int64_t *shape = (int64_t *)(owned + 1);
    int64_t *strides = shape + array->ndim;
    int64_t stride = 1;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        shape[axis] = array->shape[axis];
        strides[axis] = stride;
        stride *= most(shape[axis], 1);
    }
    const char kind = is_bfloat16 ? 'x' : array->dtype->kind;
    *owned = (OwnedView){
        .major = 1,
        .owner = PyCapsule_GetPointer(array->base, NULL),
        .release = release_view,
        .view = {.data = array->data,
                 .device_type = DLPACK_CPU,
                 .ndim = array->ndim,
                 .type_code = strchr(DLPACK_KINDS, kind) - DLPACK_KINDS,
                 .bits = 8 * itemsize_of(array->dtype),
                 .lanes = 1,
                 .shape = shape,
                 .strides = strides},
    };
    share_block(owned->owner);
    void *tensor;
    return exchange->import_owned(owned, &tensor) < 0 ? NULL : tensor;
}

static bool has_arguments(Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return count == wanted;
}

/* new_array(shape, dtype): as numpy.empty. */
static PyObject *new_array(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    Shape shape;
    shape.ndim = 0;
    if (!has_arguments(count, 2) || !add_axes(&shape, arguments[0])) return NULL;
    return make_array(&shape, arguments[1]);
}

/* new_outputs(outer, layouts): a list of arrays and one of their tensors. Each layout is a tuple of
 * the shape that follows `outer`, the array's dtype, and whether the tensor's is bfloat16. */
static PyObject *new_outputs(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    Shape shape;
    shape.ndim = 0;
    if (!has_arguments(count, 2) || !add_axes(&shape, arguments[0])) return NULL;
    const int outer_axes = shape.ndim;
    PyObject *layouts = arguments[1];
    PyObject *arrays = PyList_New(PyTuple_GET_SIZE(layouts));
    PyObject *tensors = PyList_New(PyTuple_GET_SIZE(layouts));
    bool is_made = arrays && tensors;
    for (Py_ssize_t at = 0; is_made && at < PyTuple_GET_SIZE(layouts); at++) {
        PyObject *layout = PyTuple_GET_ITEM(layouts, at);
        PyObject *inner = PyTuple_GET_ITEM(layout, 0);
        PyObject *dtype = PyTuple_GET_ITEM(layout, 1);
        bool is_bfloat16 = PyTuple_GET_ITEM(layout, 2) == Py_True;
        shape.ndim = outer_axes;
        PyObject *array = add_axes(&shape, inner) ? make_array(&shape, dtype) : NULL;
        PyObject *tensor = array ? make_tensor(array, is_bfloat16) : NULL;
        PyList_SET_ITEM(arrays, at, array);
        PyList_SET_ITEM(tensors, at, tensor);
        is_made = tensor;
    }
    PyObject *both = is_made ? PyTuple_Pack(2, arrays, tensors) : NULL;
    Py_XDECREF(arrays);
    Py_XDECREF(tensors);
    return both;
}

/* Takes over a new reference to an array, which may be NULL, and gives its tensor. */
static PyObject *into_tensor(PyObject *array, bool is_bfloat16) {
    PyObject *tensor = array ? make_tensor(array, is_bfloat16) : NULL;
    Py_XDECREF(array);
    return tensor;
}

/* The items in all `rows`, or -1 unless each is `bytes` with a whole number of them. */
static i64 count_items(PyObject *const *rows, i64 count, i64 item_bytes) {
    i64 items = 0;
    for (i64 at = 0; at < count; at++) {
        if (!rows[at] || !PyBytes_Check(rows[at]) || Py_SIZE(rows[at]) % item_bytes) return -1;
        items += Py_SIZE(rows[at]) / item_bytes;
    }
    return items;
}

/* join_ragged(rows, item_shape, dtype, is_bfloat16): the values and lengths of a `Ragged`, from a
 * contiguous array of `bytes`. None if one of those holds a part of an item. */
static PyObject *join_ragged(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    Shape shape;
    shape.ndim = 1;
    if (!has_arguments(count, 4) || !add_axes(&shape, arguments[1])) return NULL;
    const Array *given = (Array *)arguments[0];
    PyObject *const *rows = open_objects(arguments[0], NULL);
    i64 item_bytes = itemsize_of((Dtype *)arguments[2]);
    for (int axis = 1; axis < shape.ndim; axis++)
        item_bytes *= shape.sizes[axis];
    if (!rows || item_bytes <= 0)
        return PyErr_Format(PyExc_ValueError, "expected contiguous objects, and items with bytes");
    const i64 row_count = array_size(arguments[0]);
    shape.sizes[0] = count_items(rows, row_count, item_bytes);
    if (shape.sizes[0] < 0) return Py_NewRef(Py_None);
    PyObject *values = make_array(&shape, arguments[2]);
    shape.ndim = given->ndim;
    for (int axis = 0; axis < given->ndim; axis++)
        shape.sizes[axis] = given->shape[axis];
    PyObject *lengths = values ? make_array(&shape, int64_dtype) : NULL;
    for (i64 at = 0, done = 0; lengths && at < row_count; at++) {
        memcpy((char *)array_data(values) + done, PyBytes_AS_STRING(rows[at]), Py_SIZE(rows[at]));
        ((i64 *)array_data(lengths))[at] = Py_SIZE(rows[at]) / item_bytes;
        done += Py_SIZE(rows[at]);
    }
    lengths = into_tensor(lengths, false);
    if (lengths) values = into_tensor(values, arguments[3] == Py_True);
    PyObject *both = lengths && values ? PyTuple_Pack(2, values, lengths) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(lengths);
    return both;
}

/* One word of each pick or span, as a new tensor of `dtype`. The first two arguments are contiguous
 * int64 `rows`, and an index into their last axis. A bool is whether the word has `mark`. */
static PyObject *words_as(PyObject *dtype, PyObject *const *arguments, i64 mark) {
    const Array *rows = (Array *)arguments[0];
    const i64 word = PyLong_AsLongLong(arguments[1]);
    bool are_rows = array_bytes(arguments[0]) >= 0 && rows->ndim && itemsize_of(rows->dtype) == 8;
    if (!are_rows || word < 0 || word >= rows->shape[rows->ndim - 1])
        return PyErr_Format(PyExc_ValueError, "expected contiguous rows of words, and one's index");
    Shape shape;
    shape.ndim = rows->ndim - 1;
    memcpy(shape.sizes, rows->shape, shape.ndim * sizeof(i64));
    PyObject *array = make_array(&shape, dtype);
    if (!array) return NULL;

    const i64 count = array_size(array);
    const i64 stride = rows->shape[shape.ndim];
    const i64 *from = (const i64 *)rows->data + word;
    void *to = array_data(array);
    if (dtype == int64_dtype)
        for (i64 at = 0; at < count; at++)
            ((i64 *)to)[at] = from[at * stride];
    else if (dtype == float32_dtype)
        for (i64 at = 0; at < count; at++)
            ((float *)to)[at] = ((const double *)from)[at * stride];
    else
        for (i64 at = 0; at < count; at++)
            ((bool *)to)[at] = from[at * stride] & mark;
    return into_tensor(array, false);
}

/* copy_word(rows, word): rows[..., word], as a tensor. */
static PyObject *copy_word(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    return has_arguments(count, 2) ? words_as(int64_dtype, arguments, 0) : NULL;
}

/* copy_real(rows, word): the same as float32s, for a word that holds the bits of a float64. */
static PyObject *copy_real(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    return has_arguments(count, 2) ? words_as(float32_dtype, arguments, 0) : NULL;
}

/* copy_flag(rows, word, mark): whether that word has the bit `mark`, as a tensor. */
static PyObject *copy_flag(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 3)) return NULL;
    const i64 mark = PyLong_AsLongLong(arguments[2]);
    return PyErr_Occurred() ? NULL : words_as(bool_dtype, arguments, mark);
}

#define FUNCTION(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL}
static PyMethodDef functions[] = {
    FUNCTION(new_array),
    FUNCTION(new_outputs),
    FUNCTION(join_ragged),
    FUNCTION(copy_word),
    FUNCTION(copy_real),
    FUNCTION(copy_flag),
    {NULL},
};

static bool find_numpy_functions(void) {
    PyObject *table = import_attribute("numpy._core._multiarray_umath", "_ARRAY_API");
    if (!table) { /* NumPy 1 */
        PyErr_Clear();
        table = import_attribute("numpy.core._multiarray_umath", "_ARRAY_API");
    }
    numpy_functions = table ? PyCapsule_GetPointer(table, NULL) : NULL;
    Py_XDECREF(table);
    return numpy_functions;
}

static PyObject *dtype_named(const char *name) {
    PyObject *type = import_attribute("numpy", "dtype");
    PyObject *dtype = type ? PyObject_CallFunction(type, "s", name) : NULL;
    Py_XDECREF(type);
    return dtype;
}

int outputs_init(PyObject *module) {
    bool is_ready = find_numpy_functions() &&
                    (from_numpy = import_attribute("torch", "from_numpy")) &&
                    (bfloat16 = import_attribute("torch", "bfloat16")) &&
                    (int64_dtype = dtype_named("int64")) &&
                    (float32_dtype = dtype_named("float32")) && (bool_dtype = dtype_named("bool"));
    return is_ready ? PyModule_AddFunctions(module, functions) : -1;
}

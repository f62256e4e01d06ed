/* Making new arrays and tensors. An output's array and its tensor are each a user of one
 * MemoryBlock, which is therefore reused only when both are gone, with all their views.
 *
 * A function here that returns an object returns a new reference, or NULL with an exception set.
 * _host.pyi describes the functions that Python calls.
 */
#include "arrays.h"
#include "dlpack.h"

/* Only `ndim` is set when one is declared, since an initialiser would zero all the sizes too. */
typedef struct {
    int ndim;
    i64 sizes[MOST_AXES];
} Shape;

static void **numpy_functions; /* NumPy's table `_ARRAY_API` */
static PyObject *from_numpy;   /* torch.from_numpy */
static PyObject *bfloat16;     /* torch.bfloat16 */
static PyObject *int64_dtype;
static PyObject *float32_dtype;
static PyObject *bool_dtype;

/* Appends a tuple of sizes to a shape. Returns false with an exception set. */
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

/* Makes an uninitialised, contiguous array. Its base is a capsule that holds its MemoryBlock. */
static PyObject *make_array(const Shape *shape, PyObject *dtype) {
    size_t bytes = itemsize_of((NumpyDtype *)dtype);
    if (!bytes) return PyErr_Format(PyExc_TypeError, "an output cannot be of %R", dtype);
    for (int axis = 0; axis < shape->ndim; axis++)
        if (__builtin_mul_overflow(bytes, shape->sizes[axis], &bytes)) return PyErr_NoMemory();
    MemoryBlock *block = take_block(bytes);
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

static void release_managed_tensor(DLManagedTensorVersioned *managed) {
    release_block(managed->owner);
    free(managed);
}

/* Does the work of `make_tensor` for a release of torch that has no DLPack exchange API. */
static PyObject *tensor_through_python(PyObject *array, bool is_bfloat16) {
    PyObject *tensor = PyObject_CallOneArg(from_numpy, array);
    if (tensor && is_bfloat16)
        Py_SETREF(tensor, PyObject_CallMethod(tensor, "view", "O", bfloat16));
    return tensor;
}

/* Makes a tensor over the memory of an array that `make_array` made. NumPy has no bfloat16, so the
 * array of such a tensor holds int16s. */
static PyObject *make_tensor(PyObject *object, bool is_bfloat16) {
    if (!dlpack_api) return tensor_through_python(object, is_bfloat16);
    const NumpyArray *array = (NumpyArray *)object;
    /* The shape and the strides follow the struct, in the same allocation. */
    DLManagedTensorVersioned *managed = malloc(sizeof *managed + 2 * array->ndim * sizeof(int64_t));
    if (!managed) return PyErr_NoMemory();
    int64_t *shape = (int64_t *)(managed + 1);
    int64_t *strides = shape + array->ndim;
    int64_t stride = 1;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        shape[axis] = array->shape[axis];
        strides[axis] = stride;
        stride *= max64(shape[axis], 1);
    }
    const char kind = is_bfloat16 ? BFLOAT16_KIND : array->dtype->kind;
    *managed = (DLManagedTensorVersioned){
        .major = 1,
        .owner = PyCapsule_GetPointer(array->base, NULL),
        .release = release_managed_tensor,
        .view = {.data = array->data,
                 .device_type = DLPACK_CPU,
                 .ndim = array->ndim,
                 .type_code = strchr(DLPACK_KINDS, kind) - DLPACK_KINDS,
                 .bits = 8 * itemsize_of(array->dtype),
                 .lanes = 1,
                 .shape = shape,
                 .strides = strides},
    };
    share_block(managed->owner);
    void *tensor;
    return dlpack_api->import_owned(managed, &tensor) < 0 ? NULL : tensor;
}

/* Returns whether a call has the right number of arguments, and sets a TypeError if not. */
static bool has_arguments(Py_ssize_t count, Py_ssize_t wanted) {
    if (count != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return count == wanted;
}

/* Makes an uninitialised array, as numpy.empty does. */
static PyObject *new_array(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *sizes = arguments[0];
    PyObject *dtype = arguments[1];
    Shape shape;
    shape.ndim = 0;
    return add_axes(&shape, sizes) ? make_array(&shape, dtype) : NULL;
}

/* The items of the tuple that describes one output of `new_outputs`. */
enum { LAYOUT_SHAPE, LAYOUT_DTYPE, LAYOUT_IS_BFLOAT16 };

/* Makes an array and a tensor for each layout, and returns a list of the arrays and one of the
 * tensors. */
static PyObject *new_outputs(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *leading_sizes = arguments[0];
    PyObject *layouts = arguments[1];
    Shape shape;
    shape.ndim = 0;
    if (!add_axes(&shape, leading_sizes)) return NULL;
    const int leading_axes = shape.ndim;

    PyObject *arrays = PyList_New(PyTuple_GET_SIZE(layouts));
    PyObject *tensors = PyList_New(PyTuple_GET_SIZE(layouts));
    bool is_made = arrays && tensors;
    for (Py_ssize_t i = 0; is_made && i < PyTuple_GET_SIZE(layouts); i++) {
        PyObject *layout = PyTuple_GET_ITEM(layouts, i);
        PyObject *own_sizes = PyTuple_GET_ITEM(layout, LAYOUT_SHAPE);
        PyObject *dtype = PyTuple_GET_ITEM(layout, LAYOUT_DTYPE);
        bool is_bfloat16 = PyTuple_GET_ITEM(layout, LAYOUT_IS_BFLOAT16) == Py_True;
        shape.ndim = leading_axes;
        PyObject *array = add_axes(&shape, own_sizes) ? make_array(&shape, dtype) : NULL;
        PyObject *tensor = array ? make_tensor(array, is_bfloat16) : NULL;
        PyList_SET_ITEM(arrays, i, array);
        PyList_SET_ITEM(tensors, i, tensor);
        is_made = tensor != NULL;
    }
    PyObject *both = is_made ? PyTuple_Pack(2, arrays, tensors) : NULL;
    Py_XDECREF(arrays);
    Py_XDECREF(tensors);
    return both;
}

/* Makes the tensor of an array, and releases the caller's reference to the array. */
static PyObject *into_tensor(PyObject *array, bool is_bfloat16) {
    PyObject *tensor = make_tensor(array, is_bfloat16);
    Py_DECREF(array);
    return tensor;
}

/* Returns how many items of `item_bytes` some rows hold in all, or -1 unless each row is `bytes`
 * with a whole number of them. */
static i64 count_items(PyObject *const *rows, i64 count, i64 item_bytes) {
    i64 items = 0;
    for (i64 i = 0; i < count; i++) {
        if (!rows[i] || !PyBytes_Check(rows[i]) || Py_SIZE(rows[i]) % item_bytes) return -1;
        items += Py_SIZE(rows[i]) / item_bytes;
    }
    return items;
}

/* Makes a tensor of `shape` and `dtype` that holds the bytes of all the rows, one after another. */
static PyObject *concatenate_rows(PyObject *const *rows, i64 count, const Shape *shape,
                                  PyObject *dtype, bool is_bfloat16) {
    PyObject *array = make_array(shape, dtype);
    if (!array) return NULL;
    char *next = array_data(array);
    for (i64 i = 0; i < count; i++) {
        memcpy(next, PyBytes_AS_STRING(rows[i]), Py_SIZE(rows[i]));
        next += Py_SIZE(rows[i]);
    }
    return into_tensor(array, is_bfloat16);
}

/* Makes an int64 tensor that has the number of items in each `bytes` of an array of objects. */
static PyObject *measure_rows(PyObject *row_array, i64 item_bytes) {
    const NumpyArray *given = (NumpyArray *)row_array;
    Shape shape;
    shape.ndim = given->ndim;
    for (int axis = 0; axis < given->ndim; axis++)
        shape.sizes[axis] = given->shape[axis];
    PyObject *array = make_array(&shape, int64_dtype);
    if (!array) return NULL;
    PyObject *const *rows = array_data(row_array);
    i64 *lengths = array_data(array);
    i64 count = array_size(row_array);
    for (i64 i = 0; i < count; i++)
        lengths[i] = Py_SIZE(rows[i]) / item_bytes;
    return into_tensor(array, false);
}

/* Makes the values and the lengths of a `Ragged` from a contiguous array of `bytes`. Returns None
 * if one of those holds only a part of an item. */
static PyObject *join_ragged(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 4)) return NULL;
    PyObject *row_array = arguments[0];
    PyObject *item_shape = arguments[1];
    PyObject *dtype = arguments[2];
    bool is_bfloat16 = arguments[3] == Py_True;

    Shape shape; /* of the values: [items, *item_shape] */
    shape.ndim = 1;
    if (!add_axes(&shape, item_shape)) return NULL;
    i64 item_bytes = itemsize_of((NumpyDtype *)dtype);
    for (int axis = 1; axis < shape.ndim; axis++)
        item_bytes *= shape.sizes[axis];
    PyObject *const *rows = object_items(row_array, NULL);
    if (!rows || item_bytes <= 0)
        return PyErr_Format(PyExc_ValueError, "expected contiguous objects, and items with bytes");
    const i64 row_count = array_size(row_array);
    shape.sizes[0] = count_items(rows, row_count, item_bytes);
    if (shape.sizes[0] < 0) return Py_NewRef(Py_None);

    PyObject *values = concatenate_rows(rows, row_count, &shape, dtype, is_bfloat16);
    PyObject *lengths = values ? measure_rows(row_array, item_bytes) : NULL;
    PyObject *both = lengths ? PyTuple_Pack(2, values, lengths) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(lengths);
    return both;
}

/* Makes a tensor of one field of some anchor infos or row infos. `info_array` is a contiguous int64
 * array of them, and `field_object` is an index into its last axis. By `dtype`, the field is copied
 * as it is, converted from float64 to float32, or tested for the bit `flag`. */
static PyObject *copy_field(PyObject *info_array, PyObject *field_object, PyObject *dtype,
                            i64 flag) {
    const NumpyArray *infos = (NumpyArray *)info_array;
    const i64 field = PyLong_AsLongLong(field_object);
    bool are_infos =
        array_bytes(info_array) >= 0 && infos->ndim && itemsize_of(infos->dtype) == sizeof(i64);
    if (!are_infos || !is_in_range(field, infos->shape[infos->ndim - 1]))
        return PyErr_Format(PyExc_ValueError, "expected contiguous rows of words, and one's index");
    Shape shape;
    shape.ndim = infos->ndim - 1;
    memcpy(shape.sizes, infos->shape, shape.ndim * sizeof(i64));
    PyObject *array = make_array(&shape, dtype);
    if (!array) return NULL;

    const i64 count = array_size(array);
    const i64 stride = infos->shape[shape.ndim];
    const i64 *from = (const i64 *)infos->data + field;
    void *to = array_data(array);
    if (dtype == int64_dtype)
        for (i64 i = 0; i < count; i++)
            ((i64 *)to)[i] = from[i * stride];
    else if (dtype == float32_dtype)
        for (i64 i = 0; i < count; i++)
            ((float *)to)[i] = ((const double *)from)[i * stride];
    else
        for (i64 i = 0; i < count; i++)
            ((bool *)to)[i] = from[i * stride] & flag;
    return into_tensor(array, false);
}

/* Copies an int64 field of some anchor infos or row infos to a tensor. */
static PyObject *copy_word(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *infos = arguments[0];
    PyObject *field = arguments[1];
    return copy_field(infos, field, int64_dtype, 0);
}

/* Copies a float64 field of some anchor infos to a float32 tensor. */
static PyObject *copy_real(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 2)) return NULL;
    PyObject *infos = arguments[0];
    PyObject *field = arguments[1];
    return copy_field(infos, field, float32_dtype, 0);
}

/* Makes a bool tensor that says which row infos have a flag. */
static PyObject *copy_flag(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (!has_arguments(count, 3)) return NULL;
    PyObject *infos = arguments[0];
    PyObject *field = arguments[1];
    const i64 flag = PyLong_AsLongLong(arguments[2]);
    return PyErr_Occurred() ? NULL : copy_field(infos, field, bool_dtype, flag);
}

#define FUNCTION(name)                                                                             \
    {.ml_name = #name, .ml_meth = (PyCFunction)(void (*)(void))name, .ml_flags = METH_FASTCALL}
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
    if (!table) { /* NumPy 1 has the module under another name. */
        PyErr_Clear();
        table = import_attribute("numpy.core._multiarray_umath", "_ARRAY_API");
    }
    numpy_functions = table ? PyCapsule_GetPointer(table, NULL) : NULL;
    Py_XDECREF(table);
    return numpy_functions;
}

static bool find_dtype(PyObject **dtype, const char *name) {
    PyObject *type = import_attribute("numpy", "dtype");
    *dtype = type ? PyObject_CallFunction(type, "s", name) : NULL;
    Py_XDECREF(type);
    return *dtype;
}

static bool find_in_torch(PyObject **value, const char *name) {
    *value = import_attribute("torch", name);
    return *value;
}

/* Looks up what this file needs from torch and NumPy, and adds its functions to the module. Returns
 * 0, or -1 with an exception set. */
int outputs_init(PyObject *module) {
    bool is_ready = find_numpy_functions() && find_in_torch(&from_numpy, "from_numpy") &&
                    find_in_torch(&bfloat16, "bfloat16") && find_dtype(&int64_dtype, "int64") &&
                    find_dtype(&float32_dtype, "float32") && find_dtype(&bool_dtype, "bool");
    return is_ready ? PyModule_AddFunctions(module, functions) : -1;
}

/* Reading arrays, tensors and numbers straight from their memory.
 *
 * Only inputs that need no help are read here. For any other, the function returns NULL or false,
 * and Python then converts the input or raises the error.
 */
#include "arrays.h"
#include "dlpack.h"

/* Describes the memory of one input. Here, `format` has the input's whole shape. */
typedef struct {
    const char *data;
    LeafFormat format;
    const i64 *strides; /* in bytes; NULL if the values are contiguous and aligned */
} InputArray;

const LeafFormat INT64_FORMAT = {.kind = 'i', .itemsize = 8};
const LeafFormat FLOAT64_FORMAT = {.kind = 'f', .itemsize = 8};

const DLPackExchangeAPI *dlpack_api;

static PyTypeObject *tensor_type; /* torch.Tensor */
static PyTypeObject *array_type;  /* numpy.ndarray */
static PyTypeObject *scalar_type; /* numpy.generic */
static PyObject *dtype_name;      /* the string "dtype" */

/* Methods of torch's C types that take no arguments. */
static struct {
    PyObject *is_neg;
    PyObject *numpy;
    PyObject *untyped_storage;
    PyObject *data_ptr;
} methods;

static bool import_type(PyTypeObject **type, const char *module_name, const char *name) {
    *type = (PyTypeObject *)import_attribute(module_name, name);
    return *type;
}

static bool find_method(PyObject **method, PyTypeObject *type, const char *name) {
    *method = PyObject_GetAttrString((PyObject *)type, name);
    return *method;
}

/* Returns torch's DLPack exchange API, or NULL if it has none that can be used. */
static const DLPackExchangeAPI *find_dlpack_api(void) {
    PyObject *capsule =
        PyObject_GetAttrString((PyObject *)tensor_type, "__dlpack_c_exchange_api__");
    const DLPackExchangeAPI *api =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return api && api->major == 1 && api->view ? api : NULL;
}

/* Looks up what this file needs from torch and NumPy. Returns 0, or -1 with an exception set. */
int inputs_init(void) {
    PyTypeObject *storage_type;
    dtype_name = PyUnicode_InternFromString("dtype");
    bool is_ready = dtype_name && import_type(&tensor_type, "torch", "Tensor") &&
                    import_type(&storage_type, "torch", "UntypedStorage") &&
                    import_type(&array_type, "numpy", "ndarray") &&
                    import_type(&scalar_type, "numpy", "generic") &&
                    find_method(&methods.is_neg, tensor_type, "is_neg") &&
                    find_method(&methods.numpy, tensor_type, "numpy") &&
                    find_method(&methods.untyped_storage, tensor_type, "untyped_storage") &&
                    find_method(&methods.data_ptr, storage_type, "data_ptr");
    if (!is_ready) return -1;
    dlpack_api = find_dlpack_api();
    return 0;
}

/* Calls one of `methods`, and returns a new reference. Each tensor takes three such calls, so they
 * go straight to the method's C function where they can. */
static PyObject *call_method(PyObject *object, PyObject *method) {
    if (Py_IS_TYPE(method, &PyMethodDescr_Type) &&
        Py_TYPE(object)->tp_base == PyDescr_TYPE(method)) {
        const PyMethodDef *definition = ((PyMethodDescrObject *)method)->d_method;
        if (definition->ml_flags == METH_NOARGS) return definition->ml_meth(object, NULL);
    }
    return PyObject_CallOneArg(method, object);
}

/* Returns whether a call's result is False, and releases it. The result may be NULL. */
static bool is_false(PyObject *result) {
    Py_XDECREF(result);
    return result == Py_False;
}

/* Returns the address of a torch storage's memory, or NULL if it has none. */
static const char *start_of_storage(PyObject *storage) {
    PyObject *number = call_method(storage, methods.data_ptr);
    const char *start = number && PyLong_Check(number) ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return start;
}

static i64 product(const i64 *sizes, i64 count) {
    i64 result = 1;
    for (i64 i = 0; i < count; i++)
        result *= sizes[i];
    return result;
}

/* Sets a format's kind and item size. Returns false for a dtype that torch does not have, or that
 * is not in this machine's byte order. */
static bool read_dtype(const NumpyDtype *dtype, LeafFormat *format) {
    format->kind = dtype->kind;
    format->itemsize = itemsize_of(dtype);
    return format->itemsize && dtype->byte_order != (PY_LITTLE_ENDIAN ? '>' : '<');
}

/* Each `view_` function describes one type of input in `input`, and returns whether it could. */

static bool view_array(const NumpyArray *array, InputArray *input) {
    *input = (InputArray){
        .data = array->data,
        .format = {.ndim = array->ndim, .shape = array->shape},
        .strides = is_contiguous_and_aligned(array) ? NULL : array->strides,
    };
    return read_dtype(array->dtype, &input->format);
}

static bool view_numpy_scalar(Scratch *scratch, PyObject *scalar, InputArray *input) {
    PyObject *dtype = scratch_hold(scratch, PyObject_GetAttr(scalar, dtype_name));
    if (!dtype || !read_dtype((NumpyDtype *)dtype, &input->format)) return false;
    Py_buffer buffer;
    if (PyObject_GetBuffer(scalar, &buffer, PyBUF_SIMPLE) < 0) return false;
    input->data = buffer.buf; /* This lies in the scalar itself, so it outlives the buffer. */
    PyBuffer_Release(&buffer);
    return true;
}

/* Copies Python's own numbers to bools, int64s or float64s, whichever is of the wanted `kind`. */
static bool view_python_numbers(Scratch *scratch, PyObject **items, i64 count, i64 kind,
                                InputArray *input) {
    char *data = scratch_alloc(scratch, count, sizeof(i64));
    if (!data) return false;
    for (i64 i = 0; i < count; i++) {
        PyObject *item = items[i];
        if (kind == 'b' && PyBool_Check(item))
            data[i] = item == Py_True;
        else if (kind == 'i' && PyLong_CheckExact(item))
            ((i64 *)data)[i] = PyLong_AsLongLong(item);
        else if (kind == 'f' && (PyLong_CheckExact(item) || PyFloat_CheckExact(item)))
            ((double *)data)[i] = PyFloat_AsDouble(item);
        else
            return false;
    }
    input->data = data;
    input->format.kind = kind;
    input->format.itemsize = kind == 'b' ? sizeof(bool) : sizeof(i64);
    return !PyErr_Occurred();
}

static bool is_contiguous(const DLTensor *tensor) {
    if (!tensor->strides) return true;
    uint64_t expected_stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && (uint64_t)tensor->strides[axis] != expected_stride)
            return false;
        expected_stride *= tensor->shape[axis];
    }
    return true;
}

static bool view_dl_tensor(Scratch *scratch, const DLTensor *tensor, InputArray *input) {
    if (tensor->device_type != DLPACK_CPU || tensor->lanes != 1) return false;
    if (tensor->type_code >= sizeof DLPACK_KINDS || tensor->bits < 8) return false;
    const LeafFormat format = {
        .kind = DLPACK_KINDS[tensor->type_code],
        .itemsize = tensor->bits / 8,
        .ndim = tensor->ndim,
        .shape = (i64 *)tensor->shape,
    };
    /* A complex tensor may be a lazy conjugate of what its memory holds. */
    if (format.kind == 'c') return false;
    *input = (InputArray){.data = tensor->data + tensor->byte_offset, .format = format};
    bool is_aligned = !((uintptr_t)input->data & (format.itemsize - 1));
    if (is_aligned && is_contiguous(tensor)) return true;

    i64 *strides = tensor->strides ? scratch_alloc(scratch, tensor->ndim, sizeof(i64)) : NULL;
    if (!strides) return false;
    for (int axis = 0; axis < tensor->ndim; axis++)
        strides[axis] = tensor->strides[axis] * (u64)format.itemsize;
    input->strides = strides;
    return true;
}

/* Returns whether all the values of a tensor lie in the `size` bytes of its storage. A tensor's
 * strides are never negative. */
static bool lies_in_storage(const InputArray *input, const char *start, uintptr_t size) {
    const LeafFormat *format = &input->format;
    uintptr_t extent = format_bytes(format);
    if (extent && input->strides) {
        extent = format->itemsize;
        for (int axis = 0; axis < format->ndim; axis++)
            extent += (format->shape[axis] - 1) * (uintptr_t)input->strides[axis];
    }
    uintptr_t offset = (uintptr_t)input->data - (uintptr_t)start;
    return offset <= size && extent <= size - offset;
}

/* Describes a tensor on the host. The call holds its storage, and not only the tensor, because
 * another thread may assign the tensor's `data`. */
static bool view_tensor(Scratch *scratch, PyObject *tensor, InputArray *input) {
    /* A negated tensor is a lazy view whose memory holds other values. */
    if (!is_false(call_method(tensor, methods.is_neg))) return false;
    PyObject *storage = scratch_hold(scratch, call_method(tensor, methods.untyped_storage));
    if (!storage) return false;
    DLTensor described;
    if (dlpack_api && dlpack_api->view(tensor, &described) < 0) return false;
    /* Autograd's zeros have no memory, nor do freed tensors and the stand-ins of tracers. */
    const char *start = start_of_storage(storage);
    Py_ssize_t size = start ? PyObject_Size(storage) : 0;
    if (size <= 0) return false;
    if (dlpack_api && !view_dl_tensor(scratch, &described, input)) return false;

    /* A very long copy releases the GIL, and another thread could then resize the tensor. So it
     * also goes through NumPy, because torch does not resize what NumPy has a view of. */
    if (!dlpack_api || (u64)format_bytes(&input->format) >= VERY_LONG_COPY) {
        PyObject *array = scratch_hold(scratch, call_method(tensor, methods.numpy));
        if (!array || Py_TYPE(array) != array_type) return false;
        if (!view_array((NumpyArray *)array, input)) return false;
    }
    return lies_in_storage(input, start, size);
}

/* Describes an array, a tensor, a flat list of numbers, or one number. */
static bool view_input(Scratch *scratch, PyObject *leaf, i64 kind, InputArray *input) {
    PyTypeObject *type = Py_TYPE(leaf);
    if (type == array_type) return view_array((NumpyArray *)leaf, input);
    if (type == tensor_type) return view_tensor(scratch, leaf, input);
    if (type == &PyList_Type) {
        input->format.ndim = 1;
        input->format.shape = (i64 *)&((PyVarObject *)leaf)->ob_size;
        return view_python_numbers(scratch, PySequence_Fast_ITEMS(leaf), Py_SIZE(leaf), kind,
                                   input);
    }
    if (PyObject_TypeCheck(leaf, scalar_type)) return view_numpy_scalar(scratch, leaf, input);
    return view_python_numbers(scratch, &leaf, 1, kind, input);
}

/* Returns whether the given shape is the leading axes followed by the wanted shape. It fills in
 * whatever is UNKNOWN in `leading`. */
static bool shape_fits(const LeafFormat *given, const LeafFormat *wanted, LeadingAxes *leading) {
    if (leading->count == UNKNOWN)
        leading->count = clamp(given->ndim - wanted->ndim, 0, MOST_LEADING_AXES);
    if (given->ndim != leading->count + wanted->ndim) return false;
    for (int axis = 0; axis < leading->count; axis++) {
        if (leading->sizes[axis] == UNKNOWN) leading->sizes[axis] = given->shape[axis];
        if (leading->sizes[axis] != given->shape[axis]) return false;
    }
    for (int axis = 0; axis < wanted->ndim; axis++)
        if (given->shape[leading->count + axis] != wanted->shape[axis]) return false;
    return true;
}

/* Converts float64s to float32s. Returns false if a finite number became infinite. */
VECTORISED static bool narrow_floats(float *to, const double *from, i64 count) {
    int has_infinity = false;
    for (i64 i = 0; i < count; i++) {
        to[i] = from[i];
        has_infinity |= fabsf(to[i]) == INFINITY;
    }
    if (!has_infinity) return true;
    for (i64 i = 0; i < count; i++)
        if (isinf(to[i]) && !isinf(from[i])) return false;
    return true;
}

/* Converts float64s to float32s, or the other way round, to give them `itemsize`. This is the only
 * conversion that is not left to Python, because gymnasium's rewards need it on every step. */
static const char *convert_floats(Scratch *scratch, const char *values, i64 count, i64 itemsize) {
    char *converted = scratch_alloc(scratch, count, itemsize);
    if (!converted) return NULL;
    if (itemsize == sizeof(float))
        return narrow_floats((float *)converted, (const double *)values, count) ? converted : NULL;
    for (i64 i = 0; i < count; i++)
        ((double *)converted)[i] = ((const float *)values)[i];
    return converted;
}

/* Returns a leaf's values, contiguous and in the wanted dtype. They are copied only if they have to
 * be. The leaf's shape must be the leading axes followed by the wanted shape. Returns NULL if
 * Python has to look at the leaf, or, with an exception set, if there is no memory. */
const char *read_leaf(Scratch *scratch, PyObject *leaf, const LeafFormat *wanted,
                      LeadingAxes *leading) {
    InputArray input = {0};
    const LeafFormat *given = &input.format;
    if (!view_input(scratch, leaf, wanted->kind, &input) || !shape_fits(given, wanted, leading)) {
        PyErr_Clear();
        return NULL;
    }
    /* NumPy has no bfloat16, so Python converts such a leaf to an array of int16s. */
    bool is_same_kind =
        given->kind == wanted->kind || (leading->is_converted && wanted->kind == BFLOAT16_KIND);
    bool is_same_size = given->itemsize == wanted->itemsize;
    bool is_other_float =
        given->kind == 'f' && given->itemsize + wanted->itemsize == sizeof(float) + sizeof(double);
    if (!is_same_kind || !(is_same_size || is_other_float)) return NULL;
    if (is_same_size && !input.strides) return input.data;

    i64 count = product(given->shape, given->ndim);
    if (leading->most_bytes && count > leading->most_bytes / wanted->itemsize) return NULL;
    if (input.strides) {
        char *contiguous = scratch_alloc(scratch, count, given->itemsize);
        if (!contiguous) return NULL;
        copy_strided(contiguous, input.data, given, input.strides);
        input.data = contiguous;
    }
    if (is_same_size) return input.data;
    return convert_floats(scratch, input.data, count, wanted->itemsize);
}

/* Does what `read_leaf` does for INT64_FORMAT or FLOAT64_FORMAT, but always returns a copy. Use it
 * for numbers that are checked before they are used, so that no other thread can change them in
 * between. */
void *read_leaf_copy(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                     LeadingAxes *leading) {
    const char *values = read_leaf(scratch, leaf, format, leading);
    if (!values) return NULL;
    i64 count = count_leading_rows(leading);
    void *copy = scratch_alloc(scratch, count, format->itemsize);
    return copy ? memcpy(copy, values, count * format->itemsize) : NULL;
}

/* Stores the leaves of `nest` from `*next_leaf` on, and advances that pointer. The call holds each
 * of them. Returns false unless the nest has the same containers as `structure`. */
static bool flatten(Scratch *scratch, PyObject *nest, PyObject *structure, PyObject ***next_leaf) {
    if (!scratch_hold(scratch, Py_XNewRef(nest))) return false;
    if (PyDict_Check(structure)) {
        if (!PyDict_Check(nest) || PyDict_GET_SIZE(nest) != PyDict_GET_SIZE(structure))
            return false;
        Py_ssize_t iterator = 0;
        PyObject *key;
        PyObject *inner;
        while (PyDict_Next(structure, &iterator, &key, &inner))
            if (!flatten(scratch, PyDict_GetItemWithError(nest, key), inner, next_leaf))
                return false;
        return true;
    }
    if (PyTuple_Check(structure) || PyList_Check(structure)) {
        if (Py_TYPE(nest) != Py_TYPE(structure)) return false;
        PyObject *items = scratch_hold(scratch, PySequence_Tuple(nest));
        if (!items || Py_SIZE(items) != Py_SIZE(structure)) return false;
        for (Py_ssize_t i = 0; i < Py_SIZE(structure); i++) {
            PyObject *inner = PySequence_Fast_GET_ITEM(structure, i);
            if (!flatten(scratch, PyTuple_GET_ITEM(items, i), inner, next_leaf)) return false;
        }
        return true;
    }
    **next_leaf = nest;
    *next_leaf += 1;
    return true;
}

/* Reads the `count` leaves of a record into `leaves`, and returns whether it could. A record that
 * Python has converted is a list of leaves, and any other is a nest like `structure`. */
bool read_record(Scratch *scratch, PyObject *record, PyObject *structure, const LeafFormat *formats,
                 i64 count, LeadingAxes *leading, const char **leaves) {
    PyObject **objects;
    if (leading->is_converted) {
        if (!PyList_Check(record) || Py_SIZE(record) != count) return false;
        objects = PySequence_Fast_ITEMS(record);
    } else {
        objects = scratch_alloc(scratch, count, sizeof(PyObject *));
        if (!objects) return false;
        PyObject **next_leaf = objects;
        if (!flatten(scratch, record, structure, &next_leaf)) {
            PyErr_Clear();
            return false;
        }
    }
    for (i64 leaf = 0; leaf < count; leaf++) {
        const LeafFormat *format = &formats[leaf];
        if (format->storage == FIXED)
            leaves[leaf] = read_leaf(scratch, objects[leaf], format, leading);
        else
            leaves[leaf] = read_byte_leaf(scratch, objects[leaf], format, leading);
        if (!leaves[leaf]) return false;
    }
    return true;
}

/* Returns the items of a list, or of a flat array of objects, that has one observation for each of
 * `envs`. Returns NULL for anything else. If an observation is itself a list, as `structure` shows,
 * then a list is not taken for several of them. */
PyObject *const *items_for_each_env(Scratch *scratch, PyObject *items, PyObject *structure,
                                    i64 envs) {
    const NumpyArray *array = Py_TYPE(items) == array_type ? (NumpyArray *)items : NULL;
    bool is_object_array = array && array->dtype->kind == 'O' && array->ndim == 1;
    bool is_list = PyList_CheckExact(items) && !PyList_Check(structure);
    if (!is_list && !is_object_array) return NULL;
    PyObject *tuple = scratch_hold(scratch, PySequence_Tuple(items));
    return tuple && Py_SIZE(tuple) == envs ? PySequence_Fast_ITEMS(tuple) : NULL;
}

/* Returns the items of a contiguous array of objects, or NULL for anything else. If `leading` is
 * not NULL, the array must have exactly those axes. */
PyObject *const *object_items(PyObject *leaf, LeadingAxes *leading) {
    const NumpyArray *array = (NumpyArray *)leaf;
    if (Py_TYPE(leaf) != array_type || array->dtype->kind != 'O') return NULL;
    if (!is_contiguous_and_aligned(array)) return NULL;
    const LeafFormat given = {.ndim = array->ndim, .shape = array->shape};
    const LeafFormat one_object = {.ndim = 0};
    if (leading && !shape_fits(&given, &one_object, leading)) return NULL;
    return (PyObject **)array->data;
}

/* Returns the size in bytes of a contiguous array of numbers, or -1 for anything else. */
i64 array_bytes(PyObject *array) {
    InputArray input;
    if (Py_TYPE(array) != array_type || !view_array((NumpyArray *)array, &input)) return -1;
    return input.strides ? -1 : format_bytes(&input.format);
}

/* The functions below check nothing. Their arguments come from alfbuf's own Python code, whose
 * arrays are contiguous and large enough. */

void *array_data(PyObject *array) {
    return ((NumpyArray *)array)->data;
}

/* Returns the number of items in an array. */
i64 array_size(PyObject *array) {
    return product(((NumpyArray *)array)->shape, ((NumpyArray *)array)->ndim);
}

/* Returns the address of each array in a list or a tuple, or NULL if there is no memory. */
char **output_pointers(Scratch *scratch, PyObject *arrays) {
    char **outputs = scratch_alloc(scratch, Py_SIZE(arrays), sizeof(char *));
    if (!outputs) return NULL;
    for (i64 i = 0; i < Py_SIZE(arrays); i++)
        outputs[i] = array_data(PySequence_Fast_GET_ITEM(arrays, i));
    return outputs;
}

/* Returns the current values of a tuple of `Setting`s, or NULL with an exception set. */
double *read_settings(Scratch *scratch, PyObject *settings) {
    double *values = scratch_alloc(scratch, Py_SIZE(settings), sizeof(double));
    if (!values) return NULL;
    for (i64 i = 0; i < Py_SIZE(settings); i++) {
        PyObject *setting = PyTuple_GET_ITEM(settings, i);
        PyObject *owner = PyTuple_GET_ITEM(setting, SETTING_OWNER);
        PyObject *name = PyTuple_GET_ITEM(setting, SETTING_NAME);
        PyObject *value = scratch_hold(scratch, PyObject_GetAttr(owner, name));
        if (!value) return NULL;
        values[i] = PyFloat_AsDouble(value);
        if (values[i] == -1 && PyErr_Occurred()) return NULL;
    }
    return values;
}

/* Returns the current alpha and eps of an engine that has them, or NULL with an exception set. */
const Weighting *read_weighting(const Binding *binding, Scratch *scratch) {
    return (const Weighting *)read_settings(scratch, binding->weighting);
}

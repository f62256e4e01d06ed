/* The extension module `_host`, and the Python type whose methods are the engine's calls. */
#include "batch.h"
#include "bytes.h"

const Backend *backend;

/* Returns a new reference to a module's attribute, or NULL with an exception set. */
PyObject *import_attribute(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

/* Sets an exception of one of the classes in alfbuf.errors. The format is as in PyErr_Format. */
void set_alfbuf_error(const char *class_name, const char *format, ...) {
    PyObject *error_class = import_attribute("alfbuf.errors", class_name);
    if (!error_class) return;
    va_list values;
    va_start(values, format);
    PyErr_FormatV(error_class, format, values);
    va_end(values);
    Py_DECREF(error_class);
}

/* An instance of the base class of HostEngine. */
typedef struct {
    PyObject_HEAD
    Binding *binding; /* NULL until `bind` is called */
    /* Owns the binding and all that it points to. This is a borrowed reference: the instance's
     * attribute `_binding` holds the real one, where the garbage collector can see it. */
    PyObject *binding_owner;
} EngineObject;

typedef int Call(Binding *binding, Scratch *scratch, PyObject *const *arguments);

/* Makes one call, with a new Scratch. The binding stays alive until the call ends, even if the
 * engine is bound again meanwhile. */
static inline PyObject *run_call(Call *call, Py_ssize_t expected_count, PyObject *self,
                                 PyObject *const *arguments, Py_ssize_t count) {
    EngineObject *engine = (EngineObject *)self;
    if (count != expected_count || !engine->binding)
        return PyErr_Format(PyExc_TypeError, "expected a bound engine, and %zd arguments",
                            expected_count);
    Scratch scratch;
    scratch_open(&scratch);
    PyObject *binding_owner = Py_NewRef(engine->binding_owner);
    int result = call(engine->binding, &scratch, arguments);
    scratch_close(&scratch);
    Py_DECREF(binding_owner);
    return result == RAISED ? NULL : PyLong_FromLong(result);
}

#define ARGUMENTS_1 arguments[0]
#define ARGUMENTS_2 ARGUMENTS_1, arguments[1]
#define ARGUMENTS_3 ARGUMENTS_2, arguments[2]
#define ARGUMENTS_4 ARGUMENTS_3, arguments[3]
#define ARGUMENTS_5 ARGUMENTS_4, arguments[4]
#define ARGUMENTS_6 ARGUMENTS_5, arguments[5]

/* Defines `NAME_method`, which passes its `count` Python arguments to `call_NAME` of calls.h. */
#define DEFINE_METHOD(name, count)                                                                 \
    static int name##_unpacked(Binding *binding, Scratch *scratch, PyObject *const *arguments) {   \
        return call_##name(binding, scratch, ARGUMENTS_##count);                                   \
    }                                                                                              \
    static PyObject *name##_method(PyObject *self, PyObject *const *arguments, Py_ssize_t given) { \
        return run_call(name##_unpacked, count, self, arguments, given);                           \
    }
DEFINE_METHOD(append, 6)
DEFINE_METHOD(sample, 5)
DEFINE_METHOD(read, 5)
DEFINE_METHOD(draw, 3)
DEFINE_METHOD(update, 4)
DEFINE_METHOD(take, 2)
DEFINE_METHOD(copy_rows, 5)
DEFINE_METHOD(copy_values, 6)
DEFINE_METHOD(find_intervals, 3)
DEFINE_METHOD(count_anchors, 2)
DEFINE_METHOD(test_anchors, 4)
DEFINE_METHOD(find_ranks, 4)
DEFINE_METHOD(locate_rows, 3)
DEFINE_METHOD(take_key, 1)
DEFINE_METHOD(find_runs, 4)
DEFINE_METHOD(locate_numbers, 4)
DEFINE_METHOD(shuffle_numbers, 3)
DEFINE_METHOD(take_new, 2)
DEFINE_METHOD(find_statistics, 3)
DEFINE_METHOD(choose_goals, 3)
DEFINE_METHOD(relabels_terminated, 1)
DEFINE_METHOD(put_rewards, 6)

/* Gives the engine a new Binding. _host.pyi describes the arguments. */
static PyObject *bind_method(PyObject *self, PyObject *arguments) {
    Binding binding = {.engine = self, .snapshot_version = -1};
    const char *store_struct;
    Py_ssize_t size;
    PyObject *kept_alive;
    if (!PyArg_ParseTuple(arguments, "y#OOOO!O!", &store_struct, &size, &kept_alive,
                          &binding.structure, &binding.observation_structure, &PyTuple_Type,
                          &binding.weighting, &PyTuple_Type, &binding.codecs))
        return NULL;
    memcpy(&binding.store, store_struct, min64(size, sizeof binding.store));
    PyObject *memory = PyByteArray_FromStringAndSize((const char *)&binding, sizeof binding);
    PyObject *owner = memory ? Py_BuildValue("NO", memory, arguments) : NULL;
    if (!owner) return NULL;

    /* Freeing the old binding may let other threads run, so that comes last. */
    EngineObject *engine = (EngineObject *)self;
    PyObject *old_owner = Py_XNewRef(engine->binding_owner);
    bool is_set = PyObject_SetAttrString(self, "_binding", owner) == 0;
    if (is_set) {
        engine->binding = (Binding *)PyByteArray_AS_STRING(memory);
        engine->binding_owner = owner;
    }
    Py_DECREF(owner);
    Py_XDECREF(old_owner);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

#define METHOD(name)                                                                               \
    {.ml_name = #name,                                                                             \
     .ml_meth = (PyCFunction)(void (*)(void))name##_method,                                        \
     .ml_flags = METH_FASTCALL}
static PyMethodDef methods[] = {
    {.ml_name = "bind", .ml_meth = bind_method, .ml_flags = METH_VARARGS},
    METHOD(append),
    METHOD(sample),
    METHOD(read),
    METHOD(draw),
    METHOD(update),
    METHOD(take),
    METHOD(copy_rows),
    METHOD(copy_values),
    METHOD(find_intervals),
    METHOD(count_anchors),
    METHOD(test_anchors),
    METHOD(find_ranks),
    METHOD(locate_rows),
    METHOD(take_key),
    METHOD(find_runs),
    METHOD(locate_numbers),
    METHOD(shuffle_numbers),
    METHOD(take_new),
    METHOD(find_statistics),
    METHOD(choose_goals),
    METHOD(relabels_terminated),
    METHOD(put_rewards),
    {NULL},
};

static PyTypeObject engine_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name =
        "alfbuf.engine.native._host." Py_STRINGIFY(NativeEngine),
    .tp_basicsize = sizeof(EngineObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = methods,
    .tp_new = PyType_GenericNew,
};

/* `outputs_init` adds the functions that make arrays and tensors. */
static PyMethodDef functions[] = {
    {.ml_name = "crc32", .ml_meth = python_crc32, .ml_flags = METH_VARARGS},
    {.ml_name = "add_leaf_terms", .ml_meth = python_add_leaf_terms, .ml_flags = METH_VARARGS},
    {.ml_name = Py_STRINGIFY(xor_if_simpler),
     .ml_meth = python_xor_if_simpler,
     .ml_flags = METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "alfbuf.engine.native._host",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__host(void) {
    crc_init();
    if (import_backend() < 0 || inputs_init() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    bool is_ready =
        module && PyModule_AddType(module, &engine_type) == 0 && outputs_init(module) == 0 &&
        PyModule_AddIntConstant(module, "STORE_BYTES", sizeof(Store)) == 0 &&
        PyModule_AddIntConstant(module, "PREPARED_PLAN_BYTES", sizeof(PreparedPlan)) == 0;
    if (!is_ready) Py_CLEAR(module);
    return module;
}

/* The Python type whose methods are the engine's calls. */
#include "batch.h"
#include "bytes.h"

const Backend *backend;

typedef struct {
    PyObject_HEAD
    Engine *engine;
    PyObject *binding; /* owns the engine and all that it points to; an attribute keeps it alive */
} Driver;

typedef int (*Call)(Engine *, Scratch *, PyObject *const *);

static inline PyObject *run(Call call, Py_ssize_t wanted, PyObject *self,
                            PyObject *const *arguments, Py_ssize_t count) {
    Driver *driver = (Driver *)self;
    if (count != wanted || !driver->engine)
        return PyErr_Format(PyExc_TypeError, "expected a bound engine, and %zd arguments", wanted);
    Scratch scratch;
    scratch_open(&scratch);
    PyObject *binding = Py_NewRef(driver->binding);
    int status = call(driver->engine, &scratch, arguments);
    scratch_close(&scratch);
    Py_DECREF(binding);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

#define DEFINE_METHOD(call, wanted)                                                                \
    static PyObject *call##_method(PyObject *self, PyObject *const *arguments, Py_ssize_t count) { \
        return run(call, wanted, self, arguments, count);                                          \
    }
DEFINE_METHOD(find_intervals, 3)
DEFINE_METHOD(count_anchors, 2)
DEFINE_METHOD(test_anchors, 4)
DEFINE_METHOD(find_ranks, 4)
DEFINE_METHOD(locate_rows, 3)
DEFINE_METHOD(choose_goals, 3)
DEFINE_METHOD(take_key, 1)
DEFINE_METHOD(find_runs, 4)
DEFINE_METHOD(locate_numbers, 4)
DEFINE_METHOD(shuffle_numbers, 3)
DEFINE_METHOD(take_new, 2)
DEFINE_METHOD(find_statistics, 3)
DEFINE_METHOD(relabels_terminated, 1)
DEFINE_METHOD(put_rewards, 6)
DEFINE_METHOD(append, 6)
DEFINE_METHOD(draw, 3)
DEFINE_METHOD(read_at, 5)
DEFINE_METHOD(sample, 5)
DEFINE_METHOD(update, 4)
DEFINE_METHOD(take, 2)
DEFINE_METHOD(gather, 5)
DEFINE_METHOD(read_values, 6)

/* Its second argument keeps alive the arrays that the words point to. */
static PyObject *bind(PyObject *self, PyObject *arguments) {
    Engine engine = {.driver = self, .snapshot_version = -1};
    const char *words;
    Py_ssize_t size;
    PyObject *arrays;
    if (!PyArg_ParseTuple(arguments, "y#OOOO!O!", &words, &size, &arrays, &engine.outline,
                          &engine.observation_outline, &PyTuple_Type, &engine.weighting,
                          &PyTuple_Type, &engine.codecs))
        return NULL;
    memcpy(&engine.store, words, least(size, sizeof engine.store));
    PyObject *memory = PyByteArray_FromStringAndSize((const char *)&engine, sizeof engine);
    PyObject *binding = memory ? Py_BuildValue("NO", memory, arguments) : NULL;
    if (!binding) return NULL;

    /* Freeing the old binding may let other threads run, so that comes last. */
    Driver *driver = (Driver *)self;
    PyObject *old_binding = Py_XNewRef(driver->binding);
    bool is_kept = PyObject_SetAttrString(self, "_binding", binding) == 0;
    if (is_kept) {
        driver->engine = (Engine *)PyByteArray_AS_STRING(memory);
        driver->binding = binding;
    }
    Py_DECREF(binding);
    Py_XDECREF(old_binding);
    return is_kept ? Py_NewRef(Py_None) : NULL;
}

#define METHOD(name, call) {name, (PyCFunction)(void (*)(void))call##_method, METH_FASTCALL}
static PyMethodDef methods[] = {
    METHOD("find_intervals", find_intervals),
    METHOD("count_anchors", count_anchors),
    METHOD("test_anchors", test_anchors),
    METHOD("find_ranks", find_ranks),
    METHOD("locate_rows", locate_rows),
    METHOD("choose_goals", choose_goals),
    METHOD("take_key", take_key),
    METHOD("find_runs", find_runs),
    METHOD("locate_numbers", locate_numbers),
    METHOD("shuffle_numbers", shuffle_numbers),
    METHOD("take_new", take_new),
    METHOD("find_statistics", find_statistics),
    METHOD("relabels_terminated", relabels_terminated),
    METHOD("put_rewards", put_rewards),
    {"bind", bind, METH_VARARGS},
    METHOD("append", append),
    METHOD("draw", draw),
    METHOD("read", read_at),
    METHOD("sample", sample),
    METHOD("update", update),
    METHOD("take", take),
    METHOD("copy_rows", gather),
    METHOD("copy_values", read_values),
    {NULL},
};

static PyTypeObject driver_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "alfbuf.engine.native._host.Driver",
    .tp_basicsize = sizeof(Driver),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = methods,
    .tp_new = PyType_GenericNew,
};

static PyMethodDef functions[] = {{"crc32", crc32_of, METH_VARARGS},
                                  {"add_leaf_terms", add_leaf_terms, METH_VARARGS},
                                  {"plainer", plainer_of, METH_VARARGS},
                                  {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "alfbuf.engine.native._host", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__host(void) {
    crc_init();
    if (import_backend() < 0) return NULL;
    PyObject *module = inputs_init() < 0 ? NULL : PyModule_Create(&definition);
    bool is_ready = module && PyModule_AddType(module, &driver_type) == 0 &&
                    outputs_init(module) == 0 &&
                    PyModule_AddIntConstant(module, "STORE_BYTES", sizeof(Store)) == 0 &&
                    PyModule_AddIntConstant(module, "PROGRAM_BYTES", sizeof(PreparedPlan)) == 0;
    if (!is_ready) Py_CLEAR(module);
    return module;
}

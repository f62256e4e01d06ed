/* The Python type whose methods are the engine's calls. */
#include "batch.h"
#include "bytes.h"

const Backend *backend;

typedef int (*Call)(Engine *, Scratch *, PyObject *const *);

static inline PyObject *run(Call call, Py_ssize_t wanted, PyObject *self,
                            PyObject *const *arguments, Py_ssize_t count) {
    if (count != wanted || !((Engine *)self)->outline)
        return PyErr_Format(PyExc_TypeError, "expected a bound engine, and %zd arguments", wanted);
    Scratch scratch;
    scratch_open(&scratch);
    int status = call((Engine *)self, &scratch, arguments);
    scratch_close(&scratch);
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
DEFINE_METHOD(continue_pass, 4)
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

/* The caller keeps alive the arrays that the words point to, and the objects. */
static PyObject *bind(PyObject *object, PyObject *arguments) {
    Engine *self = (Engine *)object;
    const char *words;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#OOO!O!", &words, &size, &self->outline,
                          &self->observation_outline, &PyTuple_Type, &self->weighting,
                          &PyTuple_Type, &self->codecs))
        return NULL;
    memcpy(&self->store, words, least(size, sizeof self->store));
    self->snapshot_version = -1;
    return Py_NewRef(Py_None);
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
    METHOD("continue_pass", continue_pass),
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
    .tp_basicsize = sizeof(Engine),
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
                    PyModule_AddIntConstant(module, "PROGRAM_BYTES", sizeof(Program)) == 0;
    if (!is_ready) Py_CLEAR(module);
    return module;
}

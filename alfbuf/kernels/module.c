/* The extension module, and how its functions borrow arrays. */
#include "core.h"

char kind_of(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (format[0] == 'Z') return 'c';
    if (format[0] == '\0' || format[1] != '\0') return '?'; /* a record, or a stated byte order */
    if (format[0] == '?') return 'b';
    if (strchr("bhilq", format[0])) return 'i';
    if (strchr("BHILQ", format[0])) return 'u';
    return strchr("efd", format[0]) ? 'f' : '?';
}

void *borrow(Loans *loans, PyObject *array, char kind, Access access, Py_ssize_t *length) {
    Py_buffer *view = &loans->views[loans->count];
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | access) < 0)
        return NULL;
    loans->count++;
    if (kind_of(view) != kind || view->itemsize != 8 || (uintptr_t)view->buf % 8 || !view->buf) {
        PyErr_Format(PyExc_TypeError, "expected an aligned array of %s",
                     kind == 'i' ? "int64" : "float64");
        return NULL;
    }
    *length = view->len / 8;
    return view->buf;
}

void give_back(Loans *loans) {
    while (loans->count) PyBuffer_Release(&loans->views[--loans->count]);
}

static PyMethodDef functions[] = {
    {"gather", gather, METH_VARARGS, NULL},
    {"locate", locate, METH_VARARGS, NULL},
    {"resolve", resolve, METH_VARARGS, NULL},
    {"episode_bounds", episode_bounds, METH_VARARGS, NULL},
    {"nearby_rows", nearby_rows, METH_VARARGS, NULL},
    {"look_ahead", look_ahead, METH_VARARGS, NULL},
    {"survey", survey, METH_VARARGS, NULL},
    {"tree_set", tree_set, METH_VARARGS, NULL},
    {"tree_find", tree_find, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "alfbuf.kernels._core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void) {
    if (sources_init() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddType(module, &MonitorType) < 0 || PyModule_AddType(module, &WriterType) < 0))
        Py_CLEAR(module);
    return module;
}

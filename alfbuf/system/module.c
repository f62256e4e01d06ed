/* The module _native, and its functions. _native.pyi describes them. */
#include "native.h"

#ifndef _WIN32
#include <sys/mman.h>
#endif

const Backend *backend;

typedef struct {
    _Atomic uint32_t posts;
    _Atomic uint32_t sleepers; /* A killed sleeper stays counted, which only costs wake-ups. */
} Semaphore;

/* Fills `view` with the buffer of `memory`, which the caller must release. Returns false, with an
 * exception, unless that has at least `size` writable bytes and is aligned as an int64. */
bool borrow_words(PyObject *memory, size_t size, Py_buffer *view) {
    if (PyObject_GetBuffer(memory, view, PyBUF_WRITABLE) < 0) return false;
    if ((size_t)view->len >= size && (uintptr_t)view->buf % sizeof(int64_t) == 0) return true;
    PyBuffer_Release(view);
    PyErr_Format(PyExc_ValueError, "expected %zu bytes at an address that 8 divides", size);
    return false;
}

/* Converts seconds to a double, for the format "O&" of PyArg_Parse. None becomes infinity. */
int as_timeout(PyObject *seconds, void *timeout) {
    *(double *)timeout = seconds == Py_None ? INFINITY : PyFloat_AsDouble(seconds);
    return !PyErr_Occurred();
}

static PyObject *choose_backend(PyObject *module, PyObject *name) {
#if HAS_LINUX_BACKEND
    if (!backend && PyUnicode_CompareWithASCIIString(name, "linux") == 0) backend = &linux_backend;
#endif
    if (!backend) {
        portable_start();
        backend = &portable_backend;
    }
    return PyCapsule_New((void *)backend, BACKEND_CAPSULE, NULL);
}

static PyObject *fence(PyObject *module, PyObject *unused) {
    atomic_thread_fence(memory_order_seq_cst);
    Py_RETURN_NONE;
}

static PyObject *reset_mutex(PyObject *module, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"mutex", "is_recursive", NULL};
    PyObject *memory;
    int is_recursive;
    Py_buffer view;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "Op", names, &memory, &is_recursive) ||
        !borrow_words(memory, sizeof(Mutex), &view))
        return NULL;
    int status = backend->reset(view.buf, is_recursive);
    PyBuffer_Release(&view);
    errno = status;
    return status ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *holder_of(PyObject *module, PyObject *memory) {
    Py_buffer view;
    if (!borrow_words(memory, sizeof(Mutex), &view)) return NULL;
    int holder = mutex_holder(view.buf);
    PyBuffer_Release(&view);
    return PyLong_FromLong(holder);
}

static PyObject *post(PyObject *module, PyObject *memory) {
    Py_buffer view;
    if (!borrow_words(memory, sizeof(Semaphore), &view)) return NULL;
    Semaphore *semaphore = view.buf;
    semaphore->posts++;
    if (semaphore->sleepers) backend->wake_all(&semaphore->posts);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *take_post(PyObject *module, PyObject *memory) {
    Py_buffer view;
    if (!borrow_words(memory, sizeof(Semaphore), &view)) return NULL;
    Semaphore *semaphore = view.buf;
    uint32_t found = semaphore->posts;
    while (found && !atomic_compare_exchange_weak(&semaphore->posts, &found, found - 1))
        continue;
    PyBuffer_Release(&view);
    return PyBool_FromLong(found != 0);
}

static PyObject *await_post(PyObject *module, PyObject *arguments) {
    PyObject *memory;
    double seconds;
    Py_buffer view;
    if (!PyArg_ParseTuple(arguments, "Od", &memory, &seconds) ||
        !borrow_words(memory, sizeof(Semaphore), &view))
        return NULL;
    Semaphore *semaphore = view.buf;
    semaphore->sleepers++;
    Py_BEGIN_ALLOW_THREADS
    backend->sleep(&semaphore->posts, 0, seconds);
    Py_END_ALLOW_THREADS
    semaphore->sleepers--;
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

#ifndef _WIN32
static PyObject *register_process(PyObject *module, PyObject *registry) {
    int descriptor = PyObject_AsFileDescriptor(registry);
    if (descriptor < 0) return NULL;
    portable_register_process(descriptor);
    Py_RETURN_NONE;
}

static PyObject *write_back(PyObject *module, PyObject *mapped) {
    Py_buffer view;
    int status;
    if (!borrow_words(mapped, 0, &view)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = msync(view.buf, view.len, MS_SYNC);
    Py_END_ALLOW_THREADS
    PyObject *result = status < 0 ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
    PyBuffer_Release(&view);
    return result;
}
#endif

static PyMethodDef functions[] = {
    {"choose_backend", choose_backend, METH_O},
    {"fence", fence, METH_NOARGS},
    {"reset_mutex", AS_METHOD(reset_mutex), METH_VARARGS | METH_KEYWORDS},
    {"holder_of", holder_of, METH_O},
    {"post", post, METH_O},
    {"take_post", take_post, METH_O},
    {"await_post", await_post, METH_VARARGS},
#ifndef _WIN32
    {"register_process", register_process, METH_O},
    {"write_back", write_back, METH_O},
#endif
    {NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "alfbuf.system._native",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    bool is_ready = PyModule_AddType(module, &lock_type) == 0 &&
                    PyModule_AddType(module, &event_type) == 0 &&
                    PyModule_AddIntMacro(module, HAS_LINUX_BACKEND) == 0 &&
                    PyModule_AddIntConstant(module, "MUTEX_BYTES", sizeof(Mutex)) == 0 &&
                    PyModule_AddIntConstant(module, "STORE_ID_AT", offsetof(Lock, store_id)) == 0;
    if (!is_ready) Py_CLEAR(module);
    return module;
}

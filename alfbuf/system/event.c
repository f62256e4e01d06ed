/* The Python type behind alfbuf.ipc.Event: a flag that a lock guards.
 *
 * Its word counts the sets and the clears. So it is odd while the flag is set, and a waiter notices
 * even a set that was cleared before it woke. Waiters sleep on the lock's count of changes.
 */
#include "native.h"

/* `set` wakes the waiters before it changes the word, under the lock. So a waiter takes the lock,
 * for at most this long, before it looks at the word. */
static const double SETTER_WAIT_SECONDS = 0.02;

typedef struct {
    PyObject_HEAD
    LockObject *lock_object; /* NULL until `__init__` */
    Py_buffer memory;
} EventObject;

/* Returns the event's word, or NULL with an exception if a subclass has not called `__init__`. */
static _Atomic int64_t *count_of(EventObject *self) {
    if (self->lock_object) return self->memory.buf;
    PyErr_SetString(PyExc_RuntimeError, "the event's __init__ was not called");
    return NULL;
}

static PyObject *is_set(EventObject *self, PyObject *unused) {
    _Atomic int64_t *count = count_of(self);
    return count ? PyBool_FromLong(*count & 1) : NULL;
}

static PyObject *set(EventObject *self, PyObject *unused) {
    _Atomic int64_t *count = count_of(self);
    if (!count || take_lock(self->lock_object, INFINITY) < 0) return NULL;
    lock_notify(shared_lock_of(self->lock_object));
    *count |= 1;
    lock_release(shared_lock_of(self->lock_object));
    Py_RETURN_NONE;
}

static PyObject *clear(EventObject *self, PyObject *unused) {
    _Atomic int64_t *count = count_of(self);
    if (!count || take_lock(self->lock_object, INFINITY) < 0) return NULL;
    *count += *count & 1; /* This makes an odd count even, and leaves an even one. */
    lock_release(shared_lock_of(self->lock_object));
    Py_RETURN_NONE;
}

static PyObject *wait_until_set(EventObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"timeout", NULL};
    double timeout = INFINITY;
    _Atomic int64_t *count = count_of(self);
    if (!count ||
        !PyArg_ParseTupleAndKeywords(arguments, keywords, "|O&:wait", names, as_timeout, &timeout))
        return NULL;
    Lock *lock = shared_lock_of(self->lock_object);
    int64_t wanted = *count | 1; /* the count at the next set, or now if the flag is set */
    double deadline = now() + timeout;
    while (*count < wanted) {
        uint32_t seen = lock->version;
        int is_taken = take_lock(self->lock_object, SETTER_WAIT_SECONDS);
        if (is_taken == 1) lock_release(lock);
        if (is_taken < 0 || PyErr_CheckSignals() < 0) return NULL;
        double left = deadline - now();
        if (*count >= wanted || !(left > 0)) break;
        if (is_taken) wait_for_change(lock, seen, left);
    }
    return PyBool_FromLong(*count >= wanted);
}

static int initialize(EventObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"lock", "word", NULL};
    LockObject *lock_object;
    PyObject *word;
    if (self->lock_object) {
        PyErr_SetString(PyExc_RuntimeError, "the event has its memory already");
        return -1;
    }
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O", names, &lock_type, &lock_object,
                                     &word))
        return -1;
    if (!shared_lock_of(lock_object) || !borrow_words(word, sizeof(int64_t), &self->memory))
        return -1;
    self->lock_object = (LockObject *)Py_NewRef(lock_object);
    return 0;
}

static int traverse(EventObject *self, visitproc visit, void *arg) {
    Py_VISIT(self->lock_object);
    return 0;
}

static void deallocate(EventObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->lock_object);
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"is_set", AS_METHOD(is_set), METH_NOARGS,
     "is_set($self, /)\n--\n\n"
     "Returns whether the flag is set."},
    {"set", AS_METHOD(set), METH_NOARGS,
     "set($self, /)\n--\n\n"
     "Sets the flag and wakes all waiters."},
    {"clear", AS_METHOD(clear), METH_NOARGS,
     "clear($self, /)\n--\n\n"
     "Clears the flag."},
    {"wait", AS_METHOD(wait_until_set), METH_VARARGS | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "Waits until the flag is set, however briefly.\n\n"
     "Args:\n"
     "    timeout: the most seconds to wait, or None for no limit.\n\n"
     "Returns:\n"
     "    True if the flag was set, and False if the time ran out."},
    {NULL},
};

PyTypeObject event_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "alfbuf.system._native.Event",
    .tp_basicsize = sizeof(EventObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)initialize,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)deallocate,
    .tp_methods = methods,
};

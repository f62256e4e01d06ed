/* The Python type behind alfbuf.ipc.RLock.
 *
 * Python raises KeyboardInterrupt only while it runs Python code. None runs between `__enter__`
 * and the `with` block, or before `__exit__`, and an exception in a hook releases the lock. So
 * Ctrl-C never leaves it held. _native.pyi describes the methods and the hooks.
 */
#include "native.h"

/* A signal that arrives just before a sleep, or at another thread, does not end that sleep. So no
 * sleep is longer than this. */
static const double LONGEST_SLEEP_SECONDS = 0.2;
/* How long a lock from `when` leaves the mutex to others before it tries again. */
static const double RETRY_SECONDS = 1e-4;

struct LockObject {
    PyObject_HEAD
    Lock *lock;        /* NULL until `__init__` */
    PyObject *repair;  /* a hook, or NULL */
    PyObject *refresh; /* a hook, or NULL */

    /* Only a lock that `when` made has these. */
    LockObject *origin; /* the lock that owns the memory */
    PyObject *is_ready;
    double max_wait;

    /* Only a lock that `when` did not make has these. */
    Py_buffer memory;
    Py_ssize_t acquisitions; /* the open calls of `acquire`, each with a reference to this object */
};

static LockObject *origin_of(LockObject *self) {
    return self->origin ? self->origin : self;
}

/* Returns the lock's memory, or NULL with an exception if a subclass has not called `__init__`. */
Lock *shared_lock_of(LockObject *self) {
    if (!self->lock) PyErr_SetString(PyExc_RuntimeError, "the lock's __init__ was not called");
    return self->lock;
}

/* The next four functions return 1 for yes, 0 for no, or -1 with an exception. */

/* Whether it took the mutex within `timeout` seconds. It handles signals while it waits. */
static int take_mutex(Lock *lock, double timeout) {
    if (lock_take_mutex(lock, 0)) return 1;
    double deadline = now() + timeout;
    for (double left = timeout; left > 0; left = deadline - now()) {
        if (PyErr_CheckSignals() < 0) return -1;
        if (lock_take_mutex(lock, Py_MIN(left, LOCK_WAIT_SECONDS))) return 1;
    }
    return 0;
}

/* Whether the hook returned a true value. With NULL as `argument`, the hook gets none. */
static int call_hook(PyObject *hook, PyObject *argument) {
    PyObject *result = PyObject_CallFunctionObjArgs(hook, argument, NULL);
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

/* Runs the hooks for a new holder of the mutex, and says whether the holder should keep it. That is
 * no only if `may_retry` is set and `is_ready` says no. */
static int run_hooks(LockObject *self, bool may_retry) {
    if (lock_needs_repair(self->lock)) {
        if (self->repair && call_hook(self->repair, NULL) < 0) return -1;
        self->lock->is_mid_change = false;
    }
    bool is_outermost = !lock_is_nested(self->lock);
    if (self->refresh && call_hook(self->refresh, is_outermost ? Py_True : Py_False) < 0) return -1;
    return may_retry && is_outermost ? call_hook(self->is_ready, NULL) : 1;
}

/* Whether it took the lock within `timeout` seconds and ran its hooks. If not, it holds nothing
 * new. */
int take_lock(LockObject *self, double timeout) {
    if (!shared_lock_of(self)) return -1;
    double began = self->is_ready ? now() : 0;
    for (double waited = 0;; waited = now() - began) {
        int is_taken = take_mutex(self->lock, timeout - waited);
        if (is_taken != 1) return is_taken;
        int is_kept = run_hooks(self, waited < Py_MIN(self->max_wait, timeout));
        if (is_kept == 1) return 1;
        lock_release(self->lock);
        if (is_kept < 0 || PyErr_CheckSignals() < 0) return -1;
        Py_BEGIN_ALLOW_THREADS
        sleep_for(RETRY_SECONDS);
        Py_END_ALLOW_THREADS
    }
}

/* Waits while the lock's version is `seen`, for at most `timeout` seconds. It may return early. */
void wait_for_change(Lock *lock, uint32_t seen, double timeout) {
    lock_wait_at_most(lock, seen, timeout > 0 ? Py_MIN(timeout, LONGEST_SLEEP_SECONDS) : 0);
}

static PyObject *enter(LockObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"timeout", NULL};
    double timeout = INFINITY;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O&:__enter__", names, as_timeout,
                                     &timeout))
        return NULL;
    int is_taken = take_lock(self, timeout);
    return is_taken < 0 ? NULL : PyBool_FromLong(is_taken);
}

static PyObject *leave(LockObject *self, PyObject *const *error, Py_ssize_t count) {
    if (!shared_lock_of(self)) return NULL;
    lock_release(self->lock);
    Py_RETURN_NONE;
}

static PyObject *acquire(LockObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"block", "timeout", NULL};
    int blocks = true;
    double timeout = INFINITY;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|pO&:acquire", names, &blocks,
                                     as_timeout, &timeout))
        return NULL;
    int is_taken = take_lock(self, blocks ? timeout : 0);
    if (is_taken == 1) {
        /* The kernel's list of held mutexes points into their memory, which must stay mapped. */
        origin_of(self)->acquisitions++;
        Py_INCREF(origin_of(self));
    }
    return is_taken < 0 ? NULL : PyBool_FromLong(is_taken);
}

static PyObject *release(LockObject *self, PyObject *unused) {
    if (!shared_lock_of(self)) return NULL;
    if (!backend->is_mine(&self->lock->mutex))
        return PyErr_Format(PyExc_AssertionError, "this thread does not hold the lock");
    lock_release(self->lock);
    if (origin_of(self)->acquisitions) {
        origin_of(self)->acquisitions--;
        Py_DECREF(origin_of(self));
    }
    Py_RETURN_NONE;
}

static PyObject *call(LockObject *self, PyObject *arguments) {
    PyObject *function;
    PyObject *otherwise;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "OdO:call", &function, &timeout, &otherwise)) return NULL;
    int is_taken = take_lock(self, timeout);
    if (is_taken < 0) return NULL;
    if (!is_taken) return Py_NewRef(otherwise);
    PyObject *result = PyObject_CallNoArgs(function);
    lock_release(self->lock);
    return result;
}

static PyObject *when(LockObject *self, PyObject *arguments) {
    PyObject *is_ready;
    double max_wait;
    if (!shared_lock_of(self) || !PyArg_ParseTuple(arguments, "Od:when", &is_ready, &max_wait))
        return NULL;
    LockObject *conditional = (LockObject *)Py_TYPE(self)->tp_alloc(Py_TYPE(self), 0);
    if (!conditional) return NULL;
    conditional->lock = self->lock;
    conditional->repair = Py_XNewRef(self->repair);
    conditional->refresh = Py_XNewRef(self->refresh);
    conditional->origin = (LockObject *)Py_NewRef(origin_of(self));
    conditional->is_ready = Py_NewRef(is_ready);
    conditional->max_wait = max_wait;
    return (PyObject *)conditional;
}

static PyObject *held(LockObject *self, PyObject *unused) {
    return shared_lock_of(self) ? PyBool_FromLong(backend->is_mine(&self->lock->mutex)) : NULL;
}

static PyObject *notify(LockObject *self, PyObject *unused) {
    if (!shared_lock_of(self)) return NULL;
    lock_notify(self->lock);
    Py_RETURN_NONE;
}

static PyObject *wait_while(LockObject *self, PyObject *arguments) {
    unsigned seen;
    double timeout;
    if (!shared_lock_of(self) || !PyArg_ParseTuple(arguments, "Id:wait", &seen, &timeout))
        return NULL;
    wait_for_change(self->lock, seen, timeout);
    Py_RETURN_NONE;
}

static PyObject *set_mid_change(LockObject *self, PyObject *value) {
    if (!shared_lock_of(self)) return NULL;
    self->lock->is_mid_change = Py_IsTrue(value);
    Py_RETURN_NONE;
}

static PyObject *get_version(LockObject *self, void *unused) {
    return shared_lock_of(self) ? PyLong_FromUnsignedLong(self->lock->version) : NULL;
}

static PyObject *get_memory(LockObject *self, void *unused) {
    return shared_lock_of(self) ? Py_NewRef(origin_of(self)->memory.obj) : NULL;
}

static int initialize(LockObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"memory", "repair", "refresh", NULL};
    PyObject *memory;
    PyObject *repair = Py_None;
    PyObject *refresh = Py_None;
    if (self->lock) {
        PyErr_SetString(PyExc_RuntimeError, "the lock has its memory already");
        return -1;
    }
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|OO", names, &memory, &repair,
                                     &refresh))
        return -1;
    if (!borrow_words(memory, sizeof(Lock), &self->memory)) return -1;
    self->lock = self->memory.buf;
    self->repair = repair == Py_None ? NULL : Py_NewRef(repair);
    self->refresh = refresh == Py_None ? NULL : Py_NewRef(refresh);
    return 0;
}

static int traverse(LockObject *self, visitproc visit, void *arg) {
    Py_VISIT(self->repair);
    Py_VISIT(self->refresh);
    Py_VISIT(self->origin);
    Py_VISIT(self->is_ready);
    return 0;
}

static void deallocate(LockObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->repair);
    Py_XDECREF(self->refresh);
    Py_XDECREF(self->origin);
    Py_XDECREF(self->is_ready);
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"__enter__", AS_METHOD(enter), METH_VARARGS | METH_KEYWORDS,
     "__enter__($self, /, timeout=math.inf)\n--\n\n"
     "Takes the lock, and returns whether it came within `timeout` seconds."},
    {"__exit__", AS_METHOD(leave), METH_FASTCALL},
    {"acquire", AS_METHOD(acquire), METH_VARARGS | METH_KEYWORDS,
     "acquire($self, /, block=True, timeout=None)\n--\n\n"
     "Takes the lock. A thread that holds it may take it again.\n\n"
     "Args:\n"
     "    block: whether to wait if another thread or process holds the lock.\n"
     "    timeout: the most seconds to wait, or None for no limit.\n\n"
     "Returns:\n"
     "    Whether the lock was taken."},
    {"release", AS_METHOD(release), METH_NOARGS,
     "release($self, /)\n--\n\n"
     "Releases one hold on the lock.\n\n"
     "Raises:\n"
     "    AssertionError: if this thread does not hold the lock."},
    {"call", AS_METHOD(call), METH_VARARGS,
     "call($self, function, timeout, otherwise, /)\n--\n\n"
     "Returns ``function()``, called under the lock, or `otherwise` after `timeout` seconds."},
    {"when", AS_METHOD(when), METH_VARARGS,
     "when($self, is_ready, max_wait, /)\n--\n\n"
     "Returns the same lock, set to be taken only when ``is_ready()`` is true under it.\n\n"
     "After `max_wait` seconds, or if this thread holds the lock already, any moment will do."},
    {"held", AS_METHOD(held), METH_NOARGS,
     "held($self, /)\n--\n\n"
     "Returns whether this thread holds the lock."},
    {"notify", AS_METHOD(notify), METH_NOARGS,
     "notify($self, /)\n--\n\n"
     "Increases `version` and wakes all waiters. Call it under the lock, before the change."},
    {"wait", AS_METHOD(wait_while), METH_VARARGS,
     "wait($self, seen, timeout, /)\n--\n\n"
     "Sleeps while `version` is `seen`, for at most `timeout` seconds. It may return early."},
    {"set_mid_change", AS_METHOD(set_mid_change), METH_O,
     "set_mid_change($self, value, /)\n--\n\n"
     "Records as `value` whether the holder is in a change that the next one must finish."},
    {NULL},
};

static PyGetSetDef attributes[] = {
    {.name = "version",
     .get = (getter)get_version,
     .doc = "The number of calls of `notify`, modulo 2**32."},
    {.name = "memory", .get = (getter)get_memory, .doc = "The bytes that the lock lies in."},
    {NULL},
};

PyTypeObject lock_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "alfbuf.system._native.Lock",
    .tp_basicsize = sizeof(LockObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)initialize,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)deallocate,
    .tp_methods = methods,
    .tp_getset = attributes,
};

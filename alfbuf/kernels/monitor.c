/* Monitor: a lock, a wake-up signal and a journal that all outlive a killed holder. */
#include "core.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Sleeps are cut into slices, because a signal may arrive just before one or at another thread. */
static const double LOCK_SLICE = 0.02, WAIT_SLICE = 0.2;
/* A peer at work usually answers sooner than a sleep and a wake-up would take. */
static const double SPIN = 30e-6;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static struct timespec as_timespec(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - whole) * 999999999)};
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void apply_journal(Monitor *self) {
    int64_t count = Py_MIN(self->header->pending, self->word_count);
    for (int64_t entry = 0; entry < count; entry++) {
        int64_t index = self->staged_indices[entry];
        if (0 <= index && index < self->word_count) self->words[index] = self->staged_values[entry];
    }
    atomic_store_explicit(&self->header->pending, 0, memory_order_release);
}

void monitor_commit_staged(Monitor *self, int64_t count) {
    /* From here on, the next holder would finish the job. Only a kill could show another order,
     * so the compiler is held to this one, and the processor need not be. */
    atomic_store_explicit(&self->header->pending, count, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    apply_journal(self);
}

/* Called before a change: the woken then queue for the lock, so a death in between loses nobody. */
void monitor_notify(Monitor *self) {
    self->header->version++;
    if (self->header->sleepers) {
        syscall(SYS_futex, &self->header->version, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        self->header->sleepers = 0;
    }
}

static int wait_for_mutex(pthread_mutex_t *mutex, double timeout) {
    double began = now(CLOCK_MONOTONIC), waited = 0;
    int status = EBUSY;
    while ((status == EBUSY || status == ETIMEDOUT) && waited < timeout) {
        if (waited < SPIN) {
            relax();
            status = pthread_mutex_trylock(mutex);
        } else {
            if (PyErr_CheckSignals() < 0) return EINTR;
            double slice = fmin(LOCK_SLICE, timeout - waited);
            struct timespec until = as_timespec(now(CLOCK_REALTIME) + slice);
            Py_BEGIN_ALLOW_THREADS
            status = pthread_mutex_timedlock(mutex, &until);
            Py_END_ALLOW_THREADS
        }
        waited = now(CLOCK_MONOTONIC) - began;
    }
    return status;
}

int monitor_lock(Monitor *self, double timeout) {
    Header *header = self->header;
    int status = pthread_mutex_trylock(&header->mutex);
    if (status == EBUSY) status = wait_for_mutex(&header->mutex, timeout);
    if (status == EOWNERDEAD) status = pthread_mutex_consistent(&header->mutex);
    if (status == EBUSY || status == ETIMEDOUT) return 0;
    if (status != 0) {
        errno = status;
        if (!PyErr_Occurred()) PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    Py_INCREF(self); /* the kernel's list of held mutexes points into our memory */
    if (header->pending) apply_journal(self);
    if (header->seal != header->seal_copy) {
        monitor_unlock(self);
        PyObject *error = PyObject_CallNoArgs(self->on_broken_seal);
        if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(error);
        return -1;
    }
    return 1;
}

void monitor_unlock(Monitor *self) {
    pthread_mutex_unlock(&self->header->mutex);
    Py_DECREF(self);
}

static bool parse_timeout(PyObject *seconds, double *timeout) {
    *timeout = seconds == Py_None ? INFINITY : PyFloat_AsDouble(seconds);
    return !PyErr_Occurred();
}

static PyObject *take(Monitor *self, double timeout) {
    int taken = monitor_lock(self, timeout);
    if (taken < 0) return NULL;
    self->holds += taken;
    return PyBool_FromLong(taken);
}

static PyObject *Monitor_acquire(Monitor *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"block", "timeout", NULL};
    int block = true;
    PyObject *seconds = Py_None;
    double timeout;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|pO", names, &block, &seconds) ||
        !parse_timeout(seconds, &timeout))
        return NULL;
    return take(self, block ? timeout : 0);
}

static PyObject *Monitor_enter(Monitor *self, PyObject *Py_UNUSED(none)) {
    return take(self, INFINITY);
}

static PyObject *Monitor_call(Monitor *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a function and a timeout");
    double timeout;
    int taken = parse_timeout(args[1], &timeout) ? monitor_lock(self, timeout) : -1;
    if (taken <= 0) return taken ? NULL : Py_NewRef(Py_None);
    PyObject *result = PyObject_CallNoArgs(args[0]);
    monitor_unlock(self);
    return result;
}

/* The mutex may have been taken through another mapping, whose Monitor holds the reference. */
static bool let_go(Monitor *self) {
    if (pthread_mutex_unlock(&self->header->mutex) != 0) return false;
    if (self->holds > 0) {
        self->holds--;
        Py_DECREF(self);
    }
    return true;
}

static PyObject *Monitor_release(Monitor *self, PyObject *Py_UNUSED(none)) {
    if (!let_go(self))
        return PyErr_Format(PyExc_AssertionError, "this thread does not hold the lock");
    Py_RETURN_NONE;
}

/* Lenient, because a child forked inside the `with` block leaves it without holding the lock. */
static PyObject *Monitor_exit(Monitor *self, PyObject *const *Py_UNUSED(args),
                              Py_ssize_t Py_UNUSED(count)) {
    let_go(self);
    Py_RETURN_NONE;
}

static PyObject *Monitor_reset(Monitor *self, PyObject *Py_UNUSED(none)) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    errno = pthread_mutex_init(&self->header->mutex, &kind);
    if (errno) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *Monitor_held(Monitor *self, PyObject *Py_UNUSED(none)) {
    int owner = self->header->mutex.__data.__lock & FUTEX_TID_MASK;
    return PyBool_FromLong(owner == syscall(SYS_gettid));
}

static PyObject *Monitor_notify(Monitor *self, PyObject *Py_UNUSED(none)) {
    monitor_notify(self);
    Py_RETURN_NONE;
}

static PyObject *Monitor_store(Monitor *self, PyObject *args) {
    long long index, value;
    if (!PyArg_ParseTuple(args, "LL", &index, &value)) return NULL;
    if (index < 0 || index >= self->word_count)
        return PyErr_Format(PyExc_IndexError, "there is no word %lld", index);
    monitor_notify(self);
    self->words[index] = value;
    Py_RETURN_NONE;
}

static PyObject *Monitor_commit(Monitor *self, PyObject *args) {
    PyObject *index_array, *value_array;
    if (!PyArg_ParseTuple(args, "OO", &index_array, &value_array)) return NULL;
    Loans loans = {.count = 0};
    Py_ssize_t count, value_count;
    const int64_t *indices = borrow(&loans, index_array, 'i', READ, &count);
    const int64_t *values = indices ? borrow(&loans, value_array, 'i', READ, &value_count) : NULL;
    if (values && (count != value_count || count > self->word_count)) {
        PyErr_SetString(PyExc_ValueError, "expected one value an index, and no more than words");
    } else if (values) {
        monitor_notify(self);
        memmove(self->staged_indices, indices, count * sizeof *indices);
        memmove(self->staged_values, values, count * sizeof *values);
        monitor_commit_staged(self, count);
    }
    give_back(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void sleep_on_version(Header *header, uint32_t seen, double seconds) {
    double began = now(CLOCK_MONOTONIC);
    while (header->version == seen && now(CLOCK_MONOTONIC) - began < SPIN) relax();
    if (header->version != seen) return;
    header->sleepers = 1;
    struct timespec duration = as_timespec(seconds);
    syscall(SYS_futex, &header->version, FUTEX_WAIT, seen, &duration, NULL, 0);
}

static PyObject *Monitor_wait(Monitor *self, PyObject *args) {
    unsigned int seen;
    PyObject *seconds;
    double timeout;
    if (!PyArg_ParseTuple(args, "IO", &seen, &seconds) || !parse_timeout(seconds, &timeout))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    sleep_on_version(self->header, seen, fmax(0, fmin(timeout, WAIT_SLICE)));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *Monitor_version(Monitor *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(self->header->version);
}

static PyObject *Monitor_memory(Monitor *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->memory.obj);
}

static PyObject *Monitor_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Monitor *self = (Monitor *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *on_broken_seal = PyExc_RuntimeError;
    if (PyArg_ParseTuple(args, "w*|O", &self->memory, &on_broken_seal)) {
        if (self->memory.len >= (Py_ssize_t)sizeof(Header) && (uintptr_t)self->memory.buf % 8 == 0) {
            self->on_broken_seal = Py_NewRef(on_broken_seal);
            self->header = self->memory.buf;
            self->word_count = (self->memory.len - sizeof(Header)) / (3 * sizeof(int64_t));
            self->words = (int64_t *)(self->header + 1);
            self->staged_indices = self->words + self->word_count;
            self->staged_values = self->staged_indices + self->word_count;
            return (PyObject *)self;
        }
        PyErr_SetString(PyExc_ValueError, "a monitor's memory is too small or not aligned");
    }
    Py_DECREF(self);
    return NULL;
}

static void Monitor_dealloc(Monitor *self) {
    PyBuffer_Release(&self->memory);
    Py_XDECREF(self->on_broken_seal);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"__enter__", (PyCFunction)Monitor_enter, METH_NOARGS, NULL},
    {"call", _PyCFunction_CAST(Monitor_call), METH_FASTCALL, NULL},
    {"__exit__", _PyCFunction_CAST(Monitor_exit), METH_FASTCALL, NULL},
    {"acquire", _PyCFunction_CAST(Monitor_acquire), METH_VARARGS | METH_KEYWORDS, NULL},
    {"release", (PyCFunction)Monitor_release, METH_NOARGS, NULL},
    {"reset", (PyCFunction)Monitor_reset, METH_NOARGS, NULL},
    {"held", (PyCFunction)Monitor_held, METH_NOARGS, NULL},
    {"notify", (PyCFunction)Monitor_notify, METH_NOARGS, NULL},
    {"store", (PyCFunction)Monitor_store, METH_VARARGS, NULL},
    {"commit", (PyCFunction)Monitor_commit, METH_VARARGS, NULL},
    {"wait", (PyCFunction)Monitor_wait, METH_VARARGS, NULL},
    {NULL},
};

static PyGetSetDef properties[] = {
    {"version", (getter)Monitor_version},
    {"memory", (getter)Monitor_memory},
    {NULL},
};

PyTypeObject MonitorType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "alfbuf.kernels._core.Monitor",
    .tp_basicsize = sizeof(Monitor),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = Monitor_new,
    .tp_dealloc = (destructor)Monitor_dealloc,
    .tp_methods = methods,
    .tp_getset = properties,
};

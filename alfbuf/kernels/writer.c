/* Writer: appends rows to a ring. It checks, retires the slots to reuse, copies, and publishes. */
#include "core.h"

#include <math.h>

typedef struct {
    PyObject_HEAD
    Monitor *monitor;
    int64_t envs, max_length;
    Py_ssize_t column_count;
    Column *columns;
    PyObject *outline;
    Py_buffer tags, starts; /* tags.obj is NULL if episodes are not tracked */
    Py_ssize_t terminated, truncated;
    int final_rows, unchecked_flags;
} Writer;

/* One call's checked input: `steps` rows for each of `count` envs, of which `lengths` are used. */
typedef struct {
    Py_ssize_t count, steps;
    int64_t *ids, *lengths, *slots; /* slots: where in its ring each env's first kept row goes */
    bool is_ragged;
    Source *sources;
} Write;

enum { CHECKED = 4 }; /* one more bit of a mode: the leaves have been through Python's checks */

static int64_t *cursor(const Writer *self, int which, int64_t env) {
    return &self->monitor->words[which * self->envs + env];
}

/* Copies `count` int64s out of `array`, where no other thread can change them after the check. */
static Py_ssize_t copy_integers(PyObject *array, int64_t *copy, Py_ssize_t limit) {
    Loans loans = {.count = 0};
    Py_ssize_t count = -1;
    const int64_t *values = borrow(&loans, array, 'i', READ, &count);
    if (values && loans.views[0].ndim == 1 && count <= limit)
        memcpy(copy, values, count * sizeof *values);
    else
        count = -1;
    give_back(&loans);
    PyErr_Clear();
    return count;
}

static bool read_ids(const Writer *self, PyObject *env_ids, Write *write, Outer *outer) {
    if (env_ids == Py_None) {
        for (int64_t env = 0; env < self->envs; env++) write->ids[env] = env;
        outer->sizes[outer->count++] = write->count = self->envs;
        return true;
    }
    if (PyLong_CheckExact(env_ids)) {
        int overflow;
        write->ids[0] = PyLong_AsLongLongAndOverflow(env_ids, &overflow);
        write->count = 1;
        return 0 <= write->ids[0] && write->ids[0] < self->envs;
    }
    outer->sizes[outer->count++] = write->count = copy_integers(env_ids, write->ids, self->envs);
    bool *taken = memset(write->lengths, 0, self->envs); /* lengths is not in use yet */
    for (Py_ssize_t index = 0; index < write->count; index++) {
        int64_t env = write->ids[index];
        if (env < 0 || env >= self->envs || taken[env]) return false;
        taken[env] = true;
    }
    return write->count >= 0;
}

static bool read_lengths(PyObject *lengths, Write *write) {
    write->is_ragged = lengths != Py_None;
    if (lengths != Py_None && copy_integers(lengths, write->lengths, write->count) != write->count)
        return false;
    for (Py_ssize_t index = 0; index < write->count; index++) {
        if (lengths == Py_None) write->lengths[index] = write->steps;
        if (write->lengths[index] < 0 || write->lengths[index] > write->steps) return false;
    }
    return true;
}

/* `leaves` may end early, or in empty items. */
static bool read_leaves(const Writer *self, PyObject *leaves, Write *write, Outer *outer) {
    for (Py_ssize_t index = 0; index < self->column_count; index++) {
        const Column *column = &self->columns[index];
        Source *source = &write->sources[index];
        if (index < PyTuple_GET_SIZE(leaves) && PyTuple_GET_ITEM(leaves, index)) {
            if (!source_open(source, PyTuple_GET_ITEM(leaves, index), column, outer)) return false;
        } else if (column->fill.obj) {
            source->data = column->fill.buf;
        } else {
            return false;
        }
    }
    return PyTuple_GET_SIZE(leaves) <= self->column_count;
}

static bool flag(const Write *write, Py_ssize_t column, int64_t row) {
    return column >= 0 && write->sources[column].data[row * write->sources[column].stride];
}

static bool check(const Writer *self, PyObject *leaves, PyObject *env_ids, long mode,
                  PyObject *lengths, Write *write) {
    Outer outer = {.checked = mode & CHECKED};
    if (!read_ids(self, env_ids, write, &outer)) return false;
    if (mode & TIMED) outer.sizes[outer.count++] = -1;
    if (!read_leaves(self, leaves, write, &outer)) return false;
    write->steps = mode & TIMED ? outer.sizes[outer.count - 1] : 1;
    if (write->steps < 0 || !read_lengths(lengths, write)) return false;
    if (self->tags.obj && !self->unchecked_flags && !(mode & CHECKED))
        for (int64_t row = 0; row < write->count * write->steps; row++)
            if (flag(write, self->terminated, row) || flag(write, self->truncated, row))
                return false;
    return true;
}

static void copy_rows(const Column *column, int64_t to, const Source *source, int64_t from,
                      int64_t count) {
    char *target = (char *)column->rows.buf + to * column->row_bytes;
    const char *origin = source->data + from * source->stride;
    if (source->narrows) {
        for (int64_t item = 0; item < count * column->row_bytes / 4; item++) {
            double wide;
            memcpy(&wide, origin + 8 * item, 8);
            float narrow = (float)wide;
            memcpy(target + 4 * item, &narrow, 4);
        }
    } else if (source->stride) {
        memmove(target, origin, count * column->row_bytes);
    } else {
        for (int64_t row = 0; row < count; row++)
            memmove(target + row * column->row_bytes, origin, column->row_bytes);
    }
}

/* One row for each env, which is the usual write. Inlined once for each common size. */
static inline __attribute__((always_inline)) void
copy_one_each(char *rows, size_t size, int64_t max_length, Source source, Write write) {
    for (Py_ssize_t index = 0; index < write.count; index++) {
        char *target = rows + (write.ids[index] * max_length + write.slots[index]) * size;
        memmove(target, source.data + index * source.stride, size);
        /* With a stream of writes for each env and field, the processor's prefetching gives up. */
        if (size > 8) __builtin_prefetch((void *)((uintptr_t)target + 2 * size + 32), 1);
    }
}

/* Copies the last max_length of each env's rows, in at most two runs. */
static void copy_column(const Column *column, int64_t max_length, const Source *source,
                        const Write *write) {
    if (write->steps == 1 && !write->is_ragged && !source->narrows) {
        char *rows = column->rows.buf;
        switch (column->row_bytes) {
        case 1: copy_one_each(rows, 1, max_length, *source, *write); break;
        case 4: copy_one_each(rows, 4, max_length, *source, *write); break;
        case 8: copy_one_each(rows, 8, max_length, *source, *write); break;
        default: copy_one_each(rows, column->row_bytes, max_length, *source, *write);
        }
        return;
    }
    for (Py_ssize_t index = 0; index < write->count; index++) {
        int64_t length = write->lengths[index], kept = Py_MIN(length, max_length);
        int64_t slot = write->slots[index], before_wrap = Py_MIN(kept, max_length - slot);
        int64_t base = write->ids[index] * max_length, from = index * write->steps + length - kept;
        copy_rows(column, base + slot, source, from, before_wrap);
        if (kept > before_wrap)
            copy_rows(column, base, source, from + before_wrap, kept - before_wrap);
    }
}

/* Tags one env's new rows with their episode, and moves the episode cursors in `next` on. */
static void tag_env(const Writer *self, const Write *write, Py_ssize_t index, uint64_t *next) {
    int64_t base = write->ids[index] * self->max_length;
    int32_t *tags = (int32_t *)self->tags.buf + base;
    int64_t *starts = (int64_t *)self->starts.buf + base;
    for (int64_t step = 0; step < write->lengths[index]; step++) {
        uint64_t position = next[END] + step;
        if (next[PHASE] != OPEN && next[PHASE] != ENDING) {
            next[EPISODE]++;
            next[OPENED] = position;
            next[PHASE] = OPEN;
        }
        int64_t row = index * write->steps + step;
        bool is_final = next[PHASE] == ENDING;
        bool terminated = !is_final && flag(write, self->terminated, row);
        if (is_final)
            next[PHASE] = CLOSED;
        else if (terminated || flag(write, self->truncated, row))
            next[PHASE] = self->final_rows ? ENDING : CLOSED;
        tags[modulo(position, self->max_length)] = (next[EPISODE] & EPISODE_MASK) << 1 | terminated;
        starts[modulo(next[EPISODE], self->max_length)] = next[OPENED];
    }
}

static void write_rows(const Writer *self, const Write *write) {
    Monitor *monitor = self->monitor;
    int cursors = self->tags.obj ? CURSORS : END + 1;
    int64_t staged = 0;
    for (Py_ssize_t index = 0; index < write->count; index++) {
        int64_t env = write->ids[index];
        uint64_t next[CURSORS];
        for (int which = 0; which < cursors; which++) next[which] = *cursor(self, which, env);
        uint64_t end = next[END] + write->lengths[index];
        if (end - next[START] > (uint64_t)self->max_length) next[START] = end - self->max_length;

        *cursor(self, START, env) = Py_MIN(next[START], next[END]);
        atomic_signal_fence(memory_order_seq_cst); /* a kill must find the slots retired first */
        write->slots[index] =
            modulo(end - Py_MIN(write->lengths[index], self->max_length), self->max_length);
        if (self->tags.obj) tag_env(self, write, index, next);

        next[END] = end;
        for (int which = 0; which < cursors; which++, staged++) {
            monitor->staged_indices[staged] = which * self->envs + env;
            monitor->staged_values[staged] = next[which];
        }
    }
    for (Py_ssize_t field = 0; field < self->column_count; field++)
        copy_column(&self->columns[field], self->max_length, &write->sources[field], write);
    monitor_commit_staged(monitor, staged);
}

static bool has_room(const Writer *self, const Write *write) {
    for (Py_ssize_t index = 0; index < write->count; index++) {
        int64_t env = write->ids[index];
        uint64_t size = (uint64_t)*cursor(self, END, env) - *cursor(self, START, env);
        if (size + write->lengths[index] > (uint64_t)self->max_length) return false;
    }
    return true;
}

/* Returns WRITTEN or FULL, or -1 with an exception set. */
static int write_locked(const Writer *self, const Write *write, long mode) {
    double bytes = 0;
    for (Py_ssize_t index = 0; index < self->column_count; index++)
        bytes += (double)self->columns[index].row_bytes * write->count * write->steps;
    if (monitor_lock(self->monitor, INFINITY) < 0) return -1;
    bool fits = !(mode & KEEP) || has_room(self, write);
    if (fits) {
        monitor_notify(self->monitor);
        PyThreadState *thread = bytes > LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
        write_rows(self, write);
        if (thread) PyEval_RestoreThread(thread);
    }
    monitor_unlock(self->monitor);
    return fits ? WRITTEN : FULL;
}

/* Takes over the reference to `leaves`. */
static PyObject *check_and_write(const Writer *self, PyObject *leaves, PyObject *env_ids,
                                 long mode, PyObject *lengths) {
    Write write = {.ids = PyMem_Malloc(3 * self->envs * sizeof(int64_t)),
                   .sources = PyMem_Calloc(self->column_count, sizeof(Source))};
    int status = -1;
    if (write.ids && write.sources) {
        write.lengths = write.ids + self->envs;
        write.slots = write.lengths + self->envs;
        bool usable = check(self, leaves, env_ids, mode, lengths, &write);
        status = usable ? write_locked(self, &write, mode) : DECLINED;
        for (Py_ssize_t index = 0; index < self->column_count; index++)
            PyBuffer_Release(&write.sources[index].view);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(write.ids);
    PyMem_Free(write.sources);
    Py_DECREF(leaves);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

static PyObject *Writer_offer(Writer *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected record, env_ids and mode");
    long mode = PyLong_AsLong(args[2]);
    PyObject *leaves = PyErr_Occurred() ? NULL : PyTuple_New(self->column_count);
    Py_ssize_t found = 0;
    if (leaves && flatten_record(args[0], self->outline, leaves, &found))
        return check_and_write(self, leaves, args[1], mode & ~CHECKED, Py_None);
    Py_XDECREF(leaves);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(DECLINED);
}

static PyObject *Writer_append(Writer *self, PyObject *args) {
    PyObject *sequence, *env_ids, *lengths, *leaves;
    long mode;
    if (!PyArg_ParseTuple(args, "OOlO", &sequence, &env_ids, &mode, &lengths) ||
        !(leaves = PySequence_Tuple(sequence)))
        return NULL;
    return check_and_write(self, leaves, env_ids, mode | TIMED | CHECKED, lengths);
}

static bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static bool init_column(Writer *self, Column *column, PyObject *description) {
    PyObject *rows, *fill;
    int kind;
    if (!PyTuple_Check(description)) return refuse("a column is described by a tuple");
    if (!PyArg_ParseTuple(description, "OCO", &rows, &kind, &fill) ||
        PyObject_GetBuffer(rows, &column->rows, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0 ||
        (fill != Py_None && PyObject_GetBuffer(fill, &column->fill, PyBUF_SIMPLE) < 0))
        return false;
    column->kind = (char)kind;
    if (!(column->dtype = PyObject_GetAttrString(rows, "dtype"))) return false;
    if (column->rows.ndim < 1 || column->rows.shape[0] != self->envs * self->max_length)
        return refuse("a column needs envs * max_length rows");
    column->row_bytes = column->rows.len / column->rows.shape[0];
    if (column->fill.obj && column->fill.len != column->row_bytes)
        return refuse("a column's fill is one row");
    return true;
}

static bool is_flag_column(const Writer *self, Py_ssize_t index) {
    return index == -1 ||
           (0 <= index && index < self->column_count && self->columns[index].row_bytes == 1);
}

static bool init_tagging(Writer *self, PyObject *tagging) {
    if (!PyTuple_Check(tagging)) return refuse("tagging is described by a tuple");
    if (!PyArg_ParseTuple(tagging, "w*w*nnpp", &self->tags, &self->starts, &self->terminated,
                          &self->truncated, &self->final_rows, &self->unchecked_flags))
        return false;
    int64_t rows = self->envs * self->max_length;
    if (self->tags.len / 4 != rows || self->starts.len / 8 != rows ||
        (uintptr_t)self->tags.buf % 4 || (uintptr_t)self->starts.buf % 8)
        return refuse("tags and starts need one aligned item a row");
    if (!is_flag_column(self, self->terminated) || !is_flag_column(self, self->truncated))
        return refuse("a flag is a column of one byte a row");
    return true;
}

static bool init(Writer *self, PyObject *args) {
    PyObject *monitor, *columns, *tagging, *outline;
    long long envs, max_length;
    if (!PyArg_ParseTuple(args, "O!LLO!OO", &MonitorType, &monitor, &envs, &max_length,
                          &PyTuple_Type, &columns, &tagging, &outline))
        return false;
    self->monitor = (Monitor *)Py_NewRef(monitor);
    self->outline = Py_NewRef(outline);
    self->envs = envs;
    self->max_length = max_length;
    if (envs < 1 || envs > self->monitor->word_count / CURSORS || max_length < 1 ||
        max_length > INT64_MAX / envs)
        return refuse("the sizes are out of range, or the monitor has too few words");
    self->columns = PyMem_Calloc(PyTuple_GET_SIZE(columns), sizeof(Column));
    if (!self->columns) return PyErr_NoMemory();
    self->column_count = PyTuple_GET_SIZE(columns);
    for (Py_ssize_t index = 0; index < self->column_count; index++)
        if (!init_column(self, &self->columns[index], PyTuple_GET_ITEM(columns, index)))
            return false;
    return tagging == Py_None || init_tagging(self, tagging);
}

static PyObject *Writer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Writer *self = (Writer *)type->tp_alloc(type, 0);
    if (self && !init(self, args)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void Writer_dealloc(Writer *self) {
    for (Py_ssize_t index = 0; index < self->column_count; index++) {
        PyBuffer_Release(&self->columns[index].rows);
        PyBuffer_Release(&self->columns[index].fill);
        Py_XDECREF(self->columns[index].dtype);
    }
    Py_XDECREF(self->outline);
    PyMem_Free(self->columns);
    PyBuffer_Release(&self->tags);
    PyBuffer_Release(&self->starts);
    Py_XDECREF(self->monitor);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"offer", _PyCFunction_CAST(Writer_offer), METH_FASTCALL, NULL},
    {"append", (PyCFunction)Writer_append, METH_VARARGS, NULL},
    {NULL},
};

PyTypeObject WriterType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "alfbuf.kernels._core.Writer",
    .tp_basicsize = sizeof(Writer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Writer_new,
    .tp_dealloc = (destructor)Writer_dealloc,
    .tp_methods = methods,
};

/* What the files of the C core share. Its twins, plain*.py, say what each call does.
 *
 * The core takes memory only through the buffer protocol or DLPack, so it links
 * neither torch nor NumPy. It trusts no argument and no shared word to be in bounds. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#if !defined(__linux__) || !defined(__GLIBC__)
#error "The C core needs Linux with glibc. Elsewhere the plain twin serves."
#endif

/* Beside a busy thread, taking the GIL back costs 5 ms, so only long copies give it up. */
#define LONG_COPY_BYTES (1 << 20)

/* These have the same values in protocol.py, which explains them. */
enum { START, END, EPISODE, OPENED, PHASE, CURSORS };
enum { CLOSED, OPEN, ENDING, RESTART = 4 };
enum { TIMED = 1, KEEP = 2 };
enum { WRITTEN, DECLINED, FULL };
enum { BEGIN, STOP, STEPS_STOP, IS_TERMINATED, IS_CLOSED, BOUNDS };
enum { ROW, FIRST, LAST, PLACE };
enum { SEEN_LOW, SEEN_HIGH, VALID_COUNT, CENSUS };
enum { EPISODE_MASK = (1 << 30) - 1 };

/* The start of a monitor's memory. protocol.py has the same offsets. */
typedef struct {
    union {
        pthread_mutex_t mutex;
        char mutex_room[64];
    };
    _Atomic uint32_t version;  /* counts changes; waiters sleep on it */
    _Atomic uint32_t sleepers; /* nonzero if someone may be asleep */
    _Atomic int64_t pending;   /* journal entries that are committed and not yet applied */
    int64_t seal, seal_copy;
    char unused[32];
} Header;

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    Header *header;
    int64_t word_count;
    int64_t *words, *staged_indices, *staged_values; /* word_count of each */
    PyObject *on_broken_seal;
    int64_t holds; /* how often Python code holds the lock through this object */
} Monitor;

extern PyTypeObject MonitorType, WriterType;

/* Returns 1 with the lock held, 0 after `timeout` seconds, or -1 with an exception set. */
int monitor_lock(Monitor *self, double timeout);
void monitor_unlock(Monitor *self);
void monitor_notify(Monitor *self);
void monitor_commit_staged(Monitor *self, int64_t count);

/* The C-contiguous buffers that one call has borrowed, to be given back together. */
typedef struct {
    Py_buffer views[6];
    int count;
} Loans;

typedef enum { READ = 0, WRITE = PyBUF_WRITABLE } Access;

/* Borrows an aligned array of int64 (kind 'i') or float64 ('f'). NULL with an exception set. */
void *borrow(Loans *loans, PyObject *array, char kind, Access access, Py_ssize_t *length);
void give_back(Loans *loans);

/* NumPy's letter for the kind of a buffer's items: 'b', 'i', 'u', 'f', 'c', or '?'. */
char kind_of(const Py_buffer *view);

/* A 64-bit division takes three times as long as a 32-bit one on many processors. */
static inline uint64_t quotient(uint64_t value, uint64_t divisor) {
    return (value | divisor) >> 32 ? value / divisor : (uint32_t)value / (uint32_t)divisor;
}

static inline uint64_t modulo(uint64_t value, uint64_t divisor) {
    return value - quotient(value, divisor) * divisor;
}

/* Where a position is kept in an array of [envs * max_length]. */
static inline uint64_t ring_row(uint64_t env, uint64_t position, uint64_t max_length) {
    return env * max_length + modulo(position, max_length);
}

/* Env 0 stands in for an id that is out of range, so that no read leaves the arrays. */
static inline uint64_t safe_env(uint64_t env, uint64_t envs) {
    return env < envs ? env : 0;
}

/* One field's storage, and what its inputs must look like. */
typedef struct {
    Py_buffer rows; /* [envs * max_length, *shape] */
    Py_buffer fill; /* the row to write when no input is given; fill.obj is NULL if none */
    PyObject *dtype;
    Py_ssize_t row_bytes;
    char kind;
} Column;

/* One input that has been checked against its column. */
typedef struct {
    const char *data;
    Py_ssize_t stride; /* bytes from one row to the next; 0 repeats a row */
    bool narrows;      /* float64 going into float32 */
    Py_buffer view;
    union {
        double real;
        int64_t integer;
        bool truth;
    } number;
} Source;

/* The axes that inputs have before a field's own. A size of -1 is set by the first input. */
typedef struct {
    int count;
    Py_ssize_t sizes[2];
    bool checked; /* Python made the inputs: an int16 array may carry bfloat16 */
} Outer;

int sources_init(void);
/* Puts the leaves of `record` in the tuple `leaves`, from `*count` on, if it has that outline. */
bool flatten_record(PyObject *record, PyObject *outline, PyObject *leaves, Py_ssize_t *count);
/* Whether `leaf` can be copied as it is. Never raises. Either way, release source->view. */
bool source_open(Source *source, PyObject *leaf, const Column *column, Outer *outer);

PyObject *gather(PyObject *module, PyObject *args);
PyObject *locate(PyObject *module, PyObject *args);
PyObject *resolve(PyObject *module, PyObject *args);
PyObject *episode_bounds(PyObject *module, PyObject *args);
PyObject *nearby_rows(PyObject *module, PyObject *args);
PyObject *look_ahead(PyObject *module, PyObject *args);
PyObject *survey(PyObject *module, PyObject *args);
PyObject *tree_set(PyObject *module, PyObject *args);
PyObject *tree_find(PyObject *module, PyObject *args);

/* Uniform draws over uneven rings, and copying the drawn rows out. */
#include "core.h"

/* Nearly every row is a cache miss, so rows are asked for this many copies ahead. */
enum { ROWS_AHEAD = 16, LARGE_ROW = 256, BYTES_AHEAD = 1 << 15, CACHE_LINE = 64 };

/* The loader picks the version that the processor can run. */
#if defined(__x86_64__) && __has_attribute(target_clones)
#define WITH_WIDE_MOVES __attribute__((target_clones("avx512f", "default")))
#else
#define WITH_WIDE_MOVES
#endif

/* Inlined once for each common size, so that small rows need no call to memcpy. */
static inline __attribute__((always_inline)) void
copy_sized(char *target, const char *rows, uint64_t row_count, size_t size, const int64_t *indices,
           Py_ssize_t count) {
    for (Py_ssize_t at = -ROWS_AHEAD; at < count; at++) {
        if (at + ROWS_AHEAD < count) {
            uintptr_t coming = (uintptr_t)rows + (uint64_t)indices[at + ROWS_AHEAD] * size;
            uintptr_t last = coming + size - 1;
            for (; coming < last; coming += CACHE_LINE) __builtin_prefetch((void *)coming);
            __builtin_prefetch((void *)last);
        }
        if (at < 0) continue;
        uint64_t index = indices[at]; /* checked again: another thread may own the array */
        if (index < row_count) memcpy(target + at * size, rows + index * size, size);
    }
}

/* The rows of one column that go to one output. */
typedef struct {
    Py_buffer target;
    const int64_t *indices;
} Copy;

/* A line of a later row is asked for with each line copied, so that memory is never idle. Copies
 * take turns, row by row, so that a frame which both need comes from memory once. */
WITH_WIDE_MOVES static void copy_large(const Copy *copies, int ways, const char *rows,
                                       uint64_t row_count, size_t size, Py_ssize_t count) {
    Py_ssize_t ahead = Py_MIN(ROWS_AHEAD, BYTES_AHEAD / size);
    for (Py_ssize_t at = 0; at < count; at++) {
        for (const Copy *copy = copies; copy < copies + ways; copy++) {
            uint64_t index = copy->indices[at];
            if (index >= row_count) continue;
            uintptr_t later = (uintptr_t)rows + copy->indices[Py_MIN(at + ahead, count - 1)] * size;
            const char *row = rows + index * size;
            char *target = (char *)copy->target.buf + at * size;
            memcpy(target, row, CACHE_LINE);
            size_t done = -(uintptr_t)target % CACHE_LINE; /* so that no store spans two lines */
            for (; done < size - CACHE_LINE; done += CACHE_LINE) {
                __builtin_prefetch((void *)(later + done), 0, 2);
                memcpy(target + done, row + done, CACHE_LINE);
            }
            memcpy(target + size - CACHE_LINE, row + size - CACHE_LINE, CACHE_LINE);
        }
    }
}

static void copy_small(const Copy *copy, const char *rows, uint64_t row_count, size_t size,
                       Py_ssize_t count) {
    char *target = copy->target.buf;
    switch (size) {
    case 0: break;
    case 1: copy_sized(target, rows, row_count, 1, copy->indices, count); break;
    case 4: copy_sized(target, rows, row_count, 4, copy->indices, count); break;
    case 8: copy_sized(target, rows, row_count, 8, copy->indices, count); break;
    default: copy_sized(target, rows, row_count, size, copy->indices, count);
    }
}

/* Borrows an output for `count` rows of `size` bytes. Either way, release copy->target. */
static bool open_copy(Copy *copy, PyObject *output, Py_ssize_t size, Py_ssize_t count) {
    if (PyObject_GetBuffer(output, &copy->target, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0)
        return false;
    if ((double)size * count == copy->target.len) return true;
    PyErr_SetString(PyExc_ValueError, "the output does not have one row for each index");
    return false;
}

/* Fills each of `ways` outputs from its own `count` indices, of which none is over `highest`. */
static void gather_column(PyObject *column, PyObject *const *outputs, int ways,
                          const int64_t *indices, Py_ssize_t count, uint64_t highest) {
    Py_buffer rows;
    if (PyObject_GetBuffer(column, &rows, PyBUF_C_CONTIGUOUS) < 0) return;
    Copy copies[] = {{.indices = indices}, {.indices = indices + count}};
    Py_ssize_t size = rows.ndim && rows.shape[0] ? rows.len / rows.shape[0] : 0;
    if (!rows.ndim || (count && highest >= (uint64_t)rows.shape[0])) {
        PyErr_SetString(PyExc_IndexError, "a row is out of range");
    } else if (open_copy(&copies[0], outputs[0], size, count) &&
               (ways == 1 || open_copy(&copies[1], outputs[1], size, count))) {
        PyThreadState *thread = size * count > LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
        if (size > LARGE_ROW) copy_large(copies, ways, rows.buf, rows.shape[0], size, count);
        for (int way = 0; size <= LARGE_ROW && way < ways; way++)
            copy_small(&copies[way], rows.buf, rows.shape[0], size, count);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&rows);
    for (int way = 0; way < ways; way++) PyBuffer_Release(&copies[way].target);
}

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *index_array, *columns, *outputs;
    if (!PyArg_ParseTuple(args, "OO!O!", &index_array, &PyTuple_Type, &columns, &PyTuple_Type,
                          &outputs))
        return NULL;
    int ways = PyTuple_GET_SIZE(outputs) > PyTuple_GET_SIZE(columns) ? 2 : 1;
    if (PyTuple_GET_SIZE(outputs) != ways * PyTuple_GET_SIZE(columns))
        return PyErr_Format(PyExc_ValueError, "expected one output for each column, or two");
    Loans loans = {.count = 0};
    Py_ssize_t count = 0;
    const int64_t *indices = borrow(&loans, index_array, 'i', READ, &count);
    uint64_t highest = 0;
    for (Py_ssize_t at = 0; at < count; at++) highest = Py_MAX(highest, (uint64_t)indices[at]);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(columns) && !PyErr_Occurred(); at++)
        gather_column(PyTuple_GET_ITEM(columns, at), &PyTuple_GET_ITEM(outputs, at * ways), ways,
                      indices, count / ways, highest);
    give_back(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* The last index whose value is at most `target`, found without branches to mispredict. */
static Py_ssize_t last_at_most(const uint64_t *sorted, Py_ssize_t count, uint64_t target) {
    Py_ssize_t found = 0;
    for (; count > 1; count -= count / 2)
        found += sorted[found + count / 2] <= target ? count / 2 : 0;
    return found;
}

/* Fills the three planes of `out` with env ids, positions and rows. Returns the total size. */
static uint64_t locate_all(const int64_t *low, const int64_t *high, Py_ssize_t envs,
                           int64_t first_env, uint64_t max_length, const double *fractions,
                           Py_ssize_t count, uint64_t *before, int64_t *out) {
    uint64_t total = 0;
    for (Py_ssize_t env = 0; env < envs; env++) {
        before[env] = total;
        if (high[env] > low[env]) total += (uint64_t)high[env] - low[env];
    }
    for (Py_ssize_t at = 0; total && at < count; at++) {
        double scaled = fractions[at] * total;
        uint64_t rank = 0 <= scaled && scaled < total ? (uint64_t)scaled : total - 1;
        uint64_t env = last_at_most(before, envs, rank);
        uint64_t position = low[env] + (rank - before[env]);
        out[at] = env + first_env;
        out[count + at] = position;
        out[2 * count + at] = ring_row(env + first_env, position, max_length);
    }
    return total;
}

PyObject *locate(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *low_array, *high_array, *fraction_array, *out_array, *total = NULL;
    long long first_env, max_length;
    if (!PyArg_ParseTuple(args, "OOLLOO", &low_array, &high_array, &first_env, &max_length,
                          &fraction_array, &out_array))
        return NULL;
    Loans loans = {.count = 0};
    Py_ssize_t envs, high_count, count, out_count;
    const int64_t *low, *high;
    const double *fractions;
    int64_t *out;
    if ((low = borrow(&loans, low_array, 'i', READ, &envs)) &&
        (high = borrow(&loans, high_array, 'i', READ, &high_count)) &&
        (fractions = borrow(&loans, fraction_array, 'f', READ, &count)) &&
        (out = borrow(&loans, out_array, 'i', WRITE, &out_count))) {
        uint64_t *before = PyMem_Malloc(envs * sizeof *before);
        if (!before)
            PyErr_NoMemory();
        else if (high_count != envs || out_count != 3 * count || max_length < 1)
            PyErr_SetString(PyExc_ValueError, "the sizes do not match");
        else
            total = PyLong_FromUnsignedLongLong(
                locate_all(low, high, envs, first_env, max_length, fractions, count, before, out));
        PyMem_Free(before);
    }
    give_back(&loans);
    return total;
}

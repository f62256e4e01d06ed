/* From an env id and a position to its row, the bounds of its episode, and the rows near it. */
#include "core.h"

/* The cursors of a ring, and the rows that one call asks about. */
typedef struct {
    const int64_t *cursors, *env_ids, *positions;
    int64_t *out;
    Py_ssize_t envs, count;
} Query;

/* Borrows cursors, env ids, positions, and an output of `planes` values for each position. */
static bool open_query(Query *query, Loans *loans, PyObject *const *arrays, int planes) {
    Py_ssize_t words, position_count, out_count;
    if (!(query->cursors = borrow(loans, arrays[0], 'i', READ, &words)) ||
        !(query->env_ids = borrow(loans, arrays[1], 'i', READ, &query->count)) ||
        !(query->positions = borrow(loans, arrays[2], 'i', READ, &position_count)) ||
        !(query->out = borrow(loans, arrays[3], 'i', WRITE, &out_count)))
        return false;
    query->envs = words / CURSORS;
    if (query->envs && position_count == query->count && out_count == planes * query->count)
        return true;
    PyErr_SetString(PyExc_ValueError, "the sizes do not match");
    return false;
}

static int64_t cursor(const Query *query, int which, uint64_t env) {
    return query->cursors[which * query->envs + env];
}

PyObject *resolve(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[4], *result = NULL;
    long long max_length;
    if (!PyArg_ParseTuple(args, "OLOOO", &arrays[0], &max_length, &arrays[1], &arrays[2],
                          &arrays[3]))
        return NULL;
    if (max_length < 1) return PyErr_Format(PyExc_ValueError, "max_length is out of range");
    Loans loans = {.count = 0};
    Query query;
    if (open_query(&query, &loans, arrays, 1)) {
        Py_ssize_t missing = 0;
        for (Py_ssize_t at = 0; at < query.count; at++) {
            uint64_t env = query.env_ids[at];
            int64_t position = query.positions[at];
            bool stored = env < (uint64_t)query.envs && cursor(&query, START, env) <= position &&
                          position < cursor(&query, END, env);
            query.out[at] = stored ? (int64_t)ring_row(env, position, max_length) : -1;
            missing += !stored;
        }
        result = PyLong_FromSsize_t(missing);
    }
    give_back(&loans);
    return result;
}

typedef struct {
    const int32_t *tags;
    const int64_t *starts;
    uint64_t max_length;
    int final_rows;
} Index;

static uint64_t env_at(const Query *query, Py_ssize_t at) {
    return safe_env(query->env_ids[at], query->envs);
}

static uint64_t row(const Index *index, uint64_t env, uint64_t number) {
    return ring_row(env, number, index->max_length);
}

/* Each pass asks for the cache lines that the next one reads, so that their misses overlap. */
static void bound_all(const Query query, const Index index) {
    int64_t *planes[BOUNDS];
    for (int plane = 0; plane < BOUNDS; plane++) planes[plane] = query.out + plane * query.count;

    for (Py_ssize_t at = 0; at < query.count; at++)
        __builtin_prefetch(&index.tags[row(&index, env_at(&query, at), query.positions[at])]);
    for (Py_ssize_t at = 0; at < query.count; at++) {
        uint64_t env = env_at(&query, at), newest = cursor(&query, EPISODE, env);
        int32_t tag = index.tags[row(&index, env, query.positions[at])];
        uint64_t age = (newest - (tag >> 1)) & EPISODE_MASK; /* episodes begun since this one */
        planes[BEGIN][at] = index.starts[row(&index, env, newest - age)];
        uint64_t stop = planes[STOP][at] =
            age ? index.starts[row(&index, env, newest - age + 1)] : cursor(&query, END, env);
        planes[IS_CLOSED][at] = age || cursor(&query, PHASE, env) == CLOSED;
        __builtin_prefetch(&index.tags[row(&index, env, stop - 1)]);
    }
    for (Py_ssize_t at = 0; at < query.count; at++) {
        uint64_t env = env_at(&query, at), stop = planes[STOP][at];
        int last = index.tags[row(&index, env, stop - 1)] & 1;
        int before_last = index.tags[row(&index, env, stop - 2)] & 1;
        int has_final_row = index.final_rows & planes[IS_CLOSED][at] & !last;
        int64_t steps_stop = planes[STEPS_STOP][at] = stop - has_final_row;
        int has_steps = steps_stop > Py_MAX(planes[BEGIN][at], cursor(&query, START, env));
        planes[IS_TERMINATED][at] = (last | (has_final_row & before_last)) & has_steps;
    }
}

PyObject *episode_bounds(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays[4];
    Py_buffer tags, starts;
    Index index;
    if (!PyArg_ParseTuple(args, "Oy*y*pOOO", &arrays[0], &tags, &starts, &index.final_rows,
                          &arrays[1], &arrays[2], &arrays[3]))
        return NULL;
    Loans loans = {.count = 0};
    Query query;
    if (open_query(&query, &loans, arrays, BOUNDS)) {
        index.tags = tags.buf;
        index.starts = starts.buf;
        index.max_length = Py_MIN(tags.len / 4, starts.len / 8) / query.envs;
        if (index.max_length && (uintptr_t)tags.buf % 4 == 0 && (uintptr_t)starts.buf % 8 == 0)
            bound_all(query, index);
        else
            PyErr_SetString(PyExc_ValueError, "tags and starts need one aligned item a row");
    }
    give_back(&loans);
    PyBuffer_Release(&tags);
    PyBuffer_Release(&starts);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* The row that lies `offset` positions from `row`, less than once round the same env's ring. */
static uint64_t move_in_ring(uint64_t row, uint64_t slot, int64_t offset, uint64_t max_length) {
    uint64_t moved = slot + offset;
    if (moved >= max_length) moved += offset < 0 ? max_length : -max_length;
    return row - slot + moved;
}

PyObject *nearby_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *row_array, *edge_array, *offset_array, *out_array;
    long long max_length;
    if (!PyArg_ParseTuple(args, "OOOLO", &row_array, &edge_array, &offset_array, &max_length,
                          &out_array))
        return NULL;
    Loans loans = {.count = 0};
    Py_ssize_t count, edge_count, offset_count, out_count;
    const int64_t *rows, *edges, *offsets;
    int64_t *out;
    if ((rows = borrow(&loans, row_array, 'i', READ, &count)) &&
        (edges = borrow(&loans, edge_array, 'i', READ, &edge_count)) &&
        (offsets = borrow(&loans, offset_array, 'i', READ, &offset_count)) &&
        (out = borrow(&loans, out_array, 'i', WRITE, &out_count))) {
        Py_ssize_t width = count ? out_count / count : 0;
        Py_ssize_t stride = offset_count == width ? 0 : width;
        bool fits = max_length > 0 && edge_count == 2 * count && out_count == count * width &&
                    (offset_count == width || offset_count == out_count);
        if (!fits) PyErr_SetString(PyExc_ValueError, "the sizes do not match");
        for (Py_ssize_t at = 0; fits && at < count; at++, offsets += stride) {
            uint64_t slot = modulo(rows[at], max_length);
            for (Py_ssize_t step = 0; step < width; step++) {
                int64_t offset = Py_MIN(Py_MAX(offsets[step], edges[at]), edges[count + at]);
                *out++ = move_in_ring(rows[at], slot, offset, max_length);
            }
        }
    }
    give_back(&loans);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

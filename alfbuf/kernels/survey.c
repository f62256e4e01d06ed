/* Bringing a record of which rows are valid anchors up to date. */
#include "core.h"

typedef struct {
    const int64_t *cursors, *low, *high;
    int64_t *census, *rows; /* census: [CENSUS, envs] */
    const int32_t *tags;
    bool *valid;
    Py_ssize_t envs, capacity, count;
    long long max_length, behind, ahead;
    int must_be_step;
} Survey;

static uint64_t row_of(const Survey *self, Py_ssize_t env, uint64_t position) {
    return ring_row(env, position, self->max_length);
}

static int32_t episode_of(const Survey *self, Py_ssize_t env, uint64_t position) {
    return self->tags[row_of(self, env, position)] >> 1;
}

static bool passes(const Survey *self, Py_ssize_t env, uint64_t position) {
    if ((self->behind || self->ahead) && episode_of(self, env, position - self->behind) !=
                                             episode_of(self, env, position + self->ahead))
        return false;
    if (!self->must_be_step || self->tags[row_of(self, env, position)] & 1) return true;
    if (position + 1 == (uint64_t)self->cursors[END * self->envs + env])
        return self->cursors[PHASE * self->envs + env] != CLOSED;
    return episode_of(self, env, position) == episode_of(self, env, position + 1);
}

static void mark(Survey *self, Py_ssize_t env, int64_t position, bool valid) {
    uint64_t row = self->rows[self->count++] = row_of(self, env, position);
    uint64_t *count = (uint64_t *)&self->census[VALID_COUNT * self->envs + env];
    *count += valid - (((const char *)self->valid)[row] != 0);
    self->valid[row] = valid;
}

static void survey_env(Survey *self, Py_ssize_t env) {
    int64_t *seen_low = &self->census[SEEN_LOW * self->envs + env];
    int64_t *seen_high = &self->census[SEEN_HIGH * self->envs + env];
    int64_t low = self->low[env], high = self->high[env], position;
    for (position = *seen_low; position < Py_MIN(low, *seen_high); *seen_low = ++position) {
        if (self->count == self->capacity) return;
        mark(self, env, position, false);
    }
    *seen_low = low;
    position = *seen_high > low ? *seen_high - self->must_be_step : low;
    for (; position < high; *seen_high = ++position) {
        if (self->count == self->capacity) return;
        mark(self, env, position, passes(self, env, position));
    }
}

PyObject *survey(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *cursors, *low, *high, *census, *rows;
    Py_buffer tags, valid;
    Survey self = {.count = 0};
    if (!PyArg_ParseTuple(args, "Oy*(LLp)OOOw*O", &cursors, &tags, &self.behind, &self.ahead,
                          &self.must_be_step, &low, &high, &census, &valid, &rows))
        return NULL;
    Loans loans = {.count = 0};
    Py_ssize_t words, high_count, census_count;
    if ((self.cursors = borrow(&loans, cursors, 'i', READ, &words)) &&
        (self.low = borrow(&loans, low, 'i', READ, &self.envs)) &&
        (self.high = borrow(&loans, high, 'i', READ, &high_count)) &&
        (self.census = borrow(&loans, census, 'i', WRITE, &census_count)) &&
        (self.rows = borrow(&loans, rows, 'i', WRITE, &self.capacity))) {
        self.tags = tags.buf;
        self.valid = valid.buf;
        self.max_length = self.envs ? valid.len / self.envs : 0;
        bool has_tags = tags.len / 4 == valid.len && (uintptr_t)tags.buf % 4 == 0;
        bool fits = self.max_length && words == CURSORS * self.envs && high_count == self.envs &&
                    census_count == CENSUS * self.envs &&
                    (has_tags || !(self.behind || self.ahead || self.must_be_step));
        if (!fits) PyErr_SetString(PyExc_ValueError, "the sizes do not match");
        for (Py_ssize_t env = 0; fits && env < self.envs; env++) survey_env(&self, env);
    }
    give_back(&loans);
    PyBuffer_Release(&tags);
    PyBuffer_Release(&valid);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(self.count);
}

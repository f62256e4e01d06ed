/* From the rows of a batch to their n-step sums, and to the rows that those sums lead to. */
#include "core.h"

typedef struct {
    const int64_t *start, *env_ids, *positions, *bounds;
    const float *rewards;
    const double *powers;
    int64_t *places; /* [PLACE, 2, count] */
    float *sums, *discounts;
    Py_ssize_t envs, count, n;
    uint64_t max_length;
    int final_rows;
} Batch;

static uint64_t env_of(const Batch *self, Py_ssize_t at) {
    return safe_env(self->env_ids[at], self->envs);
}

static uint64_t row_of(const Batch *self, Py_ssize_t at, uint64_t position) {
    return ring_row(env_of(self, at), position, self->max_length);
}

static int64_t bound(const Batch *self, int which, Py_ssize_t at) {
    return self->bounds[which * self->count + at];
}

static void set_place(const Batch *self, int which, Py_ssize_t at, uint64_t offset) {
    int64_t *place = self->places + which * self->count + at, plane = 2 * self->count;
    uint64_t first = Py_MAX(bound(self, BEGIN, at), self->start[env_of(self, at)]);
    uint64_t last = (uint64_t)bound(self, STOP, at) - 1;
    uint64_t position = Py_MIN(self->positions[at] + offset, last);
    place[ROW * plane] = row_of(self, at, position);
    place[FIRST * plane] = first - position;
    place[LAST * plane] = last - position;
}

static void look_ahead_from(const Batch *self, Py_ssize_t at) {
    uint64_t position = self->positions[at], left = bound(self, STEPS_STOP, at) - position;
    uint64_t steps = Py_MIN(left, (uint64_t)self->n);
    double sum = 0;
    for (uint64_t step = 0; step < steps; step++)
        sum += self->rewards[row_of(self, at, position + step)] * self->powers[step];
    bool terminated = steps == left && bound(self, IS_TERMINATED, at);
    self->sums[at] = sum;
    self->discounts[at] = terminated || !steps ? 0 : self->powers[steps];
    set_place(self, 0, at, 0);
    set_place(self, 1, at, steps - !self->final_rows);
}

static bool holds_floats(const Py_buffer *view, Py_ssize_t count) {
    return view->len == 4 * count && (uintptr_t)view->buf % 4 == 0;
}

PyObject *look_ahead(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *start, *env_ids, *positions, *bounds, *powers, *places;
    Py_buffer rewards, sums, discounts;
    Batch self;
    if (!PyArg_ParseTuple(args, "Oy*pOOOOOw*w*", &start, &rewards, &self.final_rows, &powers,
                          &env_ids, &positions, &bounds, &places, &sums, &discounts))
        return NULL;
    Loans loans = {.count = 0};
    Py_ssize_t power_count, position_count, bound_count, place_count;
    if ((self.start = borrow(&loans, start, 'i', READ, &self.envs)) &&
        (self.powers = borrow(&loans, powers, 'f', READ, &power_count)) &&
        (self.env_ids = borrow(&loans, env_ids, 'i', READ, &self.count)) &&
        (self.positions = borrow(&loans, positions, 'i', READ, &position_count)) &&
        (self.bounds = borrow(&loans, bounds, 'i', READ, &bound_count)) &&
        (self.places = borrow(&loans, places, 'i', WRITE, &place_count))) {
        self.rewards = rewards.buf;
        self.sums = sums.buf;
        self.discounts = discounts.buf;
        self.n = power_count - 1;
        self.max_length = self.envs ? rewards.len / 4 / self.envs : 0;
        bool fits = self.max_length && power_count && position_count == self.count &&
                    bound_count == BOUNDS * self.count && place_count == 2 * PLACE * self.count &&
                    holds_floats(&rewards, self.envs * self.max_length) &&
                    holds_floats(&sums, self.count) && holds_floats(&discounts, self.count);
        if (!fits) PyErr_SetString(PyExc_ValueError, "the sizes do not match");
        for (Py_ssize_t at = 0; fits && at < self.count; at++)
            __builtin_prefetch(&self.rewards[row_of(&self, at, self.positions[at])]);
        for (Py_ssize_t at = 0; fits && at < self.count; at++) look_ahead_from(&self, at);
    }
    give_back(&loans);
    PyBuffer_Release(&rewards);
    PyBuffer_Release(&sums);
    PyBuffer_Release(&discounts);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

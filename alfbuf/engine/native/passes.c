/* Numbering the valid anchors, and putting the numbers in an order that takes no memory to
 * remember. `NumberedAnchors` in buffers/numbering.py asks, and explains. */
#include "batch.h"

enum { ROUNDS = 4, FEWEST_BITS = 10, ABREAST = 256 };

/* An int64 array [3, count]. What the last row holds depends on the call. */
typedef struct {
    i64 count;
    i64 *envs, *firsts, *ends;
} Runs;

static Runs open_runs(PyObject *array) {
    i64 count = array_size(array) / 3;
    i64 *words = array_data(array);
    return (Runs){count, words, words + count, words + 2 * count};
}

/* The first row from `position` on that is no anchor, or `stop` if that comes before. */
static i64 end_of_run(const View *view, const Index *index, i64 env, i64 position, i64 stop) {
    if (!view->has_tree) return stop;
    for (i64 slot = slot_of(index, position); position < stop;) {
        int bits = *bits_of(view, env, slot / FANOUT) >> slot % FANOUT;
        int set_bits = __builtin_ctz(~bits);
        if (!set_bits) return position;
        position += set_bits;
        slot = slot + set_bits == index->max_length ? 0 : slot + set_bits;
    }
    return stop;
}

/* Under the lock: finds the unbroken runs of valid anchors among some runs of rows, with positions
 * as their ends. Gives their count, and fills them in if there is room. */
int find_runs(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Index index = self->store.index;
    const View view = current_view(&self->store, array_data(arguments[0]), NULL);
    const Runs rows = open_runs(arguments[1]);
    bool stops_at_episodes = arguments[2] == Py_True;
    Runs found = open_runs(arguments[3]);
    i64 count = 0;
    for (i64 run = 0; run < rows.count; run++) {
        i64 env = rows.envs[run];
        i64 stop = least(rows.ends[run], view.high[env]);
        i64 first = next_anchor(&view, &index, env, rows.firsts[run]);
        for (i64 end; first < stop; first = next_anchor(&view, &index, env, end), count++) {
            end = stops_at_episodes ? least(bounds_of(&index, env, first).stop, stop) : stop;
            end = end_of_run(&view, &index, env, first, end);
            if (count >= found.count) continue;
            found.envs[count] = env;
            found.firsts[count] = first;
            found.ends[count] = end;
        }
    }
    return count;
}

/* Turns anchors' numbers into their positions, and gives their envs. The runs' ends are numbers.
 * Many binary searches go down together, so that their cache misses overlap. */
int locate_numbers(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Runs runs = open_runs(arguments[0]);
    i64 stride = PyLong_AsLongLong(arguments[1]);
    i64 *numbers = array_data(arguments[2]);
    i64 *envs = array_data(arguments[3]);
    for (i64 left = array_size(arguments[2]); left > 0; left -= ABREAST) {
        i64 count = least(left, ABREAST);
        i64 found[ABREAST] = {0};
        for (i64 width = runs.count; width > 1; width -= width / 2)
            for (i64 at = 0; at < count; at++)
                found[at] += (runs.ends[found[at] + width / 2 - 1] <= numbers[at]) * (width / 2);
        for (i64 at = 0; at < count; at++, numbers++) {
            i64 run = found[at];
            *envs++ = runs.envs[run];
            *numbers = runs.firsts[run] + (*numbers - (run ? runs.ends[run - 1] : 0)) * stride;
        }
    }
    return DONE;
}

/* A Feistel network, which permutes all numbers of so many bits. */
INLINE u64 permuted(u64 number, int bits, const u64 *salts) {
    for (int round = 0; round < ROUNDS; round++) {
        int width = (bits + round % 2) / 2;
        u64 low = number & ((1ull << width) - 1);
        u64 high = number >> width ^ scramble(low + salts[round]) >> (64 - bits + width);
        number = low << (bits - width) | high;
    }
    return number;
}

/* Replaces some numbers below `limit` by those that a key's permutation has in their places. One
 * that the network takes beyond the limit goes through it again, until it is back below. */
int shuffle_numbers(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    u64 key = PyLong_AsUnsignedLongLongMask(arguments[0]);
    i64 limit = PyLong_AsLongLong(arguments[1]);
    i64 *numbers = array_data(arguments[2]);
    i64 count = array_size(arguments[2]);
    i64 *pending = scratch_take(scratch, count, sizeof(i64));
    if (!pending) return -1;
    int bits = FEWEST_BITS;
    while (1ll << bits < limit) bits++;
    u64 salts[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) salts[round] = subkey(key, round);

    for (i64 at = 0; at < count; at++) pending[at] = at;
    while (count) {
        for (i64 at = 0; at < count; at++)
            numbers[pending[at]] = permuted(numbers[pending[at]], bits, salts);
        i64 beyond = 0;
        for (i64 at = 0; at < count; at++) {
            pending[beyond] = pending[at];
            beyond += numbers[pending[at]] >= limit;
        }
        count = beyond;
    }
    return DONE;
}

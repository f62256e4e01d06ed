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

/* The first row from `position` on whose bit differs from `is_set`, or `stop` if that comes first.
 * It looks at 64 slots at a time, which an env's bits are a multiple of. */
INLINE i64 skip_rows(const AnchorCache *view, const Index *index, i64 env, i64 position, i64 stop,
                     bool is_set) {
    if (!view->has_tree) return is_set ? stop : position;
    for (i64 slot = slot_of(index, position); position < stop;) {
        u64 bits;
        memcpy(&bits, bits_of(view, env, slot / 64 * 8), sizeof bits);
        bits = (is_set ? ~bits : bits) >> slot % 64;
        i64 left = least(64 - slot % 64, index->max_length - slot);
        i64 alike = bits ? __builtin_ctzll(bits) : 64;
        if (alike < left) return least(position + alike, stop);
        position += left;
        slot = slot + left == index->max_length ? 0 : slot + left;
    }
    return stop;
}

/* Under the lock: finds the unbroken runs of valid anchors among some runs of rows, with positions
 * as their ends. Gives their count, and fills them in if there is room. */
int find_runs(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Index index = self->store.index;
    const AnchorCache view = current_cache(&self->store, array_data(arguments[0]), NULL);
    const Runs rows = open_runs(arguments[1]);
    bool stops_at_episodes = arguments[2] == Py_True;
    Runs found = open_runs(arguments[3]);
    i64 count = 0;
    for (i64 run = 0; run < rows.count; run++) {
        i64 env = rows.envs[run];
        i64 stop = least(rows.ends[run], view.high[env]);
        i64 first, end = most(rows.firsts[run], view.low[env]);
        for (; (first = skip_rows(&view, &index, env, end, stop, false)) < stop; count++) {
            end = stops_at_episodes ? least(bounds_of(&index, env, first).stop, stop) : stop;
            end = skip_rows(&view, &index, env, first, end, true);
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
        for (i64 width = runs.count; width > 1; width -= width / 2) {
            const i64 *middle = runs.ends + width / 2 - 1;
            /* The sign of a difference makes a mask, where a comparison might make a branch. */
            for (i64 at = 0; at < count; at++)
                found[at] += (middle[found[at]] - numbers[at] - 1) >> 63 & width / 2;
        }
        for (i64 at = 0; at < count; at++, numbers++) {
            i64 run = found[at];
            *envs++ = runs.envs[run];
            *numbers = runs.firsts[run] + (*numbers - (run ? runs.ends[run - 1] : 0)) * stride;
        }
    }
    return DONE;
}

/* A Feistel network, which permutes all numbers of so many bits. */
VECTORISED static void permute(u64 key, int bits, u64 *numbers, i64 count) {
    for (int round = 0; round < ROUNDS; round++) {
        int width = (bits + round % 2) / 2;
        u64 salt = subkey(key, round);
        for (i64 at = 0; at < count; at++) {
            u64 low = numbers[at] & ((1ull << width) - 1);
            u64 high = numbers[at] >> width ^ scramble(low + salt) >> (64 - bits + width);
            numbers[at] = low << (bits - width) | high;
        }
    }
}

/* Replaces some numbers below `limit` by those that a key's permutation has in their places. One
 * that the network takes beyond the limit goes through it again, until it is back below. */
int shuffle_numbers(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    u64 key = PyLong_AsUnsignedLongLongMask(arguments[0]);
    i64 limit = PyLong_AsLongLong(arguments[1]);
    i64 *numbers = array_data(arguments[2]);
    i64 count = array_size(arguments[2]);
    i64 *places = scratch_take(scratch, count, sizeof(i64));
    i64 *pending = scratch_take(scratch, count, sizeof(i64));
    if (!places || !pending) return -1;
    int bits = FEWEST_BITS;
    while (1ll << bits < limit)
        bits++;

    memcpy(pending, numbers, count * sizeof(i64));
    for (i64 at = 0; at < count; at++)
        places[at] = at;
    while (count) {
        permute(key, bits, (u64 *)pending, count);
        i64 beyond = 0;
        for (i64 at = 0; at < count; at++) {
            i64 number = numbers[places[at]] = pending[at];
            places[beyond] = places[at];
            pending[beyond] = number;
            beyond += number >= limit;
        }
        count = beyond;
    }
    return DONE;
}

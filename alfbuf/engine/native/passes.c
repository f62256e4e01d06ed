/* Numbering the valid anchors, and shuffling the numbers in a way that takes no memory to remember.
 * buffers/numbering.py calls these functions, and explains the numbering. */
#include "batch.h"

enum {
    FEISTEL_ROUNDS = 4,
    FEWEST_BITS = 10,  /* the least width of the numbers that the Feistel network permutes */
    INTERLEAVED = 256, /* this many binary searches go together, so their cache misses overlap */
};

/* Runs of consecutive positions, each in one env. Python holds them as an int64 array [3, count].
 */
typedef struct {
    i64 count;
    i64 *envs;
    i64 *firsts; /* the first position of each run */
    i64 *ends;   /* the position, or else the anchor number, that follows each run */
} Runs;

static Runs runs_in(PyObject *array) {
    i64 count = array_size(array) / 3;
    i64 *values = array_data(array);
    return (Runs){
        .count = count, .envs = values, .firsts = values + count, .ends = values + 2 * count};
}

/* Skips an env's valid anchors from `position` on if `skips_valid`, and else its invalid rows.
 * Returns the first position of the other kind, or `stop` if that comes first. It reads the bits of
 * 64 slots at a time, and an env's bits are padded to a multiple of that. */
INLINE i64 skip_rows(const AnchorCache *cache, const Index *index, i64 env, i64 position, i64 stop,
                     bool skips_valid) {
    if (!cache->has_tree) return skips_valid ? stop : position;
    i64 slot = slot_of(index, position);
    while (position < stop) {
        u64 bits;
        memcpy(&bits, bits_of(cache, env, slot / 64 * sizeof bits), sizeof bits);
        u64 other_kind = (skips_valid ? ~bits : bits) >> (slot % 64);
        i64 slots_in_word = min64(64 - slot % 64, index->max_length - slot);
        i64 skipped = other_kind ? __builtin_ctzll(other_kind) : 64;
        if (skipped < slots_in_word) return min64(position + skipped, stop);
        position += slots_in_word;
        slot += slots_in_word;
        if (slot == index->max_length) slot = 0;
    }
    return stop;
}

/* Finds the unbroken runs of valid anchors within `row_runs`, and returns how many there are. It
 * fills in as many of them as `found_runs` has room for. The ends of both are positions. The caller
 * holds the lock. */
int call_find_runs(Binding *binding, Scratch *scratch, PyObject *rule, PyObject *row_runs,
                   PyObject *by_episode, PyObject *found_runs) {
    const Index index = binding->store.index;
    const AnchorCache cache = current_cache(&binding->store, array_data(rule), NULL);
    const Runs rows = runs_in(row_runs);
    const Runs found = runs_in(found_runs);
    i64 count = 0;
    for (i64 run = 0; run < rows.count; run++) {
        i64 env = rows.envs[run];
        i64 stop = min64(rows.ends[run], cache.high[env]);
        i64 position = max64(rows.firsts[run], cache.low[env]);
        while (true) {
            i64 first = skip_rows(&cache, &index, env, position, stop, false);
            if (first >= stop) break;
            i64 limit = stop;
            if (by_episode == Py_True) limit = min64(episode_bounds(&index, env, first).stop, stop);
            position = skip_rows(&cache, &index, env, first, limit, true);
            if (count < found.count) {
                found.envs[count] = env;
                found.firsts[count] = first;
                found.ends[count] = position;
            }
            count++;
        }
    }
    return count;
}

/* Finds the run that each of some anchor numbers falls in, by binary searches that go together.
 * `found` must be zero at first. */
INLINE void search_runs(Runs runs, const i64 *numbers, i64 count, i64 *found) {
    for (i64 width = runs.count; width > 1; width -= width / 2) {
        const i64 *middle_ends = runs.ends + width / 2 - 1;
        for (i64 i = 0; i < count; i++) {
            /* The sign of a difference makes a mask, where a comparison might make a branch. */
            i64 is_beyond_mask = (middle_ends[found[i]] - numbers[i] - 1) >> 63;
            found[i] += is_beyond_mask & (width / 2);
        }
    }
}

/* Replaces some anchors' numbers by their positions, and fills in their envs. The runs' ends are
 * anchor numbers, and the numbered anchors of a run lie `stride` positions apart. */
int call_locate_numbers(Binding *binding, Scratch *scratch, PyObject *run_array,
                        PyObject *stride_object, PyObject *number_array, PyObject *env_array) {
    const Runs runs = runs_in(run_array);
    i64 stride = PyLong_AsLongLong(stride_object);
    i64 *numbers = array_data(number_array);
    i64 *envs = array_data(env_array);
    i64 total = array_size(number_array);
    for (i64 from = 0; from < total; from += INTERLEAVED) {
        i64 count = min64(total - from, INTERLEAVED);
        i64 found[INTERLEAVED] = {0};
        search_runs(runs, numbers + from, count, found);
        for (i64 i = 0; i < count; i++) {
            i64 run = found[i];
            i64 first_number = run ? runs.ends[run - 1] : 0;
            envs[from + i] = runs.envs[run];
            numbers[from + i] = runs.firsts[run] + (numbers[from + i] - first_number) * stride;
        }
    }
    return DONE;
}

/* Sends some numbers through a Feistel network, which is a permutation of all the numbers that have
 * so many bits. */
VECTORISED static void permute(u64 key, int bits, u64 *numbers, i64 count) {
    for (int round = 0; round < FEISTEL_ROUNDS; round++) {
        int low_bits = (bits + round % 2) / 2;
        int high_bits = bits - low_bits;
        u64 salt = subkey(key, round);
        for (i64 i = 0; i < count; i++) {
            u64 low = numbers[i] & ((1ull << low_bits) - 1);
            u64 high = (numbers[i] >> low_bits) ^ (mix64(low + salt) >> (64 - high_bits));
            numbers[i] = (low << high_bits) | high;
        }
    }
}

/* Replaces some numbers by their images under a permutation of the numbers below `limit`, which the
 * key chooses. A number that the network takes beyond the limit goes through it again, until it is
 * back below ("cycle walking"). */
int call_shuffle_numbers(Binding *binding, Scratch *scratch, PyObject *key_object,
                         PyObject *limit_object, PyObject *number_array) {
    u64 key = PyLong_AsUnsignedLongLongMask(key_object);
    i64 limit = PyLong_AsLongLong(limit_object);
    i64 *numbers = array_data(number_array);
    i64 count = array_size(number_array);
    i64 *pending = scratch_alloc(scratch, count, sizeof(i64));
    i64 *pending_indices = scratch_alloc(scratch, count, sizeof(i64)); /* into `numbers` */
    if (!pending || !pending_indices) return RAISED;
    int bits = FEWEST_BITS;
    while ((1ll << bits) < limit)
        bits++;

    memcpy(pending, numbers, count * sizeof(i64));
    for (i64 i = 0; i < count; i++)
        pending_indices[i] = i;
    while (count) {
        permute(key, bits, (u64 *)pending, count);
        i64 beyond = 0;
        for (i64 i = 0; i < count; i++) {
            i64 number = pending[i];
            numbers[pending_indices[i]] = number;
            /* Each is copied, and counted only if it is beyond the limit, to avoid a branch. */
            pending_indices[beyond] = pending_indices[i];
            pending[beyond] = number;
            beyond += number >= limit;
        }
        count = beyond;
    }
    return DONE;
}

/* Normalize: counting the steps that were written since the last batch, and scaling rows as they
 * are read. replay/moments.py describes the state. */
#include "batch.h"

#include <float.h>

enum { NUMBERS_AT_ONCE = 1 << 20 }; /* to count before writers get the lock back */
enum { PART = 256, ROWS_AHEAD = 16, CACHE_LINE = 64, SMALL_ROW = 64 };

static const double LARGEST_COUNTED = 1e100; /* for sums of squares to stay finite */

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float float_of_bfloat16(uint16_t bits) {
    return float_of_bits((uint32_t)bits << 16);
}

/* The product moves the exponent from float16's bias to float32's. */
INLINE float float_of_half(uint16_t bits) {
    uint32_t shifted = (uint32_t)(bits & 0x7FFF) << 13;
    float size = float_of_bits(shifted) * 0x1p112f;
    if (!(bits & 0x7C00)) size = (bits & 0x3FF) * 0x1p-24f;
    if (!(~bits & 0x7C00)) size = float_of_bits(shifted | 0x7F800000);
    return bits & 0x8000 ? -size : size;
}

#define WIDEN(type, convert)                                                                       \
    for (i64 at = 0; at < count; at++) {                                                           \
        type value;                                                                                \
        memcpy(&value, from + at * sizeof value, sizeof value);                                    \
        to[at] = convert(value);                                                                   \
    }

/* Real numbers of any dtype, as doubles. */
INLINE void widen(i64 kind, i64 itemsize, const char *from, i64 count, double *restrict to) {
    if (kind == 'f' && itemsize == 4)
        WIDEN(float, (double))
    else if (kind == 'f' && itemsize == 8)
        WIDEN(double, (double))
    else if (kind == 'f')
        WIDEN(uint16_t, float_of_half)
    else if (kind == 'x')
        WIDEN(uint16_t, float_of_bfloat16)
    else if (kind == 'b')
        WIDEN(uint8_t, (bool))
    else if (kind == 'u' && itemsize == 1)
        WIDEN(uint8_t, (double))
    else if (kind == 'u' && itemsize == 2)
        WIDEN(uint16_t, (double))
    else if (kind == 'u' && itemsize == 4)
        WIDEN(uint32_t, (double))
    else if (kind == 'u')
        WIDEN(uint64_t, (double))
    else if (itemsize == 1)
        WIDEN(int8_t, (double))
    else if (itemsize == 2)
        WIDEN(int16_t, (double))
    else if (itemsize == 4)
        WIDEN(int32_t, (double))
    else
        WIDEN(int64_t, (double))
}

/* One slot of the state. A range has its least values as `means`, and its largest as `squares`. */
typedef struct {
    bool is_range;
    double *counts, *means, *squares;
    i64 *counted_to; /* for each env */
} Sums;

static Sums sums_in(const Store *store, const Moments *moments, i64 slot) {
    double *sums = moments->sums + 3 * moments->size * slot;
    return (Sums){
        .is_range = moments->is_range,
        .counts = sums,
        .means = sums + moments->size,
        .squares = sums + 2 * moments->size,
        .counted_to = moments->counted_to + store->index.envs * slot,
    };
}

INLINE void widen_range(double *counts, double *lows, double *highs, const double *values,
                        i64 size) {
    for (i64 at = 0; at < size; at++) {
        if (!(fabs(values[at]) < LARGEST_COUNTED)) continue;
        if (!counts[at] || values[at] < lows[at]) lows[at] = values[at];
        if (!counts[at] || values[at] > highs[at]) highs[at] = values[at];
        counts[at]++;
    }
}

/* Counts one row of a leaf: by Welford's rule, unless it is for a range. */
VECTORISED static void count_row(Sums sums, const CountedLeaf *leaf, const char *row) {
    double values[PART];
    for (i64 first = 0; first < leaf->number_count; first += PART) {
        i64 size = least(leaf->number_count - first, PART);
        widen(leaf->kind, leaf->itemsize, row + first * leaf->itemsize, size, values);
        double *restrict counts = sums.counts + leaf->first_number + first;
        double *restrict means = sums.means + leaf->first_number + first;
        double *restrict squares = sums.squares + leaf->first_number + first;
        if (sums.is_range) {
            widen_range(counts, means, squares, values, size);
            continue;
        }
        for (i64 at = 0; at < size; at++) {
            bool is_counted = fabs(values[at]) < LARGEST_COUNTED;
            double value = is_counted ? values[at] : means[at];
            double deviation = value - means[at];
            counts[at] += is_counted ? 1.0 : 0.0;
            means[at] += deviation / (counts[at] > 1 ? counts[at] : 1);
            squares[at] += deviation * (value - means[at]);
        }
    }
}

/* Counts some steps of one env. False if Python raised while it decoded them. */
static bool count_steps(Engine *self, const Moments *moments, Sums sums, i64 env, Interval steps) {
    const Store *store = &self->store;
    for (i64 at = 0; at < moments->leaf_count; at++) {
        const CountedLeaf *leaf = &moments->leaves[at];
        PyObject *decoded = NULL;
        if (leaf->is_compressed) {
            decoded = PyObject_CallMethod(self->driver, "decoded_rows", "LLLL", leaf->leaf, env,
                                          steps.low, steps.high);
            if (!decoded) return false;
        }
        for (i64 position = steps.low; position < steps.high; position++) {
            i64 offset = (position - steps.low) * leaf->number_count * leaf->itemsize;
            count_row(sums, leaf,
                      decoded ? (char *)array_data(decoded) + offset
                              : stored_row(store, leaf->leaf, env, position));
        }
        Py_XDECREF(decoded);
    }
    return true;
}

/* As `count_steps`, for rows among which some may be final rows, or in dropped episodes. */
static bool count_rows(Engine *self, const Moments *moments, Sums sums, i64 env, Interval rows) {
    const Index *index = &self->store.index;
    for (i64 position = rows.low; position < rows.high;) {
        EpisodeBounds episode = extent_of(index, env, position, index->final_rows);
        Interval steps = {position, least(episode.stop - episode.has_final_row, rows.high)};
        bool has_steps = steps.low < steps.high && !is_dropped(index, env, position);
        if (has_steps && !count_steps(self, moments, sums, env, steps)) return false;
        position = most(episode.stop, position + 1);
    }
    return true;
}

static Interval uncounted_rows(const Index *index, Sums sums, i64 env, const i64 *wanted) {
    return (Interval){
        .low = most(sums.counted_to[env], *cursor(index, OLDEST, env)),
        .high = least(wanted[env], *cursor(index, NEXT, env)),
    };
}

/* Under the lock: counts some rows before the positions `wanted`, in the slot that is not in use,
 * and then names that slot. Gives whether none is left, or -1 with an exception set. */
static int count_some(Engine *self, const Moments *moments, const i64 *wanted) {
    const Index *index = &self->store.index;
    i64 slot = *moments->slot & 1;
    Sums old = sums_in(&self->store, moments, slot);
    Sums new = sums_in(&self->store, moments, 1 - slot);
    i64 rows_left = 0;
    for (i64 env = 0; env < index->envs; env++) {
        Interval rows = uncounted_rows(index, old, env, wanted);
        rows_left += most(rows.high - rows.low, 0);
    }
    if (!rows_left) return true;

    memcpy(new.counts, old.counts, 3 * moments->size * sizeof(double));
    i64 allowed = most(NUMBERS_AT_ONCE / most(moments->size, 1), 1);
    bool is_last = rows_left <= allowed;
    for (i64 env = 0; env < index->envs; env++) {
        Interval rows = uncounted_rows(index, old, env, wanted);
        rows.high = clamp(rows.high, rows.low, rows.low + allowed);
        if (!count_rows(self, moments, new, env, rows)) return -1;
        new.counted_to[env] = rows.high;
        allowed -= rows.high - rows.low;
    }
    atomic_signal_fence(memory_order_seq_cst);
    *moments->slot = 1 - slot;
    return is_last;
}

static void read_sums(const Moments *moments, Sums sums, Scale scale) {
    for (i64 at = 0; at < moments->size; at++) {
        double std = sums.is_range ? (sums.squares[at] - sums.means[at]) / 2
                                   : sqrt(sums.squares[at] / fmax(sums.counts[at], 1));
        scale.means[at] = sums.means[at] + (sums.is_range ? std : 0);
        if (std < moments->min_std) std = moments->min_std;
        if (!(sums.counts[at] > 0)) std = 1;
        scale.stds[at] = std;
        scale.inverses[at] = 1 / (std < DBL_MIN ? DBL_MIN : std);
    }
}

/* Counts all that is written by now, and gives the statistics in `scale`. It takes the lock. */
int find_scale(Engine *self, Scratch *scratch, const Moments *moments, Scale *scale) {
    const Store *store = &self->store;
    i64 *wanted = scratch_take(scratch, store->index.envs, sizeof(i64));
    double *room = scratch_take(scratch, 3 * moments->size, sizeof(double));
    if (!wanted || !room) return -1;
    scale->means = room;
    scale->stds = room + moments->size;
    scale->inverses = room + 2 * moments->size;
    for (bool is_first = true;; is_first = false) {
        if (!lock_store(store)) return BUSY;
        if (is_first)
            memcpy(wanted, cursor(&store->index, NEXT, 0), store->index.envs * sizeof(i64));
        int is_done = count_some(self, moments, wanted);
        if (is_done > 0) read_sums(moments, sums_in(store, moments, *moments->slot & 1), *scale);
        lock_release(store->lock);
        if (is_done) return is_done > 0 ? DONE : -1;
        /* A long count lets other threads run, and answers Ctrl-C. */
        PyEval_RestoreThread(PyEval_SaveThread());
        if (PyErr_CheckSignals() < 0) return -1;
    }
}

int find_statistics(Engine *self, Scratch *scratch, PyObject *const *arguments) {
    const Moments *moments = array_data(arguments[0]);
    Scale scale;
    int status = find_scale(self, scratch, moments, &scale);
    if (status != DONE) return status;
    memcpy(array_data(arguments[1]), scale.means, moments->size * sizeof(double));
    memcpy(array_data(arguments[2]), scale.stds, moments->size * sizeof(double));
    return DONE;
}

/* NaN stays NaN. */
INLINE double clipped(double value, double clip) {
    value = value > clip ? clip : value;
    return value < -clip ? -clip : value;
}

/* Scales `count` numbers, from the number `first` on. For float32, a product is exact enough. */
INLINE void scale_part(const Scale *scale, i64 first, const double *restrict values, i64 count,
                       char *restrict output, bool is_double) {
    const double *restrict means = scale->means + first;
    const double *restrict stds = scale->stds + first;
    const double *restrict inverses = scale->inverses + first;
    double clip = scale->clip;
    for (i64 at = 0; at < count; at++) {
        double deviation = values[at] - means[at];
        if (is_double)
            ((double *)output)[at] = clipped(deviation / stds[at], clip);
        else
            ((float *)output)[at] = clipped(deviation * inverses[at], clip);
    }
}

/* A `width` that is not 0 says that the row holds float32s, and at least that many. They go in
 * parts of that size, of which the last two may overlap, so that no loop has a remainder. */
INLINE void scale_row(const Scale *scale, const Instruction *piece, const Format *format,
                      const char *row, char *output, int width) {
    double values[PART];
    i64 count = piece->number_count;
    for (i64 next = 0; next < count; next += width ? width : PART) {
        i64 first = width ? least(next, count - width) : next;
        i64 size = width ? width : least(count - first, PART);
        if (width)
            widen('f', sizeof(float), row + first * sizeof(float), size, values);
        else
            widen(format->kind, format->itemsize, row + first * format->itemsize, size, values);
        if (!width && piece->is_double)
            scale_part(scale, piece->first_number + first, values, size, output + 8 * first, true);
        else
            scale_part(scale, piece->first_number + first, values, size, output + 4 * first, false);
    }
}

INLINE Scale fixed_scale(const Instruction *piece) {
    double *numbers = piece->fixed + 1;
    i64 count = piece->number_count;
    return (Scale){numbers, numbers + count, numbers + 2 * count, .clip = piece->fixed[0]};
}

INLINE void scale_rows(const Batch *batch, const Instruction piece, const Place *places, int count,
                       int width) {
    const Column column = batch->store->columns[piece.leaf];
    const Format format = batch->store->formats[piece.leaf];
    const Scale scale = piece.fixed ? fixed_scale(&piece) : batch->scale;
    char *outputs = batch->outputs[piece.output];
    i64 output_bytes = frame_bytes(&piece, &column);
    i64 bytes_ahead = least(column.row_bytes, SMALL_ROW * sizeof(float));
    for (int at = -ROWS_AHEAD; at < count; at++) {
        const Place *coming = &places[least(at + ROWS_AHEAD, count - 1)];
        const char *later = at_slot(&column, coming->env, coming->slot);
        for (i64 byte = 0; byte < bytes_ahead; byte += CACHE_LINE)
            __builtin_prefetch(later + byte);
        __builtin_prefetch(later + bytes_ahead - 1);
        if (at < 0) continue;
        char *output = outputs + places[at].flat * output_bytes;
        const char *row = at_slot(&column, places[at].env, places[at].slot);
        if (places[at].slot < 0)
            memset(output, 0, output_bytes);
        else
            scale_row(&scale, &piece, &format, row, output, width);
    }
}

/* As `copy_out`, for a piece that is scaled. */
VECTORISED void scale_out(const Batch *batch, const Instruction *piece, const Place *places,
                          int count) {
    const Format *format = &batch->store->formats[piece->leaf];
    i64 numbers = piece->number_count;
    bool is_small = format->kind == 'f' && format->itemsize == 4 && numbers <= SMALL_ROW;
    if (!count || !numbers) return;
    if (!is_small)
        scale_rows(batch, *piece, places, count, 0);
    else if (numbers >= 4)
        scale_rows(batch, *piece, places, count, 4);
    else if (numbers >= 2)
        scale_rows(batch, *piece, places, count, 2);
    else
        scale_rows(batch, *piece, places, count, 1);
}

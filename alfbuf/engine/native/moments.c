/* The transform Normalize: adding the steps that were written since the last batch to the running
 * statistics, and scaling rows as they are read. replay/moments.py describes the state. */
#include "batch.h"

#include <float.h>

enum {
    NUMBERS_PER_LOCK = 1 << 20, /* how many numbers are counted before writers get the lock back */
    CHUNK = 256,                /* how many numbers of a row are converted to doubles at a time */
    SMALL_ROW = 64,             /* a row of up to this many float32s has a faster loop */
    ROWS_AHEAD = 16,            /* how far ahead rows are prefetched */
};

/* A larger number is not counted, so that sums of squares stay finite. Nor is a NaN. */
static const double LARGEST_COUNTED = 1e100;

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float float_of_bfloat16(uint16_t bits) {
    return float_of_bits((uint32_t)bits << 16);
}

INLINE float float_of_half(uint16_t bits) {
    enum { SIGN = 0x8000, EXPONENT = 0x7C00, MANTISSA = 0x3FF, FLOAT32_EXPONENT = 0x7F800000 };
    uint32_t shifted = (uint32_t)(bits & (EXPONENT | MANTISSA)) << 13;
    /* The product moves the exponent from float16's bias to float32's. */
    float magnitude = float_of_bits(shifted) * 0x1p112f;
    bool is_subnormal = (bits & EXPONENT) == 0;
    bool is_infinite_or_nan = (bits & EXPONENT) == EXPONENT;
    if (is_subnormal) magnitude = (bits & MANTISSA) * 0x1p-24f;
    if (is_infinite_or_nan) magnitude = float_of_bits(shifted | FLOAT32_EXPONENT);
    return bits & SIGN ? -magnitude : magnitude;
}

/* The loop of `widen` for one dtype. */
#define WIDEN(type, convert)                                                                       \
    for (i64 i = 0; i < count; i++) {                                                              \
        type value;                                                                                \
        memcpy(&value, from + i * sizeof value, sizeof value);                                     \
        to[i] = convert(value);                                                                    \
    }

/* Converts `count` real numbers of any dtype to doubles. `kind` is as in a LeafFormat. */
INLINE void widen(i64 kind, i64 itemsize, const char *from, i64 count, double *restrict to) {
    if (kind == 'f' && itemsize == 4)
        WIDEN(float, (double))
    else if (kind == 'f' && itemsize == 8)
        WIDEN(double, (double))
    else if (kind == 'f')
        WIDEN(uint16_t, float_of_half)
    else if (kind == BFLOAT16_KIND)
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

/* One of the two copies of the state. The first three arrays have an entry for each number. */
typedef struct {
    bool is_range;
    double *counts;
    union {
        double *means;
        double *lows; /* the least values, if `is_range` */
    };
    union {
        double *squares; /* the sums of the squared deviations from the means */
        double *highs;   /* the largest values, if `is_range` */
    };
    i64 *counted_to; /* for each env, the first position that has not been counted */
} RunningSums;

enum { SUM_ARRAYS = 3 }; /* `counts`, `means` and `squares`, which lie one after another */

static RunningSums sums_in_copy(const Store *store, const Moments *moments, i64 copy) {
    double *sums = moments->sums + SUM_ARRAYS * moments->size * copy;
    return (RunningSums){
        .is_range = moments->is_range,
        .counts = sums,
        .means = sums + moments->size,
        .squares = sums + 2 * moments->size,
        .counted_to = moments->counted_to + store->index.envs * copy,
    };
}

/* Counts one value for each of `size` numbers, and extends their ranges to include it. */
INLINE void extend_ranges(double *restrict counts, double *restrict lows, double *restrict highs,
                          const double *values, i64 size) {
    for (i64 i = 0; i < size; i++) {
        bool is_counted = fabs(values[i]) < LARGEST_COUNTED;
        if (!is_counted) continue;
        if (!counts[i] || values[i] < lows[i]) lows[i] = values[i];
        if (!counts[i] || values[i] > highs[i]) highs[i] = values[i];
        counts[i]++;
    }
}

/* Counts one value for each of `size` numbers, by Welford's algorithm. A value that is not to be
 * counted is replaced by the mean, which changes nothing and needs no branch. */
INLINE void update_means(double *restrict counts, double *restrict means, double *restrict squares,
                         const double *values, i64 size) {
    for (i64 i = 0; i < size; i++) {
        bool is_counted = fabs(values[i]) < LARGEST_COUNTED;
        double value = is_counted ? values[i] : means[i];
        double deviation = value - means[i];
        counts[i] += is_counted ? 1.0 : 0.0;
        means[i] += deviation / (counts[i] > 1 ? counts[i] : 1);
        squares[i] += deviation * (value - means[i]);
    }
}

/* Adds one row of a leaf to the statistics. */
VECTORISED static void count_row(RunningSums sums, const CountedLeaf *leaf, const char *row) {
    double values[CHUNK];
    for (i64 done = 0; done < leaf->number_count; done += CHUNK) {
        i64 size = min64(leaf->number_count - done, CHUNK);
        i64 first = leaf->first_number + done;
        widen(leaf->kind, leaf->itemsize, row + done * leaf->itemsize, size, values);
        if (sums.is_range)
            extend_ranges(sums.counts + first, sums.lows + first, sums.highs + first, values, size);
        else
            update_means(sums.counts + first, sums.means + first, sums.squares + first, values,
                         size);
    }
}

/* Adds some consecutive steps of one env to the statistics. Returns false if Python raised while it
 * decoded a compressed leaf. */
static bool count_steps(Binding *binding, const Moments *moments, RunningSums sums, i64 env,
                        Interval steps) {
    const Store *store = &binding->store;
    for (i64 i = 0; i < moments->leaf_count; i++) {
        const CountedLeaf *leaf = &moments->leaves[i];
        PyObject *decoded = NULL;
        if (leaf->is_compressed) {
            decoded = PyObject_CallMethod(binding->engine, "decoded_rows", "LLLL", leaf->leaf, env,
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

/* Calls `count_steps` for the steps among an env's `rows`. It leaves out final rows and dropped
 * episodes. */
static bool count_rows(Binding *binding, const Moments *moments, RunningSums sums, i64 env,
                       Interval rows) {
    const Index *index = &binding->store.index;
    i64 position = rows.low;
    while (position < rows.high) {
        EpisodeBounds episode = episode_with_ending(index, env, position, index->final_rows);
        Interval steps = {.low = position,
                          .high = min64(episode.stop - episode.has_final_row, rows.high)};
        bool has_steps = steps.low < steps.high && !is_dropped(index, env, position);
        if (has_steps && !count_steps(binding, moments, sums, env, steps)) return false;
        position = max64(episode.stop, position + 1);
    }
    return true;
}

/* Returns an env's stored rows before `stops[env]` that have not been counted yet. */
static Interval uncounted_rows(const Index *index, RunningSums sums, i64 env, const i64 *stops) {
    return (Interval){
        .low = max64(sums.counted_to[env], *cursor(index, OLDEST, env)),
        .high = min64(stops[env], *cursor(index, NEXT, env)),
    };
}

/* Counts the rows before each env's position in `stops`, up to about NUMBERS_PER_LOCK numbers. It
 * works in the copy of the state that is not in use, and then switches to that copy, so a death
 * part-way does no harm. Returns DONE, BUSY if rows are left, or RAISED. The caller holds the lock.
 */
static Status count_some_rows(Binding *binding, const Moments *moments, const i64 *stops) {
    const Index *index = &binding->store.index;
    i64 old_copy = *moments->current_copy & 1;
    RunningSums old = sums_in_copy(&binding->store, moments, old_copy);
    RunningSums new = sums_in_copy(&binding->store, moments, 1 - old_copy);
    i64 rows_left = 0;
    for (i64 env = 0; env < index->envs; env++) {
        Interval rows = uncounted_rows(index, old, env, stops);
        rows_left += max64(rows.high - rows.low, 0);
    }
    if (!rows_left) return DONE;

    memcpy(new.counts, old.counts, SUM_ARRAYS * moments->size * sizeof(double));
    i64 rows_allowed = max64(NUMBERS_PER_LOCK / max64(moments->size, 1), 1);
    bool counts_all = rows_left <= rows_allowed;
    for (i64 env = 0; env < index->envs; env++) {
        Interval rows = uncounted_rows(index, old, env, stops);
        rows.high = clamp(rows.high, rows.low, rows.low + rows_allowed);
        if (!count_rows(binding, moments, new, env, rows)) return RAISED;
        new.counted_to[env] = rows.high;
        rows_allowed -= rows.high - rows.low;
    }
    atomic_signal_fence(memory_order_seq_cst);
    *moments->current_copy = 1 - old_copy;
    return counts_all ? DONE : BUSY;
}

/* Fills the arrays of `scale` from the current copy of the state. For a range, its middle and half
 * its width stand for the mean and the std. A number that was never counted gets a std of 1. */
static void compute_scale(const Store *store, const Moments *moments, Scale scale) {
    RunningSums sums = sums_in_copy(store, moments, *moments->current_copy & 1);
    for (i64 i = 0; i < moments->size; i++) {
        double std;
        if (sums.is_range) {
            std = (sums.highs[i] - sums.lows[i]) / 2;
            scale.means[i] = sums.lows[i] + std;
        } else {
            std = sqrt(sums.squares[i] / fmax(sums.counts[i], 1));
            scale.means[i] = sums.means[i];
        }
        if (std < moments->min_std) std = moments->min_std;
        if (!(sums.counts[i] > 0)) std = 1;
        scale.stds[i] = std;
        scale.inverse_stds[i] = 1 / (std < DBL_MIN ? DBL_MIN : std);
    }
}

/* Counts every step that has been written by now, and gives `scale` arrays with the resulting
 * statistics. It takes the lock, several times if there is much to count. Returns DONE, BUSY or
 * RAISED. */
Status find_scale(Binding *binding, Scratch *scratch, const Moments *moments, Scale *scale) {
    const Store *store = &binding->store;
    i64 *stops = scratch_alloc(scratch, store->index.envs, sizeof(i64));
    scale->means = scratch_alloc(scratch, moments->size, sizeof(double));
    scale->stds = scratch_alloc(scratch, moments->size, sizeof(double));
    scale->inverse_stds = scratch_alloc(scratch, moments->size, sizeof(double));
    if (!stops || !scale->means || !scale->stds || !scale->inverse_stds) return RAISED;

    if (!lock_store(store)) return BUSY;
    memcpy(stops, cursor(&store->index, NEXT, 0), store->index.envs * sizeof(i64));
    Status status = count_some_rows(binding, moments, stops);
    while (status == BUSY) {
        /* A long count lets writers and other threads run, and answers Ctrl-C. */
        lock_release(store->lock);
        PyEval_RestoreThread(PyEval_SaveThread());
        if (PyErr_CheckSignals() < 0) return RAISED;
        if (!lock_store(store)) return BUSY;
        status = count_some_rows(binding, moments, stops);
    }
    if (status == DONE) compute_scale(store, moments, *scale);
    lock_release(store->lock);
    return status;
}

/* Fills in the means and the stds of all the steps so far. */
int call_find_statistics(Binding *binding, Scratch *scratch, PyObject *moments_array,
                         PyObject *means, PyObject *stds) {
    const Moments *moments = array_data(moments_array);
    Scale scale;
    Status status = find_scale(binding, scratch, moments, &scale);
    if (status != DONE) return status;
    memcpy(array_data(means), scale.means, moments->size * sizeof(double));
    memcpy(array_data(stds), scale.stds, moments->size * sizeof(double));
    return DONE;
}

/* Clamps a value to the range from -clip to clip. A NaN stays a NaN. */
INLINE double clipped(double value, double clip) {
    value = value > clip ? clip : value;
    return value < -clip ? -clip : value;
}

/* Normalises `count` values, which are the numbers of the statistics from `first` on. For a float32
 * output, multiplying by the inverse of the std is exact enough, and is faster than dividing. */
INLINE void scale_values(const Scale *scale, i64 first, const double *restrict values, i64 count,
                         char *restrict output, bool is_double) {
    const double *restrict means = scale->means + first;
    const double *restrict stds = scale->stds + first;
    const double *restrict inverse_stds = scale->inverse_stds + first;
    double clip = scale->clip;
    for (i64 i = 0; i < count; i++) {
        double deviation = values[i] - means[i];
        if (is_double)
            ((double *)output)[i] = clipped(deviation / stds[i], clip);
        else
            ((float *)output)[i] = clipped(deviation * inverse_stds[i], clip);
    }
}

/* Normalises one row of any dtype and size. */
INLINE void scale_any_row(const Scale *scale, const Instruction *instruction,
                          const LeafFormat *format, const char *row, char *output) {
    double values[CHUNK];
    for (i64 done = 0; done < instruction->number_count; done += CHUNK) {
        i64 size = min64(instruction->number_count - done, CHUNK);
        i64 first = instruction->first_number + done;
        widen(format->kind, format->itemsize, row + done * format->itemsize, size, values);
        if (instruction->is_double)
            scale_values(scale, first, values, size, output + done * sizeof(double), true);
        else
            scale_values(scale, first, values, size, output + done * sizeof(float), false);
    }
}

/* Normalises a row of at least `width` float32s. It goes in chunks of that constant size, of which
 * the last two may overlap, so that no loop has a remainder. */
INLINE void scale_small_row(const Scale *scale, const Instruction *instruction, const char *row,
                            char *output, int width) {
    double values[CHUNK];
    for (i64 done = 0; done < instruction->number_count; done += width) {
        i64 start = min64(done, instruction->number_count - width);
        widen('f', sizeof(float), row + start * sizeof(float), width, values);
        scale_values(scale, instruction->first_number + start, values, width,
                     output + start * sizeof(float), false);
    }
}

/* Returns the fixed statistics that an instruction carries in its `fixed_scale`. */
INLINE Scale fixed_scale_of(const Instruction *instruction) {
    double *means = instruction->fixed_scale + 1;
    i64 count = instruction->number_count;
    return (Scale){
        .clip = instruction->fixed_scale[0],
        .means = means,
        .stds = means + count,
        .inverse_stds = means + 2 * count,
    };
}

enum { ANY_ROW = 0 };

/* Normalises some rows into their output. It is compiled separately for each `width`, which is as
 * in `scale_small_row`, or else ANY_ROW. */
INLINE void scale_rows(const Batch *batch, const Instruction instruction, const RowCopy *copies,
                       int count, int width) {
    const Column column = batch->store->columns[instruction.leaf];
    const LeafFormat format = batch->store->formats[instruction.leaf];
    const Scale scale = instruction.fixed_scale ? fixed_scale_of(&instruction) : batch->scale;
    char *outputs = batch->outputs[instruction.output];
    i64 output_bytes = frame_bytes(&instruction, &column);
    i64 bytes_ahead = min64(column.row_bytes, SMALL_ROW * sizeof(float));
    /* The first ROWS_AHEAD rounds only prefetch. */
    for (int i = -ROWS_AHEAD; i < count; i++) {
        const RowCopy *later = &copies[min64(i + ROWS_AHEAD, count - 1)];
        const char *later_row = at_slot(&column, later->env, later->slot);
        for (i64 byte = 0; byte < bytes_ahead; byte += CACHE_LINE)
            __builtin_prefetch(later_row + byte);
        __builtin_prefetch(later_row + bytes_ahead - 1);
        if (i < 0) continue;

        char *output = outputs + copies[i].flat_index * output_bytes;
        const char *row = at_slot(&column, copies[i].env, copies[i].slot);
        if (copies[i].slot < 0)
            memset(output, 0, output_bytes);
        else if (width == ANY_ROW)
            scale_any_row(&scale, &instruction, &format, row, output);
        else
            scale_small_row(&scale, &instruction, row, output, width);
    }
}

/* Does for a SCALE instruction what `copy_out` does for a COPY. */
VECTORISED void scale_out(const Batch *batch, const Instruction *instruction, const RowCopy *copies,
                          int count) {
    const LeafFormat *format = &batch->store->formats[instruction->leaf];
    i64 numbers = instruction->number_count;
    bool is_small = format->kind == 'f' && format->itemsize == 4 && numbers <= SMALL_ROW;
    if (!count || !numbers) return;
    if (!is_small)
        scale_rows(batch, *instruction, copies, count, ANY_ROW);
    else if (numbers >= 4)
        scale_rows(batch, *instruction, copies, count, 4);
    else if (numbers >= 2)
        scale_rows(batch, *instruction, copies, count, 2);
    else
        scale_rows(batch, *instruction, copies, count, 1);
}

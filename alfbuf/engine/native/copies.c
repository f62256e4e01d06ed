/* Copying many rows at a time, and sharing large jobs among threads. Nearly every row of a ring is
 * a cache miss, so rows are prefetched. */
#include "../../system/threads.h"
#include "host.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    ROWS_AHEAD = 32,            /* how far ahead small rows are prefetched */
    SMALL_ROW = 256,            /* the most bytes that a row copied by `copy_small_rows` has */
    BYTES_PER_THREAD = 1 << 21, /* the least work that is worth starting a thread for */
};

typedef enum { INTO_COLUMN, OUT_OF_COLUMN } Direction;

/* GCC's own expansion of memcpy moves only 16 bytes at a time, even where it could move 32. */
typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

/* Copies `width` bytes. The width must be a compile-time constant, and a power of two. */
INLINE void copy_fixed(char *to, const char *from, size_t width) {
    if (width < sizeof(Vector)) memcpy(to, from, width);
    for (size_t i = 0; i < width / sizeof(Vector); i++)
        ((Vector *)to)[i] = ((const Vector *)from)[i];
}

/* Copies any `size` from `width` to 2 * `width`, as its first and its last `width` bytes. The two
 * copies may overlap, and they need no loop and no branch. */
INLINE void copy_ends(char *to, const char *from, size_t size, size_t width) {
    copy_fixed(to, from, width);
    copy_fixed(to + size - width, from + size - width, width);
}

/* Copies a large row, one cache line at a time. With each line it prefetches one of `next_row`, so
 * that the memory is never idle. */
INLINE void copy_lines(char *to, const char *from, size_t size, const char *next_row) {
    /* The loop starts at a line's edge, so that no store spans two lines. */
    for (size_t done = bytes_to_alignment(to, CACHE_LINE); done < size - CACHE_LINE;
         done += CACHE_LINE) {
        __builtin_prefetch(next_row + done, 0, 2);
        copy_fixed(to + done, from + done, CACHE_LINE);
    }
    copy_ends(to, from, size, CACHE_LINE);
}

/* Copies a large row with non-temporal stores. They bypass the cache, which would first read each
 * line that it is about to overwrite. */
INLINE void stream_lines(char *to, const char *from, size_t size) {
#ifdef __SSE2__
    size_t head = bytes_to_alignment(to, CACHE_LINE);
    size_t done = head;
    for (; done + CACHE_LINE <= size; done += CACHE_LINE)
        for (size_t i = done; i < done + CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    memcpy(to, from, head);
    memcpy(to + done, from + done, size - done);
#else
    memcpy(to, from, size);
#endif
}

/* Orders non-temporal stores, which C11's fences do not do. */
INLINE void fence_streams(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* Does what `copy_in` does, for large rows that will not be read soon and should not fill the
 * cache. */
void stream_in(Column column, const char *flat, const RowCopy *copies, int count) {
    fence_streams();
    for (const RowCopy *copy = copies; copy < copies + count; copy++)
        stream_lines(at_slot(&column, copy->env, copy->slot),
                     flat + copy->flat_index * column.row_bytes, column.row_bytes);
    fence_streams();
}

/* Prefetches a row whose `size` is from `width` to 2 * `width`. */
INLINE void prefetch_row(const char *row, size_t size, size_t width) {
    for (size_t line = 0; line < 2 * width; line += CACHE_LINE)
        __builtin_prefetch(row + min64(line, size - 1));
    if (width > 4) __builtin_prefetch(row + size - 1);
}

INLINE char *row_at(const Column *column, const RowCopy *copy) {
    return at_slot(column, copy->env, copy->slot);
}

/* Copies rows of more than SMALL_ROW bytes. */
INLINE void copy_large_rows(Column column, char *flat, const RowCopy *copies, int count,
                            Direction direction) {
    const size_t size = column.row_bytes;
    for (int i = 0; i < count; i++) {
        char *row = row_at(&column, &copies[i]);
        char *flat_row = flat + copies[i].flat_index * size;
        const char *next_row = row_at(&column, &copies[min64(i + 1, count - 1)]);
        if (direction == INTO_COLUMN)
            copy_lines(row, flat_row, size, next_row);
        else if (copies[i].slot >= 0)
            copy_lines(flat_row, row, size, next_row);
        else
            memset(flat_row, 0, size);
    }
}

/* Writes a few small rows. A prefetch of those would not arrive in time, so it prefetches the rows
 * that a later write to the same envs will fill. */
INLINE void write_few_rows(Column column, const char *flat, const RowCopy *copies, int count,
                           size_t width) {
    const size_t size = column.row_bytes;
    for (const RowCopy *copy = copies; copy < copies + count; copy++) {
        char *row = row_at(&column, copy);
        copy_ends(row, flat + copy->flat_index * size, size, width);
        const char *later_end = row + 2 * column.slot_stride + size;
        for (size_t line = 0; width > 4 && line < size; line += CACHE_LINE)
            __builtin_prefetch(later_end + line, 0, 2);
    }
}

/* Copies rows whose size is from `width` to 2 * `width`. It is inlined, and so compiled separately,
 * for each direction and width. */
INLINE void copy_small_rows(Column column, char *flat, const RowCopy *copies, int count,
                            Direction direction, size_t width) {
    if (direction == INTO_COLUMN && count <= ROWS_AHEAD) {
        write_few_rows(column, flat, copies, count, width);
        return;
    }
    const size_t size = column.row_bytes;
    for (int i = 0; i < min64(count, ROWS_AHEAD); i++)
        prefetch_row(row_at(&column, &copies[i]), size, width);
    for (int i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count)
            prefetch_row(row_at(&column, &copies[i + ROWS_AHEAD]), size, width);
        char *row = row_at(&column, &copies[i]);
        char *flat_row = flat + copies[i].flat_index * size;
        if (direction == INTO_COLUMN)
            copy_ends(row, flat_row, size, width);
        else if (copies[i].slot >= 0)
            copy_ends(flat_row, row, size, width);
        else
            memset(flat_row, 0, size);
    }
}

/* Chooses the copying loop that suits the size of the column's rows. */
INLINE void copy_rows(Column column, char *flat, const RowCopy *copies, int count,
                      Direction direction) {
    i64 size = column.row_bytes;
    if (size > SMALL_ROW)
        copy_large_rows(column, flat, copies, count, direction);
    else if (size > 128)
        copy_small_rows(column, flat, copies, count, direction, 128);
    else if (size > 64)
        copy_small_rows(column, flat, copies, count, direction, 64);
    else if (size > 32)
        copy_small_rows(column, flat, copies, count, direction, 32);
    else if (size > 16)
        copy_small_rows(column, flat, copies, count, direction, 16);
    else if (size > 8)
        copy_small_rows(column, flat, copies, count, direction, 8);
    else if (size >= 4)
        copy_small_rows(column, flat, copies, count, direction, 4);
    else if (size >= 2)
        copy_small_rows(column, flat, copies, count, direction, 2);
    else if (size)
        copy_small_rows(column, flat, copies, count, direction, 1);
}

/* Copies rows from the flat array into the column. */
VECTORISED void copy_in(Column column, const char *flat, const RowCopy *copies, int count) {
    copy_rows(column, (char *)flat, copies, count, INTO_COLUMN);
}

/* Copies rows from the column into the flat array. A row with NO_SLOT gets zeros. */
VECTORISED void copy_out(Column column, char *flat, const RowCopy *copies, int count) {
    copy_rows(column, flat, copies, count, OUT_OF_COLUMN);
}

typedef struct {
    i64 size;
    i64 from_stride;
    i64 to_stride;
} StridedAxis;

/* A copy from strided memory to contiguous memory. The innermost axes, which are contiguous
 * already, are merged into runs of `run_bytes`. Axes of size 1 are left out, so no array that
 * memory can hold has more than MOST_AXES. */
typedef struct {
    char *to;
    const char *from;
    i64 run_bytes;
    int ndim;
    StridedAxis axes[MOST_AXES]; /* the innermost first */
} StridedCopy;

/* Copies `count` runs of `size` bytes that lie `stride` apart. It is compiled separately for each
 * `width`, which is as in `copy_ends`, or 0 for large runs. */
INLINE void copy_runs(char *to, const char *from, i64 stride, i64 count, size_t size,
                      size_t width) {
    for (i64 i = 0; i < count; i++) {
        if (width)
            copy_ends(to + i * size, from + i * stride, size, width);
        else
            memcpy(to + i * size, from + i * stride, size);
    }
}

/* Copies `count` items along one axis of a job, each with all the axes inside it. */
static void copy_axis(const StridedCopy *job, int axis, char *to, const char *from, i64 count) {
    const i64 stride = job->axes[axis].from_stride;
    const i64 size = job->run_bytes;
    if (axis) {
        for (i64 i = 0; i < count; i++)
            copy_axis(job, axis - 1, to + i * job->axes[axis].to_stride, from + i * stride,
                      job->axes[axis - 1].size);
    } else if (size == 1)
        copy_runs(to, from, stride, count, 1, 1);
    else if (size == 4)
        copy_runs(to, from, stride, count, 4, 4);
    else if (size < 4)
        copy_runs(to, from, stride, count, size, 2);
    else if (size < 8)
        copy_runs(to, from, stride, count, size, 4);
    else if (size < 16)
        copy_runs(to, from, stride, count, size, 8);
    else if (size <= 32)
        copy_runs(to, from, stride, count, size, 16);
    else
        copy_runs(to, from, stride, count, size, 0);
}

/* Copies the items from `first` up to `stop` along the outermost axis of a StridedCopy. */
static void copy_outer_range(const void *strided_copy, int64_t first, int64_t stop) {
    const StridedCopy *job = strided_copy;
    const int axis = job->ndim - 1;
    copy_axis(job, axis, job->to + first * job->axes[axis].to_stride,
              job->from + first * job->axes[axis].from_stride, stop - first);
}

/* Makes a contiguous copy of an array. Its `strides` count bytes, and may be negative or 0. */
void copy_strided(char *to, const char *from, const LeafFormat *format, const i64 *strides) {
    for (int axis = 0; axis < format->ndim; axis++)
        if (!format->shape[axis]) return;
    StridedCopy job; /* An initialiser would waste time on zeroing all the axes. */
    job.to = to;
    job.from = from;
    job.run_bytes = format->itemsize;
    job.ndim = 0;
    i64 bytes = format->itemsize;
    for (int axis = format->ndim - 1; axis >= 0; axis--) {
        const i64 size = format->shape[axis];
        if (size == 1) continue;
        if (!job.ndim && strides[axis] == bytes) {
            job.run_bytes *= size;
        } else {
            job.axes[job.ndim++] =
                (StridedAxis){.size = size, .from_stride = strides[axis], .to_stride = bytes};
        }
        bytes *= size;
    }
    if (job.ndim)
        run_job(copy_outer_range, &job, job.axes[job.ndim - 1].size, bytes);
    else
        memcpy(to, from, bytes);
}

/* Returns torch.get_num_threads(), or 1 if that fails. */
static long threads_allowed(void) {
    PyObject *torch = PyImport_ImportModule("torch");
    PyObject *number = torch ? PyObject_CallMethod(torch, "get_num_threads", NULL) : NULL;
    long count = number ? PyLong_AsLong(number) : 1;
    Py_XDECREF(torch);
    Py_XDECREF(number);
    PyErr_Clear();
    return count;
}

/* Calls `work` for the items of a job from 0 up to `count`, which copy `bytes` in all. A very long
 * job runs without the GIL, and may be split among threads. */
void run_job(JobFunction *work, const void *job, i64 count, i64 bytes) {
    if (bytes < VERY_LONG_COPY) {
        work(job, 0, count);
        return;
    }
    i64 threads = min64(min64(bytes / BYTES_PER_THREAD, count), MAX_THREADS);
    threads = threads > 1 ? clamp(threads_allowed(), 1, threads) : 1;
    Py_BEGIN_ALLOW_THREADS
    split_among_threads((ThreadTask){.work = work, .job = job, .from = 0, .to = count}, threads);
    Py_END_ALLOW_THREADS
}

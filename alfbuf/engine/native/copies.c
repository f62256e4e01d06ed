/* Copying rows. Nearly every row of a ring is a cache miss, so it is asked for ahead of time. */
#include "../../system/threads.h"
#include "host.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { ROWS_AHEAD = 32, CACHE_LINE = 64, SMALL_ROW = 256, BYTES_PER_THREAD = 1 << 21 };

/* GCC's own expansion of memcpy moves only 16 bytes at a time, even where it could move 32. */
typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

/* For a `width` that is a constant, and a power of two. */
INLINE void copy_fixed(char *to, const char *from, size_t width) {
    if (width < sizeof(Vector)) memcpy(to, from, width);
    for (size_t at = 0; at < width / sizeof(Vector); at++)
        ((Vector *)to)[at] = ((const Vector *)from)[at];
}

/* Two copies of a fixed `width`, which may overlap, serve any size up to twice that. */
INLINE void copy_ends(char *to, const char *from, size_t size, size_t width) {
    copy_fixed(to, from, width);
    copy_fixed(to + size - width, from + size - width, width);
}

/* A line of the next row is asked for with each line copied, so that memory is never idle. */
INLINE void copy_lines(char *to, const char *from, size_t size, const char *next_row) {
    size_t done = -(uintptr_t)to % CACHE_LINE; /* so that no store spans two lines */
    for (; done < size - CACHE_LINE; done += CACHE_LINE) {
        __builtin_prefetch(next_row + done, 0, 2);
        copy_fixed(to + done, from + done, CACHE_LINE);
    }
    copy_ends(to, from, size, CACHE_LINE);
}

/* Past the cache, which would first read each line that it is about to overwrite. */
INLINE void stream_lines(char *to, const char *from, size_t size) {
#ifdef __SSE2__
    size_t head = -(uintptr_t)to % CACHE_LINE, done = head;
    for (; done + CACHE_LINE <= size; done += CACHE_LINE)
        for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    memcpy(to, from, head);
    memcpy(to + done, from + done, size - done);
#else
    memcpy(to, from, size);
#endif
}

/* C11's fences do not order such stores. */
INLINE void fence_streams(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

void stream_in(Column column, const char *flat, const Place *places, int count) {
    fence_streams();
    for (const Place *place = places; place < places + count; place++)
        stream_lines(at_slot(&column, place->env, place->slot),
                     flat + place->flat * column.row_bytes, column.row_bytes);
    fence_streams();
}

/* A row of `width` to twice as many bytes. */
INLINE void ask_for_row(const char *row, size_t size, size_t width) {
    for (size_t line = 0; line < 2 * width; line += CACHE_LINE)
        __builtin_prefetch(row + least(line, size - 1));
    if (width > 4) __builtin_prefetch(row + size - 1);
}

INLINE char *row_at(const Column *column, const Place *place) {
    return at_slot(column, place->env, place->slot);
}

INLINE void copy_large_rows(Column column, char *flat, const Place *places, int count, bool is_in) {
    const size_t size = column.row_bytes;
    for (int at = 0; at < count; at++) {
        char *row = row_at(&column, &places[at]);
        char *outside = flat + places[at].flat * size;
        const char *next_row = row_at(&column, &places[least(at + 1, count - 1)]);
        if (is_in)
            copy_lines(row, outside, size, next_row);
        else if (places[at].slot >= 0)
            copy_lines(outside, row, size, next_row);
        else
            memset(outside, 0, size);
    }
}

/* A short write has no time to wait for its own rows, so it asks for those of later writes. */
INLINE void write_few_rows(Column column, const char *flat, const Place *places, int count,
                           size_t width) {
    const size_t size = column.row_bytes;
    for (const Place *place = places; place < places + count; place++) {
        char *row = row_at(&column, place);
        copy_ends(row, flat + place->flat * size, size, width);
        const char *later_end = row + 2 * column.slot_stride + size;
        for (size_t line = 0; width > 4 && line < size; line += CACHE_LINE)
            __builtin_prefetch(later_end + line, 0, 2);
    }
}

/* This is compiled once for each direction and `width`. */
INLINE void copy_of_width(Column column, char *flat, const Place *places, int count, bool is_in,
                          size_t width) {
    if (is_in && count <= ROWS_AHEAD) return write_few_rows(column, flat, places, count, width);
    const size_t size = column.row_bytes;
    for (int at = 0; at < least(count, ROWS_AHEAD); at++)
        ask_for_row(row_at(&column, &places[at]), size, width);
    for (int at = 0; at < count; at++) {
        if (at + ROWS_AHEAD < count)
            ask_for_row(row_at(&column, &places[at + ROWS_AHEAD]), size, width);
        char *row = row_at(&column, &places[at]);
        char *outside = flat + places[at].flat * size;
        if (is_in)
            copy_ends(row, outside, size, width);
        else if (places[at].slot >= 0)
            copy_ends(outside, row, size, width);
        else
            memset(outside, 0, size);
    }
}

INLINE void copy_rows(Column column, char *flat, const Place *places, int count, bool is_in) {
    i64 size = column.row_bytes;
    if (size > SMALL_ROW)
        copy_large_rows(column, flat, places, count, is_in);
    else if (size > 128)
        copy_of_width(column, flat, places, count, is_in, 128);
    else if (size > 64)
        copy_of_width(column, flat, places, count, is_in, 64);
    else if (size > 32)
        copy_of_width(column, flat, places, count, is_in, 32);
    else if (size > 16)
        copy_of_width(column, flat, places, count, is_in, 16);
    else if (size > 8)
        copy_of_width(column, flat, places, count, is_in, 8);
    else if (size >= 4)
        copy_of_width(column, flat, places, count, is_in, 4);
    else if (size >= 2)
        copy_of_width(column, flat, places, count, is_in, 2);
    else if (size)
        copy_of_width(column, flat, places, count, is_in, 1);
}

VECTORISED void copy_in(Column column, const char *flat, const Place *places, int count) {
    copy_rows(column, (char *)flat, places, count, true);
}

VECTORISED void copy_out(Column column, char *flat, const Place *places, int count) {
    copy_rows(column, flat, places, count, false);
}

/* Values at any strides, as runs of `run_bytes` that lie side by side. Each axis is longer than 1,
 * so no array that memory can hold has more than MOST_AXES. */
enum { MOST_AXES = 64 };
typedef struct {
    char *to;
    const char *from;
    i64 run_bytes;
    int ndim;
    struct {
        i64 size, from_stride, to_stride;
    } axes[MOST_AXES]; /* innermost first */
} Packing;

/* This is compiled once for each `width`, which is 0 for large runs. */
INLINE void pack_runs(char *to, const char *from, i64 stride, i64 count, size_t size,
                      size_t width) {
    for (i64 at = 0; at < count; at++) {
        if (width)
            copy_ends(to + at * size, from + at * stride, size, width);
        else
            memcpy(to + at * size, from + at * stride, size);
    }
}

static void pack_axis(const Packing *job, int axis, char *to, const char *from, i64 count) {
    const i64 stride = job->axes[axis].from_stride;
    const i64 size = job->run_bytes;
    if (axis) {
        for (i64 at = 0; at < count; at++)
            pack_axis(job, axis - 1, to + at * job->axes[axis].to_stride, from + at * stride,
                      job->axes[axis - 1].size);
    } else if (size == 1)
        pack_runs(to, from, stride, count, 1, 1);
    else if (size == 4)
        pack_runs(to, from, stride, count, 4, 4);
    else if (size < 4)
        pack_runs(to, from, stride, count, size, 2);
    else if (size < 8)
        pack_runs(to, from, stride, count, size, 4);
    else if (size < 16)
        pack_runs(to, from, stride, count, size, 8);
    else if (size <= 32)
        pack_runs(to, from, stride, count, size, 16);
    else
        pack_runs(to, from, stride, count, size, 0);
}

static void pack_part(const void *packing, int64_t first, int64_t stop) {
    const Packing *job = packing;
    const int axis = job->ndim - 1;
    pack_axis(job, axis, job->to + first * job->axes[axis].to_stride,
              job->from + first * job->axes[axis].from_stride, stop - first);
}

/* Puts values side by side. Their `strides` count bytes, and may be negative or 0. */
void pack(char *to, const char *from, const Format *format, const i64 *strides) {
    for (int axis = 0; axis < format->ndim; axis++)
        if (!format->shape[axis]) return;
    Packing job;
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
            job.axes[job.ndim].size = size;
            job.axes[job.ndim].from_stride = strides[axis];
            job.axes[job.ndim].to_stride = bytes;
            job.ndim++;
        }
        bytes *= size;
    }
    if (job.ndim)
        run_in_parts(pack_part, &job, job.axes[job.ndim - 1].size, bytes);
    else
        memcpy(to, from, bytes);
}

static long threads_allowed(void) {
    PyObject *torch = PyImport_ImportModule("torch");
    PyObject *number = torch ? PyObject_CallMethod(torch, "get_num_threads", NULL) : NULL;
    long count = number ? PyLong_AsLong(number) : 1;
    Py_XDECREF(torch);
    Py_XDECREF(number);
    PyErr_Clear();
    return count;
}

/* Does the parts of a job from 0 to `count`; if it is large, without the GIL and in threads. */
void run_in_parts(void (*work)(const void *, int64_t, int64_t), const void *job, i64 count,
                  i64 bytes) {
    if (bytes < VERY_LONG_COPY) return work(job, 0, count);
    i64 threads = least(least(bytes / BYTES_PER_THREAD, count), MOST_THREADS);
    threads = threads > 1 ? clamp(threads_allowed(), 1, threads) : 1;
    Py_BEGIN_ALLOW_THREADS
    split_among_threads((Share){work, job, 0, count}, threads);
    Py_END_ALLOW_THREADS
}

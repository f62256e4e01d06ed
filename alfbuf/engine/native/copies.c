/* Copying rows. Nearly every row of a ring is a cache miss, so it is asked for ahead of time. */
#include "../../system/threads.h"
#include "host.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { ROWS_AHEAD = 32, CACHE_LINE = 64, SMALL_ROW = 256, BYTES_PER_THREAD = 1 << 21 };

/* Two copies of a fixed `width`, which may overlap, serve any size up to twice that. */
INLINE void copy_ends(char *to, const char *from, size_t size, size_t width) {
    memcpy(to, from, width);
    memcpy(to + size - width, from + size - width, width);
}

/* A line of the next row is asked for with each line copied, so that memory is never idle. */
INLINE void copy_lines(char *to, const char *from, size_t size, const char *next_row) {
    size_t done = -(uintptr_t)to % CACHE_LINE; /* so that no store spans two lines */
    for (; done < size - CACHE_LINE; done += CACHE_LINE) {
        __builtin_prefetch(next_row + done, 0, 2);
        memcpy(to + done, from + done, CACHE_LINE);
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

/* This is compiled once for each direction and `width`, which is 0 for large rows. */
INLINE void copy_of_width(Column column, char *flat, const Place *places, int count, bool is_in,
                          size_t width) {
    size_t size = column.row_bytes;
    for (int at = width ? -ROWS_AHEAD : 0; at < count; at++) {
        int ahead = width ? at + ROWS_AHEAD : least(at + 1, count - 1);
        const char *later =
            ahead < count ? at_slot(&column, places[ahead].env, places[ahead].slot) : NULL;
        if (width && later) {
            for (size_t line = 0; line < 2 * width; line += CACHE_LINE)
                __builtin_prefetch(later + least(line, size - 1));
            if (width > 4) __builtin_prefetch(later + size - 1);
        }
        if (at < 0) continue;
        char *row = at_slot(&column, places[at].env, places[at].slot),
             *outside = flat + places[at].flat * size;
        char *to = is_in ? row : outside, *from = is_in ? outside : row;
        if (!is_in && places[at].slot < 0) memset(to, 0, size);
        else if (width) copy_ends(to, from, size, width);
        else copy_lines(to, from, size, later);
    }
}

INLINE void copy_rows(Column column, char *flat, const Place *places, int count, bool is_in) {
    i64 size = column.row_bytes;
    if (size > SMALL_ROW) copy_of_width(column, flat, places, count, is_in, 0);
    else if (size > 128) copy_of_width(column, flat, places, count, is_in, 128);
    else if (size > 64) copy_of_width(column, flat, places, count, is_in, 64);
    else if (size > 32) copy_of_width(column, flat, places, count, is_in, 32);
    else if (size > 16) copy_of_width(column, flat, places, count, is_in, 16);
    else if (size > 8) copy_of_width(column, flat, places, count, is_in, 8);
    else if (size >= 4) copy_of_width(column, flat, places, count, is_in, 4);
    else if (size >= 2) copy_of_width(column, flat, places, count, is_in, 2);
    else if (size) copy_of_width(column, flat, places, count, is_in, 1);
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
        if (width) copy_ends(to + at * size, from + at * stride, size, width);
        else memcpy(to + at * size, from + at * stride, size);
    }
}

static void pack_axis(const Packing *job, int axis, char *to, const char *from, i64 count) {
    const i64 stride = job->axes[axis].from_stride;
    const i64 size = job->run_bytes;
    if (axis) {
        for (i64 at = 0; at < count; at++)
            pack_axis(job, axis - 1, to + at * job->axes[axis].to_stride, from + at * stride,
                      job->axes[axis - 1].size);
    } else if (size == 1) pack_runs(to, from, stride, count, 1, 1);
    else if (size == 4) pack_runs(to, from, stride, count, 4, 4);
    else if (size < 4) pack_runs(to, from, stride, count, size, 2);
    else if (size < 8) pack_runs(to, from, stride, count, size, 4);
    else if (size < 16) pack_runs(to, from, stride, count, size, 8);
    else if (size <= 32) pack_runs(to, from, stride, count, size, 16);
    else pack_runs(to, from, stride, count, size, 0);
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
    if (job.ndim) run_in_parts(pack_part, &job, job.axes[job.ndim - 1].size, bytes);
    else memcpy(to, from, bytes);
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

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

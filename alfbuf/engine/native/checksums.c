/* The CRC-32 of zlib, which a writer works out while it copies and may not call Python; and the
 * terms of a folder's checksums, for edits and for recovery. */
#include "rows/checksums.h"
#include "bytes.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

static const uint32_t POLYNOMIAL = 0xEDB88320;

/* tables[n][byte] is the remainder of that byte with n zero bytes after it. */
static uint32_t tables[8][256];

static uint32_t by_tables(uint32_t remainder, const unsigned char *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int at = 0; at < 4; at++)
            next ^= tables[7 - at][data[at] ^ (remainder >> 8 * at & 255)];
        for (int at = 4; at < 8; at++)
            next ^= tables[7 - at][data[at]];
        remainder = next;
    }
    for (size_t at = 0; at < size; at++)
        remainder = tables[0][data[at] ^ (remainder & 255)] ^ remainder >> 8;
    return remainder;
}

#ifdef __x86_64__
enum { LANES = 4, LANE = sizeof(__m128i), BLOCK = LANES * LANE };

static bool can_fold;

/* 16 bytes that leave the same remainder as `earlier` would, some distance before `later`. */
__attribute__((target("pclmul"))) static inline __m128i fold(__m128i earlier, __m128i distance,
                                                             __m128i later) {
    __m128i low = _mm_clmulepi64_si128(earlier, distance, 0x00);
    __m128i high = _mm_clmulepi64_si128(earlier, distance, 0x11);
    return _mm_xor_si128(_mm_xor_si128(low, high), later);
}

/* For whole blocks, after Gopal and others, "Fast CRC Computation Using PCLMULQDQ". A distance
 * of n bits is the remainders of x to the powers n - 32 and n + 32. */
__attribute__((target("pclmul"))) static uint32_t
by_folding(uint32_t remainder, const unsigned char *data, size_t size) {
    const __m128i one_block = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
    const __m128i one_lane = _mm_set_epi64x(0x0CCAA009E, 0x1751997D0);
    __m128i lanes[LANES];
    memcpy(lanes, data, BLOCK);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(remainder));
    for (size_t done = BLOCK; done < size; done += BLOCK) {
        for (int lane = 0; lane < LANES; lane++) {
            __m128i later = _mm_loadu_si128((const __m128i *)(data + done + lane * LANE));
            lanes[lane] = fold(lanes[lane], one_block, later);
        }
    }
    __m128i folded = lanes[0];
    for (int lane = 1; lane < LANES; lane++)
        folded = fold(folded, one_lane, lanes[lane]);
    return by_tables(0, (const unsigned char *)&folded, LANE);
}
#endif

void crc_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++)
                remainder = remainder >> 1 ^ (remainder & 1 ? POLYNOMIAL : 0);
            tables[zeros][byte] = remainder;
        }
    }
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    can_fold = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_PCLMUL;
#endif
}

uint32_t extend_crc(uint32_t crc, const char *data, size_t size) {
    const unsigned char *bytes = (const unsigned char *)data;
    uint32_t remainder = ~crc;
    size_t done = 0;
#ifdef __x86_64__
    if (can_fold && size >= BLOCK) {
        done = size - size % BLOCK;
        remainder = by_folding(remainder, bytes, done);
    }
#endif
    return ~by_tables(remainder, bytes + done, size - done);
}

/* As zlib.crc32. */
PyObject *crc32_of(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(arguments, "y*|I", &data, &crc)) return NULL;
    PyThreadState *thread = data.len >= VERY_LONG_COPY ? PyEval_SaveThread() : NULL;
    crc = extend_crc(crc, data.buf, data.len);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

VECTORISED static void add_terms(u64 *sums, i64 count, i64 leaf, const char *rows, i64 row_bytes) {
    for (i64 at = 0; at < count; at++)
        sums[at] += leaf_term(leaf, rows + at * row_bytes, row_bytes);
}

/* add_leaf_terms(sums, leaf, rows): for uint64 sums [n], and the bytes of a leaf's n values. */
PyObject *add_leaf_terms(PyObject *module, PyObject *arguments) {
    Py_buffer sums, rows;
    i64 leaf;
    if (!PyArg_ParseTuple(arguments, "w*Ly*", &sums, &leaf, &rows)) return NULL;
    i64 count = sums.len / sizeof(u64);
    PyThreadState *thread = rows.len >= VERY_LONG_COPY ? PyEval_SaveThread() : NULL;
    add_terms(sums.buf, count, leaf, rows.buf, rows.len / most(count, 1));
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&sums);
    PyBuffer_Release(&rows);
    return Py_NewRef(Py_None);
}

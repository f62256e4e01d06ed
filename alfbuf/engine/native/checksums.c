/* Two kinds of checksum. One is zlib's CRC-32, which a writer needs while it copies and so cannot
 * call Python for. The other is the checksum of a folder's rows, whose terms Python needs for edits
 * and for recovery. */
#include "rows/checksums.h"
#include "bytes.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

static const uint32_t POLYNOMIAL = 0xEDB88320;

/* tables[n][byte] is the remainder of that byte with n zero bytes after it. */
static uint32_t tables[8][256];

/* Extends a CRC's remainder by `size` bytes, eight at a time ("slicing-by-8"). */
static uint32_t by_tables(uint32_t remainder, const unsigned char *data, size_t size) {
    while (size >= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++)
            next ^= tables[7 - i][data[i] ^ ((remainder >> (8 * i)) & 255)];
        for (int i = 4; i < 8; i++)
            next ^= tables[7 - i][data[i]];
        remainder = next;
        data += 8;
        size -= 8;
    }
    for (size_t i = 0; i < size; i++)
        remainder = tables[0][data[i] ^ (remainder & 255)] ^ (remainder >> 8);
    return remainder;
}

#ifdef __x86_64__
enum { LANES = 4, LANE = sizeof(__m128i), BLOCK = LANES * LANE };

static bool can_fold; /* whether the processor has carry-less multiplication */

/* Returns 16 bytes that, in the place of `later`, leave the same remainder as `later` does with
 * `earlier` some `distance` before it. */
__attribute__((target("pclmul"))) static inline __m128i fold(__m128i earlier, __m128i distance,
                                                             __m128i later) {
    __m128i low = _mm_clmulepi64_si128(earlier, distance, 0x00);
    __m128i high = _mm_clmulepi64_si128(earlier, distance, 0x11);
    return _mm_xor_si128(_mm_xor_si128(low, high), later);
}

/* Does what `by_tables` does, faster, for a size that is a multiple of BLOCK. The method is from
 * Gopal and others, "Fast CRC Computation Using PCLMULQDQ". A distance of n bits is given as the
 * remainders of x to the powers n - 32 and n + 32. */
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

/* Fills the tables, and finds out whether `by_folding` can run. */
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
    unsigned eax;
    unsigned ebx;
    unsigned ecx;
    unsigned edx;
    can_fold = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_PCLMUL;
#endif
}

/* Returns the CRC-32 of some bytes, given the `crc` of the bytes before them, as zlib.crc32 does.
 */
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

/* Offers `extend_crc` to Python, with the arguments of zlib.crc32. */
PyObject *python_crc32(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(arguments, "y*|I", &data, &crc)) return NULL;
    PyThreadState *thread = release_gil_for(data.len);
    crc = extend_crc(crc, data.buf, data.len);
    regain_gil(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

VECTORISED static void add_terms(u64 *sums, i64 count, i64 salt, const char *rows, i64 row_bytes) {
    for (i64 i = 0; i < count; i++)
        sums[i] += leaf_term(salt, rows + i * row_bytes, row_bytes);
}

/* Adds to each of n uint64 sums the `leaf_term` of one of a leaf's n rows. */
PyObject *python_add_leaf_terms(PyObject *module, PyObject *arguments) {
    Py_buffer sums;
    i64 salt;
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, "w*Ly*", &sums, &salt, &rows)) return NULL;
    i64 count = sums.len / sizeof(u64);
    PyThreadState *thread = release_gil_for(rows.len);
    add_terms(sums.buf, count, salt, rows.buf, rows.len / max64(count, 1));
    regain_gil(thread);
    PyBuffer_Release(&sums);
    PyBuffer_Release(&rows);
    return Py_NewRef(Py_None);
}

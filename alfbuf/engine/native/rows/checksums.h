/* The terms of the checksum that each row of a folder carries. store/checksums.py explains it. */
#pragma once

#include "randomness.h"

/* Reads `count` bytes, at most 8, as a little-endian number. */
INLINE u64 little_endian(const unsigned char *bytes, int count) {
    u64 word = 0;
    for (int i = 0; i < count; i++)
        word |= (u64)bytes[i] << 8 * i;
    return word;
}

/* Reads 8 bytes as a little-endian number. It uses a single load where it can, because the compiler
 * would otherwise vectorise a loop over words byte by byte. */
INLINE u64 load_word(const unsigned char *bytes) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    u64 word;
    __builtin_memcpy(&word, bytes, sizeof word);
    return word;
#else
    return little_endian(bytes, 8);
#endif
}

/* Returns the term for one leaf's `size` bytes in one row. `salt` tells the leaves apart. */
INLINE u64 leaf_term(i64 salt, const char *row, i64 size) {
    const unsigned char *bytes = (const unsigned char *)row;
    u64 whole_words = size / 8;
    u64 sum = 0;
    for (u64 i = 0; i < whole_words; i++)
        sum += subkey(load_word(bytes + 8 * i), i);
    if (size % 8) sum += subkey(little_endian(bytes + 8 * whole_words, size % 8), whole_words);
    return mix64(sum + salt);
}

/* Returns the term that ties a row to its position and to its episode. */
INLINE u64 position_term(i64 position, i64 tag, i64 episode_start) {
    return mix64(mix64(mix64(position + GOLDEN_GAMMA) + tag) + episode_start);
}

/* The terms of the checksum that each row of a folder carries. store/checksums.py explains it. */
#pragma once

#include "randomness.h"

INLINE u64 little_endian(const unsigned char *bytes, int count) {
    u64 word = 0;
    for (int at = 0; at < count; at++)
        word |= (u64)bytes[at] << 8 * at;
    return word;
}

/* One load where that is the same, or else loops over words are vectorised byte by byte. */
INLINE u64 word_at(const unsigned char *bytes) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    u64 word;
    __builtin_memcpy(&word, bytes, sizeof word);
    return word;
#else
    return little_endian(bytes, 8);
#endif
}

INLINE u64 leaf_term(i64 leaf, const char *row, i64 size) {
    const unsigned char *bytes = (const unsigned char *)row;
    u64 sum = 0, whole = size / 8;
    for (u64 at = 0; at < whole; at++)
        sum += subkey(word_at(bytes + 8 * at), at);
    if (size % 8) sum += subkey(little_endian(bytes + 8 * whole, size % 8), whole);
    return scramble(sum + leaf);
}

INLINE u64 place_term(i64 position, i64 tag, i64 episode_start) {
    return scramble(scramble(scramble(position + GOLDEN) + tag) + episode_start);
}

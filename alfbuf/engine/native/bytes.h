/* Byte fields, whose values have no fixed size. store/byte_ring.py explains addresses and handles.
 *
 * encoding.c turns a write's inputs into bytes, before the lock is taken. byte_writes.c finds room
 * for them and stores them, as a part of append.c's protocol. byte_reads.c reads them back.
 */
#pragma once

#include "host.h"

enum { LARGEST_VALUE = 1 << 30 }; /* in bytes, as in byte_specs.py */

/* One value that a write is to store. */
typedef struct {
    const char *data;
    int32_t size;
    bool is_encoded;  /* false until a compressed field's codec has run */
    bool is_relative; /* whether it was XORed with its field's reference; see encoding.c */
    bool is_repeat;   /* whether the row before has the same packet; see shared_packets.c */
} ByteValue;

/* What a byte field's column holds in place of a value. */
typedef struct {
    i64 address;
    u64 word; /* crc << 32 | size << 1 | is_relative; 0 for an empty value */
} Handle;

_Static_assert(sizeof(ByteValue) == sizeof(Handle), "write.c steps through values by row_bytes");

static inline Handle make_handle(i64 address, const ByteValue *value, uint32_t crc) {
    u64 word = (u64)crc << 32 | (u64)value->size << 1 | value->is_relative;
    return (Handle){.address = address, .word = word};
}

static inline uint32_t crc_of(Handle handle) {
    return handle.word >> 32;
}

static inline i64 length_of(Handle handle) {
    return (uint32_t)handle.word >> 1;
}

static inline bool is_relative(Handle handle) {
    return handle.word & 1;
}

/* Returns how many values a byte field has in a row. A video has several, and any other has one. */
static inline i64 values_in_row(const Store *store, i64 leaf) {
    return store->columns[leaf].row_bytes / sizeof(Handle);
}

/* Returns where the handle of one of a row's values is stored. It may not be aligned. */
static inline char *handle_entry(const Store *store, i64 leaf, i64 env, i64 position,
                                 i64 value_index) {
    return row_of(&store->index, &store->columns[leaf], env, position) +
           value_index * sizeof(Handle);
}

/* Reads a stored handle. Damage can give it any address, so that is cut to a range in which no sum
 * overflows. */
static inline Handle handle_at(const Store *store, i64 leaf, i64 env, i64 position,
                               i64 value_index) {
    Handle handle;
    memcpy(&handle, handle_entry(store, leaf, env, position, value_index), sizeof handle);
    handle.address &= (1ll << 61) - 1;
    return handle;
}

/* Bytes that are contiguous in memory. */
typedef struct {
    char *start;
    i64 size;
} ByteRange;

/* Finds the `size` bytes at an address of an env's ring. They may not be contiguous, so it returns
 * only those that come before the end of their segment. Call it again for the rest. */
static inline ByteRange locate_bytes(const Store *store, i64 env, i64 address, i64 size) {
    const ByteRing *bytes = &store->bytes;
    i64 in_ring = (u64)address % bytes->room;
    i64 segment = in_ring / bytes->segment_bytes;
    i64 offset = in_ring % bytes->segment_bytes;
    char *start =
        bytes->memory + (segment * store->index.envs + env) * bytes->segment_bytes + offset;
    return (ByteRange){.start = start, .size = min64(size, bytes->segment_bytes - offset)};
}

/* checksums.c */

void crc_init(void);
uint32_t extend_crc(uint32_t crc, const char *data, size_t size);
PyObject *python_crc32(PyObject *module, PyObject *arguments);
PyObject *python_add_leaf_terms(PyObject *module, PyObject *arguments);

/* encoding.c */

void copy_xored(char *restrict to, const char *restrict from, const char *restrict reference,
                i64 size);
PyObject *python_xor_if_simpler(PyObject *module, PyObject *arguments);

/* byte_reads.c */

typedef struct ValueRead ValueRead;

/* One output of a read of byte values. */
typedef struct {
    i64 leaf;          /* -1 unless the values are decoded */
    bool is_decoded;   /* if not, the output is an array of objects, which gets the stored bytes */
    bool checks_crc;   /* true for video, whose decoder can miss damage or paint over it */
    char *next_output; /* where in the output the next requested value goes */
    char *reference;   /* a copy of the field's reference, made once a value needs it */
} Destination;

/* One read of byte values, into any number of outputs. */
typedef struct {
    const Store *store;
    Scratch *scratch;
    Destination *destinations;
    i64 destination_count;
    ValueRead *reads;
    i64 read_count;
    i64 bytes;         /* how many there are to copy */
    ValueRead **table; /* a hash table of the distinct values that have been requested */
    u64 table_mask;
} Fetch;

bool init_fetch(Fetch *fetch, i64 outputs, i64 values);
Destination *add_destination(Fetch *fetch, i64 leaf, PyObject *output, i64 values);
bool request_value(Fetch *fetch, Destination *destination, i64 env, Handle handle);
JobFunction copy_values;
bool deliver_values(const Fetch *fetch, PyObject *codecs);

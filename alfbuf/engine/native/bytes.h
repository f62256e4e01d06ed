/* Fields of no fixed size. store/byte_ring.py explains addresses and handles.
 *
 * encoding.c turns a write's inputs into bytes, before the lock is taken. placing.c finds room for
 * them and stores them, as a part of append.c's protocol. fetching.c reads them back.
 */
#pragma once

#include "host.h"

enum { LARGEST_VALUE = 1 << 30 }; /* as in byte_specs.py */

/* One value of a write. It has a handle's size, so a leaf of them is indexed as its column is. */
typedef struct {
    const char *data;
    int32_t size;
    bool is_encoded, is_relative;
    bool is_repeat; /* see repeats.c */
} ByteValue;

typedef struct {
    i64 address;
    u64 word;
} Handle;

_Static_assert(sizeof(ByteValue) == sizeof(Handle), "write.c steps through values by row_bytes");

static inline Handle handle_for(i64 address, const ByteValue *value, uint32_t crc) {
    u64 word = (u64)crc << 32 | (u64)value->size << 1 | value->is_relative;
    return (Handle){.address = address, .word = word};
}

static inline i64 length_of(Handle handle) {
    return (uint32_t)handle.word >> 1;
}

static inline bool is_relative(Handle handle) {
    return handle.word & 1;
}

/* A row of video has several values, side by side. A row of any other field has one. */
static inline i64 values_in_row(const Store *store, i64 leaf) {
    return store->columns[leaf].row_bytes / sizeof(Handle);
}

static inline char *place_of_handle(const Store *store, i64 leaf, i64 env, i64 position, i64 slot) {
    return row_of(&store->index, &store->columns[leaf], env, position) + slot * sizeof(Handle);
}

/* Damage can give any address, so it is cut to a range in which no sum overflows. */
static inline Handle handle_at(const Store *store, i64 leaf, i64 env, i64 position, i64 slot) {
    Handle handle;
    memcpy(&handle, place_of_handle(store, leaf, env, position, slot), sizeof handle);
    handle.address &= (1ll << 61) - 1;
    return handle;
}

/* Bytes that lie together. */
typedef struct {
    char *start;
    i64 size;
} Location;

/* The first of the `size` bytes from an address on, up to where their piece ends. */
static inline Location locate_bytes(const Store *store, i64 env, i64 address, i64 size) {
    const ByteRing *bytes = &store->bytes;
    i64 in_ring = (u64)address % bytes->room;
    i64 piece = in_ring / bytes->piece;
    i64 offset = in_ring % bytes->piece;
    char *start = bytes->memory + (piece * store->index.envs + env) * bytes->piece + offset;
    return (Location){.start = start, .size = least(size, bytes->piece - offset)};
}

/* The size of a compressed field's value before it is encoded, and so of its reference. */
static inline i64 plain_size(const Format *format) {
    i64 size = format->itemsize;
    for (i64 axis = 0; axis < format->ndim; axis++)
        size *= format->shape[axis];
    return size;
}

/* checksums.c */

void crc_init(void);
uint32_t extend_crc(uint32_t crc, const char *data, size_t size);
PyObject *crc32_of(PyObject *module, PyObject *arguments);
PyObject *add_leaf_terms(PyObject *module, PyObject *arguments);

/* encoding.c */

void copy_xored(char *restrict to, const char *restrict from, const char *restrict reference,
                i64 size);
PyObject *plainer_of(PyObject *module, PyObject *arguments);

/* fetching.c: a read says which values it wants, copies them, makes sure that no writer overran
 * them, and only then delivers them. */

typedef struct Wanted Wanted;

/* What a read does with one output. */
typedef struct {
    i64 leaf;
    bool is_decoded; /* else the output is an array of objects, which gets the bytes as they are */
    bool
        is_checked; /* against its CRC, since a video's decoder can miss damage, or paint over it */
    char *next_place;
    char *reference; /* room for a copy of it, once a value needs it */
} Destination;

typedef struct {
    const Store *store;
    Scratch *scratch;
    Destination *destinations;
    i64 destination_count;
    Wanted *wanted;
    i64 count, bytes;
    Wanted **table; /* finds a value that was wanted before */
    u64 table_mask;
} Fetch;

bool open_fetch(Fetch *fetch, i64 outputs, i64 values);
Destination *add_destination(Fetch *fetch, i64 leaf, PyObject *output, i64 values);
bool want_value(Fetch *fetch, Destination *destination, i64 env, Handle handle);
void copy_values(const void *fetch, int64_t first, int64_t stop);
bool deliver_values(const Fetch *fetch, PyObject *codecs);
int read_values(Engine *self, Scratch *scratch, PyObject *const *arguments);

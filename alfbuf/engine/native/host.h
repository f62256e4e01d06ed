/* What the files of the host driver share. interface.py explains the calls, modes and statuses. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include "../../system/lock.h"
#include "rows/rate_limiter.h"
#include "rows/prepared_plan.h"

/* The last two never leave append.c. OUTDATED: values were encoded against references that a load
 * may have replaced. TOO_SMALL: Python has to make room first. */
typedef enum { DONE, REFUSED, BUSY, FULL, EMPTY, HELD_BACK, ENDED, OUTDATED, TOO_SMALL } Status;
enum { LIMITED = 1, COUNTED = 2, TIME_AXIS = 4, NO_OVERWRITE = 8, CONVERTED = 16 };
enum { WHOLE_EPISODE = 32, REDRAW = 64, MUST_FIT = 128, KEYED = 256 };

/* As in store/runtime.py. */
enum { LEASES = 32, WEIGHTED_CACHES = 4, UNWEIGHTED_CACHES = 8, CACHE_HEADER = 16 };

/* A copy of this many bytes is worth leaving the lock for, if it is shared; and the GIL. */
enum { LONG_COPY = 1 << 14, VERY_LONG_COPY = 1 << 20 };

/* The loader picks the version that the processor can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones) &&                 \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* Round the reads that a writer may overrun. Their results are used only after a recheck. */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define BEGIN_RECHECKED_READS AnnotateIgnoreReadsBegin(__FILE__, __LINE__)
#define END_RECHECKED_READS AnnotateIgnoreReadsEnd(__FILE__, __LINE__)
#else
#define BEGIN_RECHECKED_READS
#define END_RECHECKED_READS
#endif

/* How a leaf is stored: in its column, or in the ring of bytes with a handle in its column. */
enum { FIXED, COMPRESSED, RAGGED, TEXT, VIDEO };

/* What a leaf takes in one row, or in one item if it is ragged. `kind` is NumPy's letter, or 'x'
 * for bfloat16. The `shape` of a video is only the number of values in a row. */
typedef struct {
    i64 kind, itemsize, ndim;
    const i64 *shape;
    i64 packing;
} Format;

/* One copy outside the lock. It is dead once nobody holds its mutex. */
typedef struct {
    Mutex mutex;
    i64 serial;
    _Atomic i64 is_copying;
    i64 rows; /* that a writer adds */
    i64 pin;  /* the first position that a queue's reader copies, or NO_PIN */
    i64 unused[4];
} Lease;

#define NO_PIN LLONG_MAX

typedef struct {
    double is_whole, alpha, eps;
} Weighing;

/* As in store/writers.py. */
enum { ANYONE = 0 };
typedef struct {
    const i64 *own_id;
    i64 *last, *left_open;
} Writers;

/* The episodes that were dropped last, as in store/runtime.py. */
enum { LOGGED_DROPS = 256 };
typedef struct {
    i64 env, begin, stop;
} Drop;

typedef struct {
    i64 count;
    Drop newest[LOGGED_DROPS];
} DropLog;

/* As in store/byte_ring.py. A store that has none has no `leaves`. */
typedef struct {
    char *memory; /* [room / piece, envs, piece] */
    i64 room, piece, grows, leaf_count;
    const i64 *leaves;
    char *const *references; /* for each leaf of the record; NULL if it has none */
    i64 *stalls;
    Column starts;
    i64 *ends;                /* the address after each env's committed bytes, or STALE */
    i64 *reserved;            /* while an env has claims, the address after theirs */
    const Stretch *stretches; /* for each env, if `memory` is unrolled; else NULL */
} ByteRing;

enum { STALE = -1 };

/* As in store/store.py: the sizes that the rings have now. */
typedef struct {
    i64 rows, room, may_wrap;
} Capacity;

/* A store's arrays, as host.py binds them. */
typedef struct {
    Index index;
    ByteRing bytes;
    const Capacity *capacity; /* NULL if nothing grows */
    i64 grows, leaves, row_bytes, is_shared;
    const Column *columns;    /* the leaves, and then `extras` arrays of a selector */
    const Stretch *stretches; /* for each env, if the leaves' columns are unrolled; else NULL */
    const Format *formats;
    i64 extras;
    const char *const *initial_rows; /* for each extra */
    i64 terminated, truncated, first_observation, observations, adds_final_rows;
    Column priorities, checksums;
    const i64 *salts; /* of the leaves' terms in a checksum */
    double *largest_priority;
    Generator *generator;
    i64 *journal_length, *journal_words, *journal_values;
    Lock *lock;
    i64 *signals, *furthest_positions, *edits, *claims, *reserved;
    Lease *leases;
    Writers writers;
    const i64 *is_clean; /* while it is set, a write is left to Python: see Store.mark_dirty */
    RateLimiter rate_limiter;
    Levels levels;
    i64 cache_words, *weighted_caches, *unweighted_caches;
    double *weights;
    Weighing *weighing;
    const DropLog *drop_log; /* NULL without episodes */
    i64 *snapshot;           /* this process's copy of the cursors, and then of the edits */
} Store;

/* A store as it was bound. When its rings grow, the driver gets another, and the calls that are
 * under way keep this one. */
typedef struct {
    PyObject *driver;
    Store store;
    PyObject *outline, *observation_outline;
    PyObject *weighting; /* the settings alpha and eps, or no settings */
    PyObject *codecs;    /* a tuple, with one for each compressed leaf at its index */
    i64 snapshot_version;
} Engine;

/* As `lock_take`. It also fails if the rings have grown, so that Python binds them again. */
static inline bool lock_store(const Store *store) {
    if (!lock_take(store->lock)) return false;
    const Capacity *now = store->capacity;
    if (!now || (now->rows == store->index.max_length && now->room == store->bytes.room))
        return true;
    lock_release(store->lock);
    return false;
}

/* A leaf's row, in a ring or in an unrolled column. Any position is safe to read at. */
static inline const char *stored_row(const Store *store, i64 leaf, i64 env, i64 position) {
    const Column *column = &store->columns[leaf];
    if (!store->stretches) return row_of(&store->index, column, env, position);
    const Stretch stretch = store->stretches[env];
    return at_slot(column, 0, stretch.first + row_in(stretch, position));
}

/* The most rows that an env can ever hold. */
static inline i64 longest_ring(const Store *store) {
    return store->grows ? LLONG_MAX : store->index.max_length;
}

static inline bool is_limited(const Store *store, long mode) {
    return store->rate_limiter.drawn && mode & LIMITED && !(store->signals[STOPS] & 1);
}

static inline i64 rows_added(const Index *index) {
    i64 sum = 0;
    for (i64 env = 0; env < index->envs; env++)
        sum += *cursor(index, NEXT, env);
    return sum;
}

/* Atomic, since readers look at it without the lock. */
static inline void set_cursor(i64 *cursor, i64 value) {
    atomic_store_explicit((_Atomic i64 *)cursor, value, memory_order_relaxed);
}

/* The recheck. Call it after an acquire fence, which pairs with the fence after a retirement. */
static inline bool is_intact(const Store *store, i64 env, i64 lowest_position, i64 edits) {
    _Atomic i64 *oldest = (_Atomic i64 *)cursor(&store->index, OLDEST, env);
    return atomic_load_explicit(oldest, memory_order_relaxed) <= lowest_position &&
           atomic_load_explicit((_Atomic i64 *)&store->edits[env], memory_order_relaxed) == edits;
}

/* The recheck for `width` positions in each of `count` envs, with its fence. */
static inline bool are_intact(const Store *store, const i64 *envs, const i64 *positions,
                              const i64 *edits, i64 count, i64 width) {
    bool are_all = true;
    atomic_thread_fence(memory_order_acquire);
    for (i64 at = 0; at < count; at++)
        for (i64 each = 0; each < width; each++)
            are_all &= is_intact(store, envs[at], *positions++, edits[at]);
    return are_all;
}

/* blocks.c: memory for outputs and long inputs. A large block is kept for its next user. */

typedef struct Block Block;

#define MOST_BYTES (1ull << 60)

Block *take_block(size_t size);
void *block_data(Block *block);
void share_block(Block *block);
void release_block(Block *block);

/* outputs.c: new arrays and tensors. */

int outputs_init(PyObject *module);

/* inputs.c: what a call borrows, and recognising the inputs that need no help from Python. */

typedef struct Loan Loan;
typedef struct {
    Loan *loans;
    size_t used;
    _Alignas(64) char room[1 << 14];
} Scratch;

/* The axes before a leaf's own. A size, or the count, of -1 is settled by the first leaf. */
typedef struct {
    int count;
    i64 sizes[2];
    bool is_converted;
} Outer;

extern const Format INTEGER, DOUBLE;

int inputs_init(void);
PyObject *import_attribute(const char *module_name, const char *name);
void scratch_open(Scratch *scratch);
void scratch_close(Scratch *scratch);
void *scratch_take(Scratch *scratch, i64 count, size_t size);
const char *open_leaf(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer);
void *copy_of_leaf(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer);
bool open_record(Scratch *scratch, PyObject *record, PyObject *outline, const Format *formats,
                 i64 count, Outer *outer, const char **leaves);
PyObject *const *items_for_each_env(Scratch *scratch, PyObject *items, PyObject *outline, i64 envs);
PyObject *hold(Scratch *scratch, PyObject *object);
PyObject *const *open_objects(PyObject *leaf, Outer *outer);
void *array_data(PyObject *array);
i64 array_size(PyObject *array);
i64 array_bytes(PyObject *array);
char **open_outputs(Scratch *scratch, PyObject *arrays);
double *read_settings(Scratch *scratch, PyObject *settings);

/* encoding.c: as `open_leaf`, for a field of no fixed size. It gives a `ByteValue` for each row. */

const char *open_byte_leaf(Scratch *scratch, PyObject *leaf, const Format *format, Outer *outer);

/* copies.c: between a column and a flat array, many rows at a time. */

/* A row of a ring, and the index of its place in the flat array. A slot of -1 reads as zeros. */
typedef struct {
    i64 env, slot, flat;
} Place;

enum { MOST_PLACES = 512 };

void copy_in(Column column, const char *flat, const Place *places, int count);
void pack(char *to, const char *from, const Format *format, const i64 *strides);
void stream_in(Column column, const char *flat, const Place *places, int count);
void copy_out(Column column, char *flat, const Place *places, int count);
void run_in_parts(void (*work)(const void *, int64_t, int64_t), const void *job, i64 count,
                  i64 bytes);

/* leases.c: tickets. All but `finish_copy` are for the holder of the lock. */

typedef struct {
    Lease *lease; /* NULL if the copy is made under the lock */
    i64 bit, serial;
} Claim;

typedef struct {
    i64 rows, pin; /* the sum and the least, over all tickets */
} InFlight;

InFlight survey_leases(const Store *store);
bool is_overwriting(const Store *store);
bool is_long_copy(const Store *store, i64 bytes);
Claim take_lease(const Store *store, i64 rows, i64 pin);
bool finish_copy(const Store *store, Claim claim);
void drop_claim(const Store *store, i64 bit);
void return_lease(const Store *store, Claim claim);
Status while_busy(const Store *store, Status (*attempt)(void *), void *call);

/* anchor_caches.c: the caches of valid anchors. All are for the holder of the lock. */

bool prepare_weights(const Store *store, const double *alpha_and_eps);
AnchorCache current_cache(const Store *store, const AnchorRule *rule, const double *alpha_and_eps);

/* The calls. Each gives a status, or -1 with an exception set. */

int append(Engine *self, Scratch *scratch, PyObject *const *arguments);
int draw(Engine *self, Scratch *scratch, PyObject *const *arguments);
int read_at(Engine *self, Scratch *scratch, PyObject *const *arguments);
int sample(Engine *self, Scratch *scratch, PyObject *const *arguments);
int update(Engine *self, Scratch *scratch, PyObject *const *arguments);
int take(Engine *self, Scratch *scratch, PyObject *const *arguments);
int gather(Engine *self, Scratch *scratch, PyObject *const *arguments);

/* A store's arrays as the C sees them, and the recheck that makes reads without the lock safe.
 * preparing.py fills these structs. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include "../../system/lock.h"
#include "rows/rate_limiter.h"
#include "rows/prepared_plan.h"

/* The indices into `Store.signals`. store/runtime.py explains them, and the sizes below. */
enum {
    STOPS,
    QUEUE_CLOSED,
    LOADS,
    LEASES_IN_USE,
    NEWEST_CLAIM,
    LEASES_WITHHELD,
    HAS_DROPS,
    IS_INHERITED
};
enum { LEASES = 32, WEIGHTED_CACHES = 4, UNWEIGHTED_CACHES = 8, CACHE_HEADER = 16 };
enum { LOGGED_DROPS = 256 };

/* How a leaf is stored. A FIXED leaf lies in its column. Any other leaf lies in the ring of bytes,
 * and its column holds handles. */
enum { FIXED, COMPRESSED, RAGGED, TEXT, VIDEO };

/* The dtype and shape of a leaf in one row, or of one item if the leaf is ragged. */
typedef struct {
    i64 kind; /* NumPy's letter for the kind of dtype, or BFLOAT16_KIND */
    i64 itemsize;
    i64 ndim;
    const i64 *shape; /* for a video, only the number of handles in a row */
    i64 storage;
} LeafFormat;

enum { BFLOAT16_KIND = 'x' };

/* The right to make one copy outside the lock; see leases.c. The copier holds the mutex, so a lease
 * that is in use while its mutex is free belongs to a dead process. */
typedef struct {
    Mutex mutex;
    i64 serial; /* Python cancels the lease by clearing this */
    _Atomic i64 is_copying;
    i64 rows; /* the rows that a writer is adding */
    i64 pin;  /* the first position that a queue's reader is copying, or NO_PIN */
    i64 unused[4];
} Lease;

#define NO_PIN LLONG_MAX

/* Says which alpha and eps the shared array of weights was computed with. */
typedef struct {
    double is_valid; /* 0 while priorities are being changed, and so after a death in that time */
    double alpha;
    double eps;
} WeightsState;

/* Who wrote to each env last. store/writers.py explains the fields. */
typedef struct {
    const i64 *own_id;
    i64 *last;
    i64 *left_open;
} Writers;

enum { ANYONE = 0 }; /* as an env's last writer, it lets any writer go on with the open episode */

typedef struct {
    i64 env;
    i64 begin;
    i64 stop;
} DroppedEpisode;

/* The episodes that were dropped most recently, from which anchor caches update themselves. */
typedef struct {
    i64 count;                           /* of all the drops so far */
    DroppedEpisode newest[LOGGED_DROPS]; /* drop n is at n % LOGGED_DROPS */
} DropLog;

/* For each env, the ring that holds the values of byte fields. store/byte_ring.py explains it. */
typedef struct {
    char *memory; /* [room / segment_bytes, envs, segment_bytes], so that it can grow at its end */
    i64 room;     /* the bytes of one env's ring */
    i64 segment_bytes; /* how many of an env's bytes lie side by side */
    i64 grows;
    i64 leaf_count; /* the number of byte fields, which may be 0 */
    const i64 *leaves;
    char *const
        *references; /* for each leaf of the record, its reference or NULL; see encoding.c */
    i64 *stalls;     /* [envs]; see store/stalls.py */
    Column starts;   /* for each row, the lowest address that it or a later row uses */
    i64 *ends;       /* [envs]: the address after the committed bytes, or STALE */
    i64 *reserved;   /* [envs]: while an env has claims, the address after their bytes */
    const UnrolledRange *unrolled; /* [envs] if `memory` is unrolled, and else NULL */
} ByteRing;

enum { STALE = -1 }; /* Python has to work out the env's starts and end again before a write. */

/* The sizes that growing rings have now, which all processes share. See store/growth.py. */
typedef struct {
    i64 rows;
    i64 room;
    i64 may_wrap; /* whether rows may reuse slots */
} Capacity;

typedef struct {
    Index index;
    ByteRing bytes;
    const Capacity *capacity; /* NULL if neither the rows nor the bytes can grow */
    i64 grows;                /* whether the rings of rows grow */
    i64 is_shared;

    /* The rows. */
    i64 leaf_count;
    i64 row_bytes;         /* the size of one row in all the leaves' columns together */
    const Column *columns; /* one for each leaf, and then one for each of a selector's own rings */
    const UnrolledRange *unrolled; /* [envs] if the leaves' columns are unrolled, and else NULL */
    const LeafFormat *formats;     /* [leaf_count] */
    i64 selector_ring_count;
    const char *const *initial_rows; /* for each of a selector's rings, what a new row holds */
    Column checksums;
    const i64 *salts; /* for each leaf, the salt of its term in a checksum */

    /* The leaves that episodes depend on. Those of the observation are consecutive. */
    i64 terminated_leaf;
    i64 truncated_leaf; /* negative if there is none */
    i64 first_observation_leaf;
    i64 observation_leaf_count;
    i64 adds_final_rows; /* whether the engine makes final rows, from final observations */

    /* The journal lists the cursors that a commit is about to set; see append.c. */
    i64 *journal_length;
    i64 *journal_indices;
    i64 *journal_values;

    /* What running processes share. `RuntimeState` in store/runtime.py explains the arrays. */
    Lock *lock;
    i64 *signals;
    i64 *furthest_positions; /* [envs] */
    i64 *edits;              /* [envs] */
    i64 *claims;             /* [envs]: a bit for each lease that is writing to the env */
    i64 *reserved;           /* [envs]: the position after those claims, or CLAIM_DROPPED */
    Lease *leases;
    Writers writers;
    const i64 *is_clean; /* while it is set, a write is left to Python; see Store.mark_dirty */
    RateLimiter rate_limiter;

    /* What draws need. */
    Generator *generator;
    Column priorities;
    double *largest_priority;
    Levels levels;
    i64 cache_words;        /* the size of one anchor cache, in int64s */
    i64 *weighted_caches;   /* shared among processes */
    i64 *unweighted_caches; /* private to this process */
    double *weights;        /* shared by all the weighted caches */
    WeightsState *weights_state;
    const DropLog *drop_log; /* NULL without episodes */
    i64 *cursors_snapshot;   /* this process's copy of the cursors; see sample.c */
    i64 *edits_snapshot;     /* this process's copy of `edits` */
} Store;

enum { CLAIM_DROPPED = -1 };

/* Takes the store's lock. Returns false, without the lock, if it did not come in time, or if Python
 * first has to repair the store or to bind rings that have grown. */
static inline bool lock_store(const Store *store) {
    if (!lock_take(store->lock)) return false;
    const Capacity *capacity = store->capacity;
    if (!capacity) return true;
    if (capacity->rows == store->index.max_length && capacity->room == store->bytes.room)
        return true;
    lock_release(store->lock);
    return false;
}

/* Returns the address of a leaf's row, in a ring or in an unrolled column. Any position is safe to
 * read at. */
static inline const char *stored_row(const Store *store, i64 leaf, i64 env, i64 position) {
    const Column *column = &store->columns[leaf];
    if (!store->unrolled) return row_of(&store->index, column, env, position);
    const UnrolledRange range = store->unrolled[env];
    return at_slot(column, 0, range.first + nearest_item(range, position));
}

/* Returns the most rows that an env can ever hold. */
static inline i64 most_rows_per_env(const Store *store) {
    return store->grows ? LLONG_MAX : store->index.max_length;
}

/* Returns the number of rows that have ever been committed, over all envs. */
static inline i64 rows_added(const Index *index) {
    i64 sum = 0;
    for (i64 env = 0; env < index->envs; env++)
        sum += *cursor(index, NEXT, env);
    return sum;
}

/* Sets a cursor atomically, because readers look at cursors without the lock. */
static inline void set_cursor(i64 *cursor, i64 value) {
    atomic_store_explicit((_Atomic i64 *)cursor, value, memory_order_relaxed);
}

/* The recheck: returns whether what was read from an env, from `lowest_position` on, has been
 * neither evicted nor edited since. `edits` is the env's count of edits from before the read. Call
 * it after an acquire fence, which pairs with the release fence that follows an eviction. */
static inline bool is_intact(const Store *store, i64 env, i64 lowest_position, i64 edits) {
    _Atomic i64 *oldest = (_Atomic i64 *)cursor(&store->index, OLDEST, env);
    return atomic_load_explicit(oldest, memory_order_relaxed) <= lowest_position &&
           atomic_load_explicit((_Atomic i64 *)&store->edits[env], memory_order_relaxed) == edits;
}

/* Rows that a caller has named. */
typedef struct {
    const i64 *envs;      /* [env_count] */
    const i64 *positions; /* [env_count, rows_per_env] */
    i64 env_count;
    i64 rows_per_env;
} GivenRows;

/* Makes the recheck, with its fence, for all of `rows`. `edits` has one count for each of their
 * envs. */
static inline bool are_intact(const Store *store, GivenRows rows, const i64 *edits) {
    bool all_intact = true;
    atomic_thread_fence(memory_order_acquire);
    for (i64 i = 0; i < rows.env_count; i++) {
        const i64 *positions = rows.positions + i * rows.rows_per_env;
        for (i64 row = 0; row < rows.rows_per_env; row++)
            all_intact &= is_intact(store, rows.envs[i], positions[row], edits[i]);
    }
    return all_intact;
}

/* These two go round reads that a writer may overrun, whose results are used only after a recheck.
 * They tell ThreadSanitizer that the race is intended. */
#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#define BEGIN_RECHECKED_READS AnnotateIgnoreReadsBegin(__FILE__, __LINE__)
#define END_RECHECKED_READS AnnotateIgnoreReadsEnd(__FILE__, __LINE__)
#else
#define BEGIN_RECHECKED_READS
#define END_RECHECKED_READS
#endif

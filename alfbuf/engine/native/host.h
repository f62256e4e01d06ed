/* What all the C files of the host engine share. Each function is described where it is defined.
 *
 * A hot loop often begins by copying a struct, as in `const Index index = store->index`. The
 * compiler can keep such a copy in registers, whereas it must read the original again after every
 * write through a pointer.
 */
#pragma once

#include "store.h"

/* What a call returns. interface.py explains the statuses that Python sees. */
typedef enum {
    RAISED = -1, /* a Python exception is set */
    DONE,
    REFUSED,
    BUSY,
    FULL,
    EMPTY,
    HELD_BACK,
    ENDED,
    BUSY_BUT_COUNTED,
    /* These two never leave `call_append`. */
    OUTDATED,  /* values were encoded against references that a load may have replaced */
    TOO_SMALL, /* Python has to make room first */
} Status;

/* The bits of a call's mode, which interface.py explains. */
enum {
    LIMITED = 1,
    COUNTED = 2,
    TIME_AXIS = 4,
    NO_OVERWRITE = 8,
    CONVERTED = 16,
    WHOLE_EPISODE = 32,
    REDRAW = 64,
    MUST_FIT = 128,
    KEYED = 256,
};

enum {
    LONG_COPY = 1 << 14,      /* a copy of this many bytes is worth releasing a shared lock for */
    VERY_LONG_COPY = 1 << 20, /* one of this many is worth releasing any lock, and the GIL, for */
};

enum { CACHE_LINE = 64 }; /* in bytes */
enum { MOST_AXES = 64 };  /* of an array or a tensor */

/* Compiles a function once for each instruction set. The loader picks the best that can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones) &&                 \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

/* What an engine was given by one call of `bind`. When the store's rings grow, the engine gets a
 * new binding, and the calls that are under way keep the old one. */
typedef struct {
    PyObject *engine; /* the HostEngine, whose methods the C calls for rare work */
    Store store;
    PyObject *structure;             /* a nest with the containers that a record must have */
    PyObject *observation_structure; /* a nest with those of a final observation */
    PyObject *weighting;             /* a tuple of the settings alpha and eps, or an empty one */
    PyObject *codecs;                /* a tuple with an item for each leaf: its codec, or None */
    i64 snapshot_version;            /* the lock's version when the store's snapshots were made */
} Binding;

/* Returns whether the engine draws by weights that it computes from the priorities. */
static inline bool has_weighting(const Binding *binding) {
    return Py_SIZE(binding->weighting) > 0;
}

/* Returns whether the rate limiter may hold a call back. It may not while the buffer is stopped. */
static inline bool is_limited(const Store *store, long mode) {
    return store->rate_limiter.drawn && mode & LIMITED && !(store->signals[STOPS] & 1);
}

/* Returns how many bytes lie between an address and the next multiple of `alignment`. */
INLINE size_t bytes_to_alignment(const void *address, size_t alignment) {
    return -(uintptr_t)address % alignment;
}

/* Releases the GIL if a copy of `bytes` is very long. Pass the result to `regain_gil`. */
static inline PyThreadState *release_gil_for(i64 bytes) {
    return bytes >= VERY_LONG_COPY ? PyEval_SaveThread() : NULL;
}

static inline void regain_gil(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

/* module.c */

PyObject *import_attribute(const char *module_name, const char *name);
void set_alfbuf_error(const char *class_name, const char *format, ...);

/* blocks.c */

typedef struct MemoryBlock MemoryBlock;

#define MOST_BYTES (1ull << 60)

MemoryBlock *take_block(size_t size);
void *block_data(MemoryBlock *block);
void share_block(MemoryBlock *block);
void release_block(MemoryBlock *block);

/* scratch.c */

typedef struct Resource Resource;

/* The temporary memory and references of one call, which are all released when it ends. */
typedef struct {
    Resource *resources; /* a linked list of what has to be released */
    size_t used;         /* the bytes of `memory` that have been handed out */
    _Alignas(64) char memory[1 << 14];
} Scratch;

void scratch_open(Scratch *scratch);
void scratch_close(Scratch *scratch);
void *scratch_alloc(Scratch *scratch, i64 count, size_t size);
PyObject *scratch_hold(Scratch *scratch, PyObject *object);

/* outputs.c */

int outputs_init(PyObject *module);

/* inputs.c and encoding.c */

enum { UNKNOWN = -1, MOST_LEADING_AXES = 2 };

/* The axes that an input must have before its leaf's own shape, such as [envs, time]. If `count` or
 * a size is UNKNOWN, the first leaf that is read sets it, and later leaves must agree. */
typedef struct {
    int count;
    i64 sizes[MOST_LEADING_AXES];
    bool is_converted; /* whether Python has checked and converted the input already */
    i64 most_bytes;    /* if it is not 0, a larger input is refused before it is copied */
} LeadingAxes;

/* Returns the product of the leading axes' sizes, which must all be known. */
static inline i64 count_leading_rows(const LeadingAxes *leading) {
    i64 rows = 1;
    for (int axis = 0; axis < leading->count; axis++)
        rows *= leading->sizes[axis];
    return rows;
}

extern const LeafFormat INT64_FORMAT;
extern const LeafFormat FLOAT64_FORMAT;

int inputs_init(void);
const char *read_leaf(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                      LeadingAxes *leading);
void *read_leaf_copy(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                     LeadingAxes *leading);
const char *read_byte_leaf(Scratch *scratch, PyObject *leaf, const LeafFormat *format,
                           LeadingAxes *leading);
bool read_record(Scratch *scratch, PyObject *record, PyObject *structure, const LeafFormat *formats,
                 i64 count, LeadingAxes *leading, const char **leaves);
PyObject *const *items_for_each_env(Scratch *scratch, PyObject *items, PyObject *structure,
                                    i64 envs);
PyObject *const *object_items(PyObject *leaf, LeadingAxes *leading);
void *array_data(PyObject *array);
i64 array_size(PyObject *array);
i64 array_bytes(PyObject *array);
char **output_pointers(Scratch *scratch, PyObject *arrays);
double *read_settings(Scratch *scratch, PyObject *settings);
const Weighting *read_weighting(const Binding *binding, Scratch *scratch);

/* Where the C finds fields of Python's named tuples `Setting`, `PreparedPlan` and `NativePlan`. */
enum { SETTING_OWNER = 0, SETTING_NAME = 1 };
enum { PREPARED_PLAN_CODE = 3 };
enum { NATIVE_PLAN_ADDRESS = 0, NATIVE_PLAN_SETTINGS = 1 };

/* Returns the bytes that a format's values take. For a compressed leaf, that is the size of one row
 * before it is encoded. */
static inline i64 format_bytes(const LeafFormat *format) {
    i64 size = format->itemsize;
    for (i64 axis = 0; axis < format->ndim; axis++)
        size *= format->shape[axis];
    return size;
}

/* copies.c */

/* One row to copy between a column and a flat array of rows, in either direction. */
typedef struct {
    i64 env;
    i64 slot; /* or NO_SLOT, which reads as zeros */
    i64 flat_index;
} RowCopy;

enum { NO_SLOT = -1, MOST_ROW_COPIES = 512 };

/* Does the items of a job from `first` up to `stop`. It may run in any thread, without the GIL. */
typedef void JobFunction(const void *job, int64_t first, int64_t stop);

void copy_in(Column column, const char *flat, const RowCopy *copies, int count);
void stream_in(Column column, const char *flat, const RowCopy *copies, int count);
void copy_out(Column column, char *flat, const RowCopy *copies, int count);
void copy_strided(char *to, const char *from, const LeafFormat *format, const i64 *strides);
void run_job(JobFunction *work, const void *job, i64 count, i64 bytes);

/* leases.c */

/* A copier's hold on a lease. */
typedef struct {
    Lease *lease; /* NULL if the copy is made under the lock */
    i64 bit;      /* the lease's bit in LEASES_IN_USE and in `Store.claims` */
    i64 serial;   /* the lease's serial number when it was acquired */
} Claim;

/* The copies that are going on outside the lock. */
typedef struct {
    i64 rows; /* the rows that writers are adding */
    i64 pin;  /* the lowest position that a queue's reader is copying, or NO_PIN */
} InFlight;

InFlight reap_and_sum_leases(const Store *store);
bool is_overwriting(const Store *store);
bool is_long_copy(const Store *store, i64 bytes);
Claim take_lease(const Store *store, i64 rows, i64 pin);
bool relock_after_copy(const Store *store, Claim claim);
void drop_claim(const Store *store, i64 bit);
void return_lease(const Store *store, Claim claim);

/* anchor_caches.c */

bool prepare_weights(const Store *store, const Weighting *weighting);
AnchorCache current_cache(const Store *store, const AnchorRule *rule, const Weighting *weighting);
bool check_priorities(Binding *binding, Scratch *scratch, const double *priorities, i64 count,
                      long mode, double *largest);

#include "calls.h"

/* The portable back end, which uses only atomic words and polling, and no futex.
 *
 * Each process has a 64-bit token, and a mutex holds the token of the process that has it. Whoever
 * finds the token of a dead process there replaces it with its own.
 *
 * The process registry tells the dead from the living. It is an empty file, in which each process
 * that shares memory locks the byte at the offset of its token. The kernel releases that lock when
 * the process dies. A process id alone would not do: it lives on until the parent has waited for
 * it, and may then be given to another process.
 */
#include "native.h"

#ifdef _WIN32
#include <process.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#endif

/* From its low end, a token has the process id, some bits of the clock, and a hash that tells which
 * registry file the process is in. That hash is 0 if it is in none. */
enum {
    PID_BITS = 23,
    IDENTITY_BITS = 38, /* the process id and the bits of the clock together */
    REGISTRY_BITS = 24,
};

static const double SHORTEST_SLEEP_SECONDS = 20e-6;
static const double LONGEST_SLEEP_SECONDS = 2e-3;

typedef struct {
    _Atomic uint64_t holder; /* the token of a process, or 0 */
    /* The holder fills in its identity and its thread once it has the mutex. */
    _Atomic uint64_t process;
    _Atomic uint64_t thread;
    uint32_t depth;
    uint32_t is_recursive;
} PortableMutex;

static _Atomic uint64_t own_token;

static uint64_t low_bits(uint64_t word, int count) {
    return word & ((1ull << count) - 1);
}

static uint64_t identity(uint64_t token) {
    return low_bits(token, IDENTITY_BITS);
}

static void choose_identity(void) {
    uint64_t nanoseconds = now() * 1e9;
    uint64_t clock_bits = nanoseconds >> 10; /* about microseconds */
    own_token = identity((clock_bits << PID_BITS) | low_bits(getpid(), PID_BITS));
}

#ifdef _WIN32
static bool is_alive(uint64_t token) {
    return true; /* Processes share no memory on Windows. */
}
#else
static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ull; /* the multiplier of a Fibonacci hash */

static int registry = -1; /* the descriptor of the registry file */

/* Describes the lock that a living process holds in the registry. */
static struct flock entry_of(uint64_t token) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = token, .l_len = 1};
}

static bool is_alive(uint64_t token) {
    if (identity(token) == identity(own_token)) return true;
    uint64_t its_registry = token >> IDENTITY_BITS;
    bool is_in_same_registry = its_registry && its_registry == (own_token >> IDENTITY_BITS);
    struct flock entry = entry_of(token);
    if (is_in_same_registry && fcntl(registry, F_GETLK, &entry) == 0)
        return entry.l_type != F_UNLCK;
    /* It may be another user's process, or the file may have been deleted and made again. Then only
     * the process id is left to go by. */
    return kill(low_bits(token, PID_BITS), 0) == 0 || errno != ESRCH;
}

/* Enters this process in the registry file `descriptor`, and adds that file's hash to its token.
 * Closing any descriptor of that file would drop this process's lock. */
void portable_register_process(int descriptor) {
    struct stat file;
    registry = descriptor;
    if (fstat(descriptor, &file) < 0) return;
    uint64_t hash = (file.st_ino ^ ((uint64_t)file.st_dev << 32)) * GOLDEN_RATIO;
    uint64_t registry_hash = hash >> (64 - REGISTRY_BITS);
    uint64_t token = identity(own_token) | (registry_hash << IDENTITY_BITS);
    struct flock entry = entry_of(token);
    if (fcntl(registry, F_SETLK, &entry) == 0) own_token = token;
}

static void after_fork(void) {
    choose_identity();
    if (registry >= 0) portable_register_process(registry);
}
#endif

/* Call this once, before any mutex is used. */
void portable_start(void) {
    choose_identity();
#ifndef _WIN32
    pthread_atfork(NULL, NULL, after_fork);
#endif
}

/* Sleeps between two polls of a wait that started at `began` and may last `seconds`. Returns false
 * if that time is over, or a signal came. Each sleep is a small share of the wait so far. */
static bool sleep_between_polls(double began, double seconds) {
    double waited = now() - began;
    double length = SHORTEST_SLEEP_SECONDS + waited / 8;
    return waited < seconds && sleep_for(Py_MIN(length, LONGEST_SLEEP_SECONDS));
}

static PortableMutex *as_portable(Mutex *mutex) {
    return (PortableMutex *)mutex;
}

static int reset(Mutex *mutex, bool is_recursive) {
    *as_portable(mutex) = (PortableMutex){.is_recursive = is_recursive};
    return 0;
}

static bool is_mine(Mutex *mutex) {
    PortableMutex *self = as_portable(mutex);
    return self->process == identity(own_token) && self->thread == PyThread_get_thread_ident();
}

static bool try_take(Mutex *mutex) {
    PortableMutex *self = as_portable(mutex);
    uint64_t found = 0;
    /* A failed exchange puts the holder's token in `found`. If it is dead, the next replaces it. */
    while (!atomic_compare_exchange_strong(&self->holder, &found, own_token)) {
        if (is_mine(mutex)) {
            if (!self->is_recursive) return false;
            self->depth++;
            return true;
        }
        if (found && is_alive(found)) return false;
    }
    self->depth = 1;
    atomic_store_explicit(&self->thread, PyThread_get_thread_ident(), memory_order_relaxed);
    atomic_store_explicit(&self->process, identity(own_token), memory_order_release);
    return true;
}

static bool take_within(Mutex *mutex, double seconds) {
    double began = now();
    while (!try_take(mutex)) {
        if (!sleep_between_polls(began, seconds)) return false;
    }
    return true;
}

static void release(Mutex *mutex) {
    PortableMutex *self = as_portable(mutex);
    if (!is_mine(mutex)) return;
    self->depth--;
    if (self->depth > 0) return;
    atomic_store_explicit(&self->process, 0, memory_order_relaxed);
    atomic_store_explicit(&self->holder, 0, memory_order_release);
}

static int holder(Mutex *mutex) {
    uint64_t token = as_portable(mutex)->holder;
    return token && is_alive(token) ? low_bits(token, PID_BITS) : 0;
}

static bool seems_free(Mutex *mutex) {
    return !as_portable(mutex)->holder;
}

static unsigned depth(Mutex *mutex) {
    return as_portable(mutex)->depth;
}

static void sleep_on(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    double began = now();
    while (*word == seen) {
        if (!sleep_between_polls(began, seconds)) return;
    }
}

/* There is nothing to do, because sleepers poll the word. */
static void wake_all(_Atomic uint32_t *word) {
}

const Backend portable_backend = {
    .reset = reset,
    .try_take = try_take,
    .take_within = take_within,
    .release = release,
    .holder = holder,
    .seems_free = seems_free,
    .is_mine = is_mine,
    .depth = depth,
    .sleep = sleep_on,
    .wake_all = wake_all,
};

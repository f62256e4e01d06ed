/* The portable back end: a mutex and sleeps from atomic words and naps, with no futex.
 *
 * A mutex holds the mark of the process that has it. Whoever finds a dead process's mark there puts
 * its own in its place. To tell the dead from the living, each process that shares memory locks one
 * byte of an empty file, the roll, at the offset of its mark. The kernel lets go of that at a
 * death. A process id alone would not do: it lives on until the parent has waited for it, and may
 * then be given to another.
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

/* From its low end, a mark has the process id, random bits, and the number of the roll, or 0. */
enum { PID_BITS = 23, IDENTITY_BITS = 38, ROLL_BITS = 24 };

static const double SHORTEST_NAP = 20e-6, LONGEST_NAP = 2e-3;

typedef struct {
    _Atomic uint64_t holder;          /* the mark of a process, or 0 */
    _Atomic uint64_t process, thread; /* which the holder fills in once it has the mutex */
    uint32_t depth, is_recursive;
} PortableMutex;

static _Atomic uint64_t own_mark;

static uint64_t low_bits(uint64_t word, int count) {
    return word & ((1ull << count) - 1);
}

static uint64_t identity(uint64_t mark) {
    return low_bits(mark, IDENTITY_BITS);
}

static void choose_identity(void) {
    uint64_t nanoseconds = now() * 1e9;
    own_mark = identity(nanoseconds >> 10 << PID_BITS | low_bits(getpid(), PID_BITS));
}

#ifdef _WIN32
static bool is_alive(uint64_t mark) {
    return true; /* no memory is shared there */
}
#else
static int roll = -1;

static struct flock byte_of(uint64_t mark) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = mark, .l_len = 1};
}

static bool is_alive(uint64_t mark) {
    if (identity(mark) == identity(own_mark)) return true;
    uint64_t its_roll = mark >> IDENTITY_BITS;
    struct flock byte = byte_of(mark);
    if (its_roll && its_roll == own_mark >> IDENTITY_BITS && fcntl(roll, F_GETLK, &byte) == 0)
        return byte.l_type != F_UNLCK;
    /* It has another roll: it is another user's, say, or the file was cleaned away in between. */
    return kill(low_bits(mark, PID_BITS), 0) == 0 || errno != ESRCH;
}

/* `descriptor` is the roll. Closing any descriptor of that file would drop this process's lock. */
void portable_enrol(int descriptor) {
    struct stat file;
    if (fstat(roll = descriptor, &file) < 0) return;
    uint64_t hash = (file.st_ino ^ (uint64_t)file.st_dev << 32) * 0x9E3779B97F4A7C15ull;
    uint64_t mark = identity(own_mark) | hash >> (64 - ROLL_BITS) << IDENTITY_BITS;
    struct flock byte = byte_of(mark);
    if (fcntl(roll, F_SETLK, &byte) == 0) own_mark = mark;
}

static void after_fork(void) {
    choose_identity();
    if (roll >= 0) portable_enrol(roll);
}
#endif

/* Called once, before any mutex is used. */
void portable_start(void) {
    choose_identity();
#ifndef _WIN32
    pthread_atfork(NULL, NULL, after_fork);
#endif
}

/* Naps grow with the wait, so they add little to it. False once it is over, or after a signal. */
static bool nap_within(double began, double seconds) {
    double waited = now() - began, length = SHORTEST_NAP + waited / 8;
    return waited < seconds && nap(length < LONGEST_NAP ? length : LONGEST_NAP);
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
    return self->process == identity(own_mark) && self->thread == PyThread_get_thread_ident();
}

static bool try_take(Mutex *mutex) {
    PortableMutex *self = as_portable(mutex);
    uint64_t found = 0;
    while (!atomic_compare_exchange_strong(&self->holder, &found, own_mark)) {
        if (is_mine(mutex)) return self->is_recursive && ++self->depth;
        if (found && is_alive(found)) return false;
    }
    self->depth = 1;
    atomic_store_explicit(&self->thread, PyThread_get_thread_ident(), memory_order_relaxed);
    atomic_store_explicit(&self->process, identity(own_mark), memory_order_release);
    return true;
}

static bool take_within(Mutex *mutex, double seconds) {
    for (double began = now(); !try_take(mutex);)
        if (!nap_within(began, seconds)) return false;
    return true;
}

static void release(Mutex *mutex) {
    PortableMutex *self = as_portable(mutex);
    if (!is_mine(mutex) || --self->depth) return;
    atomic_store_explicit(&self->process, 0, memory_order_relaxed);
    atomic_store_explicit(&self->holder, 0, memory_order_release);
}

static int holder(Mutex *mutex) {
    uint64_t mark = as_portable(mutex)->holder;
    return mark && is_alive(mark) ? low_bits(mark, PID_BITS) : 0;
}

static bool seems_free(Mutex *mutex) {
    return !as_portable(mutex)->holder;
}

static unsigned depth(Mutex *mutex) {
    return as_portable(mutex)->depth;
}

static void sleep_on(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    for (double began = now(); *word == seen && nap_within(began, seconds);)
        continue;
}

static void wake_all(_Atomic uint32_t *word) { /* sleepers poll */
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

/* A mutex, sleeps and a semaphore from atomic words and naps, for systems without a futex.
 *
 * A mutex holds the mark of the process that has it. Whoever finds a dead process's mark there puts
 * its own in its place. To tell the dead from the living, each process that shares memory locks one
 * byte of an empty file, the roll, at the offset of its mark. The kernel lets go of that at a
 * death. A process id alone would not do: it lives on until the parent has waited for it, and may
 * then be given to another.
 */
#include "portable.h"

#ifdef _WIN32
#include <process.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#endif

/* From its low end, a mark has the process id, random bits, and the number of the roll, or 0. */
enum { PID_BITS = 23, IDENTITY_BITS = 38, ROLL_BITS = 24 };

static const double SHORTEST_NAP = 20e-6, LONGEST_NAP = 2e-3;

bool is_portable;
static _Atomic uint64_t own_mark;

static uint64_t low_bits(uint64_t word, int count) { return word & ((1ull << count) - 1); }

static uint64_t identity(uint64_t mark) { return low_bits(mark, IDENTITY_BITS); }

static void choose_identity(void) {
    uint64_t nanoseconds = now() * 1e9;
    own_mark = identity(nanoseconds >> 10 << PID_BITS | low_bits(getpid(), PID_BITS));
}

#ifdef _WIN32
static bool is_alive(uint64_t mark) { return true; /* no memory is shared there */ }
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
Py_EXPORTED_SYMBOL void portable_enrol(int descriptor) {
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

/* 0, or an errno. It is here because MS_SYNC differs between systems. */
Py_EXPORTED_SYMBOL int portable_write_back(void *address, size_t size) {
    return msync(address, size, MS_SYNC) < 0 ? errno : 0;
}
#endif

/* Called once, before any mutex is used. */
Py_EXPORTED_SYMBOL void portable_start(void) {
    is_portable = true;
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

Py_EXPORTED_SYMBOL void portable_reset(PortableMutex *self, bool is_recursive) {
    *self = (PortableMutex){.is_recursive = is_recursive};
}

bool portable_is_mine(PortableMutex *self) {
    return self->process == identity(own_mark) && self->thread == PyThread_get_thread_ident();
}

bool portable_try(PortableMutex *self) {
    uint64_t found = 0;
    while (!atomic_compare_exchange_strong(&self->holder, &found, own_mark)) {
        if (portable_is_mine(self)) return self->is_recursive && ++self->depth;
        if (found && is_alive(found)) return false;
    }
    self->depth = 1;
    atomic_store_explicit(&self->thread, PyThread_get_thread_ident(), memory_order_relaxed);
    atomic_store_explicit(&self->process, identity(own_mark), memory_order_release);
    return true;
}

bool portable_await(PortableMutex *self, double seconds) {
    for (double began = now(); !portable_try(self);)
        if (!nap_within(began, seconds)) return false;
    return true;
}

/* It does nothing for another thread, as for a child that was forked inside a `with` block. */
void portable_release(PortableMutex *self) {
    if (!portable_is_mine(self) || --self->depth) return;
    atomic_store_explicit(&self->process, 0, memory_order_relaxed);
    atomic_store_explicit(&self->holder, 0, memory_order_release);
}

int portable_holder(PortableMutex *self) {
    uint64_t mark = self->holder;
    return mark && is_alive(mark) ? low_bits(mark, PID_BITS) : 0;
}

void portable_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    for (double began = now(); *word == seen && nap_within(began, seconds);) continue;
}

Py_EXPORTED_SYMBOL void portable_post(_Atomic uint32_t *posts) { ++*posts; }

Py_EXPORTED_SYMBOL bool portable_take(_Atomic uint32_t *posts) {
    uint32_t found = *posts;
    while (found && !atomic_compare_exchange_weak(posts, &found, found - 1)) continue;
    return found;
}

/* The C side of lock.py, which explains the words and sets the mutexes up. */
#pragma once

#include <Python.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>

#if !defined(__linux__) || !defined(__GLIBC__)
#error "The native engine needs Linux with glibc. Elsewhere the array engine serves."
#endif

typedef union {
    pthread_mutex_t mutex;
    char room[64];
} Mutex;

typedef struct {
    Mutex mutex;
    _Atomic uint32_t version, sleepers, wanted, unsettled;
    int64_t seal, seal_copy;
} Lock;

/* C never waits longer than PATIENCE. Python tries again, and so answers signals and timeouts. */
static const double ASK_AFTER = 10e-6, SPIN = 100e-6, TURN = 200e-6, SLICE = 0.01, PATIENCE = 0.1;

static inline double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static inline double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static inline struct timespec as_timespec(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - (time_t)seconds) * 999999999)};
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline bool is_taken(Mutex *self, int status) {
    return (status == EOWNERDEAD ? pthread_mutex_consistent(&self->mutex) : status) == 0;
}

static inline bool mutex_try(Mutex *self) {
    return is_taken(self, pthread_mutex_trylock(&self->mutex));
}

static inline void mutex_release(Mutex *self) { pthread_mutex_unlock(&self->mutex); }

/* The id of the living thread that holds it, or 0. The kernel clears that at a death. */
static inline int mutex_holder(Mutex *self) {
    return __atomic_load_n(&self->mutex.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK;
}

/* Whether the holder had the lock already when it took it, as inside frozen(). */
static inline bool lock_is_nested(const Lock *self) { return self->mutex.mutex.__data.__count > 1; }

/* Whoever has waited a while asks for its turn, and newcomers give way, so nobody starves. */
static inline bool lock_contend(Lock *self) {
    double began = now();
    if (self->wanted && mutex_holder(&self->mutex) != syscall(SYS_gettid)) {
        while (self->wanted && now() - began < TURN) sched_yield();
        self->wanted = false; /* the waiter may be dead */
        began = now();
    }
    bool taken = mutex_try(&self->mutex), has_asked = false;
    for (double waited = 0; !taken && waited < PATIENCE; waited = now() - began) {
        if (waited > ASK_AFTER && !self->wanted) self->wanted = has_asked = true;
        if (waited < SPIN) {
            relax();
            taken = !mutex_holder(&self->mutex) && mutex_try(&self->mutex);
            continue;
        }
        struct timespec until = as_timespec(seconds_on(CLOCK_REALTIME) + SLICE);
        Py_BEGIN_ALLOW_THREADS
        taken = is_taken(&self->mutex, pthread_mutex_timedlock(&self->mutex.mutex, &until));
        Py_END_ALLOW_THREADS
    }
    if (has_asked) self->wanted = false;
    return taken;
}

/* False if the lock did not come in time, or if Python has to repair what it guards first. */
static inline bool lock_take(Lock *self) {
    bool is_wanted = atomic_load_explicit(&self->wanted, memory_order_relaxed);
    if ((is_wanted || !mutex_try(&self->mutex)) && !lock_contend(self)) return false;
    if (!self->unsettled && self->seal == self->seal_copy) return true;
    mutex_release(&self->mutex);
    return false;
}

static inline void lock_release(Lock *self) { mutex_release(&self->mutex); }

static inline void lock_notify(Lock *self) {
    self->version++;
    if (self->sleepers) {
        syscall(SYS_futex, &self->version, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        self->sleepers = false;
    }
}

static inline void lock_wait(Lock *self, uint32_t seen) {
    double began = now();
    while (self->version == seen && now() - began < SPIN) relax();
    if (self->version != seen) return;
    self->sleepers = true;
    struct timespec duration = as_timespec(SLICE);
    Py_BEGIN_ALLOW_THREADS
    syscall(SYS_futex, &self->version, FUTEX_WAIT, seen, &duration, NULL, 0);
    Py_END_ALLOW_THREADS
}

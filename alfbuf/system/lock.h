/* The C side of lock.py, which explains the words and sets the mutexes up. */
#pragma once

#include "portable.h"

/* Calls a function of the back end that backend.py chose. */
#if defined(__linux__) && defined(__GLIBC__)
#include "linux.h"
#define BACKEND(name, ...)                                                                         \
    (__builtin_expect(is_portable, false) ? portable_##name(__VA_ARGS__)                           \
                                          : linux_##name(__VA_ARGS__))
#else
#define BACKEND(name, ...) portable_##name(__VA_ARGS__)
#endif

/* Room for the mutex of either back end. */
typedef struct {
    _Alignas(8) char room[64];
} Mutex;

typedef struct {
    Mutex mutex;
    _Atomic uint32_t version, sleepers, wanted, unsettled;
    int64_t seal, seal_copy;
} Lock;

/* C never waits longer than PATIENCE. Python tries again, and so answers signals and timeouts. */
static const double ASK_AFTER = 10e-6, SPIN = 100e-6, TURN = 200e-6, SLICE = 0.01, PATIENCE = 0.1;

static inline bool mutex_try(Mutex *self) { return BACKEND(try, (void *)self); }

static inline void mutex_release(Mutex *self) { BACKEND(release, (void *)self); }

/* The id of the living thread or process that holds it, or 0. */
static inline int mutex_holder(Mutex *self) { return BACKEND(holder, (void *)self); }

/* Whether the holder had the lock already when it took it, as inside frozen(). */
static inline bool lock_is_nested(const Lock *self) {
    return BACKEND(depth, (void *)&self->mutex) > 1;
}

/* Whoever has waited a while asks for its turn, and newcomers give way, so nobody starves. */
static inline bool lock_contend(Lock *self) {
    double began = now();
    if (self->wanted && !BACKEND(is_mine, (void *)&self->mutex)) {
        while (self->wanted && now() - began < TURN) yield_core();
        self->wanted = false; /* the waiter may be dead */
        began = now();
    }
    bool taken = mutex_try(&self->mutex), has_asked = false;
    for (double waited = 0; !taken && waited < PATIENCE; waited = now() - began) {
        if (waited > ASK_AFTER && !self->wanted) self->wanted = has_asked = true;
        if (waited < SPIN) {
            relax();
            taken = BACKEND(seems_free, (void *)&self->mutex) && mutex_try(&self->mutex);
            continue;
        }
        Py_BEGIN_ALLOW_THREADS
        taken = BACKEND(await, (void *)&self->mutex, SLICE);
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
        BACKEND(wake, &self->version);
        self->sleepers = false;
    }
}

static inline void lock_wait(Lock *self, uint32_t seen) {
    double began = now();
    while (self->version == seen && now() - began < SPIN) relax();
    if (self->version != seen) return;
    self->sleepers = true;
    Py_BEGIN_ALLOW_THREADS
    BACKEND(sleep, &self->version, seen, SLICE);
    Py_END_ALLOW_THREADS
}

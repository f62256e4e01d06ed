/* The lock: a mutex and a count of changes, in memory that processes may share. The engine calls
 * these functions directly, and Python calls them through the type in lock.c. */
#pragma once

#include "backend.h"

typedef struct {
    Mutex mutex;
    _Atomic uint32_t version;       /* counts changes */
    _Atomic uint32_t sleepers;      /* whether anyone may be asleep on that count */
    _Atomic uint32_t wanted;        /* whether a waiter asks for its turn */
    _Atomic uint32_t is_mid_change; /* whether the holder is in the middle of a change */
    int64_t store_id,
        store_id_copy; /* a random number; they differ once what it guards has moved */
} Lock;

static const double ASK_AFTER = 10e-6; /* how long one waits before asking for a turn */
static const double TURN = 200e-6;     /* how long a newcomer leaves the lock to one who asked */
static const double SPIN = 100e-6;     /* a peer at work usually answers sooner than this */
static const double SLICE = 0.01;      /* how long one sleeps before looking again */
/* The engine never waits longer. Python tries again, and so answers signals and timeouts. */
static const double LOCK_WAIT_SECONDS = 0.1;

static inline bool mutex_try(Mutex *self) {
    return backend->try_take(self);
}

static inline void mutex_release(Mutex *self) {
    backend->release(self);
}

static inline int mutex_holder(Mutex *self) {
    return backend->holder(self);
}

/* Whether the holder had the lock already when it took it, as inside frozen(). */
static inline bool lock_is_nested(const Lock *self) {
    return backend->depth((Mutex *)&self->mutex) > 1;
}

/* Whoever has waited a while asks for its turn, and newcomers give way, so nobody starves. */
static inline bool lock_contend(Lock *self, double timeout) {
    double began = now();
    if (self->wanted && !backend->is_mine(&self->mutex)) {
        while (self->wanted && now() - began < TURN)
            yield_core();
        self->wanted = false; /* the waiter may be dead */
        began = now();
    }
    bool taken = mutex_try(&self->mutex);
    bool has_asked = false;
    for (double waited = 0; !taken && waited < timeout; waited = now() - began) {
        if (waited > ASK_AFTER && !self->wanted) {
            self->wanted = true;
            has_asked = true;
        }
        if (waited < SPIN) {
            relax();
            taken = backend->seems_free(&self->mutex) && mutex_try(&self->mutex);
            continue;
        }
        double slice = waited < SLICE ? SLICE : 2 * SLICE; /* a long wait wakes less often */
        Py_BEGIN_ALLOW_THREADS
        taken = backend->take_within(&self->mutex, Py_MIN(slice, timeout - waited));
        Py_END_ALLOW_THREADS
    }
    if (has_asked) self->wanted = false;
    return taken;
}

static inline bool lock_take_mutex(Lock *self, double timeout) {
    bool is_wanted = atomic_load_explicit(&self->wanted, memory_order_relaxed);
    return (!is_wanted && mutex_try(&self->mutex)) || lock_contend(self, timeout);
}

static inline bool lock_needs_repair(const Lock *self) {
    return self->is_mid_change || self->store_id != self->store_id_copy;
}

static inline void lock_release(Lock *self) {
    mutex_release(&self->mutex);
}

/* False if the lock did not come in time, or if Python has to repair what it guards first. */
static inline bool lock_take(Lock *self) {
    if (!lock_take_mutex(self, LOCK_WAIT_SECONDS)) return false;
    if (!lock_needs_repair(self)) return true;
    lock_release(self);
    return false;
}

/* Wakes all waiters. Call it under the lock, before the change, so that a death loses nobody. */
static inline void lock_notify(Lock *self) {
    self->version++;
    if (self->sleepers) {
        backend->wake_all(&self->version);
        self->sleepers = false;
    }
}

/* Waits, without the lock, while its version is `seen`. It may return early. */
static inline void lock_wait_at_most(Lock *self, uint32_t seen, double seconds) {
    double began = now();
    while (self->version == seen && now() - began < SPIN)
        relax();
    if (self->version != seen) return;
    self->sleepers = true;
    Py_BEGIN_ALLOW_THREADS
    backend->sleep(&self->version, seen, seconds);
    Py_END_ALLOW_THREADS
}

static inline void lock_wait(Lock *self, uint32_t seen) {
    lock_wait_at_most(self, seen, SLICE);
}

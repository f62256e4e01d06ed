/* The lock: a mutex and a count of changes, in memory that processes may share.
 *
 * The engine calls these functions directly, and Python calls them through the type in lock.c. The
 * caller must hold the GIL, which a function here releases while it sleeps.
 */
#pragma once

#include "backend.h"

typedef struct {
    Mutex mutex;
    _Atomic uint32_t version;       /* counts the calls of lock_notify */
    _Atomic uint32_t has_sleepers;  /* whether anyone may be asleep on that count */
    _Atomic uint32_t is_requested;  /* whether a waiter has asked for its turn */
    _Atomic uint32_t is_mid_change; /* whether the holder is in the middle of a change */
    /* A random number and its copy. They are made to differ when the store has been replaced. */
    int64_t store_id;
    int64_t store_id_copy;
} Lock;

/* How long a waiter waits before it asks for its turn. */
static const double LOCK_ASK_AFTER_SECONDS = 10e-6;
/* How long a newcomer leaves the lock to a waiter that has asked. */
static const double LOCK_TURN_SECONDS = 200e-6;
/* How long a waiter spins before it sleeps. A peer that is running usually answers sooner. */
static const double LOCK_SPIN_SECONDS = 100e-6;
/* How long a waiter sleeps before it looks again. */
static const double LOCK_SLEEP_SECONDS = 0.01;
/* The engine never waits longer than this. It returns to Python, which handles any signal or
 * timeout and then tries again. */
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

/* Waits for the mutex for at most `timeout` seconds, and returns whether it took it.
 *
 * Whoever has waited a while asks for its turn, and newcomers then give way, so nobody starves. */
static inline bool lock_contend(Lock *self, double timeout) {
    double began = now();
    if (self->is_requested && !backend->is_mine(&self->mutex)) {
        while (self->is_requested && now() - began < LOCK_TURN_SECONDS)
            yield_core();
        self->is_requested = false; /* The waiter that asked may have died. */
        began = now();
    }
    bool is_taken = mutex_try(&self->mutex);
    bool has_asked = false;
    for (double waited = 0; !is_taken && waited < timeout; waited = now() - began) {
        if (waited > LOCK_ASK_AFTER_SECONDS && !self->is_requested) {
            self->is_requested = true;
            has_asked = true;
        }
        if (waited < LOCK_SPIN_SECONDS) {
            pause_in_spin();
            is_taken = backend->seems_free(&self->mutex) && mutex_try(&self->mutex);
            continue;
        }
        /* A long wait wakes less often. */
        double slice = waited < LOCK_SLEEP_SECONDS ? LOCK_SLEEP_SECONDS : 2 * LOCK_SLEEP_SECONDS;
        Py_BEGIN_ALLOW_THREADS
        is_taken = backend->take_within(&self->mutex, Py_MIN(slice, timeout - waited));
        Py_END_ALLOW_THREADS
    }
    if (has_asked) self->is_requested = false;
    return is_taken;
}

/* Takes the mutex within `timeout` seconds, without checking whether a repair is needed. */
static inline bool lock_take_mutex(Lock *self, double timeout) {
    bool is_requested = atomic_load_explicit(&self->is_requested, memory_order_relaxed);
    return (!is_requested && mutex_try(&self->mutex)) || lock_contend(self, timeout);
}

/* Whether the last holder's change was cut off, or the store has been replaced. */
static inline bool lock_needs_repair(const Lock *self) {
    return self->is_mid_change || self->store_id != self->store_id_copy;
}

static inline void lock_release(Lock *self) {
    mutex_release(&self->mutex);
}

/* Takes the lock for the engine. Returns false, without the lock, if it did not come in time or if
 * Python must first repair what it guards. */
static inline bool lock_take(Lock *self) {
    if (!lock_take_mutex(self, LOCK_WAIT_SECONDS)) return false;
    if (!lock_needs_repair(self)) return true;
    lock_release(self);
    return false;
}

/* Wakes all waiters. Call it under the lock and before the change. If the caller then dies, no
 * waiter is left asleep after a change that has happened. */
static inline void lock_notify(Lock *self) {
    self->version++;
    if (self->has_sleepers) {
        backend->wake_all(&self->version);
        self->has_sleepers = false;
    }
}

/* Waits while the lock's version is `seen`, and may return early. Do not hold the lock. */
static inline void lock_wait_at_most(Lock *self, uint32_t seen, double seconds) {
    double began = now();
    while (self->version == seen && now() - began < LOCK_SPIN_SECONDS)
        pause_in_spin();
    if (self->version != seen) return;
    self->has_sleepers = true;
    Py_BEGIN_ALLOW_THREADS
    backend->sleep(&self->version, seen, seconds);
    Py_END_ALLOW_THREADS
}

static inline void lock_wait(Lock *self, uint32_t seen) {
    lock_wait_at_most(self, seen, LOCK_SLEEP_SECONDS);
}

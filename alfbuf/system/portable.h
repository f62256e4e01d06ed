/* The portable back end, which portable.c explains. portable.py calls these through ctypes. */
#pragma once

#include "clock.h"

#include <stdatomic.h>
#include <stdint.h>

typedef struct {
    _Atomic uint64_t holder;          /* the mark of a process, or 0 */
    _Atomic uint64_t process, thread; /* which the holder fills in once it has the mutex */
    uint32_t depth, is_recursive;
} PortableMutex;

extern __attribute__((visibility("hidden"))) bool is_portable;

Py_EXPORTED_SYMBOL bool portable_try(PortableMutex *self);
Py_EXPORTED_SYMBOL bool portable_await(PortableMutex *self, double seconds);
Py_EXPORTED_SYMBOL void portable_release(PortableMutex *self);
Py_EXPORTED_SYMBOL int portable_holder(PortableMutex *self);
Py_EXPORTED_SYMBOL bool portable_is_mine(PortableMutex *self);
Py_EXPORTED_SYMBOL void portable_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds);

static inline bool portable_seems_free(PortableMutex *self) { return !self->holder; }

static inline unsigned portable_depth(PortableMutex *self) { return self->depth; }

static inline void portable_wake(_Atomic uint32_t *word) { /* sleepers poll */ }

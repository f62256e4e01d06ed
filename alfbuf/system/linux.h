/* The C side of linux.py: glibc's robust mutex, and the futex. */
#pragma once

#include "clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

typedef pthread_mutex_t LinuxMutex;

static inline bool is_taken(LinuxMutex *self, int status) {
    return (status == EOWNERDEAD ? pthread_mutex_consistent(self) : status) == 0;
}

static inline bool linux_try(LinuxMutex *self) {
    return is_taken(self, pthread_mutex_trylock(self));
}

static inline bool linux_await(LinuxMutex *self, double seconds) {
    struct timespec until = as_timespec(seconds_on(CLOCK_REALTIME) + seconds);
    return is_taken(self, pthread_mutex_timedlock(self, &until));
}

static inline void linux_release(LinuxMutex *self) { pthread_mutex_unlock(self); }

/* The kernel clears the thread's id at its death. */
static inline int linux_holder(LinuxMutex *self) {
    return __atomic_load_n(&self->__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK;
}

static inline bool linux_seems_free(LinuxMutex *self) { return !linux_holder(self); }

static inline bool linux_is_mine(LinuxMutex *self) {
    return linux_holder(self) == syscall(SYS_gettid);
}

static inline unsigned linux_depth(LinuxMutex *self) { return self->__data.__count; }

static inline void linux_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static inline void linux_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    struct timespec duration = as_timespec(seconds);
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &duration, NULL, 0);
}

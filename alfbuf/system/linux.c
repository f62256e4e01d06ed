/* The back end for Linux with glibc: its robust mutex, and the futex. */
#include "native.h"

#if HAS_LINUX_BACKEND
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

_Static_assert(sizeof(pthread_mutex_t) <= sizeof(Mutex), "the mutex must fit its room");

static pthread_mutex_t *as_pthread(Mutex *mutex) {
    return (pthread_mutex_t *)mutex;
}

static int reset(Mutex *mutex, bool is_recursive) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes,
                              is_recursive ? PTHREAD_MUTEX_RECURSIVE : PTHREAD_MUTEX_NORMAL);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    return pthread_mutex_init(as_pthread(mutex), &attributes);
}

/* Whether a call that returned `status` has taken the mutex. A dead holder's mutex counts as taken,
 * and is made usable again. */
static bool is_taken(Mutex *mutex, int status) {
    if (status == EOWNERDEAD) status = pthread_mutex_consistent(as_pthread(mutex));
    return status == 0;
}

static bool try_take(Mutex *mutex) {
    return is_taken(mutex, pthread_mutex_trylock(as_pthread(mutex)));
}

static bool take_within(Mutex *mutex, double seconds) {
    struct timespec until = as_timespec(seconds_on(CLOCK_REALTIME) + seconds);
    return is_taken(mutex, pthread_mutex_timedlock(as_pthread(mutex), &until));
}

static void release(Mutex *mutex) {
    pthread_mutex_unlock(as_pthread(mutex));
}

/* glibc keeps the holder's thread id in the mutex, and the kernel clears it if that thread dies. */
static int holder(Mutex *mutex) {
    return __atomic_load_n(&as_pthread(mutex)->__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK;
}

static bool seems_free(Mutex *mutex) {
    return !holder(mutex);
}

static bool is_mine(Mutex *mutex) {
    int thread = holder(mutex);
    return thread && thread == syscall(SYS_gettid);
}

static unsigned depth(Mutex *mutex) {
    return as_pthread(mutex)->__data.__count;
}

static void sleep_on(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    struct timespec duration = as_timespec(seconds);
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &duration, NULL, 0);
}

static void wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

const Backend linux_backend = {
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
#endif

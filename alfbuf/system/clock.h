/* Clocks and pauses, with the same names on every system:
 *
 * now()           returns the seconds on a clock that never goes back.
 * yield_core()    lets another thread run on this core.
 * sleep_for(s)    sleeps for s seconds, and returns false if a signal ended that early.
 * pause_in_spin() tells the processor that this thread is in a loop that waits.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#ifdef _WIN32
/* These are declared here, because windows.h defines many names that the engine uses. */
__declspec(dllimport) int QueryPerformanceCounter(long long *count);
__declspec(dllimport) int QueryPerformanceFrequency(long long *frequency);
__declspec(dllimport) int SwitchToThread(void);
__declspec(dllimport) void Sleep(unsigned long milliseconds);

static inline double now(void) {
    long long count;
    long long frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (double)count / frequency;
}

static inline void yield_core(void) {
    SwitchToThread();
}

static inline bool sleep_for(double seconds) {
    Sleep(1 + 1000 * seconds);
    return true;
}
#else
#include <sched.h>
#include <time.h>

static inline double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static inline double now(void) {
    return seconds_on(CLOCK_MONOTONIC);
}

static inline struct timespec as_timespec(double seconds) {
    time_t whole = (time_t)seconds;
    /* The factor is just under 1e9, so that rounding cannot make a whole second. */
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - whole) * 999999999)};
}

static inline void yield_core(void) {
    sched_yield();
}

static inline bool sleep_for(double seconds) {
    struct timespec duration = as_timespec(seconds);
    return nanosleep(&duration, NULL) == 0;
}
#endif

static inline void pause_in_spin(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

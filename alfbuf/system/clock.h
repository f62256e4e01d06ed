/* Clocks and pauses. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#ifdef _WIN32
/* Declared here, since windows.h takes many names that the engine uses. */
__declspec(dllimport) int QueryPerformanceCounter(long long *count);
__declspec(dllimport) int QueryPerformanceFrequency(long long *frequency);
__declspec(dllimport) int SwitchToThread(void);
__declspec(dllimport) void Sleep(unsigned long milliseconds);

static inline double now(void) {
    long long count, frequency;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&frequency);
    return (double)count / frequency;
}

static inline void yield_core(void) {
    SwitchToThread();
}

static inline bool nap(double seconds) {
    return Sleep(1 + 1000 * seconds), true;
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
    return (struct timespec){(time_t)seconds, (long)((seconds - (time_t)seconds) * 999999999)};
}

static inline void yield_core(void) {
    sched_yield();
}

/* False if a signal ended it. */
static inline bool nap(double seconds) {
    struct timespec duration = as_timespec(seconds);
    return nanosleep(&duration, NULL) == 0;
}
#endif

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The C functions of a back end: a mutex that passes on when its holder dies, and a way to sleep
 * until a word in memory changes. linux.c and portable.c each implement them. */
#pragma once

#include "clock.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__linux__) && defined(__GLIBC__)
#define HAS_LINUX_BACKEND 1
#else
#define HAS_LINUX_BACKEND 0
#endif

/* Room for the mutex of either back end. */
typedef struct {
    _Alignas(8) char room[64];
} Mutex;

/* None of these functions needs the GIL. */
typedef struct {
    /* Makes a free mutex, and returns 0 or an errno. Nobody may be using the old one. */
    int (*reset)(Mutex *mutex, bool is_recursive);
    /* Takes the mutex without waiting. Returns whether it did. */
    bool (*try_take)(Mutex *mutex);
    /* Waits for the mutex for at most `seconds`. Returns whether it took it. */
    bool (*take_within)(Mutex *mutex, double seconds);
    /* Releases one hold. It does nothing if the caller is not the holder, as when the caller is a
     * child that was forked inside a `with` block. */
    void (*release)(Mutex *mutex);
    /* Returns the id of the living thread or process that holds the mutex, or 0. */
    int (*holder)(Mutex *mutex);
    /* Guesses whether the mutex is free, with no system call, for a waiter that spins. */
    bool (*seems_free)(Mutex *mutex);
    /* Returns whether this thread holds the mutex. */
    bool (*is_mine)(Mutex *mutex);
    /* Returns how many times its holder has taken it. */
    unsigned (*depth)(Mutex *mutex);
    /* Sleeps while the word is `seen`, for at most `seconds`. A signal ends the sleep. */
    void (*sleep)(_Atomic uint32_t *word, uint32_t seen, double seconds);
    /* Wakes all that sleep on the word. */
    void (*wake_all)(_Atomic uint32_t *word);
} Backend;

/* The back end that choice.py chose. Each extension module defines this variable for itself. */
extern __attribute__((visibility("hidden"))) const Backend *backend;

#define BACKEND_CAPSULE "alfbuf.system.choice.C_BACKEND"

/* Sets `backend` in another extension module. Returns -1, with an exception, if it fails. */
static inline int import_backend(void) {
    PyObject *choice = PyImport_ImportModule("alfbuf.system.choice");
    if (!choice) return -1;
    PyObject *capsule = PyObject_GetAttrString(choice, "C_BACKEND");
    Py_DECREF(choice);
    if (!capsule) return -1;
    backend = PyCapsule_GetPointer(capsule, BACKEND_CAPSULE);
    Py_DECREF(capsule);
    return backend ? 0 : -1;
}

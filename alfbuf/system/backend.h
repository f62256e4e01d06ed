/* What a back end offers: a mutex that passes on when its holder dies, and sleeping on a word. */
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

/* None of these needs the GIL. */
typedef struct {
    /* Makes a free mutex, and gives 0 or an errno. Nobody may be using the old one. */
    int (*reset)(Mutex *mutex, bool is_recursive);
    bool (*try_take)(Mutex *mutex);
    bool (*take_within)(Mutex *mutex, double seconds);
    /* It does nothing for another thread, as for a child that was forked inside a `with` block. */
    void (*release)(Mutex *mutex);
    /* The id of the living thread or process that holds it, or 0. */
    int (*holder)(Mutex *mutex);
    /* A hint for one who spins. It makes no system call. */
    bool (*seems_free)(Mutex *mutex);
    bool (*is_mine)(Mutex *mutex);
    /* How many times its holder has taken it. */
    unsigned (*depth)(Mutex *mutex);
    /* Sleeps while the word is `seen`. A signal ends the sleep. */
    void (*sleep)(_Atomic uint32_t *word, uint32_t seen, double seconds);
    void (*wake_all)(_Atomic uint32_t *word);
} Backend;

/* The one that choice.py chose. Each extension module defines this variable for itself. */
extern __attribute__((visibility("hidden"))) const Backend *backend;

#define BACKEND_CAPSULE "alfbuf.system.choice.C_BACKEND"

/* Sets `backend` in another extension module. Gives -1, with an exception, if it fails. */
static inline int import_backend(void) {
    PyObject *choice = PyImport_ImportModule("alfbuf.system.choice");
    PyObject *capsule = choice ? PyObject_GetAttrString(choice, "C_BACKEND") : NULL;
    backend = capsule ? PyCapsule_GetPointer(capsule, BACKEND_CAPSULE) : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(choice);
    return backend ? 0 : -1;
}

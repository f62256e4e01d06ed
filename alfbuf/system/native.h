/* What the files of the module _native share. _native.pyi describes the module. */
#pragma once

#include "lock.h"

/* linux.c */

extern const Backend linux_backend;

/* portable.c */

extern const Backend portable_backend;
void portable_start(void);
void portable_register_process(int descriptor);

/* lock.c and event.c */

typedef struct LockObject LockObject;
extern PyTypeObject lock_type;
extern PyTypeObject event_type;

Lock *shared_lock_of(LockObject *self);
int take_lock(LockObject *self, double timeout);
void wait_for_change(Lock *lock, uint32_t seen, double timeout);

/* module.c */

bool borrow_words(PyObject *memory, size_t size, Py_buffer *view);
int as_timeout(PyObject *seconds, void *timeout);

/* Casts a method of any signature to the type that PyMethodDef holds, without a warning. */
#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))

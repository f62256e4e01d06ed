/* The part of NumPy's binary interface that the engine uses. It is the same in all NumPy releases.
 */
#pragma once

#include "host.h"

/* The first fields of a dtype. */
typedef struct {
    PyObject_HEAD
    PyTypeObject *scalar_type;
    char kind;
    char type;
    char byte_order;
} NumpyDtype;

/* The first fields of an array. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    i64 *shape;
    i64 *strides; /* in bytes */
    PyObject *base;
    NumpyDtype *dtype;
    int flags;
} NumpyArray;

enum { CONTIGUOUS_AND_ALIGNED = 0x101, WRITEABLE = 0x400 };

/* Indices into NumPy's table `_ARRAY_API`. The first function below steals its reference to
 * `dtype`, and the second steals that to `base`. */
enum { ARRAY_TYPE = 2, NEW_FROM_DESCR = 94, SET_BASE_OBJECT = 282 };
typedef PyObject *NewFromDescr(PyTypeObject *type, PyObject *dtype, int ndim, const i64 *shape,
                               const i64 *strides, void *data, int flags, PyObject *prototype);
typedef int SetBaseObject(PyObject *array, PyObject *base);

static inline bool is_contiguous_and_aligned(const NumpyArray *array) {
    return (array->flags & CONTIGUOUS_AND_ALIGNED) == CONTIGUOUS_AND_ALIGNED;
}

/* Returns the size of a dtype's items, or 0 unless they are numbers of a type that torch has too.
 */
static inline int itemsize_of(const NumpyDtype *dtype) {
    static const char sizes[128] = {
        ['?'] = 1,
        ['b'] = 1,
        ['B'] = 1,
        ['h'] = 2,
        ['H'] = 2,
        ['e'] = 2,
        ['i'] = 4,
        ['I'] = 4,
        ['f'] = 4,
        ['q'] = 8,
        ['Q'] = 8,
        ['d'] = 8,
        ['F'] = 8,
        ['D'] = 16,
        ['l'] = sizeof(long),
        ['L'] = sizeof(long),
    };
    return sizes[dtype->type & 127];
}

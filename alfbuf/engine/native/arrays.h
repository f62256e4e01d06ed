/* The part of NumPy's binary interface that the core uses. It is the same in all its releases. */
#pragma once

#include "host.h"

/* The first fields of a dtype. */
typedef struct {
    PyObject_HEAD
    PyTypeObject *scalar_type;
    char kind, type, byte_order;
} Dtype;

/* The first fields of an array. Its strides count bytes. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    i64 *shape, *strides;
    PyObject *base;
    Dtype *dtype;
    int flags;
} Array;

enum { CONTIGUOUS_AND_ALIGNED = 0x101, WRITEABLE = 0x400 };

/* Places in the table `_ARRAY_API`. Both functions take over a reference: the dtype, the base. */
enum { ARRAY_TYPE = 2, NEW_FROM_DESCR = 94, SET_BASE_OBJECT = 282 };
typedef PyObject *NewFromDescr(PyTypeObject *type, PyObject *dtype, int ndim, const i64 *shape,
                               const i64 *strides, void *data, int flags, PyObject *prototype);
typedef int SetBaseObject(PyObject *array, PyObject *base);

/* 0 unless the items are numbers that torch has too. */
static inline int itemsize_of(const Dtype *dtype) {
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

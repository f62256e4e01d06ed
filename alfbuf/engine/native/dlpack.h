/* The part of DLPack's C exchange API, version 1, with which the core reads and makes tensors. */
#pragma once

#include <stdint.h>

enum { DLPACK_CPU = 1 };

/* NumPy's letter for each of DLPack's type codes, with 'x' for bfloat16. */
static const char DLPACK_KINDS[] = "iuf?xcb";

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} TensorView;

/* A view whose taker calls `release` once it needs the memory no more, in any thread. */
typedef struct OwnedView {
    uint32_t major, minor;
    void *owner;
    void (*release)(struct OwnedView *self);
    uint64_t flags;
    TensorView view;
} OwnedView;

/* Each function gives 0, or -1 with an exception set. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned;
    int (*import_owned)(OwnedView *view, void **tensor);
    int (*view)(void *tensor, TensorView *out); /* may be NULL */
} Exchange;

extern const Exchange *exchange; /* NULL in a torch that does not have it */

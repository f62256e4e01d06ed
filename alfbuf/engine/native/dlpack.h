/* The part of DLPack's C exchange API, version 1, through which the core looks into a tensor. */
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

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*view)(void *tensor, TensorView *out); /* 0, or -1 with an exception set; may be NULL */
} Exchange;

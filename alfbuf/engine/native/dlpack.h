/* The part of DLPack's C exchange API, version 1, with which the engine reads and makes tensors. */
#pragma once

#include <stdint.h>

enum { DLPACK_CPU = 1 };

/* NumPy's letter for each of DLPack's type codes, with 'x' for bfloat16. */
static const char DLPACK_KINDS[] = "iuf?xcb";

/* Describes a tensor's memory, and does not own it. */
typedef struct {
    char *data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in items; NULL if the tensor is contiguous */
    uint64_t byte_offset;
} DLTensor;

/* Lends memory to torch, which calls `release`, in any thread, once it needs the memory no more. */
typedef struct DLManagedTensorVersioned {
    uint32_t major;
    uint32_t minor;
    void *owner;
    void (*release)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor view;
} DLManagedTensorVersioned;

/* The functions that torch offers. Each returns 0, or -1 with an exception set. */
typedef struct {
    uint32_t major;
    uint32_t minor;
    void *older;
    void *allocate;
    void *export_owned;
    int (*import_owned)(DLManagedTensorVersioned *managed, void **tensor);
    int (*view)(void *tensor, DLTensor *out); /* may be NULL */
} DLPackExchangeAPI;

extern const DLPackExchangeAPI *dlpack_api; /* NULL if this release of torch does not have it */

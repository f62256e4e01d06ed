/* The temporary memory and references of one call. Since they are all released when the call ends,
 * no other code has to free anything on its way out of an error. */
#include "host.h"

/* A block of memory, or else a reference, that is released when the call ends. */
struct Resource {
    Resource *next;
    MemoryBlock *block;
    PyObject *object;
};

void scratch_open(Scratch *scratch) {
    scratch->resources = NULL;
    scratch->used = 0;
}

/* Releases the resources, newest first, because a Resource may lie in the block of an older one. */
void scratch_close(Scratch *scratch) {
    Resource *resource = scratch->resources;
    while (resource) {
        Resource *next = resource->next;
        Py_XDECREF(resource->object);
        if (resource->block) release_block(resource->block);
        resource = next;
    }
}

/* Allocates `size` bytes in a block of their own, whose Resource lies at the block's start. */
static void *allocate_in_block(Scratch *scratch, size_t size) {
    MemoryBlock *block = take_block(sizeof(Resource) + size);
    if (!block) return NULL;
    Resource *resource = block_data(block);
    *resource = (Resource){.next = scratch->resources, .block = block};
    scratch->resources = resource;
    return resource + 1;
}

/* Returns uninitialised memory for `count` items of `size` bytes, aligned to 8 bytes. Returns NULL,
 * with an exception set, if there is no memory. */
void *scratch_alloc(Scratch *scratch, i64 count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > MOST_BYTES) return PyErr_NoMemory();
    bytes = round_up(bytes, 8);
    if (bytes > sizeof scratch->memory - scratch->used) return allocate_in_block(scratch, bytes);
    char *start = scratch->memory + scratch->used;
    scratch->used += bytes;
    return start;
}

/* Steals a reference, and keeps the object alive until the call ends. Returns the object, or NULL
 * if that was NULL or there is no memory. */
PyObject *scratch_hold(Scratch *scratch, PyObject *object) {
    Resource *resource = object ? scratch_alloc(scratch, 1, sizeof(Resource)) : NULL;
    if (!resource) {
        Py_XDECREF(object);
        return NULL;
    }
    *resource = (Resource){.next = scratch->resources, .object = object};
    scratch->resources = resource;
    return object;
}

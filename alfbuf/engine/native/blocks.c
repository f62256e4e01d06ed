/* Memory for outputs, and for large temporary arrays. The C library gives a large block back to the
 * system when it is freed, and the next block then faults on every page. So a pool keeps some.
 *
 * Any thread may put a block into the pool, since torch frees tensors without the GIL. Only the
 * holder of the GIL takes one out. The pool has no lock, so a fork can come at any time.
 */
#include "host.h"

#include "../../system/pages.h"

enum {
    ALIGNMENT = 64,
    LARGE_BLOCK = 1 << 15, /* the size of the smallest block that is pooled */
    POOL_SLOTS = 64,
    POOL_BYTES = 1 << 27,
    LONGEST_IDLE = 4 * POOL_SLOTS, /* a block that this many requests have passed over is freed */
};

/* The header of a block. The data follow it, at the next multiple of ALIGNMENT. */
struct MemoryBlock {
    _Atomic int users;
    int idle_requests; /* how many requests have passed it over in the pool */
    size_t size;
};

static MemoryBlock *_Atomic pool[POOL_SLOTS];
static _Atomic size_t pooled_bytes;

static MemoryBlock *remove_from_pool(int slot) {
    MemoryBlock *block = atomic_exchange(&pool[slot], NULL);
    pooled_bytes -= block->size;
    return block;
}

/* Returns a pooled block of `size` bytes, or of up to an eighth more, or else NULL. On its way, it
 * frees the blocks that have been idle for too long. */
static MemoryBlock *take_from_pool(size_t size) {
    for (int slot = 0; slot < POOL_SLOTS; slot++) {
        MemoryBlock *block = pool[slot];
        if (!block) continue;
        if (size <= block->size && block->size <= size + size / 8) return remove_from_pool(slot);
        block->idle_requests++;
        if (block->idle_requests > LONGEST_IDLE) free(remove_from_pool(slot));
    }
    return NULL;
}

/* Puts a block into the pool, and returns false if that is full. */
static bool put_into_pool(MemoryBlock *block) {
    const size_t size = block->size;
    if (atomic_fetch_add(&pooled_bytes, size) + size <= POOL_BYTES) {
        for (int slot = 0; slot < POOL_SLOTS; slot++) {
            MemoryBlock *empty = NULL;
            if (!pool[slot] && atomic_compare_exchange_strong(&pool[slot], &empty, block))
                return true;
        }
    }
    pooled_bytes -= size;
    return false;
}

/* Returns a block that has one user, or NULL, with an exception set, if there is no memory. The
 * caller holds the GIL. */
MemoryBlock *take_block(size_t size) {
    MemoryBlock *block = size >= LARGE_BLOCK ? take_from_pool(size) : NULL;
    if (!block) {
        block = size <= MOST_BYTES ? malloc(sizeof(MemoryBlock) + ALIGNMENT + size) : NULL;
        if (!block) {
            PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes", size);
            return NULL;
        }
        block->size = size;
        prefer_huge_pages(block_data(block), size);
    }
    block->idle_requests = 0;
    atomic_init(&block->users, 1);
    return block;
}

void *block_data(MemoryBlock *block) {
    char *end = (char *)(block + 1);
    return end + bytes_to_alignment(end, ALIGNMENT);
}

/* Adds a user to a block. */
void share_block(MemoryBlock *block) {
    block->users++;
}

/* Removes a user, in any thread. After its last user, a block is pooled or freed. */
void release_block(MemoryBlock *block) {
    bool was_last_user = atomic_fetch_sub(&block->users, 1) == 1;
    if (!was_last_user) return;
    if (block->size < LARGE_BLOCK || !put_into_pool(block)) free(block);
}

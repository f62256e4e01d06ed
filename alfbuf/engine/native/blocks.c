/* Memory for outputs and long inputs. The C library gives a large block back to the system when it
 * is freed, and the next one then faults on every page, so a pool keeps some.
 *
 * Any thread may put a block into the pool, since torch frees tensors without the GIL. Only the
 * holder of the GIL takes one out. There is no lock, so a fork can come at any time. */
#include "host.h"

#include "../../system/pages.h"

enum {
    ALIGNMENT = 64,
    LARGE_BLOCK = 1 << 15,
    POOL_SLOTS = 64,
    POOL_BYTES = 1 << 27,
    LONGEST_REST = 4 * POOL_SLOTS, /* a block that this many requests have passed over is freed */
};

/* Its data follow it, at the next multiple of ALIGNMENT. */
struct Block {
    _Atomic int users;
    int rest;
    size_t size;
};

static Block *_Atomic pool[POOL_SLOTS];
static _Atomic size_t pooled_bytes;

static Block *remove_from_pool(int slot) {
    Block *block = atomic_exchange(&pool[slot], NULL);
    pooled_bytes -= block->size;
    return block;
}

/* A block of `size`, or of up to an eighth more. Or NULL. */
static Block *take_from_pool(size_t size) {
    for (int slot = 0; slot < POOL_SLOTS; slot++) {
        Block *block = pool[slot];
        if (block && size <= block->size && block->size <= size + size / 8)
            return remove_from_pool(slot);
        if (block && ++block->rest > LONGEST_REST) free(remove_from_pool(slot));
    }
    return NULL;
}

static bool put_into_pool(Block *block) {
    const size_t size = block->size;
    if (atomic_fetch_add(&pooled_bytes, size) + size <= POOL_BYTES) {
        for (int slot = 0; slot < POOL_SLOTS; slot++) {
            Block *empty = NULL;
            if (!pool[slot] && atomic_compare_exchange_strong(&pool[slot], &empty, block))
                return true;
        }
    }
    pooled_bytes -= size;
    return false;
}

/* Under the GIL: a block with one user. NULL, with an exception set, if there is no memory. */
Block *take_block(size_t size) {
    Block *block = size >= LARGE_BLOCK ? take_from_pool(size) : NULL;
    if (!block) {
        block = size <= MOST_BYTES ? malloc(sizeof(Block) + ALIGNMENT + size) : NULL;
        if (!block) {
            PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes", size);
            return NULL;
        }
        block->size = size;
        prefer_huge_pages(block_data(block), size);
    }
    block->rest = 0;
    atomic_init(&block->users, 1);
    return block;
}

void *block_data(Block *block) {
    char *end = (char *)(block + 1);
    return end + -(uintptr_t)end % ALIGNMENT;
}

void share_block(Block *block) {
    block->users++;
}

/* For each user to call once, in any thread. */
void release_block(Block *block) {
    if (--block->users) return;
    if (block->size < LARGE_BLOCK || !put_into_pool(block)) free(block);
}

/* Advice on the pages of a large allocation. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __linux__
#include <sys/mman.h>

/* Filling new memory then takes one fault where it would take 512. A kernel may refuse. */
static inline void prefer_huge_pages(void *start, size_t size) {
    const size_t huge_page = 1 << 21;
    if (size < 2 * huge_page) return;
    size_t skipped = -(uintptr_t)start % huge_page;
    madvise((char *)start + skipped, (size - skipped) & -huge_page, MADV_HUGEPAGE);
}
#else
static inline void prefer_huge_pages(void *start, size_t size) {
}
#endif

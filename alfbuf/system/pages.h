/* Advice on the pages of a large allocation. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __linux__
#include <sys/mman.h>

/* Asks for huge pages in the aligned part of a large allocation. Filling new memory then takes one
 * page fault where it would take 512. The kernel may refuse, which does no harm. */
static inline void prefer_huge_pages(void *start, size_t size) {
    const size_t huge_page = 1 << 21;
    if (size < 2 * huge_page) return;
    size_t skipped = -(uintptr_t)start % huge_page;
    size_t in_whole_pages = (size - skipped) / huge_page * huge_page;
    madvise((char *)start + skipped, in_whole_pages, MADV_HUGEPAGE);
}
#else
static inline void prefer_huge_pages(void *start, size_t size) {
}
#endif

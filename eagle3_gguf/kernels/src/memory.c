// Gets memory from the system, and gives it back.
#define _DEFAULT_SOURCE
#include <stdlib.h>

#include "backend.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

void *e3_allocate(size_t bytes) { return _aligned_malloc(bytes, 64); }
void e3_free(void *data) { _aligned_free(data); }

void *e3_map_zeros(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void e3_unmap(void *start, size_t bytes) { (void)bytes, VirtualFree(start, 0, MEM_RELEASE); }

// Unlocking pages that are not locked takes them out of the process's working set.
void e3_release_pages(const void *start, size_t bytes) { VirtualUnlock((void *)start, bytes); }

#else
#include <sys/mman.h>
#include <unistd.h>

void *e3_allocate(size_t bytes) { return aligned_alloc(64, E3_ALIGN(bytes)); }
void e3_free(void *data) { free(data); }

void *e3_map_zeros(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    return start;
}

void e3_unmap(void *start, size_t bytes) { munmap(start, bytes); }

void e3_release_pages(const void *start, size_t bytes) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), first = E3_CEIL((uintptr_t)start, page) * page;
    const uintptr_t end = ((uintptr_t)start + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

#endif

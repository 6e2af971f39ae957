/*
 * Counts the heap of everything but the emulator, which shares the process, by standing in front
 * of glibc's allocator and looking at who calls.
 */

#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdbool.h>
#include <stdint.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static struct dl_find_object emulator;
/* Bytes in use, with the allocator's header for each block; and calls that allocated. */
static _Atomic int64_t heap_bytes, heap_allocations;

#define CALLER __builtin_return_address(0)

static void *account(void *block, int sign, void *caller)
{
    if (block && (caller < emulator.dlfo_map_start || caller >= emulator.dlfo_map_end)) {
        heap_bytes += sign * (int64_t)(malloc_usable_size(block) + sizeof(size_t));
        heap_allocations += sign > 0;
    }
    return block;
}

void *malloc(size_t size)
{
    return account(__libc_malloc(size), 1, CALLER);
}

void *calloc(size_t count, size_t size)
{
    return account(__libc_calloc(count, size), 1, CALLER);
}

void *realloc(void *block, size_t size)
{
    return account(__libc_realloc(account(block, -1, CALLER), size), 1, CALLER);
}

void *memalign(size_t alignment, size_t size)
{
    return account(__libc_memalign(alignment, size), 1, CALLER);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return account(__libc_memalign(alignment, size), 1, CALLER);
}

int posix_memalign(void **block, size_t alignment, size_t size)
{
    *block = account(__libc_memalign(alignment, size), 1, CALLER);
    return *block ? 0 : ENOMEM;
}

void free(void *block)
{
    __libc_free(account(block, -1, CALLER));
}

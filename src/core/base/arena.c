#include "core/base/arena.h"

#include <assert.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define CHECKS_ADDRESSES
#endif
#endif

enum { ALIGNMENT = 8, FIRST_PAGE = 4096, LAST_PAGE = 65536 };
/* From this size up an allocation has a block of its own, so that it can grow in place. The address sanitizer sees
 * only whole blocks, so there every allocation has one. */
#if defined(__SANITIZE_ADDRESS__) || defined(CHECKS_ADDRESSES)
#define OWN_BLOCK 1
#else
#define OWN_BLOCK 2048
#endif

typedef struct Block {
    struct Block *next, **link;
} Block;

typedef struct Deferred {
    struct Deferred *next;
    void (*release)(void *);
    void *object;
} Deferred;

struct Arena {
    Block *blocks;
    Deferred *deferred;
    char *free_start;
    size_t free_size, page_size;
    bool is_on_heap;
};

typedef struct {
    jmp_buf landing;
    uintptr_t frame; /* in the stack, between the guard's caller and its work */
    struct _Unwind_Exception exception;
} Guard;

static _Thread_local Guard *innermost_guard;

/* Asked about each frame before its cleanups run. The stack grows downwards. */
static _Unwind_Reason_Code land_at_guard(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                                         struct _Unwind_Exception *exception, struct _Unwind_Context *frame,
                                         void *context) {
    (void)version, (void)kind, (void)exception;
    Guard *guard = context;
    if (actions & _UA_END_OF_STACK || _Unwind_GetCFA(frame) > guard->frame)
        longjmp(guard->landing, 1);
    return _URC_NO_REASON;
}

/* A bare longjmp would skip the AUTO cleanups on its way, and so leak in a library's host. This unwinds as a thread's
 * cancellation does. */
static _Noreturn void out_of_memory(void) {
    Guard *guard = innermost_guard;
    assert(guard && "every entry and thread that uses an arena runs under arena_guard");
    guard->exception = (struct _Unwind_Exception){0};
    _Unwind_ForcedUnwind(&guard->exception, land_at_guard, guard);
    longjmp(guard->landing, 1);
}

/* A frame of its own, so that no work is inlined beyond the mark. */
__attribute__((noinline)) static Error *mark_and_work(Guard *guard, Error *(*volatile work)(void *), void *context) {
    Guard *outer = innermost_guard;
    guard->frame = (uintptr_t)__builtin_frame_address(0);
    innermost_guard = guard;
    Error *error = work(context);
    innermost_guard = outer;
    return error;
}

Error *arena_guard(Error *(*work)(void *), void *context) {
    Guard guard, *outer = innermost_guard;
    if (setjmp(guard.landing)) {
        innermost_guard = outer;
        return error_no_memory();
    }
    return mark_and_work(&guard, work, context);
}

Arena *arena_in(void *buffer, size_t size) {
    Arena *arena = buffer;
    *arena = (Arena){.free_start = (char *)(arena + 1), .free_size = size - sizeof *arena, .page_size = FIRST_PAGE};
    return arena;
}

Arena *arena_new(void) {
    enum { FIRST_BYTES = 1000 };
    void *buffer = malloc(FIRST_BYTES);
    if (!buffer)
        out_of_memory();
    Arena *arena = arena_in(buffer, FIRST_BYTES);
    arena->is_on_heap = true;
    return arena;
}

void arena_free(Arena *arena) {
    if (!arena)
        return;
    for (Deferred *item = arena->deferred; item; item = item->next)
        item->release(item->object);
    for (Block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    if (arena->is_on_heap)
        free(arena);
}

void arena_cleanup(Arena **arena) {
    arena_free(*arena);
}

static void *link_block(Block *block, Block **link, Block *next) {
    *block = (Block){next, link};
    *link = block;
    if (next)
        next->link = &block->next;
    return block + 1;
}

static void *allocate_block(Arena *arena, size_t size) {
    Block *block = malloc(sizeof *block + size);
    return block ? link_block(block, &arena->blocks, arena->blocks) : NULL;
}

static void *try_allocate(Arena *arena, size_t size) {
    if (size >= OWN_BLOCK)
        return allocate_block(arena, size);
    size = (size + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
    if (size > arena->free_size) {
        char *page = allocate_block(arena, arena->page_size);
        if (!page)
            return NULL;
        arena->free_start = page;
        arena->free_size = arena->page_size;
        arena->page_size = min_u64(arena->page_size * 2, LAST_PAGE);
    }
    arena->free_start += size;
    arena->free_size -= size;
    return arena->free_start - size;
}

static size_t total_size(size_t count, size_t size) {
    uint64_t total;
    if (!checked_multiply(count, size, &total) || total > SIZE_MAX / 4)
        out_of_memory();
    return total;
}

static void *allocate(Arena *arena, size_t size) {
    void *memory = try_allocate(arena, total_size(1, size));
    if (!memory)
        out_of_memory();
    return memory;
}

void arena_defer(Arena *arena, void (*release)(void *), void *object) {
    Deferred *item = try_allocate(arena, sizeof *item);
    if (!item) {
        release(object);
        out_of_memory();
    }
    *item = (Deferred){arena->deferred, release, object};
    arena->deferred = item;
}

void *arena_array(Arena *arena, size_t count, size_t size) {
    size_t total = total_size(count, size);
    return memset(allocate(arena, total), 0, total);
}

void *arena_reserve(Arena *arena, void *items, size_t *capacity, size_t wanted, size_t size) {
    if (items && wanted <= *capacity)
        return items;
    size_t old_size = items ? *capacity * size : 0;
    size_t new_capacity = max_u64(wanted, *capacity + *capacity / 2 + 2);
    size_t new_size = total_size(new_capacity, size);
    void *grown;
    if (old_size >= OWN_BLOCK) {
        Block old = ((Block *)items)[-1];
        Block *block = realloc((Block *)items - 1, sizeof *block + new_size);
        if (!block)
            out_of_memory();
        grown = link_block(block, old.link, old.next);
    } else {
        grown = allocate(arena, new_size);
        if (old_size)
            memcpy(grown, items, old_size);
    }
    *capacity = new_capacity;
    return grown;
}

void *arena_copy(Arena *arena, const void *data, size_t size) {
    void *copy = allocate(arena, size);
    return size ? memcpy(copy, data, size) : copy;
}

char *arena_substring(Arena *arena, const char *start, size_t length) {
    char *copy = allocate(arena, length + 1);
    if (length)
        memcpy(copy, start, length);
    copy[length] = '\0';
    return copy;
}

char *arena_string(Arena *arena, const char *string) {
    return arena_substring(arena, string, strlen(string));
}

char *arena_format(Arena *arena, const char *format, ...) {
    char small[256];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(small, sizeof small, format, arguments);
    va_end(arguments);
    if (length < 0)
        out_of_memory();
    if ((size_t)length < sizeof small)
        return arena_substring(arena, small, (size_t)length);
    char *string = allocate(arena, (size_t)length + 1);
    va_start(arguments, format);
    vsnprintf(string, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return string;
}

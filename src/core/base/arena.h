/* Metadata lives in arenas, which are freed whole. An arena is for one thread at a time.
 *
 * Arena allocation never returns NULL: it unwinds to the innermost arena_guard, and there must be one.
 * So code that serves a read uses malloc, and returns error_no_memory(). */
#pragma once

#include "core/base/error.h"
#include "core/base/limits.h"

typedef struct Arena Arena;

Arena *arena_new(void);
/* An arena that starts in the caller's aligned buffer, and needs the heap only once that is full. */
Arena *arena_in(void *buffer, size_t size);
/* Runs what was deferred, newest first, and frees everything. Accepts NULL. */
void arena_free(Arena *arena);
void arena_cleanup(Arena **arena);
void arena_defer(Arena *arena, void (*release)(void *), void *object);

/* Zeroed. The product is checked. */
__attribute__((returns_nonnull)) void *arena_array(Arena *arena, size_t count, size_t size);
#define NEW(arena, Type) ((Type *)arena_array(arena, 1, sizeof(Type)))
#define NEW_ARRAY(arena, Type, count) ((Type *)arena_array(arena, count, sizeof(Type)))
void *arena_copy(Arena *arena, const void *data, size_t size);
char *arena_string(Arena *arena, const char *string);
char *arena_substring(Arena *arena, const char *start, size_t length);
PRINTF(2) char *arena_format(Arena *arena, const char *format, ...);

/* Runs work, and turns exhausted memory into an error. Only its AUTO cleanups then run, so whatever else it holds
 * around an arena allocation, such as a lock, stays held. */
MUST_USE Error *arena_guard(Error *(*work)(void *), void *context);

/* A growing array in an arena; {0} is empty. Pushing moves the items. */
#define VEC(Type)               \
    struct {                    \
        Type *items;            \
        size_t count, capacity; \
    }
#define VEC_PUSH(arena, vec, ...)                                                                                     \
    do {                                                                                                              \
        (vec)->items = arena_reserve(arena, (vec)->items, &(vec)->capacity, (vec)->count + 1, sizeof(*(vec)->items)); \
        (vec)->items[(vec)->count] = (__VA_ARGS__);                                                                   \
        (vec)->count++;                                                                                               \
    } while (0)
/* item is a pointer to each element in turn. */
#define FOR_EACH(item, vec) \
    for (__typeof__((vec).items[0]) *item = (vec).items; (vec).count && item != (vec).items + (vec).count; item++)
/* items is NULL or came from this call. The new room is not zeroed. */
__attribute__((returns_nonnull)) void *arena_reserve(Arena *arena, void *items, size_t *capacity, size_t wanted,
                                                     size_t size);

typedef VEC(const char *) Strings;

#include "../support/unit.h"
#include "core/base/arena.h"

static void count_release(void *count) {
    ++*(int *)count;
}

static Error *exhaust(void *releases) {
    AUTO(arena) Arena *arena = arena_new();
    arena_defer(arena, count_release, releases);
    return NEW_ARRAY(arena, int, SIZE_MAX / 2)[0] ? error_new("no such array can exist") : NULL;
}

static Error *exhaust_twice(void *context) {
    int *releases = context;
    AUTO(arena) Arena *arena = arena_new();
    arena_defer(arena, count_release, releases);
    AUTO(error) Error *inner = arena_guard(exhaust, releases);
    ck_assert(inner && *releases == 1);
    return exhaust(releases);
}

START_TEST(exhausted_memory_runs_the_cleanups_up_to_the_nearest_guard) {
    int releases = 0, outside = 0;
    AUTO(arena) Arena *arena = arena_new();
    arena_defer(arena, count_release, &outside);
    AUTO(error) Error *error = arena_guard(exhaust_twice, &releases);
    ck_assert(error && error_cause(error) == CAUSE_NO_RESOURCES);
    ck_assert(releases == 3 && outside == 0);
}
END_TEST

UNIT_MAIN(exhausted_memory_runs_the_cleanups_up_to_the_nearest_guard)

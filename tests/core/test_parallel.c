#include "../support/unit.h"
#include "core/base/arena.h"
#include "core/base/parallel.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { COUNT = 200, WIDTH = 4 };

static Error *count_call(void *calls, size_t index) {
    ((atomic_int *)calls)[index]++;
    return NULL;
}

static Error *run_inner_loop(void *calls, size_t index) {
    return parallel_for(index + 1, WIDTH, count_call, calls);
}

START_TEST(nested_loops_call_each_index_once) {
    atomic_int calls[COUNT] = {0};
    ck_assert_ptr_null(parallel_for(COUNT, WIDTH, run_inner_loop, calls));
    ck_assert_ptr_null(parallel_for(0, WIDTH, count_call, NULL));
    for (int i = 0; i < COUNT; i++)
        ck_assert_int_eq(calls[i], COUNT - i);
}
END_TEST

static Error *meet(void *barrier, size_t index) {
    (void)index;
    return pthread_barrier_wait(barrier) > 0 ? error_new("no barrier") : NULL;
}

START_TEST(calls_overlap) {
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, WIDTH);
    ck_assert_ptr_null(parallel_for(WIDTH, WIDTH, meet, &barrier));
    pthread_barrier_destroy(&barrier);
}
END_TEST

static Error *fail_late_then_early(void *context, size_t index) {
    (void)context;
    usleep(index == 5 ? 20000 : 0);
    return index >= 5 ? error_new("%zu", index) : NULL;
}

START_TEST(the_lowest_index_gives_the_error) {
    AUTO(error) Error *error = parallel_for(COUNT, WIDTH, fail_late_then_early, NULL);
    ck_assert_str_eq(error_message(error), "5");
}
END_TEST

static Error *exhaust_memory(void *barrier, size_t index) {
    _Alignas(max_align_t) char buffer[256];
    TRY(meet(barrier, index));
    arena_array(arena_in(buffer, sizeof buffer), SIZE_MAX, 2);
    return NULL;
}

START_TEST(every_thread_survives_exhausted_memory) {
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, WIDTH);
    AUTO(error) Error *error = parallel_for(WIDTH, WIDTH, exhaust_memory, &barrier);
    ck_assert_int_eq(error_cause(error), CAUSE_NO_RESOURCES);
    pthread_barrier_destroy(&barrier);
}
END_TEST

UNIT_MAIN(nested_loops_call_each_index_once, calls_overlap, the_lowest_index_gives_the_error,
          every_thread_survives_exhausted_memory)

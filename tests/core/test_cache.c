#include "../support/unit.h"
#include "core/io/cache.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum { SIZE = 10000, THREADS = 8 };

typedef struct {
    Cache *cache;
    atomic_int fills, failures;
    bool fails, is_slow;
} Trial;

static Error *fill(void *context, uint8_t *data, size_t size) {
    Trial *trial = context;
    memset(data, ++trial->fills, size);
    while (trial->is_slow && cache_counts(trial->cache).hits < THREADS - 1)
        usleep(1000);
    return trial->fails ? error_new("no luck") : NULL;
}

static CacheKey key(uint64_t number) {
    return (CacheKey){1, number, 0};
}

static void touch(Trial *trial, uint64_t number, size_t used) {
    CacheEntry *entry;
    ck_assert_ptr_null(cache_acquire(trial->cache, key(number), SIZE, fill, trial, &entry));
    cache_release(trial->cache, entry, used);
}

START_TEST(the_least_recently_used_goes_first) {
    Trial trial = {.cache = cache_new(3 * SIZE + SIZE / 2)};
    for (const char *number = "01203"; *number; number++)
        touch(&trial, (uint64_t)*number, 1);
    ck_assert_int_eq(trial.fills, 4);
    ck_assert(cache_state(trial.cache, key('1')) == CACHE_ABSENT && cache_state(trial.cache, key('0')) == CACHE_READY);
    ck_assert_uint_eq(cache_counts(trial.cache).evictions, 1);
    ck_assert_uint_le(cache_counts(trial.cache).bytes, 3 * SIZE + SIZE / 2);
    cache_free(trial.cache);
}
END_TEST

START_TEST(what_was_read_through_goes_before_what_is_awaited) {
    Trial trial = {.cache = cache_new(2 * SIZE + SIZE / 2)};
    touch(&trial, 0, 0);
    touch(&trial, 1, SIZE);
    touch(&trial, 2, 0);
    ck_assert(cache_state(trial.cache, key(0)) == CACHE_READY && cache_state(trial.cache, key(1)) == CACHE_ABSENT);
    cache_free(trial.cache);
}
END_TEST

START_TEST(a_limit_on_spent_entries_spares_the_awaited) {
    Trial trial = {.cache = cache_new(100 * SIZE)};
    cache_limit_spent(trial.cache, 2 * SIZE);
    for (uint64_t number = 0; number < 20; number++)
        touch(&trial, number, number < 10 ? 0 : SIZE);
    for (uint64_t number = 0; number < 20; number++)
        ck_assert(cache_state(trial.cache, key(number)) == (number < 10 || number >= 17 ? CACHE_READY : CACHE_ABSENT));
    cache_free(trial.cache);
}
END_TEST

START_TEST(a_pinned_entry_outlives_any_budget) {
    Trial trial = {.cache = cache_new(0)};
    CacheEntry *pinned;
    ck_assert_ptr_null(cache_acquire(trial.cache, key(0), SIZE, fill, &trial, &pinned));
    touch(&trial, 1, 0);
    ck_assert_int_eq(cache_data(pinned)[SIZE - 1], 1);
    cache_release(trial.cache, pinned, 0);
    ck_assert_uint_eq(cache_counts(trial.cache).bytes, 0);
    cache_free(trial.cache);
}
END_TEST

static void *want_one_key(void *context) {
    Trial *trial = context;
    CacheEntry *entry;
    AUTO(error) Error *error = cache_acquire(trial->cache, key(0), SIZE, fill, trial, &entry);
    if (error)
        trial->failures += strcmp(error_message(error), "no luck") == 0;
    else
        cache_release(trial->cache, entry, 0);
    return NULL;
}

static void race(Trial *trial) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, want_one_key, trial), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

START_TEST(many_readers_share_one_fill) {
    Trial trial = {.cache = cache_new(0), .is_slow = true};
    race(&trial);
    ck_assert_int_eq(trial.fills, 1);
    ck_assert_int_eq(trial.failures, 0);
    cache_free(trial.cache);
}
END_TEST

START_TEST(a_failure_reaches_every_waiter_and_is_not_kept) {
    Trial trial = {.cache = cache_new(1 << 20), .is_slow = true, .fails = true};
    race(&trial);
    ck_assert_int_eq(trial.failures, THREADS);
    trial.fails = false;
    touch(&trial, 0, 0);
    ck_assert_int_eq(trial.fills, 2);
    cache_free(trial.cache);
}
END_TEST

UNIT_MAIN(a_limit_on_spent_entries_spares_the_awaited, the_least_recently_used_goes_first,
          what_was_read_through_goes_before_what_is_awaited, a_pinned_entry_outlives_any_budget,
          many_readers_share_one_fill, a_failure_reaches_every_waiter_and_is_not_kept)

/* Taking each tally once for all the merges that need it. */
#include "core/base/cancellation.h"
#include "core/base/map.h"
#include "core/tensor/merge_private.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 4096 };

struct Tally {
    Tally *next;
    size_t holders;       /* under the table's lock */
    pthread_mutex_t lock; /* held while it is taken */
    bool is_taken;
    Figures figures;
    size_t bucket, key_size;
    uint8_t *key;
};

struct Tallies {
    pthread_mutex_t lock;
    size_t idle_helpers;
    atomic_bool is_stopped;
    atomic_uint_fast64_t source_bytes;
    Tally *buckets[BUCKETS];
};

Tallies *tallies_new(size_t threads) {
    Tallies *tallies = calloc(1, sizeof *tallies);
    if (!tallies)
        return NULL;
    pthread_mutex_init(&tallies->lock, NULL);
    tallies->idle_helpers = threads - 1;
    return tallies;
}

void tallies_free(Tallies *tallies) {
    free(tallies);
}

void tallies_stop(Tallies *tallies) {
    tallies->is_stopped = true;
}

bool tallies_are_stopped(const Tallies *tallies) {
    return tallies && tallies->is_stopped;
}

uint64_t tallies_source_bytes(const Tallies *tallies) {
    return tallies->source_bytes;
}

void tallies_count(Tallies *tallies, uint64_t source_bytes) {
    if (tallies)
        tallies->source_bytes += source_bytes;
}

size_t tallies_borrow_helpers(Tallies *tallies, size_t wanted) {
    if (!tallies)
        return 0;
    pthread_mutex_lock(&tallies->lock);
    size_t count = min_u64(wanted, tallies->idle_helpers);
    tallies->idle_helpers -= count;
    pthread_mutex_unlock(&tallies->lock);
    return count;
}

void tallies_return_helpers(Tallies *tallies, size_t count) {
    if (!tallies)
        return;
    pthread_mutex_lock(&tallies->lock);
    tallies->idle_helpers += count;
    pthread_mutex_unlock(&tallies->lock);
}

/* Counts what it is given, and keeps it if it has a place. */
typedef struct {
    uint8_t *data;
    size_t size;
} Key;

static void put(Key *key, const void *data, size_t size) {
    if (key->data && size)
        memcpy(key->data + key->size, data, size);
    key->size += size;
}

/* Addresses name the data. They cannot be used again while a merge holds the tally, since that holds its terms. */
static void put_tensor(Key *key, const Tensor *tensor) {
    size_t index_size = tensor->rank * sizeof(uint64_t);
    uint64_t facts[] = {tensor->dtype, tensor->rank, tensor->piece_count, (uintptr_t)tensor->grid};
    put(key, facts, sizeof facts);
    put(key, tensor->shape, index_size);
    for (size_t i = 0; i < tensor->piece_count; i++) {
        const Piece *piece = &tensor->pieces[i];
        uint64_t place[] = {(uintptr_t)piece->bytes, piece->offset, piece->flags};
        put(key, place, sizeof place);
        put(key, piece->box.start, index_size);
        put(key, piece->box.extent, index_size);
        put(key, piece->stride, index_size);
    }
}

/* Everything that the figures depend on. */
static void put_merge(Key *key, const Mix *mix) {
    const Merge *merge = mix->merge;
    const MergeRule *rule = &merge->rule;
    uint64_t facts[] = {merge->count, merge->has_base, merge_needs_angles(merge), rule->sieve, rule->rescales};
    put(key, facts, sizeof facts);
    for (const MergeTerm *term = merge->terms; term < merge->terms + merge->count; term++) {
        double numbers[] = {term->density, term->gamma, term->epsilon, term->is_difference};
        put(key, numbers, sizeof numbers);
        put(key, &term->stream, sizeof term->stream);
    }
    for (size_t term = 0; term < mix->term_count; term++)
        put_tensor(key, mix->terms[term]);
}

/* One allocation holds its figures and its key. */
static Tally *tally_new(const Mix *mix) {
    size_t count = mix->merge->count, products = merge_needs_angles(mix->merge) ? count * count : count;
    Key key = {0};
    put_merge(&key, mix);
    Tally *tally =
        calloc(1, sizeof *tally + 2 * count * sizeof(Bound) + (count + products) * sizeof(double) + key.size);
    if (!tally)
        return NULL;
    pthread_mutex_init(&tally->lock, NULL);
    Figures *figures = &tally->figures;
    figures->lows = (Bound *)(tally + 1);
    figures->highs = figures->lows + count;
    figures->factors = (double *)(figures->highs + count);
    figures->products = figures->factors + count;
    tally->key = (uint8_t *)(figures->products + products);
    put_merge(&(Key){tally->key, 0}, mix);
    tally->key_size = key.size;
    tally->bucket = hash_bytes(tally->key, key.size) % BUCKETS;
    return tally;
}

static Tally *hold_equal(Tallies *tallies, Tally *fresh) {
    pthread_mutex_lock(&tallies->lock);
    Tally **place = &tallies->buckets[fresh->bucket];
    while (*place && ((*place)->key_size != fresh->key_size || memcmp((*place)->key, fresh->key, fresh->key_size) != 0))
        place = &(*place)->next;
    Tally *held = *place = *place ? *place : fresh;
    held->holders++;
    pthread_mutex_unlock(&tallies->lock);
    if (held != fresh)
        free(fresh);
    return held;
}

void tally_release(Tallies *tallies, Tally *tally) {
    bool is_last = true;
    if (tallies && tally) {
        pthread_mutex_lock(&tallies->lock);
        Tally **place = &tallies->buckets[tally->bucket];
        while (*place != tally)
            place = &(*place)->next;
        is_last = --tally->holders == 0;
        *place = is_last ? tally->next : tally;
        pthread_mutex_unlock(&tallies->lock);
    }
    if (is_last)
        free(tally);
}

static Error *take_locked(Tally *tally, const Mix *mix, const Kernel *kernel, Cache *cache) {
    if (tally->is_taken)
        return NULL;
    Pass pass = {mix, kernel, cache, .figures = &tally->figures};
    tally->figures.first_flaw = NO_FLAW;
    TRY(find_bounds(pass));
    TRY(find_sums(pass));
    tally->is_taken = true;
    return NULL;
}

Error *tally_take(const Mix *mix, const Kernel *kernel, Cache *cache, Tally **tally, const Figures **figures) {
    Tallies *tallies = mix->merge->state->tallies;
    if (!*tally) {
        Tally *fresh = tally_new(mix);
        if (!fresh)
            return error_no_memory();
        *tally = tallies ? hold_equal(tallies, fresh) : fresh;
    }
    TRY(cancellation_lock(&(*tally)->lock));
    Error *error = take_locked(*tally, mix, kernel, cache);
    pthread_mutex_unlock(&(*tally)->lock);
    *figures = &(*tally)->figures;
    return error;
}

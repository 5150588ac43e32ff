#include "core/io/cache.h"
#include "core/base/map.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Charged for each entry, so that many tiny ones cannot outgrow the budget. */
enum { ENTRY_OVERHEAD = 192, FIRST_BUCKETS = 1024, DATA_ALIGNMENT = 64 };

typedef struct Link {
    struct Link *older, *newer;
} Link;

struct CacheEntry {
    Link link; /* first, so that a link is its entry; in a list only while unpinned */
    CacheEntry *chain;
    CacheKey key;
    uint8_t *data;
    size_t size, used;
    unsigned pins;
    bool is_filling, is_spent;
    Error *failure;
};

struct Cache {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    CacheEntry **buckets;
    size_t bucket_count, entry_count;
    /* The kernel keeps the pages that it was served, so what was read through goes before what is still awaited. */
    Link spent, awaited;
    uint64_t budget, last_owner, unpinned_bytes, spent_bytes, spent_budget;
    CacheCounts counts;
};

static void list_remove(Cache *cache, CacheEntry *entry) {
    Link *link = &entry->link;
    cache->unpinned_bytes -= entry->size + ENTRY_OVERHEAD;
    cache->spent_bytes -= entry->is_spent ? entry->size : 0;
    link->older->newer = link->newer;
    link->newer->older = link->older;
}

static void list_add_newest(Cache *cache, CacheEntry *entry) {
    entry->is_spent = entry->used >= entry->size;
    if (entry->is_spent) {
        entry->used = 0;
        cache->spent_bytes += entry->size;
    }
    Link *link = &entry->link, *list = entry->is_spent ? &cache->spent : &cache->awaited;
    cache->unpinned_bytes += entry->size + ENTRY_OVERHEAD;
    *link = (Link){list->older, list};
    list->older->newer = link;
    list->older = link;
}

Cache *cache_new(uint64_t budget) {
    Cache *cache = calloc(1, sizeof *cache);
    CacheEntry **buckets = calloc(FIRST_BUCKETS, sizeof(CacheEntry *));
    if (!cache || !buckets) {
        free(cache);
        free(buckets);
        return NULL;
    }
    pthread_mutex_init(&cache->lock, NULL);
    pthread_cond_init(&cache->filled, NULL);
    cache->buckets = buckets;
    cache->bucket_count = FIRST_BUCKETS;
    cache->spent = (Link){&cache->spent, &cache->spent};
    cache->awaited = (Link){&cache->awaited, &cache->awaited};
    cache->budget = cache->spent_budget = budget;
    return cache;
}

void cache_limit_spent(Cache *cache, uint64_t bytes) {
    cache->spent_budget = bytes;
}

static void free_chain(CacheEntry *entry) {
    for (CacheEntry *next; entry; entry = next) {
        next = entry->chain;
        error_free(entry->failure);
        free(entry->data);
        free(entry);
    }
}

void cache_free(Cache *cache) {
    if (!cache)
        return;
    for (size_t i = 0; i < cache->bucket_count; i++)
        free_chain(cache->buckets[i]);
    pthread_cond_destroy(&cache->filled);
    pthread_mutex_destroy(&cache->lock);
    free(cache->buckets);
    free(cache);
}

uint64_t cache_new_owner(Cache *cache) {
    pthread_mutex_lock(&cache->lock);
    uint64_t owner = ++cache->last_owner;
    pthread_mutex_unlock(&cache->lock);
    return owner;
}

static CacheEntry **find(const Cache *cache, const CacheKey *key) {
    CacheEntry **place = &cache->buckets[hash_bytes(key, sizeof *key) & (cache->bucket_count - 1)];
    while (*place && memcmp(&(*place)->key, key, sizeof *key) != 0)
        place = &(*place)->chain;
    return place;
}

/* Without memory the chains just get longer. */
static void grow_table(Cache *cache) {
    CacheEntry **old = cache->buckets, **buckets = calloc(cache->bucket_count * 2, sizeof(CacheEntry *));
    if (!buckets)
        return;
    size_t old_count = cache->bucket_count;
    cache->buckets = buckets;
    cache->bucket_count *= 2;
    for (size_t i = 0; i < old_count; i++) {
        for (CacheEntry *entry = old[i], *next; entry; entry = next) {
            next = STEAL(entry->chain);
            *find(cache, &entry->key) = entry;
        }
    }
    free(old);
}

static void forget(Cache *cache, CacheEntry *entry) {
    *find(cache, &entry->key) = STEAL(entry->chain);
    cache->entry_count--;
    cache->counts.bytes -= entry->size + ENTRY_OVERHEAD;
}

/* Evicted entries are chained, to be freed outside the lock. */
static CacheEntry *evict_oldest(Cache *cache, CacheEntry *evicted) {
    CacheEntry *oldest =
        (CacheEntry *)(cache->spent.newer != &cache->spent ? cache->spent.newer : cache->awaited.newer);
    list_remove(cache, oldest);
    forget(cache, oldest);
    cache->counts.evictions++;
    oldest->chain = evicted;
    return oldest;
}

static CacheEntry *trim(Cache *cache, CacheEntry *evicted) {
    /* Large pinned chunks must not leave blocks without any room, or each would be computed again for every read. */
    while (cache->counts.bytes > cache->budget && cache->unpinned_bytes > cache->budget / 2)
        evicted = evict_oldest(cache, evicted);
    return evicted;
}

/* Fresh memory costs a fault for each page, so an evicted buffer of the same size is used again. */
static uint8_t *take_buffer(CacheEntry *evicted, size_t size) {
    void *data = NULL;
    for (CacheEntry *entry = evicted; entry && !data; entry = entry->chain) {
        if (entry->size == size)
            data = STEAL(entry->data);
    }
    free_chain(evicted);
    if (!data && posix_memalign(&data, DATA_ALIGNMENT, size ? size : 1) != 0)
        return NULL;
    return data;
}

/* This and the next are entered with the lock, and leave without it. */
static Error *await_fill(Cache *cache, CacheEntry *entry) {
    if (entry->pins++ == 0)
        list_remove(cache, entry);
    cache->counts.hits++;
    while (entry->is_filling)
        pthread_cond_wait(&cache->filled, &cache->lock);
    pthread_mutex_unlock(&cache->lock);
    return entry->failure ? error_copy(entry->failure) : NULL;
}

static Error *fill_entry(Cache *cache, CacheEntry *entry, CacheFill fill, void *context) {
    cache->counts.misses++;
    cache->counts.bytes += entry->size + ENTRY_OVERHEAD;
    if (++cache->entry_count > cache->bucket_count)
        grow_table(cache);
    CacheEntry *evicted = trim(cache, cache->spent_bytes > cache->spent_budget ? evict_oldest(cache, NULL) : NULL);
    pthread_mutex_unlock(&cache->lock);

    entry->data = take_buffer(evicted, entry->size);
    Error *error = entry->data ? fill(context, entry->data, entry->size) : error_no_memory();

    pthread_mutex_lock(&cache->lock);
    entry->is_filling = false;
    if (error) {
        entry->failure = error_copy(error);
        forget(cache, entry);
    }
    if (entry->pins > 1)
        pthread_cond_broadcast(&cache->filled);
    pthread_mutex_unlock(&cache->lock);
    return error;
}

Error *cache_acquire(Cache *cache, CacheKey key, size_t size, CacheFill fill, void *context, CacheEntry **entry) {
    pthread_mutex_lock(&cache->lock);
    CacheEntry **place = find(cache, &key), *found = *place;
    Error *error;
    if (found) {
        error = await_fill(cache, found);
    } else {
        found = *place = malloc(sizeof *found);
        if (!found) {
            pthread_mutex_unlock(&cache->lock);
            return error_no_memory();
        }
        *found = (CacheEntry){.key = key, .size = size, .pins = 1, .is_filling = true};
        error = fill_entry(cache, found, fill, context);
    }
    if (error)
        cache_release(cache, found, 0);
    else
        *entry = found;
    return error;
}

Error *cache_find(Cache *cache, CacheKey key, CacheEntry **entry) {
    pthread_mutex_lock(&cache->lock);
    *entry = *find(cache, &key);
    if (!*entry) {
        pthread_mutex_unlock(&cache->lock);
        return NULL;
    }
    Error *error = await_fill(cache, *entry);
    if (error)
        cache_release(cache, STEAL(*entry), 0);
    return error;
}

const uint8_t *cache_data(const CacheEntry *entry) {
    return entry->data;
}

void cache_release(Cache *cache, CacheEntry *entry, size_t used) {
    CacheEntry *unwanted = NULL;
    pthread_mutex_lock(&cache->lock);
    entry->used += used;
    if (--entry->pins == 0 && entry->failure) {
        unwanted = entry;
    } else if (entry->pins == 0) {
        list_add_newest(cache, entry);
        unwanted = trim(cache, NULL);
    }
    pthread_mutex_unlock(&cache->lock);
    free_chain(unwanted);
}

CacheState cache_state(Cache *cache, CacheKey key) {
    pthread_mutex_lock(&cache->lock);
    const CacheEntry *entry = *find(cache, &key);
    CacheState state = !entry ? CACHE_ABSENT : entry->is_filling ? CACHE_FILLING : CACHE_READY;
    pthread_mutex_unlock(&cache->lock);
    return state;
}

CacheCounts cache_counts(Cache *cache) {
    pthread_mutex_lock(&cache->lock);
    CacheCounts counts = cache->counts;
    pthread_mutex_unlock(&cache->lock);
    return counts;
}

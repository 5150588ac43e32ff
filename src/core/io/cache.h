/* One LRU with one byte budget for computed blocks and decoded chunks. Thread-safe. */
#pragma once

#include "core/base/error.h"

typedef struct Cache Cache;
typedef struct CacheEntry CacheEntry;

typedef struct {
    uint64_t owner; /* from cache_new_owner */
    uint64_t major, minor;
} CacheKey;

typedef struct {
    uint64_t hits, misses, evictions, bytes;
} CacheCounts;

typedef Error *(*CacheFill)(void *context, uint8_t *data, size_t size);

/* NULL without memory. */
Cache *cache_new(uint64_t budget);
/* Beyond this many bytes of entries that were read through, a new entry takes the place of one. Only before use. */
void cache_limit_spent(Cache *cache, uint64_t bytes);
void cache_free(Cache *cache);
/* A number that this cache never gives out again. */
uint64_t cache_new_owner(Cache *cache);

/* Pins the entry, filling it if it is absent. Those who want the same key wait for one fill; a failed fill is not
 * kept. A fill may acquire other keys. Pinned entries count against the budget but are never evicted. */
MUST_USE Error *cache_acquire(Cache *cache, CacheKey key, size_t size, CacheFill fill, void *context,
                              CacheEntry **entry);
/* As cache_acquire, but *entry is NULL where it would have to start a fill. */
MUST_USE Error *cache_find(Cache *cache, CacheKey key, CacheEntry **entry);
const uint8_t *cache_data(const CacheEntry *entry);
/* used is how many bytes the caller took. An entry that has been read through is the first to go. */
void cache_release(Cache *cache, CacheEntry *entry, size_t used);
typedef enum { CACHE_ABSENT, CACHE_FILLING, CACHE_READY } CacheState;
CacheState cache_state(Cache *cache, CacheKey key);
CacheCounts cache_counts(Cache *cache);

#include "flow/source/source.h"
#include "checkpoint/format/format.h"

#include <stdlib.h>
#include <string.h>

typedef struct Digest {
    struct Digest *earlier;
    uint64_t value;
    char key[];
} Digest;

typedef struct {
    Source *source;
    const char *path;
    StoreRules rules;
    Reading *reading;
} Opening;

static Error *read_source(void *context) {
    Opening *opening = context;
    Catalog *catalog;
    TRY(catalog_read(opening->source->arena, opening->path, opening->rules, opening->reading, &catalog));
    opening->source->catalog = catalog;
    return NULL;
}

static void free_digests(void *object) {
    const Source *source = object;
    for (Digest *digest = source->digests, *earlier; digest; digest = earlier) {
        earlier = digest->earlier;
        free(digest);
    }
}

Source *source_new(Arena *arena) {
    Source *source = NEW(arena, Source);
    *source = (Source){.references = 1, .arena = arena};
    arena_defer(arena, free_digests, source);
    return source;
}

Error *source_open(const char *path, StoreRules rules, Cache *cache, Source **source) {
    AUTO(arena) Arena *arena = arena_new();
    AUTO(source) Source *opened = source_new(arena);
    arena = NULL;
    opened->avoid = rules.avoid;
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    TRY_IN(arena_guard(read_source, &(Opening){opened, path, rules, reading}), "%s", path);
    *source = STEAL(opened);
    return NULL;
}

static void release(void *object) {
    Source *source = object;
    if (!source || atomic_fetch_sub(&source->references, 1) != 1)
        return;
    arena_free(source->arena);
}

void source_hold(Arena *arena, Source *source) {
    atomic_fetch_add(&source->references, 1);
    arena_defer(arena, release, source);
}

void source_cleanup(Source **source) {
    release(*source);
}

const uint64_t *source_digest(const Source *source, const char *key) {
    const Digest *digest = source->digests;
    while (digest && !string_equal(digest->key, key))
        digest = digest->earlier;
    return digest ? &digest->value : NULL;
}

void source_note_digest(Source *source, const char *key, uint64_t value) {
    size_t size = strlen(key) + 1;
    Digest *digest = source_digest(source, key) ? NULL : malloc(sizeof *digest + size);
    if (!digest)
        return;
    digest->earlier = source->digests;
    digest->value = value;
    memcpy(digest->key, key, size);
    while (!atomic_compare_exchange_weak(&source->digests, &digest->earlier, digest))
        continue;
}

#include "flow/source/source.h"
#include "checkpoint/format/format.h"

#include <inttypes.h>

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

Error *source_open(const char *path, StoreRules rules, Cache *cache, Source **source) {
    Arena *arena = arena_new();
    AUTO(source) Source *opened = NEW(arena, Source);
    *opened = (Source){.references = 1, .arena = arena, .avoid = rules.avoid};
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    TRY_IN(arena_guard(read_source, &(Opening){opened, path, rules, reading}), "%s", path);
    *source = STEAL(opened);
    return NULL;
}

static void release(void *object) {
    Source *source = object;
    if (source && atomic_fetch_sub(&source->references, 1) == 1)
        arena_free(source->arena);
}

void source_hold(Arena *arena, Source *source) {
    atomic_fetch_add(&source->references, 1);
    arena_defer(arena, release, source);
}

void source_cleanup(Source **source) {
    release(*source);
}

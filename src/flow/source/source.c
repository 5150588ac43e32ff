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
    *opened = (Source){.references = 1, .arena = arena};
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

/* Stored recipes hold this size, so its meaning is fixed. It leaves out side files, since people delete optimiser
 * state, and further weight files. */
const char *source_fingerprint(Arena *arena, const Source *source) {
    uint64_t size = 0;
    FOR_EACH (model, source->catalog->models) {
        if ((*model)->is_extra)
            continue;
        FOR_EACH (file, (*model)->files)
            size += (*file)->bytes ? (*file)->bytes->size : 0;
        FOR_EACH (entry, (*model)->entries)
            size += !(*model)->files.count && entry->tensor ? entry->tensor->size : 0;
    }
    int64_t time = source->catalog->facts.newest_ns;
    return arena_format(arena, "%" PRIu64 "@%" PRId64 ".%09" PRId64, size, time / 1000000000, time % 1000000000);
}

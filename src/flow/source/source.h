/* An open checkpoint. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "core/base/map.h"

#include <stdatomic.h>

typedef struct Save Save;

/* Shared by every view that uses it. */
typedef struct {
    atomic_uint references;
    Arena *arena;
    const Catalog *catalog;
    const char *avoid;                        /* as in its StoreRules */
    _Atomic uint64_t samples, chunk_versions; /* hashes for its fingerprint; 0 until a recipe has needed them */
    Save *save;                               /* that it was opened for; or NULL */
    struct Digest *_Atomic digests;
} Source;

/* With no catalog yet. Its last release frees the arena. */
Source *source_new(Arena *arena);
MUST_USE Error *source_open(const char *path, StoreRules rules, Cache *cache, Source **source);
/* Keeps the source open for as long as the arena lives. */
void source_hold(Arena *arena, Source *source);
void source_cleanup(Source **source);
/* Hashes of its side files, so that only the first view reads them. Thread-safe. One may be lost for want of memory. */
void source_note_digest(Source *source, const char *key, uint64_t digest);
/* NULL if none was noted. */
const uint64_t *source_digest(const Source *source, const char *key);

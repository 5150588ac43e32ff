/* From what the user typed to open checkpoints in recipe order. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "core/base/map.h"

#include <stdatomic.h>

/* An open checkpoint, shared by every view that uses it. */
typedef struct {
    atomic_uint references;
    Arena *arena;
    const Catalog *catalog;
    Map digests; /* of tokenizer files, filled as views are built: one at a time */
} Source;

MUST_USE Error *source_open(const char *path, StoreRules rules, Cache *cache, Source **source);
/* Keeps the source open for as long as the arena lives. */
void source_hold(Arena *arena, Source *source);
void source_cleanup(Source **source);
/* "SIZE@TIME": the size of its weights, and when any of its files last changed. */
const char *source_fingerprint(Arena *arena, const Source *source);
/* NaN where neither the name nor trainer_state.json has it. */
MUST_USE Error *source_metric(const Source *source, Reading *reading, const char *name, double *value);

/* One SOURCE argument, or one source of a recipe. */
typedef struct {
    const char *path;
    int64_t step;            /* a recipe's, or NO_STEP */
    const char *fingerprint; /* a recipe's, or NULL */
} Wanted;

typedef struct {
    VEC(Wanted) wanted;
    bool is_final; /* each is one checkpoint, and their order stands */
    bool follow;
    StoreRules rules;
    Cache *cache;
    const char *working_folder; /* for relative paths, since a daemon leaves it */
} Search;

typedef struct {
    Source *source;
    const char *label; /* its path as the user would type it */
    const char *note;  /* for the table, or NULL */
    int64_t step;
    size_t typed_at; /* which argument it came from */
} Candidate;
typedef VEC(Candidate) Candidates;

typedef struct {
    Arena *arena;
    Candidates candidates; /* in recipe order */
    Strings notes;         /* runs, and what was skipped */
    Strings warnings;
    Map watched;        /* under follow: what the next search need not open again */
    bool has_unsettled; /* under follow: something was too fresh to trust yet */
} SourceSet;

/* previous is the last result under follow, else NULL. */
MUST_USE Error *sources_find(const Search *search, const SourceSet *previous, SourceSet **set);
void source_set_free(SourceSet *set);

/* What the fuzz targets share. Any error is a fine outcome: findings come from the sanitizers and from require. */
#pragma once

#include "checkpoint/format/format.h"
#include "flow/view/make.h"

#include <stdlib.h>

/* One input, and what lives as long as it does. */
typedef struct {
    Arena *arena;
    Engine *engine;
    Reading *reading;
    const Bytes *bytes;
    Span text;
} Input;

static inline void require(bool condition) {
    if (!condition)
        abort();
}

/* Averages the catalog with itself, and samples the first files of the view. */
void fuzz_serve(const Input *input, const Catalog *catalog, const Options *options);
/* The same for two sources, and a base unless that is NULL. */
void fuzz_serve_pair(const Input *input, const Catalog *const catalogs[2], const Catalog *base, const Options *options);
/* As it is, and with options that the length of the input chooses. */
void fuzz_serve_formats(const Input *input, const Catalog *catalog);
MUST_USE Error *fuzz_mergekit(const Input *input);
/* The files of an input in which each starts with the line "=FILE=PATH". */
MUST_USE Error *fuzz_split_folder(const Input *input, Store **store);
/* Reads the ends of each file. */
MUST_USE Error *fuzz_read_store(const Input *input, Store *store, const char *folder);

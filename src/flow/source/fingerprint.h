/* What a saved recipe remembers of its inputs. A source's fingerprint is SIZE:SAMPLES@VERSIONS:
 *
 *   SIZE      the bytes of its weights
 *   SAMPLES   a hash of places in its weights, and of its configs and vocabularies
 *   VERSIONS  a hash of the size and time of each of its files
 *
 * Only what precedes the @ is checked, so a copy passes. VERSIONS makes the recipe's text differ after any edit, which
 * is how shares of an export and saved scores notice one that the samples miss. */
#pragma once

#include "flow/source/find.h"

/* Reads the samples of several sources at once. Each source is read once. Thread-safe, as is the rest. */
MUST_USE Error *fingerprint_sources(Arena *arena, Source *const *sources, size_t count, Cache *cache,
                                    Strings *fingerprints);
MUST_USE Error *fingerprint_assets(Arena *arena, const Catalog *assets, Cache *cache, const char **fingerprint);
/* Refuses a source that is not the one that a recipe saved. Passes if wanted has no fingerprint. */
MUST_USE Error *fingerprint_check(Arena *arena, const Wanted *wanted, Source *source, Cache *cache, Strings *warnings);
/* saved may be NULL. */
MUST_USE Error *fingerprint_check_assets(const char *saved, const Catalog *assets, Cache *cache);

/* Computing mixes straight into their reader's memory, with no cache in between. */
#pragma once

#include "core/engine/engine.h"

typedef struct {
    const Mix *mix;
    const Box *box; /* NULL for all of it */
    void *out;
} Target;

typedef struct {
    const Target *targets;
    size_t count;
    const volatile int *stop; /* may be NULL; once it is nonzero, the job is cancelled */
    bool keeps_mappings;      /* see reading_keep_mappings */
} DirectJob;

/* Shares the work among the tree's readers, and verifies every source. No thread outlives the call. The arena takes
 * scratch memory. */
MUST_USE Error *direct_compute(Arena *arena, const CountedTree *files, const DirectJob *job);

/* Computing mixes straight into their reader's memory, with no cache in between. */
#pragma once

#include "core/engine/engine.h"

typedef struct {
    const Mix *mix;
    const Box *box; /* NULL for all of it */
    void *out;
} Target;

/* Shares the work among the tree's readers, and verifies every source. No thread outlives the call. stop may be NULL;
 * once it is nonzero, the call is cancelled. The arena takes scratch memory. */
MUST_USE Error *direct_compute(Arena *arena, const CountedTree *files, const Target *targets, size_t count,
                               const volatile int *stop);

/* How much more memory this process may take. */
#pragma once

#include "core/base/arena.h"

typedef struct {
    uint64_t bytes;    /* UINT64_MAX where nothing says */
    const char *bound; /* for people: what sets it */
} MemoryRoom;

/* The least that the machine and each control group above the process have left. The page cache counts as free, and
 * swap does not. proc is "/proc". */
MemoryRoom memory_room(Arena *arena, const char *proc);

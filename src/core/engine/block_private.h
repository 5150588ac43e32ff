/* Blocks: the ranges of a virtual file that are computed and cached as one. */
#pragma once

#include "core/engine/engine_private.h"

typedef struct {
    CountedTree *files;
    Node node;
    const Extent *extent; /* the first of those that it covers */
    uint64_t start;       /* in the file */
    size_t size;
    bool is_large;
} Block;

const Extent *extent_at(const VFile *file, uint64_t offset);
/* Whether the extent is read through blocks. */
bool extent_has_blocks(const CountedTree *files, const Extent *extent);
/* The block that holds an offset of the file, which lies in the extent. A remote tree is cut in two ways: into large
 * blocks, which save round trips for those who read on, and into small ones for those who do not. */
Block block_at(CountedTree *files, Node node, const VFile *file, const Extent *extent, uint64_t offset, bool is_large);
CacheKey block_key(const Block *block);
/* Pins it in the cache, computing it if it is absent. */
MUST_USE Error *block_acquire(const Block *block, CacheEntry **entry);

/* A ZeRO folder being read: zero.c opens its files, and partitions.c finds the weights in them. */
#pragma once

#include "checkpoint/format/deepspeed/deepspeed_private.h"

typedef struct {
    const char *name;
    const TorchFile *file;
} ZeroFile;
typedef VEC(ZeroFile) ZeroFiles;

typedef struct {
    Catalog *catalog;
    Arena *arena;
    const char *folder; /* the tag's, in the checkpoint */
    uint64_t stage;
    ZeroFiles shards; /* the optimiser's, by data-parallel rank */
    ZeroFiles states; /* the model's: one, or in stage 3 one for each rank */
    Model *model;
    Map tensors; /* those added, by name */
} Zero;

static inline const Pickle *zero_optimizer(const Zero *zero, size_t rank) {
    return pickle_get(torch_root(zero->shards.items[rank].file), "optimizer_state_dict");
}

MUST_USE Error *zero_add_weights(Zero *zero);

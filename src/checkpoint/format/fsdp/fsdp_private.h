#pragma once

#include "checkpoint/format/fsdp/fsdp.h"
#include "checkpoint/format/torch/torch.h"

enum { MAX_MESH_AXES = 8, MAX_LOCAL_SHARDS = 16 };

typedef enum { SPREAD_WHOLE, SPREAD_MESH, SPREAD_BOXES, SPREAD_OPAQUE } SpreadKind;

/* What one axis of a mesh does to a tensor. */
typedef struct {
    unsigned dimension;
    uint64_t split_factor; /* how many parts the dimension is already in when this axis cuts it; 0 if it replicates */
} Placement;

/* How a tensor is spread over the ranks. They must all say the same. */
typedef struct {
    SpreadKind kind;
    DType dtype;
    unsigned rank, axis_count;
    const uint64_t *shape;
    Placement placements[MAX_MESH_AXES];
} Spread;

/* What one rank holds of a tensor. */
typedef struct {
    const Tensor *local;
    const uint64_t *place; /* SPREAD_MESH: the rank's coordinates. SPREAD_BOXES: the index of the first element */
    const char *file_name;
} Shard;
typedef VEC(Shard) Shards;

/* shards.c: reads one value of a rank's state dict, and adds its shards. */
MUST_USE Error *fsdp_read_value(Arena *arena, const TorchFile *file, const char *file_name, const Pickle *value,
                                Spread *spread, Shards *shards);

/* join.c: shards are in the order of their ranks. */
MUST_USE Error *fsdp_join(Arena *arena, const Spread *spread, const Shards *shards, const Tensor **tensor);

/* ranks.c: gives the model the tensors of these files. */
MUST_USE Error *fsdp_read_ranks(Scan *scan, const Strings *paths, Model *model);

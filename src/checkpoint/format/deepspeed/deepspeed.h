/* A DeepSpeed tag folder: either a pipeline, with a file for each layer and rank, or ZeRO partitions. */
#pragma once

#include "checkpoint/format/torch/torch.h"

extern const Format deepspeed_format;

typedef enum { LAYER_UNKNOWN, LAYER_EMPTY, LAYER_EMBEDDING, LAYER_BLOCK, LAYER_NORM, LAYER_HEAD } LayerRole;

typedef struct {
    uint64_t position;
    LayerRole role;
    const Model **ranks; /* rank_count of them, each of one file */
} Layer;

typedef struct {
    uint64_t rank_count; /* the tensor-parallel degree */
    VEC(Layer) layers;   /* by position */
    /* The first mp_rank file, and Megatron's args in it. Either may be NULL. */
    const TorchFile *state;
    const Pickle *args;
} Pipeline;

/* The first rank's model_states file, which holds the trainer's settings. NULL unless the model is a ZeRO save's. */
const TorchFile *zero_state_of(const Catalog *catalog, const Model *model);

/* NULL unless the checkpoint is a pipeline folder. */
const Pipeline *pipeline_of(const Catalog *catalog);
/* The path of one rank's file, for messages. */
const char *layer_file(const Layer *layer, uint64_t rank);
LayerRole layer_role(const Model *rank);

/* A pipeline read as a GPT model. */
typedef struct {
    const Pipeline *pipeline;
    const Layer *embedding, *norm;
    const Layer *head; /* NULL if it is tied to the embedding */
    VEC(const Layer *) blocks;
    bool is_gated;
} Transformer;

/* Refuses a layer of unknown role, and a model that is not whole. */
MUST_USE Error *pipeline_to_transformer(Arena *arena, const Pipeline *pipeline, Transformer *transformer);

/* What trainers call the keys and tensors inside a checkpoint. A new convention is a new row in keys.c. */
#pragma once

#include "core/base/arena.h"

/* In a transformers config: whether the head is the input embedding. */
#define TIES_SETTING "tie_word_embeddings"
/* And the file of its weights, in place of the usual names. */
#define WEIGHT_FILE_SETTING "transformers_weights"

typedef enum {
    /* Asked of one key of a nested container. */
    KEY_TRAIN_STATE, /* optimiser, scheduler or RNG state */
    /* Asked of a whole dotted name. */
    KEY_FLAT_TRAIN_STATE, /* in Megatron-core's checkpoints, which have no nesting to tell by */
    KEY_MASTER_WEIGHTS,   /* in training state: the optimiser's own copy of the weights */
    KEY_MOMENT,           /* in training state: what the optimiser keeps for each parameter */
    KEY_PARAMETER,        /* surely a learnt weight, and so never empty on purpose */
    KEY_HEAD,
    KEY_EMBEDDING,
    KEY_MAY_BE_TIED, /* besides heads and embeddings */
    /* Asked of a key of a file's metadata. */
    KEY_HASH,
    KEY_HASH_OF_OTHER, /* such as the base model or the data, so that it stays true */
} KeyKind;

/* False for NULL. */
bool key_is(const char *key, KeyKind kind);

/* The top-level keys that usually hold the model, the likeliest first. NULL past the end. */
const char *root_key_at(size_t index);
/* "model0", "model1": Megatron's virtual pipeline stages. */
bool key_is_stage(const char *key);
/* Whether a top-level key holds a moving average of the model. */
bool key_is_ema(const char *key);
/* The name without the prefixes that DistributedDataParallel and torch.compile add; name itself if it has none. */
const char *key_unwrapped(Arena *arena, const char *name);

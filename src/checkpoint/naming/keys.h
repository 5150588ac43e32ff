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
    KEY_RECORDS,     /* holds no weights, whatever their shapes */
    KEY_CALLBACKS,   /* its single numbers are scores */
    KEY_SCORE,       /* a single number that is no weight */
    /* Asked of a whole dotted name. */
    KEY_FLAT_TRAIN_STATE,  /* in Megatron-core's checkpoints, which have no nesting to tell by */
    KEY_ARRAY_TRAIN_STATE, /* in an npz, which has none either */
    KEY_OPTIMISED,         /* the weights, though they lie in the optimiser */
    KEY_MASTER_WEIGHTS,    /* in training state: the optimiser's own copy of the weights */
    KEY_MOMENT,            /* in training state: what the optimiser keeps for each parameter */
    KEY_PARAMETER,         /* surely a learnt weight, and so never empty on purpose */
    KEY_HEAD,
    KEY_EMBEDDING,
    KEY_OF_DECODER,
    KEY_CLASSIFIER,   /* its rows are classes */
    KEY_STALE_BUFFER, /* a constant that older versions saved, and loaders ignore */
    KEY_CAUSAL_MASK,  /* the same, if it has four axes */
    KEY_EXTRA_STATE,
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

/* Whether floats beside a model are scores, counters or settings rather than weights. top may be NULL. */
bool key_is_record(const char *name, const char *top, unsigned rank, uint64_t count);
/* The same for a file or an object whose contents have no names. */
bool key_names_records(const char *name);
/* Whether its last part is what a module calls a weight. */
bool key_sounds_like_weight(const char *name);
bool key_is_stale_buffer(const char *name, unsigned rank);

typedef enum { STATE_NONE, STATE_POWER_VECTOR, STATE_MASK, STATE_VARIANCE } StateKind;
/* What a tensor of this name may be. Its values tell whether it is. */
StateKind key_state_kind(const char *name);

/* spellings.c */
const char *key_last_part(const char *name);
/* One spelling for all that stock loaders take for the same name; name itself if it is that one. */
const char *key_plain(Arena *arena, const char *name);
/* "bn.running_var" with "mean" is "bn.running_mean". */
const char *key_with_ending(Arena *arena, const char *name, const char *ending);
/* What the bias of a head is called while the head is tied; or NULL. */
const char *key_of_tied_bias(Arena *arena, const char *name);
/* Whether two names are so close that they may be one tensor's. */
bool keys_look_alike(const char *a, const char *b);

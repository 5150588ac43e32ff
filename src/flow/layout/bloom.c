/* The bloom layout: all ranks joined, under the names of the Hugging Face model. Both keep the rows of the query, key
 * and value weights head by head, so nothing is permuted. */
#include "flow/layout/layout_private.h"

#include <inttypes.h>
#include <string.h>

#define WORDS_KEY "word_embeddings.weight"
#define ALIBI 3 /* in BigScience's PositionEmbeddingType */

typedef struct {
    LayerRole role;
    const char *key;
    unsigned rows, columns; /* in hidden sizes. No rows stands for the vocabulary, and no columns for a vector */
    const char *name;       /* NULL to keep the key */
} Weight;

static const Weight weights[] = {
    {LAYER_EMBEDDING, WORDS_KEY, 0, 1, NULL},
    {LAYER_EMBEDDING, "word_embeddings.norm.weight", 1, 0, "word_embeddings_layernorm.weight"},
    {LAYER_EMBEDDING, "word_embeddings.norm.bias", 1, 0, "word_embeddings_layernorm.bias"},
    {LAYER_BLOCK, "input_layernorm.weight", 1, 0, NULL},
    {LAYER_BLOCK, "input_layernorm.bias", 1, 0, NULL},
    {LAYER_BLOCK, "self_attention.query_key_value.weight", 3, 1, NULL},
    {LAYER_BLOCK, "self_attention.query_key_value.bias", 3, 0, NULL},
    {LAYER_BLOCK, "self_attention.dense.weight", 1, 1, NULL},
    {LAYER_BLOCK, "self_attention.dense.bias", 1, 0, NULL},
    {LAYER_BLOCK, "post_attention_layernorm.weight", 1, 0, NULL},
    {LAYER_BLOCK, "post_attention_layernorm.bias", 1, 0, NULL},
    {LAYER_BLOCK, "mlp.dense_h_to_4h.weight", 4, 1, NULL},
    {LAYER_BLOCK, "mlp.dense_h_to_4h.bias", 4, 0, NULL},
    {LAYER_BLOCK, "mlp.dense_4h_to_h.weight", 1, 4, NULL},
    {LAYER_BLOCK, "mlp.dense_4h_to_h.bias", 1, 0, NULL},
    {LAYER_NORM, "weight", 1, 0, NULL},
    {LAYER_NORM, "bias", 1, 0, NULL},
};

typedef struct {
    Conversion *conversion;
    Model *model;
    BloomSizes sizes;
    DType shown_dtype;
} Bloom;

static bool is_alibi(const Pickle *kind) {
    int64_t number = 0;
    if (pickle_to_int(kind, &number))
        return number == ALIBI;
    return !pickle_is_true(kind) || string_equal(pickle_string(kind), "alibi") ||
           string_equal(pickle_enum_name(kind), "alibi");
}

static Error *check_model(const Conversion *conversion) {
    const Transformer *transformer = &conversion->transformer;
    const Pickle *args = transformer->pipeline->args;
    uint64_t ranks = transformer->pipeline->rank_count;
    if (options_has(conversion->options, OPTION_TP) && (uint64_t)conversion->options->tp != ranks)
        return error_new("it has %" PRIu64 " tensor-parallel ranks, not --tp %" PRId64 "\nLeave the option out", ranks,
                         conversion->options->tp);
    if (transformer->is_gated)
        return error_new("BLOOM has no gated MLP, and args.swiglu or args.glu_activation is set");
    if (transformer->head)
        return error_new("BLOOM ties its head to the embedding, but %s holds \"lm_head.weight\"",
                         layer_file(transformer->head, 0));
    if (!is_alibi(pickle_get(args, "position_embedding_type")))
        return error_new("BLOOM uses ALiBi, and args.position_embedding_type is another kind");
    if (pickle_is_true(pickle_get(args, "use_rotary_position_embeddings")))
        return error_new("BLOOM uses ALiBi, and args.use_rotary_position_embeddings is set");
    return NULL;
}

static Error *measure(Bloom *bloom) {
    const Layer *embedding = bloom->conversion->transformer.embedding;
    ShardedLayer gathered;
    const Tensor *words = NULL;
    TRY(sharded_gather(bloom->conversion, embedding, &gathered));
    TRY(sharded_recut(bloom->conversion->arena, map_get(&gathered.by_key, WORDS_KEY), 1, &words));
    if (words->rank != 2 || !words->size || dtype_info(words->dtype)->kind != KIND_FLOAT)
        return error_new("\"" WORDS_KEY "\" in %s is not a matrix of floats", layer_file(embedding, 0));
    bloom->sizes = (BloomSizes){words->shape[0], words->shape[1], words->dtype};
    uint64_t saved = pickle_count(bloom->conversion->transformer.pipeline->args, "hidden_size");
    if (saved && saved != bloom->sizes.hidden)
        return error_new("args.hidden_size is %" PRIu64 ", but \"" WORDS_KEY "\" in %s has %" PRIu64 " columns", saved,
                         layer_file(embedding, 0), bloom->sizes.hidden);
    return NULL;
}

static Error *add_weight(Bloom *bloom, const Weight *weight, const Sharded *sharded, const char *prefix) {
    Arena *arena = bloom->conversion->arena;
    Entry entry = {.name = arena_format(arena, "%s%s", prefix, weight->name ? weight->name : weight->key),
                   .shown_dtype = bloom->shown_dtype};
    TRY(sharded_recut(arena, sharded, 1, &entry.tensor));
    if (sharded->cut == CUT_REPLICA) {
        entry.replicas = sharded->ranks + 1;
        entry.replica_count = sharded->rank_count - 1;
    }

    const uint64_t shape[] = {weight->rows ? weight->rows * bloom->sizes.hidden : bloom->sizes.vocabulary,
                              weight->columns * bloom->sizes.hidden};
    const Tensor wanted = {.rank = weight->columns ? 2 : 1, .shape = shape};
    if (!tensor_same_shape(entry.tensor, &wanted) || dtype_info(entry.tensor->dtype)->kind != KIND_FLOAT)
        return error_new("\"%s\" in %s comes to %s %s over all ranks, but BLOOM needs floats of %s", weight->key,
                         layer_file(sharded->layer, 0), dtype_info(entry.tensor->dtype)->name,
                         shape_to_string(arena, entry.tensor->shape, entry.tensor->rank),
                         shape_to_string(arena, wanted.shape, wanted.rank));
    return catalog_add_entry(bloom->conversion->result, bloom->model, entry);
}

static bool is_listed(LayerRole role, const char *key) {
    for (const Weight *weight = weights; weight < weights + COUNT_OF(weights); weight++)
        if (weight->role == role && string_equal(weight->key, key))
            return true;
    return false;
}

static Error *add_layer(Bloom *bloom, const Layer *layer, const char *prefix) {
    ShardedLayer gathered;
    TRY(sharded_gather(bloom->conversion, layer, &gathered));
    TRY(layer_refuse_values(bloom->conversion, layer, "BLOOM"));
    FOR_EACH (sharded, gathered.tensors) {
        if (!is_listed(layer->role, (*sharded)->key))
            return error_new("BLOOM has no place for \"%s\" in %s", (*sharded)->key, layer_file(layer, 0));
    }
    for (const Weight *weight = weights; weight < weights + COUNT_OF(weights); weight++) {
        if (weight->role != layer->role)
            continue;
        const Sharded *sharded = map_get(&gathered.by_key, weight->key);
        if (!sharded)
            return error_new("BLOOM needs \"%s\", which %s lacks", weight->key, layer_file(layer, 0));
        TRY(add_weight(bloom, weight, sharded, prefix));
    }
    return NULL;
}

Error *layout_bloom(Conversion *conversion) {
    const Transformer *transformer = &conversion->transformer;
    Bloom bloom = {.conversion = conversion};
    TRY(check_model(conversion));
    TRY(measure(&bloom));
    TRY(bloom_add_config(conversion, bloom.sizes, &bloom.shown_dtype));
    bloom.model = catalog_add_model(conversion->result, format_named("safetensors"), "");
    bloom.model->all_weights = true;
    TRY(add_layer(&bloom, transformer->embedding, ""));
    for (size_t block = 0; block < transformer->blocks.count; block++)
        TRY(add_layer(&bloom, transformer->blocks.items[block], arena_format(conversion->arena, "h.%zu.", block)));
    return add_layer(&bloom, transformer->norm, "ln_f.");
}

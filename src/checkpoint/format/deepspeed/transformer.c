/* Forks of Megatron-DeepSpeed number their layers differently, so a layer's role comes from its keys. */
#include "checkpoint/format/deepspeed/deepspeed.h"

#include <inttypes.h>

LayerRole layer_role(const Model *rank) {
    static const struct {
        const char *key;
        LayerRole role;
    } marks[] = {
        {"word_embeddings.weight", LAYER_EMBEDDING},
        {"input_layernorm.weight", LAYER_BLOCK},
        {"weight", LAYER_NORM},
        {"lm_head.weight", LAYER_HEAD},
    };
    FOR_EACH (entry, rank->entries) {
        for (size_t i = 0; i < COUNT_OF(marks); i++) {
            /* A linear layer has a bare weight too. */
            bool fits = marks[i].role != LAYER_NORM || (entry->tensor && entry->tensor->rank == 1);
            if (fits && string_equal(entry->name, marks[i].key))
                return marks[i].role;
        }
    }
    return rank->entries.count ? LAYER_UNKNOWN : LAYER_EMPTY;
}

static const char *layer_name(const Layer *layer) {
    return path_base(layer_file(layer, 0));
}

static Error *place_layer(Arena *arena, const Layer *layer, const Layer *previous, Transformer *transformer) {
    if (layer->role == LAYER_UNKNOWN)
        return error_new("%s holds \"%s\", and is no embedding, block, final norm or head of a GPT model",
                         layer_name(layer), layer->ranks[0]->entries.items[0].name);
    bool continues_blocks = previous && previous->role == LAYER_BLOCK && layer->role == LAYER_BLOCK;
    if (previous && layer->role <= previous->role && !continues_blocks)
        return error_new("%s cannot follow %s: a GPT model has one embedding, its blocks, one final norm and at most "
                         "one head",
                         layer_name(layer), layer_name(previous));
    if (continues_blocks && layer->position != previous->position + 1)
        return error_new("a block is missing: there are no layer_%02" PRIu64 " files", previous->position + 1);

    if (layer->role == LAYER_EMBEDDING)
        transformer->embedding = layer;
    else if (layer->role == LAYER_BLOCK)
        VEC_PUSH(arena, &transformer->blocks, layer);
    else if (layer->role == LAYER_NORM)
        transformer->norm = layer;
    else
        transformer->head = layer;
    return NULL;
}

static Error *check_complete(const Transformer *transformer) {
    const Pickle *args = transformer->pipeline->args;
    if (!transformer->embedding)
        return error_new("the embedding is missing: no layer file holds \"word_embeddings.weight\"");
    if (!transformer->blocks.count)
        return error_new("the blocks are missing: no layer file holds \"input_layernorm.weight\"");
    uint64_t wanted = pickle_count(args, "num_layers");
    if (wanted && wanted != transformer->blocks.count)
        return error_new("args.num_layers is %" PRIu64 ", but there are %zu blocks, from %s to %s", wanted,
                         transformer->blocks.count, layer_name(transformer->blocks.items[0]),
                         layer_name(transformer->blocks.items[transformer->blocks.count - 1]));
    if (!transformer->norm)
        return error_new("the final norm is missing: no layer file holds a bare \"weight\"");
    if (!transformer->head && pickle_is_true(pickle_get(args, "untie_embeddings_and_output_weights")))
        return error_new("the untied head is missing: no layer file holds \"lm_head.weight\"");
    return NULL;
}

Error *pipeline_to_transformer(Arena *arena, const Pipeline *pipeline, Transformer *transformer) {
    *transformer = (Transformer){.pipeline = pipeline};
    transformer->is_gated = pickle_is_true(pickle_get(pipeline->args, "swiglu")) ||
                            pickle_is_true(pickle_get(pipeline->args, "glu_activation"));
    const Layer *previous = NULL;
    FOR_EACH (layer, pipeline->layers) {
        if (layer->role == LAYER_EMPTY)
            continue;
        TRY(place_layer(arena, layer, previous, transformer));
        previous = layer;
    }
    return check_complete(transformer);
}

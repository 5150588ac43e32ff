/* The megatron layout: a file for each target rank and stage, holding the nested dict of Megatron's legacy GPT. */
#include "checkpoint/format/megatron/megatron.h"
#include "flow/layout/layout_private.h"

#include <inttypes.h>
#include <string.h>

#define WORDS_KEY "word_embeddings.weight"
#define HEAD_PREFIX "lm_head."

/* The dicts that one target file is made of. */
typedef struct {
    Pickle *embedding, *encoder, *head;
} RankFile;

typedef struct {
    Conversion *conversion;
    Arena *arena;
    uint64_t tp, pp;
    RankFile *files; /* by stage, then rank */
    uint64_t vocabulary;
} Target;

static Error *check_divides(const Target *target, const char *key) {
    uint64_t count = pickle_count(target->conversion->transformer.pipeline->args, key);
    if (count % target->tp)
        return error_new("--tp %" PRIu64 " does not divide args.%s, which is %" PRIu64, target->tp, key, count);
    return NULL;
}

static Error *check_degrees(const Target *target) {
    const Transformer *transformer = &target->conversion->transformer;
    const Pickle *args = transformer->pipeline->args;
    if (transformer->blocks.count % target->pp)
        return error_new("--pp %" PRIu64 " does not divide the %zu blocks", target->pp, transformer->blocks.count);
    if (target->tp > MAX_TENSORS / transformer->blocks.count)
        return error_new("--tp %" PRIu64 " would pass the limit of 1,000,000 tensors", target->tp);
    /* Merging whole ranks never splits a head. */
    if (transformer->pipeline->rank_count % target->tp == 0)
        return NULL;
    if (!pickle_count(args, "num_attention_heads"))
        return error_new("--tp %" PRIu64 " could split a head: args has no num_attention_heads", target->tp);
    TRY(check_divides(target, "num_attention_heads"));
    TRY(check_divides(target, "num_key_value_heads"));
    return pickle_is_true(pickle_get(args, "group_query_attention")) ? check_divides(target, "num_query_groups") : NULL;
}

/* Joining a gated MLP plainly, or a plain one by halves, would load and compute garbage. */
static Error *check_gate(const Target *target, const ShardedLayer *layer) {
    const Transformer *transformer = &target->conversion->transformer;
    const Sharded *up = map_get(&layer->by_key, "mlp.dense_h_to_4h.weight");
    const Sharded *down = map_get(&layer->by_key, "mlp.dense_4h_to_h.weight");
    if (!up || !down || target->tp == up->rank_count || up->ranks[0]->rank != 2 || down->ranks[0]->rank != 2)
        return NULL;
    uint64_t rows = up->ranks[0]->shape[0], columns = down->ranks[0]->shape[1];
    if (rows == columns * (transformer->is_gated ? 2 : 1))
        return NULL;
    return error_new("\"%s\" in %s has %" PRIu64 " rows for a width of %" PRIu64 ", but by args.swiglu and "
                     "args.glu_activation the MLP is %s",
                     up->key, layer_file(up->layer, 0), rows, columns, transformer->is_gated ? "gated" : "not gated");
}

static void add_tensor(Arena *arena, Pickle *dict, const char *key, const Tensor *tensor) {
    pickle_add(arena, dict, pickle_new_string(arena, key), pickle_new_tensor(arena, tensor));
}

static Pickle *dict_for(const Target *target, LayerRole role, uint64_t stage, uint64_t rank) {
    const RankFile *file = &target->files[stage * target->tp + rank];
    return role == LAYER_EMBEDDING ? file->embedding : role == LAYER_HEAD ? file->head : file->encoder;
}

static const char *name_for(const Target *target, const Layer *layer, const char *prefix, const char *key) {
    if (layer->role == LAYER_HEAD && string_starts(key, HEAD_PREFIX))
        key += strlen(HEAD_PREFIX);
    return arena_format(target->arena, "%s%s", prefix, key);
}

static void place_tensor(Target *target, const Sharded *sharded, const char *name, uint64_t stage, uint64_t rank,
                         const Tensor *tensor) {
    LayerRole role = sharded->layer->role;
    add_tensor(target->arena, dict_for(target, role, stage, rank), name, tensor);
    if (role != LAYER_EMBEDDING || !string_equal(sharded->key, WORDS_KEY))
        return;
    target->vocabulary += tensor->rank ? tensor->shape[0] : 0;
    if (!target->conversion->transformer.head)
        add_tensor(target->arena, target->files[(target->pp - 1) * target->tp + rank].head, "weight", tensor);
}

static Error *place_values(Target *target, const Layer *layer, uint64_t stage, const char *prefix) {
    Arena *arena = target->arena;
    LayerValues values;
    TRY(layer_values(target->conversion, layer, &values));
    const Pickle **ranks = NEW_ARRAY(arena, const Pickle *, values.count ? target->tp : 0);
    FOR_EACH (value, values) {
        const Pickle *key = pickle_new_string(arena, name_for(target, layer, prefix, value->key));
        TRY(value_recut(value, target->conversion->transformer.pipeline->rank_count, target->tp, ranks));
        for (uint64_t rank = 0; rank < target->tp; rank++)
            pickle_add(arena, dict_for(target, layer->role, stage, rank), key, ranks[rank]);
    }
    return NULL;
}

static Error *place_layer(Target *target, const Layer *layer, uint64_t stage, const char *prefix) {
    ShardedLayer gathered;
    TRY(sharded_gather(target->conversion, layer, &gathered));
    TRY(check_gate(target, &gathered));
    const Tensor **ranks = NEW_ARRAY(target->arena, const Tensor *, target->tp);
    FOR_EACH (sharded, gathered.tensors) {
        const char *name = name_for(target, layer, prefix, (*sharded)->key);
        TRY(sharded_recut(target->arena, *sharded, target->tp, ranks));
        for (uint64_t rank = 0; rank < target->tp; rank++)
            place_tensor(target, *sharded, name, stage, rank, ranks[rank]);
    }
    return place_values(target, layer, stage, prefix);
}

static Error *place_layers(Target *target) {
    const Transformer *transformer = &target->conversion->transformer;
    Arena *arena = target->arena;
    target->files = NEW_ARRAY(arena, RankFile, target->tp * target->pp);
    for (uint64_t i = 0; i < target->tp * target->pp; i++)
        target->files[i] =
            (RankFile){pickle_new(arena, PICKLE_DICT), pickle_new(arena, PICKLE_DICT), pickle_new(arena, PICKLE_DICT)};

    TRY(place_layer(target, transformer->embedding, 0, ""));
    size_t per_stage = transformer->blocks.count / target->pp;
    for (size_t block = 0; block < transformer->blocks.count; block++) {
        const char *prefix = arena_format(arena, "layers.%zu.", block % per_stage);
        TRY(place_layer(target, transformer->blocks.items[block], block / per_stage, prefix));
    }
    TRY(place_layer(target, transformer->norm, target->pp - 1, "final_layernorm."));
    return transformer->head ? place_layer(target, transformer->head, target->pp - 1, "") : NULL;
}

static const Pickle *edit_args(const Target *target) {
    Arena *arena = target->arena;
    Pickle *args = pickle_copy(arena, target->conversion->transformer.pipeline->args);
    pickle_set(arena, args, "tensor_model_parallel_size", pickle_new_int(arena, (int64_t)target->tp));
    pickle_set(arena, args, "pipeline_model_parallel_size", pickle_new_int(arena, (int64_t)target->pp));
    if (target->conversion->options->release) {
        pickle_set(arena, args, "consumed_train_samples", pickle_new_int(arena, 0));
        pickle_set(arena, args, "consumed_valid_samples", pickle_new_int(arena, 0));
    }
    return args;
}

static const Pickle *nest_model(const Target *target, const RankFile *file) {
    Arena *arena = target->arena;
    Pickle *transformer = pickle_new(arena, PICKLE_DICT), *language_model = pickle_new(arena, PICKLE_DICT);
    pickle_set(arena, transformer, "language_model", language_model);
    pickle_set(arena, language_model, "embedding", file->embedding);
    pickle_set(arena, language_model, "encoder", file->encoder);
    if (!pickle_dict_length(file->head))
        return transformer;
    if (target->conversion->transformer.head)
        pickle_set(arena, language_model, "output_layer", file->head);
    else
        pickle_set(arena, transformer, "word_embeddings_for_head", file->head);
    return transformer;
}

static int64_t find_iteration(const Catalog *source) {
    int64_t step = source->step != NO_STEP ? source->step : name_step(path_base(source->path));
    return step != NO_STEP ? step : 0;
}

static Error *add_files(const Target *target) {
    Arena *arena = target->arena;
    Catalog *result = target->conversion->result;
    int64_t iteration = find_iteration(target->conversion->source);
    const char *folder = megatron_add_tracker(result, iteration, NULL);
    const Pickle *args = edit_args(target);
    for (uint64_t i = 0; i < target->tp * target->pp; i++) {
        Pickle *root = pickle_new(arena, PICKLE_DICT);
        pickle_set(arena, root, "model", nest_model(target, &target->files[i]));
        pickle_set(arena, root, "checkpoint_version", pickle_new_float(arena, 3.0));
        pickle_set(arena, root, "iteration", pickle_new_int(arena, iteration));
        pickle_set(arena, root, "args", args);

        Text name = {.arena = arena};
        text_format(&name, "mp_rank_%02" PRIu64, i % target->tp);
        if (target->pp > 1)
            text_format(&name, "_%03" PRIu64, i / target->tp);
        Model *model = NULL;
        TRY(torch_add_model(result, name.data, MEGATRON_WEIGHT_FILE, root,
                            target->conversion->transformer.pipeline->state, &model));
        megatron_place_model(result, model, folder, name.data);
    }
    return NULL;
}

/* Megatron pads the tokenizer's vocabulary to a multiple that depends on the degree, and rejects any other size. */
static void warn_of_padding(const Target *target) {
    const Pipeline *pipeline = target->conversion->transformer.pipeline;
    uint64_t words = pickle_count(pickle_get(torch_root(pipeline->state), "checkpoint_info"), "original_vocab_size");
    uint64_t multiple = 0, padded = 0;
    if (!words ||
        !checked_multiply(pickle_count(pipeline->args, "make_vocab_size_divisible_by"), target->tp, &multiple))
        return;
    if (!multiple || !checked_multiply(divide_up(words, multiple), multiple, &padded) || padded == target->vocabulary ||
        pickle_count(pipeline->args, "pad_vocab_size_to") == target->vocabulary)
        return;
    VEC_PUSH(target->arena, &target->conversion->result->warnings,
             arena_format(target->arena,
                          "the embedding keeps its %" PRIu64 " rows, but with %" PRIu64 " ranks Megatron pads the "
                          "vocabulary to %" PRIu64 "; run it with --make-vocab-size-divisible-by %" PRIu64,
                          target->vocabulary, target->tp, padded, target->vocabulary / target->tp));
}

Error *layout_megatron(Conversion *conversion) {
    const Options *options = conversion->options;
    Target target = {conversion, conversion->arena, .tp = max_u64(options->tp, 1), .pp = max_u64(options->pp, 1)};
    if (!conversion->transformer.pipeline->args)
        return error_new("Megatron's args are needed, and there are none in mp_rank_00_model_states.pt");
    TRY(check_degrees(&target));
    TRY(place_layers(&target));
    warn_of_padding(&target);
    return add_files(&target);
}

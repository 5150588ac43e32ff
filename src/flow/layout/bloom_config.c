/* The config.json of the bloom layout. A derived config goes through the same checks as a given one. */
#include "flow/layout/layout_private.h"

#include <inttypes.h>
#include <math.h>

#define CONFIG_FILE "config.json"

typedef struct {
    Arena *arena;
    Span text;
    const cJSON *given; /* as it was before any edit */
} Config;

static Error *config_set(Config *config, const char *key, const char *json) {
    return json_set_member(config->arena, config->text, key, json, &config->text);
}

static void derive_number(Text *text, const char *key, const Pickle *args, const char *argument, double fallback) {
    double value = 0;
    text_format(text, "  \"%s\": ", key);
    size_t start = text->length;
    text_double(text, pickle_to_double(pickle_get(args, argument), &value) && isfinite(value) ? value : fallback);
    /* Transformers checks that these are floats. */
    text_add(text, string_matches(text->data + start, "*[.e]*") ? ",\n" : ".0,\n");
}

static Span derive_config(Arena *arena, const Pipeline *pipeline) {
    const char *residual = "apply_residual_connection_post_layernorm";
    Text text = {.arena = arena};
    text_add(&text, "{\n  \"model_type\": \"bloom\",\n  \"architectures\": [\"BloomForCausalLM\"],\n");
    derive_number(&text, "layer_norm_epsilon", pipeline->args, "layernorm_epsilon", 1e-5);
    derive_number(&text, "initializer_range", pipeline->args, "init_method_std", 0.02);
    derive_number(&text, "hidden_dropout", pipeline->args, "hidden_dropout", 0);
    derive_number(&text, "attention_dropout", pipeline->args, "attention_dropout", 0);
    text_format(&text, "  \"%s\": %s,\n", residual,
                pickle_is_true(pickle_get(pipeline->args, residual)) ? "true" : "false");
    text_add(&text, "  \"bos_token_id\": 1,\n  \"eos_token_id\": 2,\n  \"slow_but_exact\": false,\n");
    text_format(&text, "  \"pretraining_tp\": %" PRIu64 "\n}\n", pipeline->rank_count);
    return (Span){text.data, text.length};
}

/* Checks a size under its name and its alias, and adds it if it has neither. *size is 0 where only the config knows. */
static Error *settle_size(Config *config, const char *key, const char *alias, uint64_t *size) {
    const char *const names[] = {key, alias};
    bool is_given = false;
    for (size_t i = 0; i < COUNT_OF(names) && names[i]; i++) {
        const cJSON *item = json_get(config->given, names[i]);
        uint64_t given = 0;
        if (!item || (names[i] == alias && cJSON_IsNull(item)))
            continue;
        if (!json_to_count(item, &given) || !given)
            return error_new("%s is not a count", names[i]);
        if (*size && given != *size)
            return error_new("%s is %" PRIu64 ", but the checkpoint has %" PRIu64, names[i], given, *size);
        *size = given;
        is_given = true;
    }
    return is_given || !*size ? NULL : config_set(config, key, arena_format(config->arena, "%" PRIu64, *size));
}

static Error *settle_sizes(Config *config, const Transformer *transformer, BloomSizes sizes) {
    uint64_t layers = transformer->blocks.count,
             heads = pickle_count(transformer->pipeline->args, "num_attention_heads");
    TRY(settle_size(config, "vocab_size", NULL, &sizes.vocabulary));
    TRY(settle_size(config, "hidden_size", "n_embed", &sizes.hidden));
    TRY(settle_size(config, "n_layer", "num_hidden_layers", &layers));
    TRY(settle_size(config, "n_head", "num_attention_heads", &heads));
    if (!heads)
        return error_new("n_head is unknown: shapes do not show it, and no mp_rank file has args.num_attention_heads\n"
                         "Give a config that has it: --assets config.json");
    if (sizes.hidden % heads || heads % transformer->pipeline->rank_count)
        return error_new("n_head is %" PRIu64 ", which does not fit a hidden size of %" PRIu64 " on %" PRIu64 " ranks",
                         heads, sizes.hidden, transformer->pipeline->rank_count);
    return NULL;
}

/* Transformers casts the weights to the config's dtype, so the two must agree. Its newer key wins. */
static Error *settle_dtype(Config *config, DType stored, DType *asked) {
    static const char *const keys[] = {"dtype", "torch_dtype"};
    for (size_t i = 0; i < COUNT_OF(keys) && !*asked; i++) {
        const char *name = json_get_string(config->given, keys[i]);
        if (name && (!(*asked = dtype_from_name(name)) || dtype_info(*asked)->kind != KIND_FLOAT))
            return error_new("%s is \"%s\", which is not a float dtype", keys[i], name);
    }
    const char *json = arena_format(config->arena, "\"%s\"", dtype_info(*asked ? *asked : stored)->name);
    bool has_new_key = json_get(config->given, "dtype");
    if (has_new_key)
        TRY(config_set(config, "dtype", json));
    return has_new_key && !json_get(config->given, "torch_dtype") ? NULL : config_set(config, "torch_dtype", json);
}

static Error *settle(Config *config, const Conversion *conversion, BloomSizes sizes, DType *dtype) {
    if (!cJSON_IsObject(config->given))
        return error_new("it is not a JSON object");
    const char *type = json_get_string(config->given, "model_type");
    if (!type)
        TRY(config_set(config, "model_type", "\"bloom\""));
    else if (!string_equal(type, "bloom"))
        return error_new("model_type is \"%s\"", type);
    TRY(settle_sizes(config, &conversion->transformer, sizes));
    *dtype = conversion->options->dtype;
    return settle_dtype(config, sizes.dtype, dtype);
}

Error *bloom_add_config(Conversion *conversion, BloomSizes sizes, DType *dtype) {
    Arena *arena = conversion->arena;
    const SideFile *asset = conversion->assets ? catalog_side_file(conversion->assets, CONFIG_FILE) : NULL;
    Config config = {.arena = arena};
    if (asset) {
        TRY(json_read(arena, asset->bytes, conversion->reading, &config.given, &config.text));
        TRY_IN(settle(&config, conversion, sizes, dtype), "%s", asset->bytes->name);
    } else {
        config.text = derive_config(arena, conversion->transformer.pipeline);
        TRY(json_parse(arena, config.text, &config.given));
        TRY(settle(&config, conversion, sizes, dtype));
    }
    const Bytes *bytes = bytes_memory(arena, CONFIG_FILE, config.text.start, config.text.length);
    VEC_PUSH(arena, &conversion->result->side_files, (SideFile){.path = CONFIG_FILE, .bytes = bytes});
    return NULL;
}

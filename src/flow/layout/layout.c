#include "flow/layout/layout_private.h"

#define BIT(option) (1ULL << (option))
#define LAYOUT_OPTIONS (BIT(OPTION_TP) | BIT(OPTION_PP) | BIT(OPTION_RELEASE) | BIT(OPTION_TP_RULE))

typedef struct {
    const char *name;
    Error *(*convert)(Conversion *conversion);
    uint64_t refused_options;
    const char *only_format; /* NULL for any */
    bool makes_config;
} Layout;

static const Layout layouts[] = {
    {"megatron", layout_megatron, BIT(OPTION_BARE) | BIT(OPTION_SHARD_SIZE), "torch", false},
    {"bloom", layout_bloom, LAYOUT_OPTIONS & ~BIT(OPTION_TP), NULL, true},
};

/* The name of the first of those options that was given, or NULL. */
static const char *first_given(const Options *options, uint64_t among) {
    for (OptionId id = 0; id <= OPTION_TP_RULE; id++)
        if ((among & BIT(id)) && options_has(options, id) && (id != OPTION_RELEASE || options->release))
            return option_info(id)->name;
    return NULL;
}

static Error *check_options(const Options *options, const Layout *layout) {
    const char *misfit = first_given(options, layout->refused_options);
    if (misfit)
        return error_usage("--%s does not apply to --layout %s", misfit, layout->name);
    if (options->format && layout->only_format && !string_equal(options->format, layout->only_format))
        return error_usage("--format %s does not apply to --layout %s", options->format, layout->name);
    return sharded_check_rules(&options->given[OPTION_TP_RULE]);
}

/* Below version 2, the rows of the query, key and value weights are in an order that neither layout has. */
static Error *check_version(const Pipeline *pipeline) {
    double version = 0;
    if (pipeline->state && pickle_to_double(pickle_get(torch_root(pipeline->state), "checkpoint_version"), &version) &&
        version < 2)
        return error_new("its checkpoint_version is %g, which orders the attention weights differently\n"
                         "Load and save it with Megatron first",
                         version);
    return NULL;
}

static Catalog *derive_catalog(Arena *arena, const Catalog *source) {
    Catalog *catalog = catalog_new(arena, source->path);
    catalog->step = source->step;
    catalog->facts = source->facts;
    catalog->hides_train_state = true;
    FOR_EACH (warning, source->warnings)
        VEC_PUSH(arena, &catalog->warnings, *warning);
    return catalog;
}

static Error *convert(const Layout *layout, Conversion *conversion) {
    const Pipeline *pipeline = pipeline_of(conversion->source);
    if (!pipeline)
        return error_new("it is not a Megatron-DeepSpeed folder of layer_*-model_states.pt files");
    TRY(check_version(pipeline));
    TRY(pipeline_to_transformer(conversion->arena, pipeline, &conversion->transformer));
    FOR_EACH (layer, pipeline->layers) {
        if (layer->role == LAYER_EMPTY)
            TRY(layer_refuse_values(conversion, layer, "a GPT model"));
    }
    conversion->result = derive_catalog(conversion->arena, conversion->source);
    return layout->convert(conversion);
}

Error *transform_apply(Arena *arena, Reading *reading, const Options *options, const Catalog *assets,
                       const Catalog *source, const Catalog **result, bool *uses_config) {
    *result = source;
    *uses_config = false;
    if (!options->layout) {
        const char *stray = first_given(options, LAYOUT_OPTIONS);
        return stray ? error_usage("--%s needs --layout megatron", stray) : NULL;
    }
    for (const Layout *layout = layouts; layout < layouts + COUNT_OF(layouts); layout++) {
        if (!string_equal(layout->name, options->layout))
            continue;
        Conversion conversion = {arena, reading, options, assets, source, .result = NULL};
        TRY(check_options(options, layout));
        TRY_IN(convert(layout, &conversion), "--layout %s", layout->name);
        *result = conversion.result;
        *uses_config = layout->makes_config;
        return NULL;
    }
    return error_usage("there is no layout \"%s\"", options->layout);
}

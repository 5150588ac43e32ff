/* Saving a recipe. Every option is spelled out, so that a later change of a default cannot change what it gives. */
#include "flow/recipe/parameters.h"
#include "flow/source/fingerprint.h"

#include <inttypes.h>
#include <string.h>

static void write_value(Text *text, const OptionInfo *info, const char *value) {
    int64_t number;
    if (!info->argument)
        text_add(text, value);
    else if (string_starts(info->argument, "N") && string_to_count(value, &number))
        text_format(text, "%" PRId64, number);
    else
        json_quote_path(text, value);
}

static void write_option(Text *text, OptionId id, Strings values) {
    const OptionInfo *info = option_info(id);
    bool repeats = info->flags & OPTION_REPEATS;
    const char *usual = option_default(text->arena, id);
    if (!values.count && usual)
        values = (Strings){&usual, 1, 1};
    text_format(text, "\n    \"%s\": %s", info->name, repeats ? "[" : values.count ? "" : "null");
    FOR_EACH (value, values) {
        text_add(text, value == values.items ? "" : ", ");
        write_value(text, info, *value);
    }
    text_add(text, repeats ? "]" : "");
}

/* Where a tensor may lack sources, a divisor of 1 alone would not tell no-normalize from weights that sum to 1. */
static bool needs_no_normalize(const Recipe *recipe) {
    double sum = 0;
    FOR_EACH (ingredient, recipe->ingredients)
        sum += ingredient->weight;
    return recipe->is_plain && recipe->has_fixed_divisor && recipe->divisor == sum;
}

static void write_options(const Recipe *recipe, Text *text) {
    const char *separator = "";
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        Strings values = recipe->options.given[id], in_force = recipe_method_option(text->arena, recipe, id);
        const char *value = NULL;
        /* Repeated sources were merged, which may have moved the template. */
        if (id == OPTION_TEMPLATE && (values.count || recipe->template + 1 != recipe->ingredients.count))
            value = recipe->template == recipe_source_count(recipe)
                        ? "base"
                        : arena_format(text->arena, "%zu", recipe->template);
        else if (id == OPTION_BASE && recipe->has_base)
            value = recipe->ingredients.items[recipe_source_count(recipe)].candidate.source->catalog->path;
        else if (in_force.count)
            values = in_force;
        else if (id == OPTION_NO_NORMALIZE && needs_no_normalize(recipe))
            value = "true";
        else if (option_info(id)->flags & (OPTION_SELECTS | OPTION_MOUNT_WIDE | OPTION_MERGES))
            continue;
        text_add(text, separator);
        write_option(text, id, value ? (Strings){&value, 1, 1} : values);
        separator = ",";
    }
}

static void write_weight(const Recipe *recipe, const Ingredient *ingredient, Text *text) {
    if (recipe_has_alpha_gradient(recipe))
        return;
    const char *quote = ingredient->stated.count > 1 ? "\"" : "";
    text_format(text, ", \"weight\": %s", quote);
    if (recipe->is_plain)
        text_double(text, ingredient->weight);
    else
        gradient_write(text, &ingredient->stated);
    text_add(text, quote);
}

static Error *write_sources(const Recipe *recipe, Cache *cache, Text *text) {
    size_t count = recipe->ingredients.count;
    Source **sources = NEW_ARRAY(text->arena, Source *, count);
    for (size_t i = 0; i < count; i++)
        sources[i] = recipe->ingredients.items[i].candidate.source;
    Strings fingerprints;
    TRY(fingerprint_sources(text->arena, sources, count, cache, &fingerprints));
    for (size_t i = 0; i < recipe_source_count(recipe); i++) {
        const Ingredient *ingredient = &recipe->ingredients.items[i];
        text_format(text, "%s\n    {\"path\": ", i ? "," : "");
        json_quote_path(text, sources[i]->catalog->path);
        if (ingredient->candidate.step == NO_STEP)
            text_add(text, ", \"step\": null");
        else
            text_format(text, ", \"step\": %" PRId64, ingredient->candidate.step);
        write_weight(recipe, ingredient, text);
        text_format(text, ", \"fingerprint\": \"%s\"}", fingerprints.items[i]);
    }
    text_add(text, "\n  ]");
    if (recipe->has_base)
        text_format(text, ",\n  \"base-fingerprint\": \"%s\"", fingerprints.items[count - 1]);
    return NULL;
}

Error *recipe_file_write(const Recipe *recipe, const Catalog *assets, Cache *cache, Text *text) {
    text_format(text, "{\n  \"avgfs\": %d,\n  \"sources\": [", RECIPE_VERSION);
    TRY(write_sources(recipe, cache, text));
    if (recipe->is_plain) {
        text_add(text, ",\n  \"divisor\": ");
        text_double(text, recipe->divisor);
    }
    if (options_has(&recipe->options, OPTION_ASSETS)) {
        const char *fingerprint;
        TRY(fingerprint_assets(text->arena, assets, cache, &fingerprint));
        text_format(text, ",\n  \"assets-fingerprint\": \"%s\"", fingerprint);
    }
    text_add(text, ",\n  \"options\": {");
    write_options(recipe, text);
    text_add(text, "\n  }\n}\n");
    return NULL;
}

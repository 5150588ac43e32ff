/* Recipes that are more than one weighted average for all tensors. */
#include "checkpoint/naming/adapters.h"
#include "flow/recipe/merging_private.h"
#include "flow/recipe/parameters.h"

#include <math.h>

static bool holds_factors(const Source *source) {
    AUTO(arena) Arena *scratch = arena_new();
    FOR_EACH (model, source->catalog->models) {
        FactorName factor;
        FOR_EACH (entry, (*model)->entries) {
            if (name_as_down_factor(scratch, entry->name, &factor))
                return true;
        }
    }
    return false;
}

/* Adapters need their base to be models at all, even under a method that takes no differences from it. */
static bool adapts_base(const Selection *selection) {
    FOR_EACH (candidate, selection->chosen) {
        if (holds_factors(candidate->source))
            return !holds_factors(selection->base.source);
    }
    return false;
}

Error *merging_choose(Recipe *recipe, const Selection *selection) {
    const Options *options = &recipe->options;
    const Method *method = recipe->method = method_of(options);
    size_t count = selection->chosen.count;
    TRY(method_check_options(options));
    TRY(parameters_check_counts(options, count));
    recipe->rule = method_rule(options);
    recipe->has_base = selection->base.source && (method->base != BASE_NONE || adapts_base(selection));
    if (selection->base.source && !recipe->has_base && !options->is_base_inherited)
        return error_usage(
            "the method %s takes no base: give every model as a source\n%s works on differences from one.",
            method->name, method->rule.weighing == WEIGH_SLERP ? "nuslerp" : "multislerp");
    recipe->is_merge = recipe->has_base || !method_is_linear(method);
    recipe->is_plain = !recipe->is_merge && parameters_are_uniform(options);
    Weighing weighing = method->rule.weighing;
    if ((weighing == WEIGH_SLERP || weighing == WEIGH_NUSLERP) && count != 2)
        return error_usage("the method %s needs two sources, but %zu %s selected; multislerp takes any number",
                           method->name, count, count == 1 ? "is" : "are");
    if (weighing == WEIGH_MODEL_STOCK && count < 2)
        return error_usage("the method model-stock needs at least two sources beside the base");
    if (recipe->is_merge && count > MAX_MERGED_SOURCES)
        return error_usage("%zu sources are over the limit of %d for a merge with a method or a base", count,
                           MAX_MERGED_SOURCES);
    return NULL;
}

/* A plain recipe that was saved says by its divisor whether it normalizes. */
static Error *inherit_divisor(Recipe *recipe, double sum) {
    const Options *options = &recipe->options;
    double own = options->weighting.divisor;
    if (own == 0 || (own == sum && !options->weighting.is_fixed) || !method_uses(recipe->method, OPTION_NORMALIZE) ||
        options_has(options, OPTION_NORMALIZE) || options_has(options, OPTION_NO_NORMALIZE))
        return NULL;
    recipe->rule.normalizes = false;
    return own == 1 ? NULL
                    : error_usage("a recipe's \"divisor\" does not go with a method, a base or weights that vary; "
                                  "divide the weights by it instead");
}

static bool has_strength(const Gradients *weights) {
    bool has = false;
    FOR_EACH (weight, *weights) {
        FOR_EACH (point, *weight)
            has |= *point != weight->items[0] || (*point != 0 && *point != 1);
    }
    return has;
}

/* Whoever gives one adapter the weight 0.5 means half of it, but a lone weight would be divided by itself. */
static Error *check_lone_weight(const Recipe *recipe) {
    const Options *options = &recipe->options;
    const Parameter *weights = &options->parameters[PARAMETER_WEIGHT];
    if (!recipe->has_base || recipe_source_count(recipe) != 1 || !recipe->rule.normalizes ||
        options_has(options, OPTION_NORMALIZE))
        return NULL;
    bool is_lost = has_strength(&weights->values);
    FOR_EACH (rule, weights->rules)
        is_lost |= has_strength(&rule->values);
    if (!is_lost)
        return NULL;
    return command_hint(
        error_usage("the method %s divides by the sum of the weights, so the weight of a lone source "
                    "would have no effect\n--no-normalize multiplies its difference from the base by the weight.",
                    recipe->method->name),
        recipe->command, "--no-normalize");
}

Error *merging_settle(Arena *arena, Recipe *recipe) {
    const Options *options = &recipe->options;
    const Parameter *weights = &options->parameters[PARAMETER_WEIGHT];
    bool varies = weights->rules.count || options_has(options, OPTION_ALPHA_FOR) || parameters_have_gradient(options);
    double sum = 0, magnitude = 0;
    for (size_t i = 0; i < recipe_source_count(recipe); i++) {
        Ingredient *ingredient = &recipe->ingredients.items[i];
        if (options->weighting.kind == WEIGHTS_LIST)
            ingredient->stated = weights->values.items[i];
        else
            VEC_PUSH(arena, &ingredient->stated, ingredient->weight);
        sum += ingredient->weight;
        FOR_EACH (point, ingredient->stated)
            magnitude += fabs(*point);
        ingredient->weight = varies || ingredient->weight != 0;
    }
    if (!isfinite(magnitude))
        return error_usage("the weights are too large to add up");
    if (!varies && recipe->rule.weighing != WEIGH_AS_GIVEN && fabs(sum) <= magnitude * 0x1p-50)
        return error_usage("the weights sum to 0, but the method %s divides them by their sum", recipe->method->name);
    TRY(inherit_divisor(recipe, sum));
    TRY(check_lone_weight(recipe));
    recipe->divisor = 1;
    recipe->has_fixed_divisor = !recipe->is_merge && !recipe->rule.normalizes;
    return NULL;
}

static const char *flag_text(bool value) {
    return value ? "true" : "false";
}

static const char *default_of(const Recipe *recipe, OptionId id) {
    for (ParameterId parameter = 0; parameter < PARAMETER_COUNT; parameter++) {
        if (parameter_option(parameter) == id && (id != OPTION_SCALE || recipe->has_base))
            return parameter_default(parameter);
    }
    return id == OPTION_SEED ? "0" : NULL;
}

bool recipe_has_alpha_gradient(const Recipe *recipe) {
    const Gradients *alpha = &recipe->options.parameters[PARAMETER_ALPHA].values;
    return alpha->count && alpha->items[0].count > 1;
}

Strings recipe_method_option(Arena *arena, const Recipe *recipe, OptionId id) {
    Strings values = {0};
    bool applies = id == OPTION_ALPHA ? recipe_has_alpha_gradient(recipe)
                                      : id == OPTION_NORMALIZE || option_info(id)->flags & OPTION_MERGES;
    if (!applies || !method_uses(recipe->method, id) || id == OPTION_NO_RESCALE || id == OPTION_BASE ||
        (recipe->is_plain && id != OPTION_METHOD && id != OPTION_TOKENIZER))
        return values;
    const char *value = id == OPTION_METHOD                 ? recipe->method->name
                        : id == OPTION_NORMALIZE            ? flag_text(recipe->rule.normalizes)
                        : id == OPTION_RESCALE              ? flag_text(recipe->rule.rescales)
                        : options_has(&recipe->options, id) ? NULL
                                                            : default_of(recipe, id);
    if (!value)
        return recipe->options.given[id];
    VEC_PUSH(arena, &values, value);
    return values;
}

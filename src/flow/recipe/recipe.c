/* Weighting the selected sources. */
#include "flow/recipe/merging_private.h"
#include "flow/recipe/parameters.h"
#include "flow/recipe/power_ema.h"

#include <inttypes.h>
#include <math.h>

/* The learning-rate decay that a wsm weighting stands in for, from 1 at x = 0 to 0 at x = 1. */
static double decay(WsmCurve curve, double x) {
    return curve == WSM_LINEAR ? 1 - x : curve == WSM_COSINE ? (1 + cos(M_PI * x)) / 2 : 1 - sqrt(x);
}

static void fill_weights(const Weighting *weighting, double *weights, size_t count) {
    for (size_t i = count; i-- > 0;) {
        switch (weighting->kind) {
        case WEIGHTS_UNIFORM:
        case WEIGHTS_POWER_EMA: /* follows the steps, not the order */
            weights[i] = 1;
            break;
        case WEIGHTS_LIST:
            weights[i] = weighting->list.items[i];
            break;
        case WEIGHTS_RAMP:
            weights[i] = (double)(i + 1);
            break;
        case WEIGHTS_EMA:
            weights[i] = i + 1 == count ? 1 : weighting->decay * weights[i + 1];
            break;
        case WEIGHTS_WSM:
            /* Through float32, so that the last bits of libm's cosine do not matter. */
            weights[i] = (float)(decay(weighting->curve, (double)i / (double)count) -
                                 decay(weighting->curve, (double)(i + 1) / (double)count));
            break;
        }
    }
}

/* The list as it would have to be if it followed the order typed. */
static const char *weights_in_recipe_order(Arena *arena, const Candidates *chosen, const Gradients *typed) {
    Text list = {.arena = arena};
    FOR_EACH (own, *chosen) {
        size_t position = 0;
        FOR_EACH (other, *chosen)
            position += other->typed_at < own->typed_at || (other->typed_at == own->typed_at && other < own);
        text_add(&list, list.length ? "," : "");
        gradient_write(&list, &typed->items[position]);
    }
    return text_string(&list);
}

/* weights is NULL where other parameters depend on the order. */
static Error *check_typed_order(Arena *arena, const SourceSet *set, const Candidates *chosen, const Gradients *weights,
                                const Command *command) {
    bool is_as_typed = true;
    for (size_t i = 1; i < chosen->count; i++)
        is_as_typed &= chosen->items[i - 1].typed_at <= chosen->items[i].typed_at;
    if (is_as_typed)
        return NULL;
    Error *error =
        !weights
            ? error_usage("alpha, and a value for each source, follow recipe order, which is by step, but the "
                          "sources were given in another order")
            : error_usage("a list of weights follows recipe order, which is by step, but the sources were given in "
                          "another order.\nIf the weights follow the order that you gave, they become: %s",
                          weights_in_recipe_order(arena, chosen, weights));
    if (!command)
        return error_hint(error, "To give weights in a path, mount the sources in recipe order, or their run folder.");
    Text sources = {.arena = arena};
    FOR_EACH (candidate, set->candidates) {
        text_add(&sources, *candidate->label == '-' ? " ./" : " ");
        text_shell_word(&sources, candidate->label);
    }
    if (sources.length > LONGEST_COMMAND / 2 || (!command->head && !command->is_recipe))
        return error_hint(error, "Give the sources in recipe order, or as a run folder or a quoted glob.");
    if (command->is_recipe)
        return error_hint(error, "Give each source in the recipe its own \"weight\", or list them in this order:\n %s",
                          sources.data);
    return error_hint(error, "Give the sources in recipe order, with the weights that you mean:\n  %s%s%s%s",
                      command->head, sources.data, *command->tail ? " " : "", command->tail);
}

static size_t add_ingredient(Arena *arena, Recipe *recipe, Candidate candidate, double weight) {
    FOR_EACH (known, recipe->ingredients) {
        if (recipe->is_plain && known->candidate.source == candidate.source) {
            known->weight += weight;
            known->times++;
            return (size_t)(known - recipe->ingredients.items);
        }
    }
    source_hold(arena, candidate.source);
    candidate.label = arena_string(arena, candidate.label);
    VEC_PUSH(arena, &recipe->ingredients, (Ingredient){candidate, weight, .times = 1});
    return recipe->ingredients.count - 1;
}

static Error *settle_divisor(Recipe *recipe) {
    double sum = 0, magnitude = 0;
    FOR_EACH (ingredient, recipe->ingredients) {
        sum += ingredient->weight;
        magnitude += fabs(ingredient->weight);
    }
    const Options *options = &recipe->options;
    bool is_told = options_has(options, OPTION_NORMALIZE) || options_has(options, OPTION_NO_NORMALIZE);
    double own = is_told ? 0 : options->weighting.divisor;
    recipe->has_fixed_divisor = options->no_normalize || (own != 0 && (own != sum || options->weighting.is_fixed));
    recipe->divisor = options->no_normalize ? 1 : own != 0 ? own : sum;
    if (!isfinite(magnitude))
        return error_usage("the weights are too large to add up");
    if (magnitude == 0)
        return error_usage("every weight is 0, so there is nothing to average");
    /* 0.1 + 0.2 - 0.3 is not 0 in binary, but it was meant to be. */
    if (!recipe->has_fixed_divisor && fabs(sum) <= magnitude * 0x1p-50)
        return error_hint(error_usage("the weights sum to 0, so they cannot be normalised"),
                          "To use them as they are: --no-normalize");
    return NULL;
}

/* A position among the chosen sources and then the base. */
static Error *choose_template(const Recipe *recipe, size_t source_count, uint64_t *template) {
    const Options *options = &recipe->options;
    int64_t wanted = options_has(options, OPTION_TEMPLATE) ? options->template : TEMPLATE_BASE;
    if (wanted == TEMPLATE_BASE && options_has(options, OPTION_TEMPLATE) && !options_has(options, OPTION_BASE))
        return error_usage("the template cannot be the base, as there is none");
    *template = wanted >= 0                                   ? (uint64_t)wanted
                : wanted == TEMPLATE_BASE && recipe->has_base ? source_count
                                                              : source_count - 1;
    if (*template >= source_count + recipe->has_base)
        return error_usage("there is no template %" PRIu64 ": %zu sources are selected, counted from 0", *template,
                           source_count);
    return NULL;
}

Error *recipe_make(Arena *arena, const Selection *selection, const Options *options, const Command *command,
                   Recipe *recipe) {
    *recipe = (Recipe){.options = *options, .command = command};
    Candidates chosen = selection->chosen;
    FOR_EACH (warning, selection->warnings)
        VEC_PUSH(arena, &recipe->warnings, arena_string(arena, *warning));
    TRY(merging_choose(recipe, selection));
    const Weighting *weighting = &options->weighting;
    if (weighting->kind == WEIGHTS_LIST && weighting->list.count != chosen.count)
        return error_usage("there are %zu weights for %zu selected sources; give one for each%s", weighting->list.count,
                           chosen.count, recipe->has_base ? ", and none for the base" : "");
    if (weighting->kind == WEIGHTS_LIST && (command || weighting->is_from_path))
        TRY(check_typed_order(arena, selection->set, &chosen, &options->parameters[PARAMETER_WEIGHT].values, command));
    if (parameters_depend_on_order(options) && (command || options->has_lists_from_path))
        TRY(check_typed_order(arena, selection->set, &chosen, NULL, command));
    uint64_t template = 0;
    TRY(choose_template(recipe, chosen.count, &template));
    double *weights = NEW_ARRAY(arena, double, chosen.count);
    fill_weights(weighting, weights, chosen.count);
    if (weighting->kind == WEIGHTS_POWER_EMA)
        TRY(power_ema_weights(selection, options, weights));
    else if (options_has(options, OPTION_SOURCE_EMA) && !weighting->is_from_path)
        return error_usage("the option source-ema needs the width to be made, as in --weights power-ema:0.1");
    FOR_EACH (alpha, options->parameters[PARAMETER_ALPHA].values) {
        weights[0] = 1 - alpha->items[0];
        weights[1] = alpha->items[0];
    }
    for (size_t i = 0; i < chosen.count + recipe->has_base; i++) {
        size_t position = i < chosen.count ? add_ingredient(arena, recipe, chosen.items[i], weights[i])
                                           : add_ingredient(arena, recipe, selection->base, 1);
        if (i == template)
            recipe->template = position;
    }
    return recipe->is_plain ? settle_divisor(recipe) : merging_settle(arena, recipe);
}

#include "flow/recipe/parameters.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    OptionId option, pattern_option;
    const char *spelled;
    double usual;
} kinds[PARAMETER_COUNT] = {
    [PARAMETER_WEIGHT] = {OPTION_WEIGHTS, OPTION_WEIGHTS_FOR, NULL, 1},
    [PARAMETER_ALPHA] = {OPTION_ALPHA, OPTION_ALPHA_FOR, NULL, 0.5},
    [PARAMETER_DENSITY] = {OPTION_DENSITY, OPTION_DENSITY_FOR, "1", 1},
    [PARAMETER_SCALE] = {OPTION_SCALE, OPTION_SCALE_FOR, "1", 1},
    [PARAMETER_GAMMA] = {OPTION_GAMMA, OPTION_COUNT, "0.01", 0.01},
    [PARAMETER_EPSILON] = {OPTION_EPSILON, OPTION_COUNT, "0.15", 0.15},
};

OptionId parameter_option(ParameterId id) {
    return kinds[id].option;
}

OptionId parameter_pattern_option(ParameterId id) {
    return kinds[id].pattern_option;
}

const char *parameter_default(ParameterId id) {
    return kinds[id].spelled;
}

void gradient_write(Text *text, const Gradient *gradient) {
    FOR_EACH (point, *gradient) {
        text_add(text, point == gradient->items ? "" : "~");
        text_double(text, *point);
    }
}

static bool has_gradient(const Gradients *values) {
    bool has = false;
    FOR_EACH (value, *values)
        has |= value->count > 1;
    return has;
}

bool parameters_have_gradient(const Options *options) {
    bool has = false;
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++) {
        has |= has_gradient(&options->parameters[id].values);
        FOR_EACH (rule, options->parameters[id].rules)
            has |= has_gradient(&rule->values);
    }
    return has;
}

bool parameters_are_uniform(const Options *options) {
    bool has_rules = false;
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++)
        has_rules |= options->parameters[id].rules.count > 0;
    return !has_rules && !parameters_have_gradient(options) && !options->slices.count;
}

bool parameters_depend_on_order(const Options *options) {
    bool depends = options_has(options, OPTION_ALPHA) || options_has(options, OPTION_ALPHA_FOR);
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++) {
        depends |= id != PARAMETER_WEIGHT && options->parameters[id].values.count > 1;
        FOR_EACH (rule, options->parameters[id].rules)
            depends |= rule->values.count > 1;
    }
    FOR_EACH (ranges, options->slices)
        depends |= ranges->count > 1;
    return depends;
}

static Error *check_count(const Options *options, ParameterId id, OptionId option, size_t count, size_t source_count) {
    const char *name = option_info(option)->name;
    if (id == PARAMETER_ALPHA && source_count != 2)
        return error_usage("the option %s needs two sources, but %zu are selected; give --weights instead", name,
                           source_count);
    bool is_shared = id == PARAMETER_ALPHA || id == PARAMETER_SCALE || method_of(options)->rule.sieve == SIEVE_VARIANCE;
    if (is_shared && count != 1)
        return error_usage("the option %s takes one value for all the sources here, not %zu\n"
                           "For a gradient over the layers, join the values with ~, as in 0~0.5~1.",
                           name, count);
    if (count != source_count && (count != 1 || id == PARAMETER_WEIGHT))
        return error_usage("the option %s has %zu values for %zu selected sources; give one for each", name, count,
                           source_count);
    return NULL;
}

Error *parameters_check_counts(const Options *options, size_t source_count) {
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++) {
        const Parameter *parameter = &options->parameters[id];
        if (id != PARAMETER_WEIGHT && parameter->values.count)
            TRY(check_count(options, id, kinds[id].option, parameter->values.count, source_count));
        FOR_EACH (rule, parameter->rules)
            TRY(check_count(options, id, kinds[id].pattern_option, rule->values.count, source_count));
    }
    return NULL;
}

PatternUses pattern_uses_new(Arena *arena, const Options *options) {
    PatternUses uses;
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++)
        uses.matched[id] = NEW_ARRAY(arena, bool, options->parameters[id].rules.count);
    return uses;
}

static double gradient_at(const Gradient *gradient, double depth) {
    double place = depth * (double)(gradient->count - 1), fraction = place - floor(place);
    const double *points = gradient->items + (size_t)place;
    return fraction == 0 ? points[0] : (1 - fraction) * points[0] + fraction * points[1];
}

typedef struct {
    const Recipe *recipe;
    double depth;
    VEC(const Gradients *) matches[PARAMETER_COUNT]; /* in the order given */
} Resolver;

static const Gradient *value_for(const Gradients *values, size_t source) {
    const Gradient *value = values->count ? &values->items[values->count > 1 ? source : 0] : NULL;
    return value && value->count ? value : NULL;
}

static const Gradient *value_by_pattern(const Resolver *resolver, ParameterId id, size_t source) {
    FOR_EACH (values, resolver->matches[id]) {
        if (value_for(*values, source))
            return value_for(*values, source);
    }
    return NULL;
}

/* 0 if the method does not use it. */
static double resolve(const Resolver *resolver, ParameterId id, size_t source) {
    const Gradient *value = value_by_pattern(resolver, id, source);
    value = value ? value : value_for(&resolver->recipe->options.parameters[id].values, source);
    return value                                                     ? gradient_at(value, resolver->depth)
           : method_uses(resolver->recipe->method, kinds[id].option) ? kinds[id].usual
                                                                     : 0;
}

static double resolve_weight(const Resolver *resolver, size_t source) {
    const Recipe *recipe = resolver->recipe;
    const Gradient *weight = value_by_pattern(resolver, PARAMETER_WEIGHT, source);
    if (weight || !(options_has(&recipe->options, OPTION_ALPHA) || value_by_pattern(resolver, PARAMETER_ALPHA, 0)))
        return gradient_at(weight ? weight : &recipe->ingredients.items[source].stated, resolver->depth);
    double alpha = resolve(resolver, PARAMETER_ALPHA, 0);
    return source ? alpha : 1 - alpha;
}

static Error *resolve_term(const Resolver *resolver, const char *id, size_t source, MergeTerm *term) {
    const Recipe *recipe = resolver->recipe;
    *term = (MergeTerm){resolve_weight(resolver, source), .density = resolve(resolver, PARAMETER_DENSITY, source),
                        .gamma = resolve(resolver, PARAMETER_GAMMA, source),
                        .epsilon = resolve(resolver, PARAMETER_EPSILON, source)};
    if (method_uses(recipe->method, OPTION_SEED))
        term->stream = draw_stream((uint64_t)recipe->options.seed, id, source);
    if (recipe->rule.sieve == SIEVE_RANKED && term->density > 0 && term->density < 1 &&
        (term->density - term->epsilon <= 0 || term->density + term->epsilon >= 1))
        return error_usage("the density plus or minus epsilon must lie between 0 and 1, but \"%s\" has density %g and "
                           "epsilon %g; give a smaller --epsilon",
                           id, term->density, term->epsilon);
    return NULL;
}

/* The rest of a pattern such as "slice2/NAME", with that slice; else all of it. */
static const char *without_scope(const Options *options, const char *pattern, size_t *slice) {
    if (!string_matches(pattern, SLICE_SCOPE "[0-9]*/*"))
        return pattern;
    char *end;
    uint64_t number = strtoull(pattern + strlen(SLICE_SCOPE), &end, 10);
    if (*end != '/' || number >= options->slices.count)
        return pattern;
    *slice = number;
    return end + 1;
}

/* A pattern counts as used if it matches in any slice, since recipes repeat one list of them for every slice. */
static void find_matches(Arena *arena, Resolver *resolver, ParameterId kind, TensorPlace place, PatternUses *uses) {
    const Options *options = &resolver->recipe->options;
    resolver->matches[kind].count = 0;
    FOR_EACH (rule, options->parameters[kind].rules) {
        size_t slice = place.slice;
        if (fnmatch(without_scope(options, rule->pattern, &slice), place.id, 0) != 0)
            continue;
        uses->matched[kind][rule - options->parameters[kind].rules.items] = true;
        if (slice == place.slice)
            VEC_PUSH(arena, &resolver->matches[kind], &rule->values);
    }
}

/* A source's own weight and density go by the name that the tensor has in that source. */
static bool goes_by_source_id(const Recipe *recipe, ParameterId kind, TensorPlace place) {
    return place.source_ids &&
           (kind == PARAMETER_WEIGHT || (kind == PARAMETER_DENSITY && recipe->rule.sieve != SIEVE_VARIANCE));
}

Error *parameters_resolve(Arena *arena, const Recipe *recipe, TensorPlace place, PatternUses *uses,
                          TensorParameters *parameters) {
    Resolver resolver = {recipe, .depth = place.depth};
    for (ParameterId kind = 0; kind < PARAMETER_COUNT; kind++) {
        if (!goes_by_source_id(recipe, kind, place))
            find_matches(arena, &resolver, kind, place, uses);
    }
    *parameters =
        (TensorParameters){NEW_ARRAY(arena, MergeTerm, recipe->ingredients.count),
                           method_uses(recipe->method, OPTION_SCALE) ? resolve(&resolver, PARAMETER_SCALE, 0) : 1};
    size_t count = recipe_source_count(recipe);
    for (size_t source = 0; source < count; source++) {
        if (place.source_ids && !place.source_ids[source])
            continue;
        for (ParameterId kind = 0; kind < PARAMETER_COUNT; kind++) {
            if (goes_by_source_id(recipe, kind, place))
                find_matches(arena, &resolver, kind, (TensorPlace){place.source_ids[source], .slice = place.slice},
                             uses);
        }
        TRY(resolve_term(&resolver, place.id, source, &parameters->terms[source]));
    }
    if (recipe->has_base)
        parameters->terms[count].weight = recipe->method->base != BASE_NONE;
    return NULL;
}

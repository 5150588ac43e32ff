#include "flow/recipe/methods.h"
#include "core/base/text.h"

static const Method methods[] = {
    {"linear", BASE_OPTIONAL, {.normalizes = true}},
    {"slerp", BASE_NONE, {.weighing = WEIGH_SLERP}},
    {"nuslerp", BASE_OPTIONAL, {.weighing = WEIGH_NUSLERP}},
    {"multislerp", BASE_OPTIONAL, {.weighing = WEIGH_MULTISLERP}},
    {"karcher", BASE_NONE, {.weighing = WEIGH_KARCHER}},
    {"model-stock", BASE_NEEDED, {.weighing = WEIGH_MODEL_STOCK}},
    {"task-arithmetic", BASE_NEEDED, {.sieve = SIEVE_NONE}},
    {"ties", BASE_NEEDED, {.sieve = SIEVE_TOP, .vote = VOTE_WEIGHTED, .normalizes = true}},
    {"dare-linear", BASE_NEEDED, {.sieve = SIEVE_RANDOM, .rescales = true}},
    {"dare-ties", BASE_NEEDED, {.sieve = SIEVE_RANDOM, .vote = VOTE_WEIGHTED, .rescales = true}},
    {"della-linear", BASE_NEEDED, {.sieve = SIEVE_RANKED, .rescales = true}},
    {"della", BASE_NEEDED, {.sieve = SIEVE_RANKED, .vote = VOTE_WEIGHTED, .normalizes = true, .rescales = true}},
    {"breadcrumbs", BASE_NEEDED, {.sieve = SIEVE_BAND}},
    {"breadcrumbs-ties", BASE_NEEDED, {.sieve = SIEVE_BAND, .vote = VOTE_WEIGHTED}},
    {"sce", BASE_NEEDED, {WEIGH_BY_ENERGY, SIEVE_VARIANCE, VOTE_UNWEIGHTED, .normalizes = true}},
};

const Method *method_of(const Options *options) {
    for (const Method *method = methods; method < methods + COUNT_OF(methods); method++) {
        if (string_equal(method->name, options->method))
            return method;
    }
    return methods;
}

bool method_is_linear(const Method *method) {
    return method == methods;
}

bool method_uses(const Method *method, OptionId id) {
    Weighing weighing = method->rule.weighing;
    Sieve sieve = method->rule.sieve;
    switch (id) {
    case OPTION_WEIGHTS:
    case OPTION_WEIGHTS_FOR:
    case OPTION_ALPHA:
    case OPTION_ALPHA_FOR:
        return weighing != WEIGH_KARCHER && weighing != WEIGH_MODEL_STOCK && weighing != WEIGH_BY_ENERGY;
    case OPTION_NORMALIZE:
    case OPTION_NO_NORMALIZE:
        return weighing == WEIGH_AS_GIVEN;
    case OPTION_SCALE:
    case OPTION_SCALE_FOR:
        return weighing == WEIGH_AS_GIVEN || weighing == WEIGH_BY_ENERGY;
    case OPTION_DENSITY:
    case OPTION_DENSITY_FOR:
        return sieve != SIEVE_NONE;
    case OPTION_RESCALE:
    case OPTION_NO_RESCALE:
        return sieve != SIEVE_NONE && sieve != SIEVE_VARIANCE;
    case OPTION_SEED:
        return sieve == SIEVE_RANDOM || sieve == SIEVE_RANKED;
    case OPTION_GAMMA:
        return sieve == SIEVE_BAND;
    case OPTION_EPSILON:
        return sieve == SIEVE_RANKED;
    default:
        return true;
    }
}

MergeRule method_rule(const Options *options) {
    MergeRule rule = method_of(options)->rule;
    if (options_has(options, OPTION_NORMALIZE) || options_has(options, OPTION_NO_NORMALIZE))
        rule.normalizes = !options->no_normalize;
    if (options_has(options, OPTION_RESCALE) || options_has(options, OPTION_NO_RESCALE))
        rule.rescales = !options->no_rescale;
    return rule;
}

/* A saved recipe gives each source a weight of 1 where the method has none. */
static bool are_all_ones(const Options *options) {
    bool are_ones = options->weighting.kind == WEIGHTS_UNIFORM || options->weighting.kind == WEIGHTS_LIST;
    FOR_EACH (weight, options->parameters[PARAMETER_WEIGHT].values)
        are_ones &= weight->count == 1 && weight->items[0] == 1;
    return are_ones;
}

static Error *refuse_unused(const Method *method, OptionId id) {
    AUTO(arena) Arena *arena = arena_new();
    Text users = {.arena = arena};
    for (const Method *other = methods; other < methods + COUNT_OF(methods); other++) {
        if (method_uses(other, id))
            text_format(&users, "%s%s", users.length ? ", " : "", other->name);
    }
    return error_usage("the method %s does not use the option %s\nThese values of --method do: %s", method->name,
                       option_info(id)->name, text_string(&users));
}

Error *method_check_options(const Options *options) {
    const Method *method = method_of(options);
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        if (options_has(options, id) && !method_uses(method, id) && !(id == OPTION_WEIGHTS && are_all_ones(options)))
            return refuse_unused(method, id);
    }
    if (options_has(options, OPTION_BASE))
        return NULL;
    if (method->base == BASE_NEEDED)
        return error_usage("the method %s works on differences from a base: the model that the sources were trained "
                           "from\nName it with --base SOURCE, or in a path by its position, as in @base:0.",
                           method->name);
    if (options_has(options, OPTION_SCALE) || options_has(options, OPTION_SCALE_FOR))
        return error_usage("the option scale multiplies the difference from a base, so it needs --base SOURCE");
    return NULL;
}

bool method_leaves_behind(const Options *base, const Options *overrides, OptionId id) {
    const Method *old = method_of(base), *chosen = method_of(overrides);
    if (!options_has(overrides, OPTION_METHOD) || old == chosen)
        return false;
    /* A saved recipe spells out its method's defaults, and they are not the next method's. */
    if ((id == OPTION_NORMALIZE && method_rule(base).normalizes == old->rule.normalizes) ||
        (id == OPTION_RESCALE && method_rule(base).rescales == old->rule.rescales))
        return true;
    return !method_uses(chosen, id);
}

/* What a recipe that is not plain gives each tensor: its own parameters, and perhaps a merge. */
#include "flow/plan/plan_private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Counts numbers;
    bool is_sorted; /* and each is there once */
} Layers;

typedef struct {
    Planner *planner;
    Map layers;  /* by what comes before the number */
    Map sharers; /* by the hash of their tensors: the first slot that has them */
    PatternUses uses;
} Resolution;

const char *find_layer_number(const char *name, int64_t *number) {
    for (const char *part = name; *part; part += *part != '\0') {
        size_t length = strcspn(part, "./");
        if (length && strspn(part, "0123456789") == length) {
            *number = strtoll(part, NULL, 10);
            return part;
        }
        part += length;
    }
    return NULL;
}

/* The same part of the id. */
static const char *find_layer(const Exposed *exposed, int64_t *number) {
    const char *part = find_layer_number(exposed->name, number);
    return part ? exposed->id + strlen(exposed->id) - strlen(part) : NULL;
}

static void note_layer(Resolution *resolution, const Exposed *exposed) {
    Arena *arena = resolution->planner->scratch;
    int64_t number;
    const char *part = find_layer(exposed, &number);
    if (!part)
        return;
    Layers *layers = map_get_bytes(&resolution->layers, exposed->id, (size_t)(part - exposed->id));
    if (!layers)
        map_put_bytes(arena, &resolution->layers, exposed->id, (size_t)(part - exposed->id),
                      layers = NEW(arena, Layers));
    VEC_PUSH(arena, &layers->numbers, number);
}

static int compare_numbers(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static void sort_layers(Layers *layers) {
    Counts *numbers = &layers->numbers;
    qsort(numbers->items, numbers->count, sizeof(int64_t), compare_numbers);
    size_t kept = 1;
    FOR_EACH (number, *numbers) {
        if (*number != numbers->items[kept - 1])
            numbers->items[kept++] = *number;
    }
    numbers->count = kept;
    layers->is_sorted = true;
}

/* By the layer's place among the others, so that numbers from 1 or with gaps span a gradient too. */
static double depth_of(const Resolution *resolution, const Exposed *exposed) {
    int64_t number;
    const char *part = find_layer(exposed, &number);
    Layers *layers = part ? map_get_bytes(&resolution->layers, exposed->id, (size_t)(part - exposed->id)) : NULL;
    if (!layers)
        return 0;
    if (!layers->is_sorted)
        sort_layers(layers);
    const Counts *numbers = &layers->numbers;
    const int64_t *place = bsearch(&number, numbers->items, numbers->count, sizeof number, compare_numbers);
    return numbers->count == 1 ? 1 : (double)(place - numbers->items) / (double)(numbers->count - 1);
}

static const Tensor *tensor_in(const Slot *slot, size_t source) {
    return slot->entries[source] ? slot->entries[source]->tensor : NULL;
}

/* The first slot that is tied to this one in every source; perhaps itself. */
static const Slot *first_sharer(Resolution *resolution, const Slot *slot) {
    Planner *planner = resolution->planner;
    uint64_t *hash = NEW(planner->scratch, uint64_t);
    for (size_t source = 0; source < planner->source_count; source++)
        *hash = *hash * 1000003 + (tensor_in(slot, source) ? tensor_hash(tensor_in(slot, source)) : 0);
    const Slot *first = map_get_bytes(&resolution->sharers, hash, sizeof *hash);
    for (size_t source = 0; first && source < planner->source_count; source++) {
        const Tensor *own = tensor_in(slot, source), *other = tensor_in(first, source);
        first = (own && other ? tensor_same(own, other) : own == other) ? first : NULL;
    }
    if (!first)
        map_put_bytes(planner->scratch, &resolution->sharers, hash, sizeof *hash, slot);
    return first ? first : slot;
}

static void check_patterns_used(const Resolution *resolution) {
    Planner *planner = resolution->planner;
    for (ParameterId id = 0; id < PARAMETER_COUNT; id++) {
        const Parameter *parameter = &planner->options->parameters[id];
        for (size_t i = 0; i < parameter->rules.count; i++) {
            if (!resolution->uses.matched[id][i])
                refuse_unused_pattern(planner, parameter_pattern_option(id), parameter->rules.items[i].pattern);
        }
    }
}

Error *check_adapters_are_plain(const Planner *planner) {
    if (planner->recipe->is_plain || !planner->plan->has_adapters || planner->options->lora != LORA_EXACT)
        return NULL;
    return error_hint(error_new("these sources hold LoRA factors, which can be joined exactly only by one weighted "
                                "average for all tensors"),
                      "For a method, or weights that vary, give the full model that they adapt as --base.\n"
                      "--lora factors would treat each factor as a tensor of its own.");
}

Error *resolve_parameters(Planner *planner) {
    if (planner->recipe->is_plain)
        return NULL;
    Resolution resolution = {planner, .uses = pattern_uses_new(planner->scratch, planner->options)};
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->exposed.role == ROLE_WEIGHT)
            note_layer(&resolution, &(*slot)->exposed);
    }
    if (!resolution.layers.count && parameters_have_gradient(planner->options))
        return error_new("a gradient runs over numbered layers, as in \"layers.0.weight\", but no tensor's name has "
                         "such a number\nGive groups of tensors their own values with --weights-for GLOB:LIST.");
    FOR_EACH (each, planner->slots) {
        Slot *slot = *each;
        if (slot->exposed.role != ROLE_WEIGHT)
            continue;
        /* A layer that slices repeat has the same tensors each time, and yet its own parameters. */
        const Slot *first = planner->slicing ? slot : first_sharer(&resolution, slot);
        TensorPlace place = planner->slicing
                                ? place_in_slices(planner, &slot->exposed)
                                : (TensorPlace){slot->exposed.id, .depth = depth_of(&resolution, &slot->exposed)};
        if (first != slot)
            slot->parameters = first->parameters;
        else
            TRY(parameters_resolve(planner->scratch, planner->recipe, place, &resolution.uses, &slot->parameters));
    }
    check_patterns_used(&resolution);
    return NULL;
}

/* Why the tensor cannot be merged, or NULL. */
static const char *find_obstacle(const Planner *planner, const Slot *slot, const Merge *merge) {
    const Tensor *tensor = slot->exposed.entry->tensor;
    if (!is_float(tensor))
        return "These tensors are complex, and only a plain average takes those";
    for (size_t source = 0; source < planner->source_count; source++) {
        if (slot->entries[source] && slot->entries[source]->replica_count)
            return "These tensors have a copy on each rank, and only a plain average takes those; export each source "
                   "alone first";
    }
    if (merge->rule.sieve == SIEVE_RANKED && (WideInteger)merge_slab_size(tensor) * merge->count > MAX_RANKED_ELEMENTS)
        return "DELLA cannot rank these: one index of the first axis holds over 4,194,304 elements in all the sources "
               "together. dare-ties has no such limit";
    double sum = 0, magnitude = 0;
    for (size_t i = 0; i < merge->count; i++) {
        sum += merge->terms[i].weight;
        magnitude += fabs(merge->terms[i].weight);
    }
    bool cancels = merge->rule.weighing != WEIGH_AS_GIVEN && fabs(sum) <= magnitude * 0x1p-50;
    return cancels ? "The weights of the sources that have these tensors sum to 0" : NULL;
}

bool planner_subtracts_base(const Planner *planner) {
    return planner->recipe->has_base && planner->recipe->method->base != BASE_NONE;
}

const Merge *make_merge(Planner *planner, const Slot *slot, const uint16_t *sources, size_t term_count) {
    Merge merge = {planner->recipe->rule, planner_subtracts_base(planner), .scale = slot->parameters.scale};
    merge.count = term_count - merge.has_base;
    MergeTerm *terms = NEW_ARRAY(planner->scratch, MergeTerm, merge.count);
    for (size_t i = 0; i < merge.count; i++) {
        terms[i] = slot->parameters.terms[sources[i]];
        terms[i].is_difference = merge.has_base && slot->entries[sources[i]]->difference;
    }
    merge.terms = terms;
    const char *obstacle = find_obstacle(planner, slot, &merge);
    if (obstacle)
        planner_refuse(planner, mismatch_to_spare(slot, obstacle, "--keep takes a tensor from the template."));
    return merge_new(planner->arena, merge);
}

static void add_values(Text *text, const Recipe *recipe, const Slot *slot, OptionId option, size_t field) {
    if (!method_uses(recipe->method, option))
        return;
    text_format(text, ", %s ", option_info(option)->name);
    for (size_t source = 0; source < recipe_source_count(recipe); source++) {
        text_add(text, source ? "," : "");
        text_double(text, *(const double *)((const char *)&slot->parameters.terms[source] + field));
    }
}

const char *describe_parameters(Planner *planner, const Slot *slot, const Output *output) {
    const Recipe *recipe = planner->recipe;
    if (recipe->is_merge && !output->mix->merge)
        return "not merged, as the base lacks it or no weighted source has it";
    Text text = {.arena = planner->scratch};
    text_add(&text, recipe->method->name);
    add_values(&text, recipe, slot, OPTION_WEIGHTS, offsetof(MergeTerm, weight));
    add_values(&text, recipe, slot, OPTION_DENSITY, offsetof(MergeTerm, density));
    add_values(&text, recipe, slot, OPTION_GAMMA, offsetof(MergeTerm, gamma));
    add_values(&text, recipe, slot, OPTION_EPSILON, offsetof(MergeTerm, epsilon));
    if (recipe->has_base && method_uses(recipe->method, OPTION_SCALE)) {
        text_add(&text, ", scale ");
        text_double(&text, slot->parameters.scale);
    }
    if (planner->slicing)
        describe_slice(planner, &slot->exposed, &text);
    if (output->reason)
        text_format(&text, "; %s", output->reason);
    return arena_string(planner->arena, text.data);
}

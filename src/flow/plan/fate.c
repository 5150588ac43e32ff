/* Deciding whether each tensor is averaged, copied or dropped, and building its mix. */
#include "flow/plan/plan_private.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

typedef struct {
    Planner *planner;
    bool *keep_used, *drop_used;
    Map mixes; /* by the hash of their terms, so that tied tensors get the same one */
    /* The terms being gathered. The last two stay from mix to mix while they are equal, which is nearly always. */
    VEC(const Tensor *) terms;
    Numbers weights;
    VEC(uint16_t) sources;
    const double *shared_weights;
    const uint16_t *shared_sources;
    size_t shared_count;
} Judge;

Error *refuse_tensor(const Slot *slot, const char *why) {
    return error_new("cannot average \"%s\": %s", slot->exposed.id, why);
}

/* The id as a shell word that matches only itself. */
static const char *pattern_for(Planner *planner, const Slot *slot) {
    Text pattern = {.arena = planner->scratch};
    text_add(&pattern, "'");
    for (const char *at = slot->exposed.id; *at; at++)
        text_format(&pattern, *at == '\'' ? "'\\%c'" : strchr("*?[\\", *at) ? "\\%c" : "%c", *at);
    text_add(&pattern, "'");
    return pattern.data;
}

Error *hint_keep(Planner *planner, const Slot *slot, Error *error) {
    return error_hint(error, "To take it from the template instead: --keep %s", pattern_for(planner, slot));
}

/* The source whose entry gives the tensor its name and dtype: the template, unless that lacks it. */
static size_t owner_of(const Planner *planner, const Slot *slot) {
    size_t source = slot->is_added ? 0 : planner->recipe->template;
    while (slot->entries[source] != slot->exposed.entry)
        source++;
    return source;
}

static Error *refuse_pair(Planner *planner, const Slot *slot, const char *why, size_t source, const char *its,
                          const char *usual) {

    const char *first = planner_label(planner, source), *second = planner_label(planner, owner_of(planner, slot));
    int width = (int)min_u64(max_u64(strlen(first), strlen(second)), 200);
    return error_hint(refuse_tensor(slot, why), "  %-*s  %s\n  %-*s  %s", width, first, its, width, second, usual);
}

static Error *check_present(Planner *planner, const Slot *slot) {
    for (size_t source = 0; source < planner->source_count && !planner->options->missing_present; source++) {
        if (slot->entries[source])
            continue;
        Error *error = refuse_pair(planner, slot, "it is missing from some sources", source, "lacks it", "has it");
        error = error_hint(error,
                           "To average it over the sources that have it: --missing present\n"
                           "To leave it out: --drop %s",
                           pattern_for(planner, slot));
        return slot->is_added ? error : hint_keep(planner, slot, error);
    }
    return NULL;
}

static bool can_mix(DType a, DType b) {
    return a == b || (dtype_is_averaged(a) && dtype_info(a)->kind == dtype_info(b)->kind);
}

static Error *check_alike(Planner *planner, const Slot *slot) {
    const Tensor *usual = slot->exposed.entry->tensor;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = slot->entries[source];
        if (!entry || (entry->tensor && dtype_info(entry->tensor->dtype)->kind != KIND_QUANTISED))
            continue;
        const char *kind = entry->opaque ? entry->opaque : "quantised";
        Error *error =
            refuse_tensor(slot, arena_format(planner->scratch, "it is %s in %s", kind, planner_label(planner, source)));
        if (entry->tensor || entry->is_quantised)
            error = error_hint(error, "The mean of codes is not the code of the mean. Average unquantised "
                                      "checkpoints, or keep it together with its scales.");
        return hint_keep(planner, slot, error);
    }
    for (size_t source = 0; source < planner->source_count; source++) {
        const Tensor *tensor = slot->entries[source] ? slot->entries[source]->tensor : usual;
        if (!tensor_same_shape(tensor, usual))
            return hint_keep(planner, slot,
                             refuse_pair(planner, slot, "its shape differs", source,
                                         shape_to_string(planner->scratch, tensor->shape, tensor->rank),
                                         shape_to_string(planner->scratch, usual->shape, usual->rank)));
        if (!can_mix(tensor->dtype, usual->dtype))
            return hint_keep(planner, slot,
                             refuse_pair(planner, slot, "its dtype differs", source, dtype_info(tensor->dtype)->name,
                                         dtype_info(usual->dtype)->name));
    }
    return NULL;
}

static void add_term(Judge *judge, const Tensor *tensor, double weight, size_t source) {
    Arena *scratch = judge->planner->scratch;
    VEC_PUSH(scratch, &judge->terms, tensor);
    VEC_PUSH(scratch, &judge->weights, weight);
    VEC_PUSH(scratch, &judge->sources, (uint16_t)source);
}

static bool same_mix(const Mix *a, const Mix *b) {
    bool same = a->op == b->op && a->dtype == b->dtype && a->term_count == b->term_count && a->divisor == b->divisor;
    for (size_t i = 0; same && i < a->term_count; i++)
        same = a->weights[i] == b->weights[i] && tensor_same(a->terms[i], b->terms[i]);
    return same;
}

/* Turns the gathered terms into the output's mix. */
static void finish_mix(Judge *judge, Output *output, MixOp op, DType dtype, double divisor) {
    Planner *planner = judge->planner;
    size_t count = judge->terms.count;
    if (count != judge->shared_count ||
        memcmp(judge->shared_weights, judge->weights.items, count * sizeof(double)) != 0 ||
        memcmp(judge->shared_sources, judge->sources.items, count * sizeof(uint16_t)) != 0) {
        judge->shared_weights = arena_copy(planner->arena, judge->weights.items, count * sizeof(double));
        judge->shared_sources = arena_copy(planner->arena, judge->sources.items, count * sizeof(uint16_t));
        judge->shared_count = count;
    }
    Mix mix = {.op = op,
               .dtype = dtype,
               .term_count = count,
               .terms = judge->terms.items,
               .weights = judge->shared_weights,
               .divisor = divisor};
    uint64_t hash = op * DTYPE_COUNT + dtype;
    FOR_EACH (term, judge->terms)
        hash = hash * 1000003 + tensor_hash(*term);
    output->term_sources = judge->shared_sources;
    output->mix = map_get_bytes(&judge->mixes, &hash, sizeof hash);
    if (!output->mix || !same_mix(output->mix, &mix)) {
        mix.terms = arena_copy(planner->arena, mix.terms, count * sizeof(Tensor *));
        output->mix = arena_copy(planner->arena, &mix, sizeof mix);
        map_put_bytes(planner->scratch, &judge->mixes, arena_copy(planner->scratch, &hash, sizeof hash), sizeof hash,
                      output->mix);
    }
    judge->terms.count = judge->weights.count = judge->sources.count = 0;
}

static DType shown_dtype(const Planner *planner, const Slot *slot) {
    const Entry *entry = slot->exposed.entry;
    bool is_float_weight = dtype_info(entry->tensor->dtype)->kind == KIND_FLOAT && slot->exposed.role == ROLE_WEIGHT;
    if (is_float_weight && planner->options->dtype)
        return planner->options->dtype;
    return entry->shown_dtype ? entry->shown_dtype : entry->tensor->dtype;
}

static Error *copy(Judge *judge, const Slot *slot, Output *output, const char *reason) {
    Planner *planner = judge->planner;
    const Entry *entry = slot->exposed.entry;
    output->fate = FATE_COPIED;
    output->reason = reason;
    if (!entry->tensor && planner->plan->models.items[slot->exposed.model].is_native && !slot->is_added)
        return NULL;
    if (!entry->tensor)
        return error_hint(error_new("cannot convert \"%s\": it is %s", slot->exposed.id, entry->opaque),
                          "To leave it out: --drop %s", pattern_for(planner, slot));

    DType dtype = shown_dtype(planner, slot);
    add_term(judge, entry->tensor, 1, owner_of(planner, slot));
    finish_mix(judge, output, dtype == entry->tensor->dtype ? MIX_COPY : MIX_AVERAGE, dtype, 1);
    return NULL;
}

static Error *average(Judge *judge, const Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    size_t ranks = 1;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (slot->entries[source] && planner_weight(planner, source) != 0)
            ranks = max_u64(ranks, slot->entries[source]->replica_count + 1);
    }
    double sum = 0, magnitude = 0;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = slot->entries[source];
        double weight = planner_weight(planner, source);
        if (!entry || weight == 0)
            continue;
        sum += weight;
        magnitude += fabs(weight);
        /* A source with fewer ranks must not count for less. */
        weight *= (double)ranks / (double)(entry->replica_count + 1);
        add_term(judge, entry->tensor, weight, source);
        for (size_t i = 0; i < entry->replica_count; i++)
            add_term(judge, entry->replicas[i], weight, source);
    }
    const Recipe *recipe = planner->recipe;
    if (!judge->terms.count || (!recipe->has_fixed_divisor && fabs(sum) <= magnitude * 0x1p-50))
        return error_hint(refuse_tensor(slot, "the weights of the sources that have it sum to 0"),
                          "To leave it out: --drop %s", pattern_for(planner, slot));
    output->fate = FATE_AVERAGED;
    finish_mix(judge, output, MIX_AVERAGE, shown_dtype(planner, slot),
               (recipe->has_fixed_divisor ? recipe->divisor : sum) * (double)ranks);
    for (size_t source = 0; source < planner->source_count; source++)
        output->reason = slot->entries[source] ? output->reason : "over the sources that have it";
    return NULL;
}

static Error *combine_integers(Judge *judge, const Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    MixOp op;
    const char *reason;
    TRY(decide_integers(planner, slot, &op, &reason));
    for (size_t source = 0; op != MIX_COPY && source < planner->source_count; source++) {
        if (slot->entries[source] && planner_weight(planner, source) != 0)
            add_term(judge, slot->entries[source]->tensor, 1, source);
    }
    if (!judge->terms.count)
        return copy(judge, slot, output, reason);
    output->fate = FATE_AVERAGED;
    output->reason = reason;
    finish_mix(judge, output, op, slot->exposed.entry->tensor->dtype, 1);
    Error *error = check_integer_mix(planner, output->mix);
    return error ? hint_keep(planner, slot, error_context(error, "cannot combine \"%s\"", slot->exposed.id)) : NULL;
}

static bool matches_any(const Strings *patterns, bool *used, const char *id) {
    bool matches = false;
    for (size_t i = 0; i < patterns->count; i++) {
        if (!fnmatch(patterns->items[i], id, 0))
            matches = used[i] = true;
    }
    return matches;
}

static const char *reason_to_drop(const Planner *planner, const Slot *slot) {
    bool is_native = planner->plan->models.items[slot->exposed.model].is_native;
    if (slot->exposed.role == ROLE_TRAIN_STATE && (planner->plan->hide_train_state || !is_native))
        return "training state";
    if (!is_native && !slot->exposed.in_first_root)
        return "outside the first root";
    return NULL;
}

static Error *decide(Judge *judge, const Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    const Exposed *exposed = &slot->exposed;
    bool is_dropped = matches_any(&planner->options->given[OPTION_DROP], judge->drop_used, exposed->id);
    bool is_kept = matches_any(&planner->options->given[OPTION_KEEP], judge->keep_used, exposed->id);
    output->fate = FATE_DROPPED;
    output->reason = is_dropped                  ? "drop"
                     : is_kept && slot->is_added ? "keep, and the template lacks it"
                                                 : reason_to_drop(planner, slot);
    if (output->reason)
        return NULL;
    if (exposed->role != ROLE_WEIGHT)
        return copy(judge, slot, output, exposed->role == ROLE_TRAIN_STATE ? "training state" : "outside the root");
    output->is_kept = is_kept;
    if (is_kept)
        return copy(judge, slot, output, "keep");
    if (strstr(exposed->id, "_extra_state") && !slot->is_added)
        return copy(judge, slot, output, "extra state");
    const Tensor *tensor = exposed->entry->tensor;
    if (!planner->is_blend && !(tensor && dtype_is_averaged(tensor->dtype)))
        return copy(judge, slot, output, "the only source");
    TRY(check_present(planner, slot));
    TRY(check_alike(planner, slot));
    return dtype_is_averaged(tensor->dtype) ? average(judge, slot, output) : combine_integers(judge, slot, output);
}

/* A pickled optimiser lists the model's own parameters, and finds its state by them, so they must stay the same. */
static void keep_parameters_tied(Planner *planner) {
    Map weights = {0};
    for (int pass = 0; pass < 2; pass++) {
        FOR_EACH (each, planner->plan->outputs) {
            Output *output = *each;
            if (!output->mix || !output->entry->top || output->is_added)
                continue;
            uint64_t hash = tensor_hash(output->entry->tensor);
            const Output *weight = map_get_bytes(&weights, &hash, sizeof hash);
            if (pass == 0 && output->role == ROLE_WEIGHT) {
                map_put_bytes(planner->scratch, &weights, arena_copy(planner->scratch, &hash, sizeof hash), sizeof hash,
                              output);
            } else if (pass == 1 && weight && output->role == ROLE_TRAIN_STATE &&
                       strstr(output->id, ".param_groups.") &&
                       tensor_same(weight->entry->tensor, output->entry->tensor)) {
                output->mix = weight->mix;
                output->term_sources = weight->term_sources;
                output->reason = "a weight, listed by the optimiser";
            }
        }
    }
}

static void warn_unused(Planner *planner, OptionId id, const bool *used) {
    const Strings *patterns = &planner->options->given[id];
    for (size_t i = 0; i < patterns->count; i++) {
        if (!used[i])
            WARN(planner, "%s '%s' matches no tensor", option_info(id)->name, patterns->items[i]);
    }
}

Error *decide_fates(Planner *planner) {
    const Options *options = planner->options;
    Judge judge = {.planner = planner,
                   .keep_used = NEW_ARRAY(planner->scratch, bool, options->given[OPTION_KEEP].count),
                   .drop_used = NEW_ARRAY(planner->scratch, bool, options->given[OPTION_DROP].count)};
    Output *output = NEW_ARRAY(planner->arena, Output, planner->slots.count);
    FOR_EACH (slot, planner->slots) {
        const Exposed *exposed = &(*slot)->exposed;
        *output = (Output){.id = exposed->id,
                           .name = exposed->name,
                           .entry = exposed->entry,
                           .root = exposed->root,
                           .role = exposed->role,
                           .is_added = (*slot)->is_added};
        TRY(decide(&judge, *slot, output));
        ModelPlan *model = &planner->plan->models.items[exposed->model];
        if (output->fate != FATE_DROPPED || (model->is_native && !output->is_added))
            VEC_PUSH(planner->arena, &model->outputs, output);
        VEC_PUSH(planner->arena, &planner->plan->outputs, output++);
    }
    keep_parameters_tied(planner);
    warn_unused(planner, OPTION_KEEP, judge.keep_used);
    warn_unused(planner, OPTION_DROP, judge.drop_used);
    return NULL;
}

/* Deciding whether each tensor is averaged, copied or dropped, and building its mix. */
#include "flow/plan/plan_private.h"

#include <math.h>
#include <string.h>

typedef struct {
    Planner *planner;
    Map mixes; /* by the hash of their terms, so that tied tensors get the same one */
    /* The terms being gathered. The last two stay from mix to mix while they are equal, which is nearly always. */
    VEC(const Tensor *) terms;
    Numbers weights;
    VEC(uint16_t) sources;
    const double *shared_weights;
    const uint16_t *shared_sources;
    size_t shared_count;
    const Merge *merge; /* of the terms being gathered, or NULL */
} Judge;

/* The source whose entry gives the tensor its name and dtype: the template, unless that lacks it. */
static size_t owner_of(const Planner *planner, const Slot *slot) {
    size_t source = slot->is_added ? 0 : planner->recipe->template;
    while (slot->entries[source] != slot->exposed.entry)
        source++;
    return source;
}

static void add_term(Judge *judge, const Tensor *tensor, double weight, size_t source) {
    Arena *scratch = judge->planner->scratch;
    VEC_PUSH(scratch, &judge->terms, tensor);
    VEC_PUSH(scratch, &judge->weights, weight);
    VEC_PUSH(scratch, &judge->sources, (uint16_t)source);
}

static bool same_mix(const Mix *a, const Mix *b) {
    bool same = a->op == b->op && a->dtype == b->dtype && a->term_count == b->term_count && a->divisor == b->divisor &&
                a->first_rows == b->first_rows && merge_same(a->merge, b->merge);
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
               .divisor = divisor,
               .first_rows = output->first_rows ? output->first_rows->mix : NULL,
               .merge = STEAL(judge->merge)};
    uint64_t hash = op * DTYPE_COUNT + dtype;
    FOR_EACH (term, judge->terms)
        hash = hash * 1000003 + tensor_hash(*term);
    output->term_sources = judge->shared_sources;
    output->mix = map_get_bytes(&judge->mixes, &hash, sizeof hash);
    /* A layer that slices repeat is a layer of its own, and must not load as tied. */
    if (!output->mix || planner->slicing || !same_mix(output->mix, &mix)) {
        mix.terms = arena_copy(planner->arena, mix.terms, count * sizeof(Tensor *));
        output->mix = arena_copy(planner->arena, &mix, sizeof mix);
        map_put_bytes(planner->scratch, &judge->mixes, arena_copy(planner->scratch, &hash, sizeof hash), sizeof hash,
                      output->mix);
    }
    judge->terms.count = judge->weights.count = judge->sources.count = 0;
}

static DType shown_dtype(const Planner *planner, const Slot *slot) {
    const Entry *entry = slot->exposed.entry;
    if (slot->combined)
        return entry->shown_dtype;
    bool is_float_weight = dtype_info(entry->tensor->dtype)->kind == KIND_FLOAT && slot->exposed.role == ROLE_WEIGHT;
    const Options *options = planner->options;
    const Format *format = planner->plan->models.items[slot->exposed.model].format;
    DType own = entry->shown_dtype ? entry->shown_dtype : entry->tensor->dtype;
    if (!is_float_weight || !options->dtype)
        return own;
    return format->choose_dtype
               ? format->choose_dtype(slot->exposed.name, entry->tensor, own, options->dtype, options->quantises)
               : options->dtype;
}

static void copy(Judge *judge, const Slot *slot, Output *output, const char *reason) {
    Planner *planner = judge->planner;
    const Entry *entry = slot->exposed.entry;
    output->fate = FATE_COPIED;
    output->reason = reason;
    if (entry->tensor) {
        DType dtype = shown_dtype(planner, slot);
        add_term(judge, entry->tensor, 1, owner_of(planner, slot));
        finish_mix(judge, output, dtype == entry->tensor->dtype ? MIX_COPY : MIX_AVERAGE, dtype, 1);
    } else if (!planner->plan->models.items[slot->exposed.model].is_native || slot->is_added) {
        const char **kinds = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
        kinds[owner_of(planner, slot)] = entry->opaque;
        planner_refuse(planner, (Mismatch){"avgfs cannot convert these tensors", slot, .values = kinds,
                                           .advice = "--drop leaves a tensor out.", .option = OPTION_DROP});
    }
}

/* The plan goes on as if the advice to keep it had been taken, to find what that would be refused for. */
static void copy_refused(Judge *judge, const Slot *slot, Output *output) {
    output->is_kept = true;
    copy(judge, slot, output, "refused");
}

static uint64_t row_count(const Tensor *tensor) {
    return tensor->rank ? tensor->shape[0] : 0;
}

/* NULL unless the source counts towards the row before this one. */
static const Entry *contributor(const Planner *planner, const Slot *slot, size_t source, uint64_t rows) {
    const Entry *entry = slot->entries[source];
    return entry && slot_weight(planner, slot, source) != 0 && row_count(entry->tensor) >= rows ? entry : NULL;
}

static Error *add_first_rows(Judge *judge, const Tensor *tensor, uint64_t rows, double weight, size_t source) {
    if (row_count(tensor) > rows)
        TRY(tensor_first_rows(judge->planner->arena, tensor, rows, &tensor));
    add_term(judge, tensor, weight, source);
    return NULL;
}

/* Rows that the base lacks, or has alone, have no differences. They are averaged over those that have them. */
static bool is_merged(const Planner *planner, const Slot *slot, uint64_t rows) {
    size_t count = recipe_source_count(planner->recipe);
    if (!planner->recipe->is_merge || (planner_subtracts_base(planner) && !contributor(planner, slot, count, rows)))
        return false;
    for (size_t source = 0; source < count; source++) {
        if (contributor(planner, slot, source, rows))
            return true;
    }
    return false;
}

static Error *merge_rows(Judge *judge, const Slot *slot, uint64_t rows, Output *output) {
    Planner *planner = judge->planner;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = contributor(planner, slot, source, rows);
        if (entry)
            TRY(add_first_rows(judge,
                               planner_subtracts_base(planner) && entry->difference ? entry->difference : entry->tensor,
                               rows, 1, source));
    }
    judge->merge = make_merge(planner, slot, judge->sources.items, judge->sources.count);
    finish_mix(judge, output, MIX_MERGE, shown_dtype(planner, slot), (double)judge->terms.count);
    return NULL;
}

/* The mix of so many rows, over the sources that have them all. */
static Error *average_rows(Judge *judge, const Slot *slot, uint64_t rows, Output *output) {
    Planner *planner = judge->planner;
    const Recipe *recipe = planner->recipe;
    if (is_merged(planner, slot, rows))
        return merge_rows(judge, slot, rows, output);
    size_t ranks = 1;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (contributor(planner, slot, source, rows))
            ranks = max_u64(ranks, slot->entries[source]->replica_count + 1);
    }
    double sum = 0, magnitude = 0;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = contributor(planner, slot, source, rows);
        double weight = slot_weight(planner, slot, source);
        if (!entry)
            continue;
        sum += weight;
        magnitude += fabs(weight);
        /* A source with fewer ranks must not count for less. */
        weight *= (double)ranks / (double)(entry->replica_count + 1);
        TRY(add_first_rows(judge, entry->tensor, rows, weight, source));
        for (size_t i = 0; i < entry->replica_count; i++)
            TRY(add_first_rows(judge, entry->replicas[i], rows, weight, source));
    }
    double divisor = (recipe->has_fixed_divisor ? recipe->divisor : sum) * (double)ranks;
    /* Where weights vary and are not normalized, 0 for all of them is how a tensor is cleared. */
    if (!judge->terms.count && !output->first_rows && !recipe->is_plain && recipe->has_fixed_divisor &&
        slot_is_complete(planner, slot))
        TRY(add_first_rows(judge, slot->exposed.entry->tensor, rows, 0, owner_of(planner, slot)));
    bool is_weightless = !judge->terms.count;
    if (is_weightless ? !output->first_rows : !recipe->has_fixed_divisor && fabs(sum) <= magnitude * 0x1p-50)
        planner_refuse(planner,
                       mismatch_to_spare(slot, "The weights of the sources that have these tensors sum to 0", NULL));
    /* At the end of an interpolation the template has weight 0, and is still alone in having its added tokens. */
    if (is_weightless)
        TRY(add_first_rows(judge, slot->exposed.entry->tensor, rows, 1, owner_of(planner, slot)));
    finish_mix(judge, output, MIX_AVERAGE, shown_dtype(planner, slot), is_weightless ? 1 : divisor);
    return NULL;
}

/* The next row count after this one at which a source ends. */
static uint64_t next_end(const Planner *planner, const Slot *slot, uint64_t rows) {
    uint64_t end = row_count(slot->exposed.entry->tensor);
    for (size_t source = 0; source < planner->source_count; source++) {
        if (contributor(planner, slot, source, rows + 1))
            end = min_u64(end, row_count(slot->entries[source]->tensor));
    }
    return end;
}

static Error *average(Judge *judge, const Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    uint64_t all_rows = row_count(slot->exposed.entry->tensor);
    for (uint64_t rows = 0; (rows = next_end(planner, slot, rows)) < all_rows;) {
        Output *first = NEW(planner->arena, Output);
        *first = (Output){.id = output->id, .first_rows = output->first_rows};
        TRY(average_rows(judge, slot, rows, first));
        output->first_rows = first;
    }
    output->fate = FATE_AVERAGED;
    output->reason = output->first_rows                ? "each row over the sources that have it"
                     : slot_is_complete(planner, slot) ? NULL
                                                       : "over the sources that have it";
    TRY(average_rows(judge, slot, all_rows, output));
    if (slot->parameters.terms)
        output->reason = describe_parameters(planner, slot, output);
    return NULL;
}

Error *try_average(Planner *planner, const Slot *slot, const Mix **mix) {
    Output output = {0};
    TRY(average(&(Judge){.planner = planner}, slot, &output));
    *mix = output.mix;
    return NULL;
}

static Error *combine_integers(Judge *judge, Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    MixOp op;
    const char *reason;
    TRY(decide_integers(planner, slot, &op, &reason));
    for (size_t source = 0; op != MIX_COPY && source < recipe_source_count(planner->recipe); source++) {
        if (slot->entries[source] && slot_weight(planner, slot, source) != 0)
            add_term(judge, slot->entries[source]->tensor, 1, source);
    }
    if (!judge->terms.count) {
        output->is_kept = slot->is_refused;
        copy(judge, slot, output, reason);
        return NULL;
    }
    output->fate = FATE_AVERAGED;
    output->reason = reason;
    finish_mix(judge, output, op, slot->exposed.entry->tensor->dtype, 1);
    TRY_IN(check_integer_mix(planner, output->mix), "cannot combine \"%s\"", slot->exposed.id);
    return NULL;
}

const char *reason_to_drop(const Planner *planner, const Slot *slot) {
    const Exposed *exposed = &slot->exposed;
    bool is_native = planner->plan->models.items[exposed->model].is_native;
    if (slot->is_dropped)
        return "drop";
    if (slot->is_added && slot->is_kept)
        return "keep, and the template lacks it";
    if (slot->is_added && !planner->options->missing_present && slot_is_stale(slot))
        return "a constant that only older versions save";
    if (exposed->role == ROLE_TRAIN_STATE && (planner->plan->hide_train_state || !is_native))
        return "training state";
    if (!is_native && !exposed->in_first_root && !slot->is_beside_root)
        return "outside the first root";
    if (exposed->entry->is_transient && (!is_native || slot->is_added))
        return "not in the module's state dict";
    return NULL;
}

/* NULL for what is to be combined. */
static const char *reason_to_copy(const Planner *planner, const Slot *slot) {
    const Exposed *exposed = &slot->exposed;
    const Tensor *tensor = exposed->entry->tensor;
    if (exposed->role != ROLE_WEIGHT)
        return exposed->role == ROLE_TRAIN_STATE ? "training state" : "outside the root";
    if (slot->is_kept)
        return "keep";
    if (strstr(exposed->id, "_extra_state") && !slot->is_added)
        return "extra state";
    if (!planner->is_blend && !(tensor && dtype_is_averaged(tensor->dtype)))
        return "the only source";
    return slot->is_beside_root ? slot->copy_reason : NULL;
}

static Error *decide(Judge *judge, Slot *slot, Output *output) {
    Planner *planner = judge->planner;
    output->fate = FATE_DROPPED;
    output->reason = reason_to_drop(planner, slot);
    if (output->reason)
        return NULL;
    const char *reason = reason_to_copy(planner, slot);
    output->is_kept = slot->is_kept && slot->exposed.role == ROLE_WEIGHT;
    if (slot->combined) {
        copy(judge, slot, output, slot->combined);
        output->fate = slot->is_kept ? FATE_COPIED : FATE_AVERAGED;
        return NULL;
    }
    if (reason)
        copy(judge, slot, output, reason);
    else if (slot->is_refused || !check_agreement(planner, slot))
        copy_refused(judge, slot, output);
    else if (slot->copy_reason)
        copy(judge, slot, output, slot->copy_reason);
    else
        return dtype_is_averaged(slot->exposed.entry->tensor->dtype) ? average(judge, slot, output)
                                                                     : combine_integers(judge, slot, output);
    return NULL;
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

Error *decide_fates(Planner *planner) {
    Judge judge = {.planner = planner};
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
    return NULL;
}

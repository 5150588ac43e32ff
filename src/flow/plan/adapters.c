/* Deciding how LoRA adapters combine. The mean of their factors is the mean of their products only if they share the
 * down factors and the scales. Otherwise the factors are joined, or the sources are refused. */
#include "flow/plan/adapters_private.h"

#include <inttypes.h>
#include <math.h>

static Error *read_source(Planner *planner, size_t source, SourceAdapters *found) {
    const Catalog *catalog = planner->catalogs[source];
    found->is_all_adapters = true;
    FOR_EACH (model, catalog->models) {
        Adapter adapter;
        TRY(adapter_read(planner->scratch, planner->reading, catalog, *model, &adapter));
        found->is_all_adapters &= adapter.modules.count && adapter.kind != ADAPTER_INTERNAL;
        if (adapter.kind == ADAPTER_NONE)
            continue;
        VEC_PUSH(planner->scratch, &found->adapters, adapter);
        const char **note = &planner->plan->source_notes[source];
        *note = *note ? *note : adapter_describe(planner->arena, &adapter);
    }
    return NULL;
}

Error *read_adapters(Planner *planner) {
    planner->adapters = NEW_ARRAY(planner->scratch, SourceAdapters, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++)
        TRY(read_source(planner, source, &planner->adapters[source]));
    if (planner->recipe->has_base)
        TRY(apply_adapters(planner, planner->source_count - 1));
    const char *adapter = NULL, *model = NULL;
    for (size_t source = 0; source < planner->source_count; source++) {
        const SourceAdapters *found = &planner->adapters[source];
        planner->plan->has_adapters |= found->adapters.count > 0;
        adapter = found->is_all_adapters ? planner_label(planner, source) : adapter;
        model = found->adapters.count ? model : planner_label(planner, source);
    }
    if (adapter && model)
        return error_new("cannot average these sources: %s is a LoRA adapter, and %s is not\n"
                         "To add adapters to a model, name the model with --base, and only the adapters as sources.",
                         adapter, model);
    return NULL;
}

static bool is_mixed(const Planner *planner, const Slot *slot) {
    return !slot->is_kept && !reason_to_drop(planner, slot);
}

typedef struct {
    Planner *planner;
    AdapterSet *sets; /* for each model of the view */
    Map slots;        /* by the address of an entry */
    Map joints;       /* by the id of the down factor */
    Map listed;       /* the other slots, by id */
} Lineup;

static Slot *slot_of(const Lineup *lineup, const Entry *entry) {
    return entry ? map_get_bytes(&lineup->slots, &entry, sizeof(Entry *)) : NULL;
}

static AdapterSet *set_of(const Lineup *lineup, const Slot *slot, size_t source, const Adapter *adapter) {
    AdapterSet *set = &lineup->sets[slot->exposed.model];
    if (!set->adapters)
        *set = (AdapterSet){.planner = lineup->planner,
                            .model = slot->exposed.model,
                            .adapters =
                                NEW_ARRAY(lineup->planner->scratch, const Adapter *, lineup->planner->source_count)};
    set->adapters[source] = adapter;
    return set;
}

static void line_up_module(Lineup *lineup, size_t source, const Adapter *adapter, const Module *module) {
    Planner *planner = lineup->planner;
    Slot *down = slot_of(lineup, module->down), *up = slot_of(lineup, module->up);
    if (!down || !up || (reason_to_drop(planner, down) && reason_to_drop(planner, up)))
        return;
    AdapterSet *set = set_of(lineup, down, source, adapter);
    Joint *joint = map_get(&lineup->joints, down->exposed.id);
    if (!joint) {
        joint = NEW(planner->scratch, Joint);
        *joint = (Joint){.down = down,
                         .up = up,
                         .modules = NEW_ARRAY(planner->scratch, const Module *, planner->source_count),
                         .example = module,
                         .is_kept = down->is_kept && up->is_kept};
        map_put(planner->scratch, &lineup->joints, down->exposed.id, joint);
        VEC_PUSH(planner->scratch, &set->joints, joint);
    }
    joint->modules[source] = module;
    joint->example = source == planner->recipe->template ? module : joint->example;
    joint->alpha = joint->alpha ? joint->alpha : slot_of(lineup, module->alpha_entry);
}

static void line_up_others(Lineup *lineup, size_t source, const Adapter *adapter, const Entries *entries) {
    Planner *planner = lineup->planner;
    FOR_EACH (entry, *entries) {
        Slot *slot = slot_of(lineup, *entry);
        if (!slot || !is_mixed(planner, slot))
            continue;
        AdapterSet *set = set_of(lineup, slot, source, adapter);
        if (map_get(&lineup->listed, slot->exposed.id))
            continue;
        map_put(planner->scratch, &lineup->listed, slot->exposed.id, slot);
        if (entries == &adapter->wholes)
            VEC_PUSH(planner->scratch, &set->wholes, slot);
        else
            VEC_PUSH(planner->scratch, &set->variant_factors, slot);
    }
}

static AdapterSet *line_up(Planner *planner) {
    Lineup lineup = {.planner = planner, .sets = NEW_ARRAY(planner->scratch, AdapterSet, planner->plan->models.count)};
    for (size_t source = 0; source < planner->source_count; source++) {
        AUTO(arena) Arena *scratch = arena_new();
        const Adapters *adapters = &planner->adapters[source].adapters;
        lineup.slots = (Map){0};
        for (size_t i = 0; adapters->count && i < planner->slots.count; i++) {
            Slot *slot = planner->slots.items[i];
            if (slot->entries[source] && slot->exposed.role == ROLE_WEIGHT)
                map_put_bytes(scratch, &lineup.slots, &slot->entries[source], sizeof(Entry *), slot);
        }
        FOR_EACH (adapter, *adapters) {
            FOR_EACH (module, adapter->modules)
                line_up_module(&lineup, source, adapter, module);
            line_up_others(&lineup, source, adapter, &adapter->variant_factors);
            if (adapter->kind != ADAPTER_INTERNAL)
                line_up_others(&lineup, source, adapter, &adapter->wholes);
        }
    }
    return lineup.sets;
}

/* *shared is the tensor of every source that has it and has weight, or NULL if they differ. */
static Error *find_shared(Planner *planner, const Slot *slot, const Tensor **shared) {
    *shared = NULL;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Tensor *tensor = slot->entries[source] ? slot->entries[source]->tensor : NULL;
        if (!tensor || planner_weight(planner, source) == 0)
            continue;
        bool differ = false;
        if (*shared)
            TRY(tensors_differ(planner->reading, *shared, tensor, &differ));
        *shared = differ ? NULL : tensor;
        if (differ)
            break;
    }
    return NULL;
}

/* The first of the tensors that must be the same for a plain mean to be exact, but is not; or NULL. */
static Error *find_unshared(const AdapterSet *set, const Slot **unshared) {
    *unshared = NULL;
    for (size_t i = 0; !*unshared && i < set->joints.count + set->variant_factors.count; i++) {
        const Slot *slot =
            i < set->joints.count ? set->joints.items[i]->down : set->variant_factors.items[i - set->joints.count];
        const Tensor *shared;
        if (i < set->joints.count && set->joints.items[i]->is_kept)
            continue;
        TRY(find_shared(set->planner, slot, &shared));
        *unshared = shared ? NULL : slot;
    }
    return NULL;
}

static const char *describe_scaling(Arena *arena, const Module *module) {
    return arena_format(arena, "rank %" PRIu64 ", %s %g (a scale of %g)", module->rank,
                        module->alpha_entry ? "alpha" : "lora_alpha", module->alpha, module->scale);
}

static bool scaling_differs(const Planner *planner, const Joint *joint) {
    for (size_t source = 0; !joint->is_kept && source < planner->source_count; source++) {
        const Module *module = joint->modules[source];
        if (module && (module->rank != joint->example->rank || module->scale != joint->example->scale))
            return true;
    }
    return false;
}

/* Its tensors are then not refused again, for their shapes. */
static void mark_refused(const Joint *joint) {
    joint->down->is_refused = joint->up->is_refused = true;
    if (joint->alpha)
        joint->alpha->is_refused = true;
}

static void refuse_scaling(Planner *planner, const Joint *joint, const char *advice) {
    mark_refused(joint);
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++)
        values[source] = joint->modules[source] ? describe_scaling(planner->scratch, joint->modules[source]) : NULL;
    planner_refuse(planner, (Mismatch){.heading = "The factors of these LoRA modules cannot be averaged, as their rank "
                                                  "or scaling differs",
                                       .subject = joint->example->name,
                                       .values = values,
                                       .advice = advice});
}

/* A config's own numbers stand in where no factors were recognised. */
static void compare_bare_configs(const AdapterSet *set) {
    Planner *planner = set->planner;
    static const char *const keys[] = {"r", "lora_alpha", "use_rslora"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count), *last = NULL;
        bool differs = false;
        for (size_t source = 0; source < planner->source_count; source++) {
            if (!set->adapters[source] || !set->adapters[source]->config)
                continue;
            const cJSON *item = peft_config_get(set->adapters[source]->config, keys[i]);
            values[source] = cJSON_IsNumber(item) ? arena_format(planner->scratch, "%g", item->valuedouble)
                             : cJSON_IsTrue(item) ? "true"
                                                  : "none";
            differs |= last && !string_equal(last, values[source]);
            last = values[source];
        }
        if (differs)
            planner_refuse(
                planner, (Mismatch){.heading = "The adapters' scaling differs", .subject = keys[i], .values = values});
    }
}

/* What the sources have in common, as far as headers and configs tell. */
typedef struct {
    const char **obstacles; /* for each source; NULL if none has one */
    const Joint *split;     /* one of whose factors alone is kept or dropped */
    bool scaling_differs, modules_differ;
} Likeness;

static Likeness compare_adapters(const AdapterSet *set) {
    Planner *planner = set->planner;
    Likeness likeness = {0};
    for (size_t source = 0; source < planner->source_count; source++) {
        const char *obstacle = set->adapters[source] ? set->adapters[source]->obstacle : "it has no adapter here";
        if (obstacle && !likeness.obstacles)
            likeness.obstacles = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
        if (obstacle)
            likeness.obstacles[source] = obstacle;
    }
    FOR_EACH (each, set->joints) {
        const Joint *joint = *each;
        likeness.scaling_differs |= scaling_differs(planner, joint);
        for (size_t source = 0; source < planner->source_count; source++)
            likeness.modules_differ |= !joint->is_kept && !joint->modules[source];
        if (!joint->is_kept && !(is_mixed(planner, joint->down) && is_mixed(planner, joint->up)))
            likeness.split = joint;
    }
    return likeness;
}

static void refuse_all_scaling(const AdapterSet *set, const char *advice) {
    FOR_EACH (joint, set->joints) {
        if (scaling_differs(set->planner, *joint))
            refuse_scaling(set->planner, *joint, advice);
    }
}

static void refuse_inexact(const AdapterSet *set, const Likeness *likeness, const Slot *unshared) {
    Planner *planner = set->planner;
    Mismatch mismatch = {.heading = "These adapters cannot be combined exactly",
                         .subject = (unshared ? unshared : set->joints.items[0]->down)->exposed.id,
                         .values = likeness->obstacles,
                         .advice = "Merge each into its base model, and average those. Or --lora factors averages each "
                                   "factor by itself, which is close only for nearby steps of one run.",
                         .option = OPTION_LORA,
                         .value = likeness->scaling_differs ? NULL : "factors"};
    if (!likeness->obstacles) {
        mismatch.heading = "Only one factor of these LoRA modules is kept or dropped, so they cannot be exact";
        mismatch.subject = likeness->split->example->name;
        mismatch.advice = "Let the pattern match both factors, or average the other by itself with --lora factors.";
    }
    planner_refuse(planner, mismatch);
    refuse_all_scaling(set, NULL);
}

static bool is_normalised(const Planner *planner) {
    double sum = 0;
    for (size_t source = 0; source < planner->source_count; source++)
        sum += planner_weight(planner, source);
    return fabs(sum - planner->recipe->divisor) <= fabs(sum) * 0x1p-40;
}

static DType usual_dtype(const Planner *planner, const Slot *slot) {
    const Entry *entry = slot->exposed.entry;
    return planner->options->dtype ? planner->options->dtype
           : entry->shown_dtype    ? entry->shown_dtype
                                   : entry->tensor->dtype;
}

/* Weights that do not sum to 1 scale the update, and must leave alone what the sources share. */
static Error *exempt_from_weights(Planner *planner, Slot *slot) {
    const Tensor *shared = NULL, *usual = slot ? slot->exposed.entry->tensor : NULL;
    if (!usual || dtype_info(usual->dtype)->kind != KIND_FLOAT || !is_mixed(planner, slot) ||
        !slot_is_complete(planner, slot))
        return NULL;
    TRY(find_shared(planner, slot, &shared));
    if (shared && dtype_info(shared->dtype)->kind == KIND_FLOAT && tensor_same_shape(shared, usual))
        slot_settle(planner, slot, shared, usual_dtype(planner, slot), "the same in every adapter");
    else
        planner_refuse(planner, (Mismatch){.heading = "These whole tensors of the adapters differ, and the weights do "
                                                      "not sum to 1",
                                           .slot = slot,
                                           .advice = "They replace tensors of the base model, so their changes can be "
                                                     "added up only with --base.",
                                           .option = OPTION_KEEP});
    return NULL;
}

static Error *exempt_shared_factors(const AdapterSet *set) {
    FOR_EACH (joint, set->joints) {
        TRY(exempt_from_weights(set->planner, (*joint)->down));
        TRY(exempt_from_weights(set->planner, (*joint)->alpha));
    }
    FOR_EACH (slot, set->variant_factors)
        TRY(exempt_from_weights(set->planner, *slot));
    return NULL;
}

static Error *combine_exactly(const AdapterSet *set, const Likeness *likeness, const Catalog *assets,
                              bool single_file) {
    Planner *planner = set->planner;
    const Slot *unshared;
    TRY(find_unshared(set, &unshared));
    bool can_join = !likeness->obstacles && !likeness->split;
    if (!unshared && !likeness->scaling_differs && !(likeness->modules_differ && can_join)) {
        if (!is_normalised(planner))
            TRY(exempt_shared_factors(set));
    } else if (can_join) {
        planner->plan->rescales_adapters = true;
        check_joinable(set, assets, single_file, &can_join);
        if (can_join)
            TRY(join_adapters(set, !unshared));
        else
            return planner_refusal(planner);
    } else {
        refuse_inexact(set, likeness, unshared);
    }
    FOR_EACH (slot, set->wholes) {
        if (!is_normalised(planner) && !name_is_difference((*slot)->exposed.id))
            TRY(exempt_from_weights(planner, *slot));
    }
    return NULL;
}

Error *combine_adapters(Planner *planner, const Catalog *assets, bool single_file) {
    spare_unadapted(planner);
    LoraMode mode = planner->options->lora;
    FactorsError error = {0};
    bool has_error = mode == LORA_INSPECT;
    AdapterSet *sets = planner->is_blend ? line_up(planner) : NULL;
    for (size_t model = 0; sets && model < planner->plan->models.count; model++) {
        const AdapterSet *set = &sets[model];
        if (!set->adapters)
            continue;
        if (!set->joints.count)
            compare_bare_configs(set);
        Likeness likeness = compare_adapters(set);
        bool has_like_factors = !likeness.scaling_differs && !likeness.modules_differ;
        has_error &= has_like_factors;
        if (mode == LORA_EXACT)
            TRY(combine_exactly(set, &likeness, assets, single_file));
        else if (mode == LORA_INSPECT && has_like_factors)
            TRY(add_factors_error(set, &error));
        else if (mode == LORA_INSPECT && !likeness.obstacles)
            TRY(show_products(set));
        else
            refuse_all_scaling(set, likeness.obstacles ? "Merge each into its base model, and average those."
                                                       : "Without --lora factors they are combined exactly.");
    }
    planner->plan->lora_factors_error = !has_error || !error.module_count ? NAN
                                        : error.difference == 0           ? 0
                                                                          : sqrt(error.difference / error.update);
    return NULL;
}

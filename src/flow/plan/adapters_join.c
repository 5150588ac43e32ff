/* One adapter from several. With c the weight over the divisor, the down factors go one under another and the up
 * factors, each times c * scale, side by side: their product is the sum of c * scale * up * down. */
#include "core/tensor/decoded.h"
#include "flow/decode/revise.h"
#include "flow/plan/adapters_private.h"

#include <math.h>
#include <string.h>

/* Trained up factors are of the order of 0.001. Times less than this, float16 would keep few of their bits. */
#define LEAST_FLOAT16_SCALE (1.0 / 64)

bool joint_takes(const Planner *planner, const Joint *joint, size_t source) {
    return joint->modules[source] &&
           (joint->is_kept ? source == planner->recipe->template : planner_weight(planner, source) != 0);
}

static const Entry *entry_like(Planner *planner, const Slot *slot, const Tensor *tensor, DType dtype) {
    Entry *entry = arena_copy(planner->arena, slot->exposed.entry, sizeof *entry);
    entry->tensor = tensor;
    entry->shown_dtype = dtype;
    entry->replica_count = 0;
    return entry;
}

void slot_settle(Planner *planner, Slot *slot, const Tensor *tensor, DType dtype, const char *how) {
    slot->exposed.entry = entry_like(planner, slot, tensor, dtype);
    slot->combined = how;
    for (size_t source = 0; source < planner->source_count; source++)
        slot->entries[source] = slot->exposed.entry;
}

static bool fit_together(const Module *a, const Module *b) {
    const Tensor *downs[] = {a->down->tensor, b->down->tensor}, *ups[] = {a->up->tensor, b->up->tensor};
    return downs[0]->rank == downs[1]->rank && ups[0]->rank == ups[1]->rank && ups[0]->shape[0] == ups[1]->shape[0] &&
           !memcmp(downs[0]->shape + 1, downs[1]->shape + 1, (downs[0]->rank - 1) * sizeof(uint64_t));
}

static bool check_shapes(Planner *planner, const Joint *joint) {
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    bool fits = true;
    for (size_t source = 0; !joint->is_kept && source < planner->source_count; source++)
        fits &= !joint->modules[source] || fit_together(joint->modules[source], joint->example);
    for (size_t source = 0; !fits && source < planner->source_count; source++) {
        const Module *module = joint->modules[source];
        if (module)
            values[source] = arena_format(
                planner->scratch, "%s by %s",
                shape_to_string(planner->scratch, module->up->tensor->shape, module->up->tensor->rank),
                shape_to_string(planner->scratch, module->down->tensor->shape, module->down->tensor->rank));
    }
    if (!fits)
        planner_refuse(planner, (Mismatch){.heading = "These LoRA modules adapt weights of different shapes",
                                           .subject = joint->example->name,
                                           .values = values});
    return fits;
}

/* Two files of different styles may call one module by two names, and no loader takes both. */
static const char *style_of(Arena *arena, const Adapter *adapter, bool with_base) {
    if (adapter->config) {
        const char *base = cJSON_GetStringValue(peft_config_get(adapter->config, "base_model_name_or_path"));
        return with_base && base ? arena_format(arena, "PEFT's, for %s", base) : "PEFT's";
    }
    if (!strchr(adapter->modules.items->name, '.'))
        return "kohya's";
    const char *factor = adapter->modules.items->spelling == SPELLING_KOHYA ? "down" : "lora_A";
    FOR_EACH (module, adapter->modules) {
        const char *rest;
        if (string_equal(component_of_module(module->name, &rest), "unet"))
            return arena_format(arena, "%.*s*.%s", (int)(rest - module->name), module->name, factor);
    }
    return arena_format(arena, "*.%s", factor);
}

/* Adapters that share a module are for one model, and call its modules alike. */
static bool check_styles(const AdapterSet *set) {
    Planner *planner = set->planner;
    size_t template = planner->recipe->template;
    const char **styles = NEW_ARRAY(planner->scratch, const char *, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++) {
        bool shares_module = false;
        FOR_EACH (joint, set->joints)
            shares_module |= (*joint)->modules[source] && (*joint)->modules[template];
        if (shares_module && set->adapters[source]->kind == set->adapters[template]->kind)
            continue;
        for (size_t i = 0; i < 2; i++) {
            const Adapter *adapter = set->adapters[i ? template : source];
            styles[i ? template : source] =
                adapter->modules.count ? style_of(planner->scratch, adapter, !shares_module) : "none";
        }
        if (!string_equal(styles[source], styles[template])) {
            planner_refuse(planner, (Mismatch){.heading = "These adapters are not known to be for one model and loader",
                                               .subject = "names",
                                               .values = styles,
                                               .advice = "With --base, each is added to the model by its own names."});
            return false;
        }
        styles[source] = NULL;
    }
    return true;
}

void check_joinable(const AdapterSet *set, const Catalog *assets, bool single_file, bool *is_joinable) {
    Planner *planner = set->planner;
    *is_joinable = check_styles(set);
    FOR_EACH (joint, set->joints)
        *is_joinable &= check_shapes(planner, *joint);
    const Adapter *template = set->adapters[planner->recipe->template];
    const char *path = path_join(planner->scratch, template->model->folder, PEFT_CONFIG);
    if (template->config && (single_file || catalog_side_file(assets, path)))
        planner_refuse(planner,
                       (Mismatch){.heading = "The combined adapter has new ranks and scales, so it needs its own",
                                  .subject = PEFT_CONFIG,
                                  .advice = single_file ? "Export it to a folder, not to one file."
                                                        : "Leave that file out of --assets."});
}

static double coefficient(const Planner *planner, const Joint *joint, size_t source) {
    double scale = joint->modules[source]->scale;
    return joint->is_kept ? scale : planner_weight(planner, source) * scale / planner->recipe->divisor;
}

static bool would_underflow(const AdapterSet *set) {
    FOR_EACH (joint, set->joints) {
        double largest = 0;
        for (size_t source = 0; source < set->planner->source_count; source++) {
            if (joint_takes(set->planner, *joint, source))
                largest = fmax(largest, fabs(coefficient(set->planner, *joint, source)));
        }
        if (largest > 0 && largest < LEAST_FLOAT16_SCALE)
            return true;
    }
    return false;
}

static DType factor_dtype(const Planner *planner, const Slot *slot, bool widens) {
    DType dtype = slot->exposed.entry->tensor->dtype;
    return planner->options->dtype ? planner->options->dtype : widens && dtype == DTYPE_F16 ? DTYPE_F32 : dtype;
}

/* An alpha that is the rank means a scale of 1. bfloat16 holds few ranks over 256, so it may need another dtype. */
static Error *settle_alpha(Planner *planner, Slot *slot, uint64_t rank) {
    const Tensor *old = slot->exposed.entry->tensor, *tensor;
    DType dtype = dtype_is_averaged(old->dtype) && planner->options->dtype ? planner->options->dtype : old->dtype;
    WideInteger *element = NEW(planner->arena, WideInteger);
    if (dtype_is_averaged(dtype))
        dtype_store(dtype, (double)rank, element);
    bool holds_it = dtype_is_averaged(dtype) ? dtype_load(dtype, element) == (double)rank
                                             : dtype_store_integer(dtype, rank, element);
    if (!holds_it || dtype == DTYPE_BOOL || dtype_info(dtype)->kind == KIND_QUANTISED)
        dtype_store(dtype = DTYPE_F32, (double)rank, element);
    const Bytes *bytes = bytes_memory(planner->arena, slot->exposed.id, element, dtype_size(dtype));
    TRY(tensor_contiguous(planner->arena, dtype, old->shape, old->rank, bytes, 0, &tensor));
    slot_settle(planner, slot, tensor, dtype, "LoRA alpha, set to the rank");
    return NULL;
}

static Error *join_module(Planner *planner, const Joint *joint, bool shares_down, bool widens, uint64_t *rank) {
    AUTO(arena) Arena *scratch = arena_new();
    VEC(ScaledFactor) downs = {0}, ups = {0};
    bool checks = !planner->options->allow_non_finite;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!joint_takes(planner, joint, source))
            continue;
        const Module *module = joint->modules[source];
        const char *label = planner_label(planner, source);
        VEC_PUSH(scratch, &downs,
                 (ScaledFactor){module->down->tensor, 1, checks ? joint->down->exposed.id : NULL, label});
        VEC_PUSH(scratch, &ups,
                 (ScaledFactor){module->up->tensor, coefficient(planner, joint, source),
                                checks ? joint->up->exposed.id : NULL, label});
    }
    /* Only sources of weight 0 have it, so it adds nothing. */
    if (!downs.count) {
        VEC_PUSH(scratch, &downs, (ScaledFactor){.tensor = joint->example->down->tensor});
        VEC_PUSH(scratch, &ups, (ScaledFactor){.tensor = joint->example->up->tensor});
    }
    const Tensor *down, *up;
    TRY(factors_join(planner->arena, downs.items, shares_down ? 1 : downs.count, 0, &down));
    TRY(shares_down ? factors_add(planner->arena, ups.items, ups.count, &up)
                    : factors_join(planner->arena, ups.items, ups.count, 1, &up));
    const char *how = joint->is_kept ? "the template's LoRA factors, at a scale of 1"
                      : shares_down  ? "LoRA factors, at a scale of 1"
                                     : "LoRA factors, joined along the rank";
    slot_settle(planner, joint->down, down, factor_dtype(planner, joint->down, widens), how);
    slot_settle(planner, joint->up, up, factor_dtype(planner, joint->up, widens), how);
    *rank = down->shape[0];
    return joint->alpha ? settle_alpha(planner, joint->alpha, *rank) : NULL;
}

/* A difference that a source lacks is 0 there. */
static Error *fill_differences(const AdapterSet *set) {
    Planner *planner = set->planner;
    FOR_EACH (slot, set->wholes) {
        const Tensor *usual = (*slot)->exposed.entry->tensor, *zeros;
        if (!name_is_difference((*slot)->exposed.id) || !usual || !usual->rank || !usual->size ||
            dtype_info(usual->dtype)->kind != KIND_FLOAT)
            continue;
        TRY(factors_add(planner->arena, &(ScaledFactor){.tensor = usual}, 1, &zeros));
        for (size_t source = 0; source < planner->source_count; source++) {
            if (!(*slot)->entries[source])
                (*slot)->entries[source] = entry_like(planner, *slot, zeros, usual->dtype);
        }
    }
    return NULL;
}

Error *join_adapters(const AdapterSet *set, bool shares_down) {
    Planner *planner = set->planner;
    const Adapter *template = set->adapters[planner->recipe->template];
    NewRank *ranks = NEW_ARRAY(planner->scratch, NewRank, set->joints.count);
    bool widens = would_underflow(set), sets_targets = false, needs_alphas = false;
    for (size_t i = 0; i < set->joints.count; i++) {
        const Joint *joint = set->joints.items[i];
        ranks[i].module = joint->example;
        sets_targets |= !joint->modules[planner->recipe->template];
        TRY_IN(join_module(planner, joint, shares_down, widens, &ranks[i].rank), "\"%s\"", joint->down->exposed.id);
        /* Where nothing states an alpha, diffusers takes the first module's rank for that of all. */
        const Module *first = ranks->module;
        needs_alphas |=
            !joint->alpha && joint->example->spelling == SPELLING_PEFT &&
            (double)ranks[i].rank * (double)first->rank != (double)ranks->rank * (double)joint->example->rank;
    }
    if (needs_alphas && !template->config && !template->metadata)
        planner_refuse(planner,
                       (Mismatch){.heading = "The combined modules differ in rank, and loaders disagree on the "
                                             "scale of those that have no alpha",
                                  .subject = ranks->module->name,
                                  .advice = "With --base, the adapters are added to the model instead."});
    TRY(fill_differences(set));
    Catalog *revised = revise_catalog(planner->arena, planner->plan->template);
    TRY(adapter_rewrite(template, planner->reading, ranks, set->joints.count, sets_targets, revised, set->model));
    planner->plan->template = revised;
    planner->plan->models.items[set->model].model = revised->models.items[set->model];
    return NULL;
}

static Product product_of(const Module *module, const Kernel *kernel) {
    return (Product){module->down->tensor, module->up->tensor, module->scale, false, kernel};
}

static Error *show_product(Planner *planner, const Joint *joint, const Kernel *kernel) {
    const Module *example = joint->example;
    uint64_t shape[] = {example->up->tensor->shape[0], tensor_element_count(example->down->tensor) / example->rank};
    Slot *slot = joint->up;
    for (size_t source = 0; source < planner->source_count; source++) {
        Product product = product_of(joint->modules[source] ? joint->modules[source] : example, kernel);
        product.scale = joint->modules[source] ? product.scale : 0;
        const Tensor *update;
        TRY(factors_multiply(planner->arena, &product, NULL, shape, 2, &update));
        bool is_exposed = slot->entries[source] == slot->exposed.entry;
        slot->entries[source] = entry_like(planner, slot, update, DTYPE_F32);
        slot->exposed.entry = is_exposed ? slot->entries[source] : slot->exposed.entry;
    }
    joint->down->is_dropped = true;
    if (joint->alpha)
        joint->alpha->is_dropped = true;
    return NULL;
}

Error *show_products(const AdapterSet *set) {
    const Kernel *kernel;
    TRY(kernel_choose(set->planner->options->cpu, &kernel));
    FOR_EACH (joint, set->joints) {
        if (!(*joint)->is_kept && check_shapes(set->planner, *joint))
            TRY(show_product(set->planner, *joint, kernel));
    }
    return fill_differences(set);
}

Error *add_factors_error(const AdapterSet *set, FactorsError *error) {
    Planner *planner = set->planner;
    Product *products = NEW_ARRAY(planner->scratch, Product, planner->source_count);
    double *weights = NEW_ARRAY(planner->scratch, double, planner->source_count);
    FOR_EACH (each, set->joints) {
        const Joint *joint = *each;
        size_t count = 0;
        bool fits = !joint->is_kept;
        for (size_t source = 0; fits && source < planner->source_count; source++) {
            const Module *module = joint->modules[source];
            fits = module->is_product && joint->example->is_product && fit_together(module, joint->example);
            products[count] = product_of(module, NULL);
            weights[count] = planner_weight(planner, source) / planner->recipe->divisor;
            count += weights[count] != 0;
        }
        if (fits && count)
            TRY(factors_add_error(planner->reading, products, weights, count, error));
    }
    return NULL;
}

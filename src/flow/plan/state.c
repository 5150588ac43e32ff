/* Float tensors whose mean is not a value that they may have: unit vectors, masks of 0 and 1, and variances. */
#include "checkpoint/naming/gguf_names.h"
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

#include <math.h>
#include <string.h>

enum { LONGEST_LOOK = 65536 };
/* As near to 1 as the length of a unit vector is in bfloat16. */
#define UNIT_TOLERANCE 0.02

/* What all the sources' values have in common, as far as they were looked at. */
typedef struct {
    bool is_unit, is_binary;
} Form;

static bool is_uniform(const Planner *planner, const Slot *slot) {
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = slot->entries[source];
        if (entry && !(is_float(entry->tensor) && tensor_same_shape(entry->tensor, slot->exposed.entry->tensor)))
            return false;
    }
    return true;
}

static const Tensor *weighted_tensor(const Planner *planner, const Slot *slot, size_t source) {
    return slot->entries[source] && planner_weight(planner, source) != 0 ? slot->entries[source]->tensor : NULL;
}

static Error *find_form(Planner *planner, const Slot *slot, Form *form) {
    *form = (Form){true, true};
    for (size_t source = 0; source < planner->source_count && (form->is_unit || form->is_binary); source++) {
        const Tensor *tensor = weighted_tensor(planner, slot, source);
        if (!tensor)
            continue;
        double values[VALUES_AT_ONCE], squares = 0;
        for (uint64_t done = 0, total = min_u64(element_count(tensor), LONGEST_LOOK); done < total;) {
            size_t count = min_u64(total - done, VALUES_AT_ONCE);
            TRY(tensor_values(planner->reading, tensor, done, count, values));
            for (size_t i = 0; i < count; i++) {
                squares += values[i] * values[i];
                form->is_binary &= values[i] == 0 || values[i] == 1;
            }
            done += count;
        }
        form->is_unit &= fabs(sqrt(squares) - 1) < UNIT_TOLERANCE;
    }
    return NULL;
}

static Slot *sibling(Planner *planner, const Slot *slot, const char *ending) {
    return map_get(&planner->weights_by_id, key_with_ending(planner->scratch, slot->exposed.id, ending));
}

/* PyTorch's hooks keep the weight that they work on as NAME_orig, and its parametrizations have a folder of names. */
static bool is_reparametrised(Planner *planner, const Slot *slot) {
    return sibling(planner, slot, "orig") || strstr(slot->exposed.id, "parametrizations.");
}

/* The same in every source, it is copied, since weights that do not sum to 1 would scale it. */
static Error *refuse_unless_same(Planner *planner, Slot *slot, const char *heading, const char *advice) {
    size_t first = 0;
    while (first < planner->source_count && !weighted_tensor(planner, slot, first))
        first++;
    bool differs = false;
    TRY(slot_differs(planner, slot, slot->exposed.entry->tensor, &differs));
    if (!differs) {
        slot->copy_reason = "identical in every source";
        return NULL;
    }
    /* A template of weight 0 may differ alone. */
    TRY(slot_differs(planner, slot, slot->entries[first]->tensor, &differs));
    slot->is_refused = differs;
    if (differs)
        planner_refuse(planner, mismatch_to_spare(slot, heading, advice));
    return NULL;
}

static Error *check_power_vector(Planner *planner, Slot *slot) {
    const Tensor *tensor = slot->exposed.entry->tensor;
    Form form = {.is_unit = tensor->rank == 1 && is_reparametrised(planner, slot)};
    if (!form.is_unit && (tensor->rank == 1 || (tensor->rank == 2 && tensor->shape[0] == 1)))
        TRY(find_form(planner, slot, &form));
    return !form.is_unit
               ? NULL
               : refuse_unless_same(planner, slot,
                                    "These vectors of spectral normalisation differ, and their mean would "
                                    "scale its layer wrongly",
                                    "--keep takes the template's, which fit as well as the sources are close. "
                                    "A few forward passes in training mode make them exact.");
}

static Error *check_mask(Planner *planner, Slot *slot) {
    Form form;
    TRY(find_form(planner, slot, &form));
    return !form.is_binary
               ? NULL
               : refuse_unless_same(planner, slot, "These masks of 0 and 1 differ, and their mean is no mask",
                                    "--keep takes the template's, so the average is pruned as the template is.");
}

static Error *compute_values(Planner *planner, const Mix *mix, uint64_t first, size_t count, double *values) {
    const Kernel *kernel;
    TRY(kernel_choose("portable", &kernel));
    Mix wide = *mix;
    wide.dtype = DTYPE_F64;
    wide.non_finite = NON_FINITE_ALLOW;
    return mix_compute(&wide, kernel, planner->reading, NULL, first * sizeof *values, count * sizeof *values, values);
}

static Error *goes_negative(Planner *planner, const Slot *slot, bool *does) {
    const Recipe *recipe = planner->recipe;
    const Mix *mix = NULL;
    if (!recipe->is_plain)
        TRY(try_average(planner, slot, &mix));
    *does = false;
    for (uint64_t done = 0, total = element_count(slot->exposed.entry->tensor); done < total;) {
        size_t count = min_u64(total - done, VALUES_AT_ONCE);
        double values[VALUES_AT_ONCE], sums[VALUES_AT_ONCE] = {0}, divisor = 0;
        for (size_t source = 0; source < planner->source_count; source++) {
            const Tensor *tensor = weighted_tensor(planner, slot, source);
            if (!tensor)
                continue;
            TRY(tensor_values(planner->reading, tensor, done, count, values));
            divisor += planner_weight(planner, source);
            for (size_t i = 0; i < count; i++) {
                if (values[i] < 0) {
                    *does = false; /* it is no variance, but perhaps the logarithm of one */
                    return NULL;
                }
                sums[i] += planner_weight(planner, source) * values[i];
            }
        }
        if (mix)
            TRY(compute_values(planner, mix, done, count, sums));
        for (size_t i = 0; i < count; i++)
            *does |= sums[i] * (recipe->has_fixed_divisor ? recipe->divisor : divisor) < 0;
        done += count;
    }
    return NULL;
}

static bool extrapolates(const Planner *planner) {
    for (size_t source = 0; source < planner->source_count; source++) {
        if (planner_weight(planner, source) * planner->recipe->divisor < 0)
            return true;
    }
    return !planner->recipe->is_plain;
}

/* A mean and a variance describe one distribution, so both are then the template's. */
static Error *check_variance(Planner *planner, Slot *slot) {
    bool is_negative = false;
    if (extrapolates(planner))
        TRY(goes_negative(planner, slot, &is_negative));
    Slot *mean = is_negative ? sibling(planner, slot, "mean") : NULL;
    if (is_negative)
        slot->copy_reason = "the weights would make a variance negative";
    if (mean)
        mean->copy_reason = slot->copy_reason;
    return NULL;
}

/* ZeRO 3 leaves a tensor of shape [0] for a parameter that was not gathered before the save. */
static bool is_placeholder(const Entry *entry) {
    const Tensor *tensor = entry ? entry->tensor : NULL;
    return tensor && !tensor->size &&
           (entry->is_unsaved ||
            (tensor->rank == 1 && dtype_is_averaged(tensor->dtype) && key_is(entry->name, KEY_PARAMETER)));
}

static void check_saved(Planner *planner, Slot *slot) {
    const char **values = NULL;
    for (size_t source = 0; source < planner->source_count; source++) {
        if (!is_placeholder(slot->entries[source]))
            continue;
        values = values ? values : NEW_ARRAY(planner->scratch, const char *, planner->source_count);
        values[source] = slot->entries[source]->is_unsaved ? "in no ZeRO partition" : "empty";
    }
    slot->is_refused = values != NULL;
    if (values)
        planner_refuse(planner, (Mismatch){"These weights were never saved", slot, .values = values,
                                           .advice = "Under ZeRO 3, name the folder with the partitions, or gather the "
                                                     "weights before saving. --drop leaves one out."});
}

Error *check_state(Planner *planner) {
    for (size_t i = 0; i < planner->slots.count; i++) {
        Slot *slot = planner->slots.items[i];
        if (slot->exposed.role != ROLE_WEIGHT || slot->is_kept || slot->is_refused || reason_to_drop(planner, slot))
            continue;
        check_saved(planner, slot);
        if (planner->is_blend && gguf_name_is_setting(slot->exposed.name) && is_uniform(planner, slot))
            TRY(refuse_unless_same(planner, slot, "These tensors hold the settings of rope scaling, and differ",
                                   "--keep takes the template's."));
        StateKind kind = planner->is_blend ? key_state_kind(slot->exposed.name) : STATE_NONE;
        if (kind && is_uniform(planner, slot))
            TRY((kind == STATE_POWER_VECTOR ? check_power_vector
                 : kind == STATE_MASK       ? check_mask
                                            : check_variance)(planner, slot));
    }
    return NULL;
}

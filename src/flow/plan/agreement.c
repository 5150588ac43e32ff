/* Whether the sources agree on a tensor well enough to average it: in having it, in its shape and in its dtype. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

/* A new head has a few tensors of another shape. With more than this, the sources are different models. */
enum { MOST_RESHAPED = 4 };

typedef enum { SHAPES_SAME, SHAPES_RESIZED, SHAPES_OTHER } Shapes;
typedef const char *Describe(Arena *arena, const Entry *entry);

static const char *describe_presence(Arena *arena, const Entry *entry) {
    (void)arena;
    return entry ? "present" : "missing";
}

static const char *describe_shape(Arena *arena, const Entry *entry) {
    return entry ? shape_to_string(arena, entry->tensor->shape, entry->tensor->rank) : NULL;
}

static const char *describe_type(Arena *arena, const Entry *entry) {
    (void)arena;
    return !entry ? NULL : entry->tensor ? dtype_info(entry->tensor->dtype)->name : entry->opaque;
}

static void refuse_with_values(Planner *planner, Mismatch mismatch, Describe *describe) {
    AUTO(arena) Arena *arena = arena_new();
    const char **values = NEW_ARRAY(arena, const char *, planner->source_count);
    for (size_t source = 0; source < planner->source_count; source++)
        values[source] = describe(arena, mismatch.slot->entries[source]);
    mismatch.values = values;
    planner_refuse(planner, mismatch);
}

Mismatch mismatch_to_spare(const Slot *slot, const char *heading, const char *advice) {
    return (Mismatch){
        .heading = heading, .slot = slot, .advice = advice, .option = slot->is_added ? OPTION_DROP : OPTION_KEEP};
}

static Shapes compare_shapes(const Planner *planner, const Slot *slot) {
    const Tensor *usual = slot->exposed.entry->tensor;
    Shapes shapes = SHAPES_SAME;
    for (size_t source = 0; usual && source < planner->source_count; source++) {
        const Tensor *tensor = slot->entries[source] ? slot->entries[source]->tensor : NULL;
        if (!tensor || tensor_same_shape(tensor, usual))
            continue;
        if (!have_same_rows(tensor, usual) || !dtype_is_averaged(usual->dtype) || !usual->size || !tensor->size)
            return SHAPES_OTHER;
        shapes = SHAPES_RESIZED;
    }
    return shapes;
}

static bool holds_tokens(const Slot *slot) {
    return key_is(slot->exposed.name, KEY_EMBEDDING) || key_is(slot->exposed.name, KEY_HEAD);
}

static void survey_shapes(Planner *planner) {
    if (planner->shapes.is_surveyed)
        return;
    planner->shapes.is_surveyed = true;
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->exposed.role != ROLE_WEIGHT || (*slot)->is_kept || (*slot)->is_dropped)
            continue;
        Shapes shapes = compare_shapes(planner, *slot);
        planner->shapes.has_other_widths |= shapes == SHAPES_OTHER && is_float((*slot)->exposed.entry->tensor);
        planner->shapes.reshaped += shapes == SHAPES_OTHER || (shapes == SHAPES_RESIZED && !holds_tokens(*slot));
    }
}

/* More rows are added tokens, unless they are a wider layer or another set of classes. */
static bool has_added_rows(const Planner *planner, const Slot *slot) {
    return holds_tokens(slot) || (!planner->shapes.has_other_widths && !key_is(slot->exposed.name, KEY_CLASSIFIER));
}

static bool check_shapes(Planner *planner, const Slot *slot) {
    Shapes shapes = compare_shapes(planner, slot);
    if (shapes == SHAPES_SAME || (shapes == SHAPES_RESIZED && planner->options->resized_present))
        return true;
    survey_shapes(planner);
    Mismatch mismatch = mismatch_to_spare(slot, "These tensors differ in shape",
                                          "--keep takes a tensor from the template, unaveraged.");
    bool is_resized = shapes == SHAPES_RESIZED && has_added_rows(planner, slot);
    if (is_resized)
        mismatch = (Mismatch){.heading = "These tensors have more rows in some sources",
                              .slot = slot,
                              .advice = "--resized present averages each row over the sources that have it, as for "
                                        "added tokens; --keep takes a whole tensor from the template.",
                              .option = OPTION_RESIZED,
                              .value = "present"};
    else if (planner->shapes.has_other_widths && planner->shapes.reshaped > MOST_RESHAPED)
        mismatch = (Mismatch){mismatch.heading, slot, .advice = "Models of different sizes cannot be averaged."};
    refuse_with_values(planner, mismatch, describe_shape);
    return is_resized;
}

static bool can_mix(DType a, DType b) {
    return a == b || (dtype_is_averaged(a) && dtype_info(a)->kind == dtype_info(b)->kind);
}

static bool check_types(Planner *planner, const Slot *slot) {
    const Tensor *usual = slot->exposed.entry->tensor;
    bool is_quantised = false, is_opaque = false, differs = false;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = slot->entries[source];
        if (!entry)
            continue;
        is_opaque |= !entry->tensor;
        is_quantised |= entry->tensor ? dtype_info(entry->tensor->dtype)->kind == KIND_QUANTISED : entry->is_quantised;
        differs |= entry->tensor && usual && !can_mix(entry->tensor->dtype, usual->dtype);
    }
    if (!is_quantised && !is_opaque && !differs)
        return true;
    const char *heading = is_quantised
                              ? "These tensors are quantised, and the mean of codes is not the code of the mean"
                          : is_opaque ? "These tensors are of a kind that cannot be averaged"
                                      : "These tensors differ in dtype";
    const char *advice = is_quantised ? "Average unquantised checkpoints if you have them."
                                      : "--keep takes a tensor from the template, unaveraged.";
    refuse_with_values(planner, mismatch_to_spare(slot, heading, advice), describe_type);
    return false;
}

bool check_agreement(Planner *planner, const Slot *slot) {
    if (!planner->options->missing_present && !slot_is_complete(planner, slot) && !slot_is_stale(slot))
        refuse_with_values(planner,
                           (Mismatch){.heading = "These tensors are missing from some sources",
                                      .slot = slot,
                                      .advice = "--missing present averages a tensor over the sources that have it; "
                                                "--drop leaves it out.",
                                      .option = OPTION_MISSING,
                                      .value = "present"},
                           describe_presence);
    return check_types(planner, slot) && check_shapes(planner, slot);
}

bool slot_is_stale(const Slot *slot) {
    const Tensor *tensor = slot->exposed.entry->tensor;
    return tensor && key_is_stale_buffer(slot->exposed.name, tensor->rank);
}

/* Tensors beside the root, such as OpenNMT's "generator" or a "logit_scale", are weights too. Scores and counters are
 * not, and stay the template's. */
#include "checkpoint/naming/keys.h"
#include "flow/plan/plan_private.h"

static bool may_be_weight(const Entry *entry) {
    const Tensor *tensor = entry->tensor;
    return tensor && (dtype_is_averaged(tensor->dtype) || dtype_info(tensor->dtype)->kind == KIND_QUANTISED) &&
           !key_is_record(entry->name, entry->top, tensor->rank, element_count(tensor));
}

/* A list of numbers that grows from save to save, whatever it is called. */
static bool is_history(const Planner *planner, const Slot *slot) {
    const Tensor *usual = slot->exposed.entry->tensor;
    if (usual->rank != 1 || key_sounds_like_weight(slot->exposed.id))
        return false;
    for (size_t source = 0; source < planner->source_count; source++) {
        const Entry *entry = slot->entries[source];
        if (entry && entry->tensor && !tensor_same_shape(entry->tensor, usual))
            return true;
    }
    return false;
}

static void make_weight(Planner *planner, Slot *slot) {
    Exposed *exposed = &slot->exposed;
    exposed->role = ROLE_WEIGHT;
    exposed->root = "";
    slot->is_beside_root = true;
    bool is_held = !planner->plan->models.items[exposed->model].is_native;
    const Slot *namesake = map_get(&planner->weights_by_id, exposed->id);
    if (!namesake)
        map_put(planner->scratch, &planner->weights_by_id, exposed->id, slot);
    else if (is_held && !slot->is_dropped)
        planner_refuse(planner,
                       (Mismatch){.heading = "A flat file cannot hold these, which lie both in and beside the root",
                                  .slot = slot,
                                  .advice = "Keep the sources' format, or show the root alone with --bare."});
}

static Error *consider(Planner *planner, Slot *slot, Map *flattened_tops) {
    const Entry *entry = slot->exposed.entry;
    bool is_native = planner->plan->models.items[slot->exposed.model].is_native, differs = false;
    if (!may_be_weight(entry) || is_history(planner, slot))
        return NULL;
    TRY(slot_differs(planner, slot, entry->tensor, &differs));
    if (differs || !is_native)
        make_weight(planner, slot);
    if (!differs && !is_native)
        slot->copy_reason = "outside the root, and the same in every source that has it";
    if (!is_native && entry->top)
        map_put(planner->scratch, flattened_tops, entry->top, slot);
    return NULL;
}

Error *find_weights_beside_roots(Planner *planner) {
    if (!options_look_beside_root(planner->options))
        return NULL;
    Map flattened_tops = {0};
    FOR_EACH (slot, planner->slots) {
        if ((*slot)->exposed.role == ROLE_OTHER)
            TRY(consider(planner, *slot, &flattened_tops));
    }
    /* A module is not whole without its integer buffers. */
    FOR_EACH (slot, planner->slots) {
        const Entry *entry = (*slot)->exposed.entry;
        if ((*slot)->exposed.role == ROLE_OTHER && entry->top && map_get(&flattened_tops, entry->top) &&
            !(entry->tensor && dtype_is_averaged(entry->tensor->dtype)))
            make_weight(planner, *slot);
    }
    return NULL;
}

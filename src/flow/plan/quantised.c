/* Quantised weights are codes and scales, and mean something only together. */
#include "flow/decode/dequantize.h"
#include "flow/plan/plan_private.h"

#include <string.h>

#define SCALES "*scale* *zero* *absmax* *quant_* g_idx SCB *offset*"
#define CODES "*weight* *packed* *blocks W_q codes"

/* The module of "layer.weight_scale" and of "layer.weight.absmax" is "layer". */
static size_t module_length(const char *id) {
    const char *inner = strstr(id, ".weight."), *dot = inner ? inner : strrchr(id, '.');
    return dot ? (size_t)(dot - id) : 0;
}

static bool member_is(const Output *output, const char *patterns) {
    size_t length = module_length(output->id);
    return string_matches(output->id + length + (length > 0), patterns);
}

static bool holds_codes(const Output *output) {
    const Tensor *tensor = output->entry->tensor;
    if (!tensor)
        return output->entry->is_quantised;
    return dtype_info(tensor->dtype)->kind == KIND_QUANTISED ||
           (!dtype_is_averaged(tensor->dtype) && member_is(output, CODES));
}

static const char *find_quantised_source(Planner *planner) {
    for (size_t source = 0; source < planner->source_count; source++) {
        FOR_EACH (model, planner->catalogs[source]->models) {
            if (read_model_config(planner, source, (*model)->folder).is_quantised)
                return planner_label(planner, source);
        }
    }
    return NULL;
}

/* The label of a source that has codes which the dequantize option decodes, if it accepts every source; or NULL. */
static const char *find_decodable_source(Planner *planner) {
    const char *label = NULL;
    for (size_t source = 0; !planner->options->dequantize && source < planner->source_count; source++) {
        AUTO(arena) Arena *scratch = arena_new();
        const Catalog *catalog = planner->catalogs[source], *decoded;
        AUTO(error) Error *error = dequantize_catalog(scratch, planner->reading, catalog, &decoded);
        if (error)
            return NULL;
        label = decoded == catalog ? label : planner_label(planner, source);
    }
    return label;
}

static Error *suggest_dequantize(Planner *planner) {
    const char *label = find_decodable_source(planner);
    if (!label)
        return NULL;
    Error *error = error_new("cannot average these sources: %s is quantised, and the mean of codes is not the code of "
                             "the mean\n--dequantize averages the values that the codes stand for.",
                             label);
    return command_hint(error, planner->recipe->command, "--dequantize");
}

static Error *refuse(Planner *planner, const char *what, const char *label) {
    TRY(suggest_dequantize(planner));
    return error_hint(
        error_new("cannot average %s: %s is quantised (its config has a quantization_config)", what, label),
        "The mean of codes is not the code of the mean. Average unquantised checkpoints, or take the "
        "quantised layers and their scales from the template with --keep.");
}

/* With one source, blocks are copied. Another format has no place for them. */
static Error *check_conversion(Planner *planner) {
    FOR_EACH (each, planner->plan->outputs) {
        const Output *output = *each;
        const Slot *slot = planner->slots.items[each - planner->plan->outputs.items];
        if (output->fate == FATE_DROPPED || output->entry->tensor || !output->entry->dequantized || slot->is_kept)
            continue;
        if (planner->plan->models.items[slot->exposed.model].is_native)
            continue;
        Error *error = error_new("cannot convert \"%s\": it is quantised, as %s\n"
                                 "--dequantize converts the values that the codes stand for.",
                                 output->id, output->entry->opaque);
        return command_hint(error, planner->recipe->command, "--dequantize");
    }
    return NULL;
}

Error *check_quantisation(Planner *planner) {
    if (!planner->is_blend)
        return check_conversion(planner);
    if (planner->refusal && !options_has(planner->options, OPTION_KEEP))
        TRY(suggest_dequantize(planner));
    const char *quantised = find_quantised_source(planner);
    const Plan *plan = planner->plan;
    Map kept_codes = {0};
    bool any_kept = false;
    FOR_EACH (each, plan->outputs) {
        const Output *output = *each;
        bool is_kept = output->is_kept && planner->slots.items[each - plan->outputs.items]->is_kept;
        any_kept |= is_kept;
        if (output->role != ROLE_WEIGHT || output->fate == FATE_DROPPED || !holds_codes(output))
            continue;
        if (quantised && !is_kept)
            return refuse(planner, arena_format(planner->scratch, "\"%s\"", output->id), quantised);
        if (output->is_kept)
            map_put_bytes(planner->scratch, &kept_codes, output->id, module_length(output->id), output);
    }
    if (quantised && !any_kept)
        return refuse(planner, "these sources", quantised);
    for (size_t i = 0; kept_codes.count && i < plan->outputs.count; i++) {
        const Output *output = plan->outputs.items[i];
        const Output *codes = map_get_bytes(&kept_codes, output->id, module_length(output->id));
        if (codes && output->fate == FATE_AVERAGED && member_is(output, SCALES)) {
            planner_refuse(
                planner, mismatch_to_spare(
                             planner->slots.items[i],
                             "These are scales of quantised tensors that are kept, and must be kept with them", NULL));
        }
    }
    return NULL;
}

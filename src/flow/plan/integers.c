/* Integer and boolean tensors, which may be counters, indices or packed weights. */
#include "flow/plan/plan_private.h"

#define COMPARE_BUDGET (64 * MIB)
enum { STEP_BYTES = 32768, LARGEST_COUNTER = 1024 };

/* source is the first that differs, or the number of sources. */
static Error *refuse(Planner *planner, Slot *slot, const char *heading, size_t source) {
    const char **values = NEW_ARRAY(planner->scratch, const char *, planner->source_count + 1);
    values[source] = "different";
    Mismatch mismatch = mismatch_to_spare(
        slot, heading, "--keep takes a tensor from the template. If they are counts: --ints sum or mean.");
    mismatch.values = values;
    planner_refuse(planner, mismatch);
    slot->is_refused = true;
    return NULL;
}

Error *decide_integers(Planner *planner, Slot *slot, MixOp *op, const char **reason) {
    const Tensor *usual = slot->exposed.entry->tensor;
    bool is_chosen = options_has(planner->options, OPTION_INTS), is_boolean = usual->dtype == DTYPE_BOOL;
    IntsMode mode = is_boolean ? INTS_TEMPLATE : planner->options->ints;
    *op = MIX_COPY;
    *reason = "integers from the template";

    /* Comparing is bounded so that mounting stays quick, unless the result hangs on it. */
    bool is_affordable = range_within(planner->compared_bytes, usual->size, COMPARE_BUDGET), differ = false;
    planner->compared_bytes += is_affordable ? usual->size : 0;
    size_t source = 0;
    for (; source < planner->source_count && !differ; source++) {
        const Entry *entry = slot->entries[source];
        if (!entry || entry == slot->exposed.entry || planner_weight(planner, source) == 0)
            continue;
        if (!is_affordable && mode == INTS_TEMPLATE)
            return is_chosen ? NULL
                             : refuse(planner, slot,
                                      "These integers lie beyond the first 64 MiB, which are not compared (--keep "
                                      "those that you know to be the same)",
                                      planner->source_count);
        TRY(tensors_differ(planner->reading, usual, entry->tensor, &differ));
    }
    if (!differ) {
        *reason = "identical in every source";
        return NULL;
    }
    if (mode == INTS_ERROR)
        return refuse(planner, slot, "These integers differ", source - 1);
    if (!is_chosen && element_count(usual) > LARGEST_COUNTER)
        return refuse(planner, slot, "These integers differ, and with over 1,024 elements they may be packed weights",
                      source - 1);
    *op = mode == INTS_SUM ? MIX_INTEGER_SUM : mode == INTS_MEAN ? MIX_INTEGER_MEAN : MIX_COPY;
    *reason = mode == INTS_SUM    ? "ints sum"
              : mode == INTS_MEAN ? "ints mean"
                                  : "integers that differ, from the template";
    return NULL;
}

/* An overflow is better found now than as a failed read. */
Error *check_integer_mix(Planner *planner, const Mix *mix) {
    const Kernel *kernel;
    TRY(kernel_choose("portable", &kernel));
    _Alignas(max_align_t) uint8_t result[STEP_BYTES];
    uint64_t size = mix->op == MIX_INTEGER_SUM ? mix_size(mix, NULL) : 0;
    for (uint64_t offset = 0; offset < size; offset += STEP_BYTES)
        TRY(mix_compute(mix, kernel, planner->reading, NULL, offset, min_u64(size - offset, STEP_BYTES), result));
    return NULL;
}

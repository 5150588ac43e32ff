/* Integer and boolean tensors, which may be counters, indices or packed weights. */
#include "flow/plan/plan_private.h"

#include <string.h>

#define COMPARE_BUDGET (64 * MIB)
enum { STEP_BYTES = 32768, LARGEST_COUNTER = 1024 };

static Error *tensors_differ(Reading *reading, const Tensor *a, const Tensor *b, bool *differ) {
    uint8_t first[STEP_BYTES], second[STEP_BYTES];
    for (uint64_t offset = 0; offset < a->size && !*differ && !tensor_same(a, b); offset += STEP_BYTES) {
        size_t length = min_u64(a->size - offset, STEP_BYTES);
        TRY(reading_use_slot(reading, 0));
        TRY(tensor_read(a, reading, NULL, offset, length, first));
        TRY(reading_use_slot(reading, 1));
        TRY(tensor_read(b, reading, NULL, offset, length, second));
        *differ = memcmp(first, second, length) != 0;
    }
    return NULL;
}

static Error *refuse(Planner *planner, const Slot *slot, const char *why) {
    return hint_keep(planner, slot,
                     error_hint(refuse_tensor(slot, why), "To say what integers do: --ints template, sum or mean"));
}

Error *decide_integers(Planner *planner, const Slot *slot, MixOp *op, const char **reason) {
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
            return is_chosen
                       ? NULL
                       : refuse(planner, slot, "it holds integers beyond the first 64 MiB, which are not compared");
        TRY(tensors_differ(planner->reading, usual, entry->tensor, &differ));
    }
    if (!differ) {
        *reason = "identical in every source";
        return NULL;
    }
    const char *label = planner_label(planner, source - 1);
    if (mode == INTS_ERROR)
        return refuse(planner, slot, arena_format(planner->scratch, "its integers differ in %s", label));
    if (!is_chosen && usual->size / dtype_size(usual->dtype) > LARGEST_COUNTER)
        return refuse(planner, slot,
                      arena_format(planner->scratch,
                                   "its integers differ in %s, and with over 1,024 elements they may "
                                   "be packed weights",
                                   label));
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

#include "core/tensor/non_finite.h"

static double element_of(DType dtype, const void *array, size_t index) {
    return dtype_load(dtype, (const uint8_t *)array + index * dtype_size(dtype));
}

double flaw_value(const Flaw *flaw, size_t term) {
    return element_of(flaw->job->dtypes[term], flaw->job->inputs[term], flaw->index);
}

Error *non_finite_unexplained(void) {
    return error_because(CAUSE_NON_FINITE, "the result holds a NaN or infinity that the sources do not all share");
}

Error *non_finite_settle(const Mix *mix, const KernelJob *job) {
    for (size_t i = 0; i < job->count; i++) {
        if (isfinite(element_of(job->out_dtype, job->out, i)))
            continue;
        Flaw flaw = {job, i, 0};
        for (size_t term = 0; term < job->term_count; term++)
            flaw.kinds |= value_kind(flaw_value(&flaw, term));
        double first = flaw_value(&flaw, 0);
        if (!isfinite(first) && flaw.kinds == value_kind(first))
            dtype_store(job->out_dtype, first, (uint8_t *)job->out + i * dtype_size(job->out_dtype));
        else if (mix->non_finite != NON_FINITE_SHOW)
            return mix->witness ? mix->witness->explain(mix->witness, mix, &flaw) : non_finite_unexplained();
    }
    return NULL;
}

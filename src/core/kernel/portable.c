/* The definition of the arithmetic, in plain C. */
#include "core/kernel/finite.h"

#define TILE 512

INLINE void add_products(DType dtype, const void *input, double weight, size_t start, size_t count, double *sums) {
    for (size_t i = 0; i < count; i++)
        sums[i] += weight * float_load(dtype, input, start + i);
}

static void add_term(const KernelJob *job, size_t term, size_t start, size_t count, double *sums) {
    const void *input = job->inputs[term];
    double weight = job->weights[term];
    switch (job->dtypes[term]) {
    case DTYPE_F64:
        add_products(DTYPE_F64, input, weight, start, count, sums);
        break;
    case DTYPE_F32:
        add_products(DTYPE_F32, input, weight, start, count, sums);
        break;
    case DTYPE_F16:
        add_products(DTYPE_F16, input, weight, start, count, sums);
        break;
    default:
        add_products(DTYPE_BF16, input, weight, start, count, sums);
    }
}

void portable_mix_range(const KernelJob *job, size_t start, size_t end) {
    size_t size = dtype_size(job->out_dtype);
    for (; start < end; start += TILE) {
        size_t count = min_u64(TILE, end - start);
        double sums[TILE];
        /* Adding to -0 changes nothing, whereas +0 would lose the sign of a zero. */
        for (size_t i = 0; i < count; i++)
            sums[i] = -0.0;
        for (size_t term = 0; term < job->term_count; term++)
            add_term(job, term, start, count, sums);
        for (size_t i = 0; i < count; i++)
            dtype_store(job->out_dtype, sums[i] / job->divisor, (uint8_t *)job->out + (start + i) * size);
        watch_output(job, start, start + count);
    }
}

/* The mix of the x86 kernels, written once for both widths of vector. It follows avx2.h or avx512.h. */
#pragma once

#include "core/kernel/x86_narrow.h"

/* DTYPE_NONE unless the terms and the output all have one. */
static DType common_dtype(const KernelJob *job) {
    for (size_t term = 0; term < job->term_count; term++)
        if (job->dtypes[term] != job->out_dtype)
            return DTYPE_NONE;
    return job->out_dtype;
}

VECTOR INLINE void x86_mix(const KernelJob *job) {
    DType dtype = common_dtype(job);
    size_t end = job->count - job->count % LANES;
    if (dtype == DTYPE_F32)
        wide_tiles(DTYPE_F32, job, 0, end);
    else
        mix_wide(job, dtype == DTYPE_F16 || dtype == DTYPE_BF16 ? mix_narrow(job) : 0, end);
    portable_mix_range(job, end, job->count);
}

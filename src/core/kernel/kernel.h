/* The arithmetic. For each element, in binary64, left to right and unfused:
 *
 *     out = round((w[0]*x[0] + ... + w[n-1]*x[n-1]) / divisor)
 *
 * with one rounding to nearest even. Every kernel gives the same bits. */
#pragma once

#include "core/kernel/dtype.h"

typedef struct {
    size_t term_count;         /* at least 1 */
    const void *const *inputs; /* at any alignment */
    const DType *dtypes;       /* float types only, here and in out_dtype */
    const double *weights;
    double divisor;
    DType out_dtype;
    void *out;
    size_t count;
} KernelJob;

typedef struct {
    const char *name;
    void (*mix)(const KernelJob *job);
} Kernel;

/* name is "auto", "portable", "avx2" or "neon". One that this CPU lacks is a usage error. */
MUST_USE Error *kernel_choose(const char *name, const Kernel **kernel);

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
    bool *has_non_finite; /* may be NULL; else it is set if the output holds NaN or infinity, and never cleared */
} KernelJob;

#define DISTANCE_TILE 512

/* Rows 0 to n - 1 are the n terms, row n is their average, and row n + 1 is all zeros. */
typedef struct {
    uint32_t a, b;
} RowPair;

/* Squared distances over DISTANCE_TILE elements. They are for reports: good to five digits, but not to the bit. */
typedef struct {
    size_t term_count;
    const void *const *inputs;
    const DType *dtypes;
    const double *shares; /* each term's weight over the divisor */
    size_t pair_count;
    const RowPair *pairs;
    void *rows;     /* scratch for n + 2 rows of floats, aligned to 64 bytes */
    float *squares; /* for each pair */
} DistanceJob;

typedef struct {
    const char *name;
    void (*mix)(const KernelJob *job);
    /* May be NULL. False if float32 will not do: a term is float64, or a sum is not finite. */
    bool (*distances)(const DistanceJob *job);
} Kernel;

/* name is "auto", "portable", "avx2", "avx512" or "neon". One that this CPU lacks is a usage error. */
MUST_USE Error *kernel_choose(const char *name, const Kernel **kernel);

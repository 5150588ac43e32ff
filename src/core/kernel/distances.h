/* A DistanceJob in float32 vectors. The including kernel defines VECTOR (its attributes), the type Floats,
 * floats_load (LANES elements of a 16- or 32-bit dtype), floats_add_product and floats_total. */
#pragma once

#include "core/kernel/kernel_private.h"

#include <math.h>

enum { ROW_VECTORS = DISTANCE_TILE / LANES };

typedef Floats Row[ROW_VECTORS];

/* The average is built from differences to the first term, so that terms that are equal lie at no distance from it. */
VECTOR INLINE void add_row(DType dtype, const DistanceJob *job, size_t term, float total_share) {
    Row *rows = job->rows;
    Floats *average = rows[job->term_count], share = (term ? (float)job->shares[term] : total_share) - (Floats){0};
    const uint8_t *input = job->inputs[term];
    for (size_t i = 0; i < ROW_VECTORS; i++) {
        Floats x = rows[term][i] = floats_load(dtype, input, i * LANES);
        average[i] = term ? floats_add_product(average[i], share, x - rows[0][i]) : share * x;
    }
}

/* Four sums at once hide the latency of each. */
VECTOR INLINE void sum_four_pairs(const DistanceJob *job, size_t first) {
    Row *rows = job->rows;
    const Floats *a[4], *b[4];
    Floats sums[4];
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; k++) {
        RowPair pair = job->pairs[min_u64(first + k, job->pair_count - 1)];
        a[k] = rows[pair.a];
        b[k] = rows[pair.b];
        sums[k] = (Floats){0};
    }
    for (size_t i = 0; i < ROW_VECTORS; i++) {
#pragma GCC unroll 4
        for (size_t k = 0; k < 4; k++) {
            Floats difference = a[k][i] - b[k][i];
            sums[k] = floats_add_product(sums[k], difference, difference);
        }
    }
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; k++)
        job->squares[min_u64(first + k, job->pair_count - 1)] = floats_total(sums[k]);
}

VECTOR INLINE bool vector_distances(const DistanceJob *job) {
    double total = 0;
    for (size_t term = 0; term < job->term_count; term++)
        total += job->shares[term];
    for (size_t term = 0; term < job->term_count; term++) {
        if (job->dtypes[term] == DTYPE_BF16)
            add_row(DTYPE_BF16, job, term, (float)total);
        else if (job->dtypes[term] == DTYPE_F16)
            add_row(DTYPE_F16, job, term, (float)total);
        else if (job->dtypes[term] == DTYPE_F32)
            add_row(DTYPE_F32, job, term, (float)total);
        else
            return false;
    }
    memset((Row *)job->rows + job->term_count + 1, 0, sizeof(Row));
    for (size_t first = 0; first < job->pair_count; first += 4)
        sum_four_pairs(job, first);
    bool is_finite = true;
    for (size_t pair = 0; pair < job->pair_count; pair++)
        is_finite &= job->squares[pair] < INFINITY;
    return is_finite;
}

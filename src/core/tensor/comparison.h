/* Distances among the terms of a mix and their weighted average, over a range of elements. */
#pragma once

#include "core/tensor/mix.h"

typedef struct {
    uint64_t nans, infinities;
    uint64_t unshared; /* of both, those that this term is to blame for */
} NonFiniteCount;

/* One thread's buffers, and its last results. */
typedef struct {
    /* The caller's, with rows numbered as in a DistanceJob. Each term is in at least one. */
    RowPair *pairs;
    size_t pair_count;
    /* For each pair. A value that is not finite counts as the mean of the other terms' finite ones, or else as 0. */
    double *squares;
    NonFiniteCount *counts; /* for each term */
    struct ComparisonRoom *room;
} Comparison;

Comparison comparison_new(Arena *arena, size_t most_terms, size_t most_pairs);
/* Elements [first, first + count) of float or complex terms. Uses no arena. The caller then calls reading_verify. */
MUST_USE Error *comparison_run(Comparison *comparison, const Mix *mix, const Kernel *kernel, Reading *reading,
                               uint64_t first, uint64_t count);

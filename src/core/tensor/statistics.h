/* Figures about one mix's result. Complex numbers count by component; quantised codes have no value. */
#pragma once

#include "core/tensor/mix.h"

enum { FIRST_VALUES = 8 };

typedef struct {
    double first[FIRST_VALUES];
    double min, max;     /* of all but NaNs; NaN if there is nothing else */
    double sum, squares; /* of the finite values */
    uint64_t nans, infinities;
    /* The caller's zeroed array: each term's squared distance from the finite values of the result. It is NaN or
     * infinity for a term that is to blame for such a value. */
    double *distances;
} Statistics;

uint64_t statistics_value_count(const Mix *mix);
/* Reads the terms whole, and is not stopped by NaN or infinity. Uses no arena. The caller then calls reading_verify. */
MUST_USE Error *statistics_compute(const Mix *mix, const Kernel *kernel, Reading *reading, Statistics *statistics);

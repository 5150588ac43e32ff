/* Figures about one mix's result. Complex numbers count by component; quantised codes have no value. */
#pragma once

#include "core/tensor/mix.h"

#include <math.h>

enum { FIRST_VALUES = 8 };

typedef struct {
    double first[FIRST_VALUES];
    double min, max;     /* of all but NaNs; NaN if there is nothing else */
    double sum, squares; /* of the finite values */
    uint64_t nans, infinities;
} Statistics;

#define NO_STATISTICS ((Statistics){.min = NAN, .max = NAN})

uint64_t statistics_value_count(const Mix *mix);
/* Adds the values that the mix's own terms give, which leaves out its first_rows. NaN and infinity do not stop it.
 * To distances it adds each term's squared distance from the finite values of the result, or the NaN or infinity that
 * the term is to blame for. Uses no arena. The caller then calls reading_verify. */
MUST_USE Error *statistics_add(const Mix *mix, const Kernel *kernel, Reading *reading, Statistics *statistics,
                               double *distances);

/* Other weights for mixes that several views share. */
#pragma once

#include "core/tensor/mix.h"

typedef struct {
    const Mix *shared;
    const double *weights;
    double divisor;
} Coefficients;

/* {0} changes nothing. */
typedef struct {
    const Coefficients *items; /* sorted by coefficients_compare */
    size_t count;
    const MixWitness *witness;
} Reweighting;

/* For qsort: by the address of the shared mix. */
int coefficients_compare(const void *left, const void *right);
/* A mix that it does not list is returned as it is. */
Mix reweighting_apply(const Reweighting *reweighting, const Mix *mix);
/* Whether reweighting_apply can make the one of the other. */
bool mixes_differ_only_in_weights(const Mix *a, const Mix *b);

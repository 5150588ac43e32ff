#include "core/tensor/reweighting.h"

#include <stdlib.h>
#include <string.h>

int coefficients_compare(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const Coefficients *)left)->shared, b = (uintptr_t)((const Coefficients *)right)->shared;
    return (a > b) - (a < b);
}

Mix reweighting_apply(const Reweighting *reweighting, const Mix *mix) {
    Mix own = *mix;
    const Coefficients *found = reweighting->count ? bsearch(&(Coefficients){.shared = mix}, reweighting->items,
                                                             reweighting->count, sizeof *found, coefficients_compare)
                                                   : NULL;
    if (found) {
        own.weights = found->weights;
        own.divisor = found->divisor;
        own.witness = mix->witness ? reweighting->witness : NULL;
    }
    return own;
}

/* Comparing bytes covers every field that Mix has or gains, and can only err towards "different". */
bool mixes_differ_only_in_weights(const Mix *a, const Mix *b) {
    Mix rest;
    memcpy(&rest, a, sizeof rest);
    rest.terms = b->terms;
    rest.weights = b->weights;
    rest.divisor = b->divisor;
    rest.witness = b->witness;
    return memcmp((const char *)&rest, (const char *)b, sizeof rest) == 0 && !a->weights == !b->weights &&
           !a->witness == !b->witness && memcmp(a->terms, b->terms, a->term_count * sizeof(Tensor *)) == 0;
}

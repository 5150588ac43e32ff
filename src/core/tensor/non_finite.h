/* NaN and infinity in a mix: which are shared by its terms, and which term is to blame for the others. */
#pragma once

#include "core/tensor/mix.h"

#include <math.h>

/* Bits, so that the kinds that the terms have at one element make a set. */
enum { VALUE_FINITE = 1, VALUE_NAN = 2, VALUE_INFINITY = 4, VALUE_NEGATIVE_INFINITY = 8 };

static inline unsigned value_kind(double value) {
    return isfinite(value) ? VALUE_FINITE
           : isnan(value)  ? VALUE_NAN
           : value > 0     ? VALUE_INFINITY
                           : VALUE_NEGATIVE_INFINITY;
}

/* kinds is the set for the element. Where a NaN has spoilt one source's mask of -inf, the others are innocent. */
static inline bool value_is_to_blame(unsigned kind, unsigned kinds) {
    return kind != VALUE_FINITE && kind != kinds && (kind == VALUE_NAN || kinds & VALUE_FINITE || !(kinds & VALUE_NAN));
}

/* An element of a job whose result is not finite, and may not be shown. */
struct Flaw {
    const KernelJob *job;
    size_t index;
    unsigned kinds; /* VALUE_FINITE alone is an overflow */
};

double flaw_value(const Flaw *flaw, size_t term);
/* For a mix whose tensor and sources have no known names. */
MAKES_ERROR Error *non_finite_unexplained(void);

/* Applies the mix's rule to a job whose output holds NaN or infinity. A shared value is put back as it was. */
MUST_USE Error *non_finite_settle(const Mix *mix, const KernelJob *job);

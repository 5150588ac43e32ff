#pragma once

#include "core/kernel/kernel_private.h"
#include "core/kernel/rows.h"

/* SplitMix64. */
#define DRAW_STEP 0x9E3779B97F4A7C15ULL
#define DRAW_FIRST_FACTOR 0xBF58476D1CE4E5B9ULL
#define DRAW_SECOND_FACTOR 0x94D049BB133111EBULL

#define LEAST_UNWEIGHTED_DIVISOR 1e-6

extern const RowKernel PORTABLE_ROWS;
#if defined(__x86_64__)
extern const RowKernel AVX2_ROWS;
#endif

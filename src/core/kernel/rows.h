/* The arithmetic of merges, on rows of binary64 values that fit the CPU's nearest cache. Every kernel gives the same
 * bits. Rows are aligned to 32 bytes and, unless a function says otherwise, count is a multiple of ROW_LANES. */
#pragma once

#include "core/kernel/kernel.h"

enum { ROW_LANES = 16, ROW_LENGTH = 512 };
/* A key is the bits of a magnitude in float32, so keys sort as magnitudes do. This is every NaN's. */
#define KEY_OF_NAN 0x7F800001

typedef double ValueRow[ROW_LENGTH];
/* A sum under way: element j goes to lane j mod ROW_LANES. */
typedef double Lanes[ROW_LANES];

typedef enum { VOTE_NONE, VOTE_WEIGHTED, VOTE_UNWEIGHTED } Vote;

/* out = base + scale * (sum of weight * (factor * row) / D), where D is the divisor unless the job normalizes.
 * With a vote only the terms that have the sign of the sum count. */
typedef struct {
    size_t row_count;
    ValueRow *rows;
    const double *weights, *factors;
    Vote vote;
    bool normalizes; /* with a vote: D is the sum of the weights that count; 1 for 0, or at least 1e-6 if unweighted */
    double divisor, scale;
    const double *base;
    double *out;
    size_t count;
} RowSum;

typedef struct {
    /* row = input - origin, for any count; origin may be NULL. True only if all of that is finite. */
    bool (*load)(DType dtype, const void *input, const double *origin, size_t count, double *row);
    void (*add_products)(const double *a, const double *b, size_t count, Lanes sums);
    void (*add_magnitudes)(const double *row, size_t count, Lanes sums);
    /* Gives the number of elements at which the rows are not all equal. */
    size_t (*variances)(ValueRow *rows, size_t row_count, size_t count, double *out);
    void (*keys)(const double *row, size_t count, int32_t *keys);
    /* Random numbers below 65,536, for the elements from 4 * group on. */
    void (*draws)(uint64_t stream, uint64_t group, size_t count, int32_t *draws);
    /* Copies the keys from low to high, and gives their number. */
    size_t (*select)(const int32_t *keys, size_t count, int32_t low, int32_t high, int32_t *selected);
    /* Zeroes the elements whose keys are not from low to high. */
    void (*keep)(double *row, const int32_t *keys, size_t count, int32_t low, int32_t high);
    void (*sum)(const RowSum *job);
} RowKernel;

const RowKernel *row_kernel(const Kernel *kernel);
/* What tells one mask's draws from another's. */
uint64_t draw_stream(uint64_t seed, const char *id, uint64_t position);

// Seeded jobs on which a kernel must equal the portable one. It needs only libc, so that it can be cross-compiled.
#pragma once

#include "../support/seeded.h"
#include "core/kernel/kernel.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TERMS = 100 };

typedef enum {
    VALUES_TRAINED,
    VALUES_ANY_BITS,
    VALUES_SPECIAL,
    VALUES_ZEROS,
    VALUES_TIES,
    VALUES_NEAR_TIES,
    VALUES_CANCELLING,
    VALUES_KINDS
} Values;

static const DType FLOAT_DTYPES[] = {DTYPE_BF16, DTYPE_F16, DTYPE_BF16, DTYPE_F16, DTYPE_F32, DTYPE_F64};

static inline double case_weight(Random *random, unsigned kind, size_t term) {
    static const double extreme[] = {1, -1, 0.0, -0.0, 1e-320, 1e-60, 0x1p-70, 1e-30, 1e30, 1e300, 3, 0.25};
    switch (kind) {
    case 0:
        return 0.1 * pow(0.9, (double)term);
    case 1:
        return (double)(1 + random_below(random, 7)) / 4;
    case 2:
        return (double)(1 + random_below(random, 9)) / 10;
    case 3:
        return (double)random_below(random, 600) - 200;
    case 4:
        return random_signed(random);
    case 5:
        return RANDOM_ITEM(random, extreme);
    case 6:
        return pow(0.01, (double)term);
    default:
        return 1;
    }
}

// base is shared by the terms of one element.
static inline void case_element(Random *random, Values values, double base, size_t term, DType dtype, uint8_t *out) {
    static const double special[] = {0.0,   -0.0,    INFINITY, -INFINITY, NAN,       1,         -1,      65504,
                                     1e-7,  0x1p-24, 0x1p-14,  0x1p-133,  -0x1p-133, 0x1p-149,  5e-324,  0x1p-126,
                                     1e308, 3.38e38, -3.38e38, 0x1p60,    0x1p-60,   0x1.FEp59, 0x1p-61, -65504};
    double value = base * (1 + random_signed(random) / 64);
    if (values == VALUES_TRAINED)
        value = base + random_signed(random) / 300;
    else if (values == VALUES_SPECIAL)
        value = RANDOM_ITEM(random, special);
    else if (values == VALUES_ZEROS)
        value = random_below(random, 8) ? copysign(0, base) : random_below(random, 4) ? 0 : base;
    else if (values == VALUES_NEAR_TIES && term % 4 == 3)
        value = ldexp(value * random_signed(random), -(int)random_below(random, 30));
    else if (values == VALUES_CANCELLING && term % 2)
        value = random_below(random, 4) ? -value : ldexp(value, -(int)random_below(random, 30));
    uint64_t bits = random_bits(random);
    if (values == VALUES_ANY_BITS)
        memcpy(out, &bits, dtype_size(dtype));
    else
        dtype_store(dtype, value, out);
}

static inline void case_fill(Random *random, const KernelJob *job, uint8_t **inputs) {
    static const int exponents[] = {0, 0, 0, 0, -5, -5, -12, -16, -22, 16, -60, 60, -126, -131, 128};
    Values values = random_below(random, VALUES_KINDS);
    int exponent = values == VALUES_TRAINED ? -5 : RANDOM_ITEM(random, exponents);
    for (size_t i = 0; i < job->count; i++) {
        double base = ldexp(random_signed(random), exponent);
        for (size_t term = 0; term < job->term_count; term++)
            case_element(random, values, base, term, job->dtypes[term],
                         inputs[term] + i * dtype_size(job->dtypes[term]));
    }
}

// Ends where its allocation does, so that a sanitizer sees any access past it.
static inline uint8_t *case_buffer(Random *random, size_t size, void **allocation) {
    size_t shift = 1 + random_below(random, 16);
    *allocation = calloc(1, shift + size);
    if (!*allocation)
        abort();
    return (uint8_t *)*allocation + shift;
}

static inline bool case_compare(const Kernel *kernel, const Kernel *portable, Random *random, KernelJob job) {
    size_t size = dtype_size(job.out_dtype), i = 0;
    void *allocations[2];
    uint8_t *expected = job.out = case_buffer(random, job.count * size, &allocations[0]);
    bool noticed[2] = {false, false}, has_non_finite = false;
    job.has_non_finite = &noticed[0];
    portable->mix(&job);
    job.has_non_finite = &noticed[1];
    uint8_t *actual = job.out = case_buffer(random, job.count * size, &allocations[1]);
    kernel->mix(&job);
    while (i < job.count && memcmp(actual + i * size, expected + i * size, size) == 0)
        i++;
    if (i < job.count)
        fprintf(stderr, "%s: %s element %zu of %zu terms is %a, not %a\n", kernel->name,
                dtype_info(job.out_dtype)->name, i, job.term_count, dtype_load(job.out_dtype, actual + i * size),
                dtype_load(job.out_dtype, expected + i * size));
    for (size_t each = 0; each < job.count; each++)
        has_non_finite |= !isfinite(dtype_load(job.out_dtype, expected + each * size));
    bool is_noticed = noticed[0] == has_non_finite && noticed[1] == has_non_finite;
    if (!is_noticed)
        fprintf(stderr, "%s: wrong about whether the output is finite\n", kernel->name);
    free(allocations[0]);
    free(allocations[1]);
    return i == job.count && is_noticed;
}

// Three terms of different dtypes, their average and zero, against the sums written out.
static inline bool distances_agree(const Kernel *kernel, uint64_t seed) {
    enum { TERMS = 3, ROWS = TERMS + 2, PAIRS = ROWS * (ROWS - 1) / 2 };
    static const DType dtypes[TERMS] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32};
    static const double shares[TERMS] = {0.5, -0.25, 1};
    Random random = {seed};
    uint8_t terms[TERMS][4 * DISTANCE_TILE];
    double values[ROWS][DISTANCE_TILE] = {{0}};
    for (size_t term = 0; term < TERMS; term++) {
        for (size_t i = 0; i < DISTANCE_TILE; i++) {
            uint8_t *element = terms[term] + i * dtype_size(dtypes[term]);
            dtype_store(dtypes[term], random_signed(&random), element);
            values[term][i] = dtype_load(dtypes[term], element);
            values[TERMS][i] += shares[term] * values[term][i];
        }
    }
    RowPair pairs[PAIRS], *next = pairs;
    for (uint32_t a = 0; a < ROWS; a++)
        for (uint32_t b = a + 1; b < ROWS; b++)
            *next++ = (RowPair){a, b};
    _Alignas(64) float rows[ROWS][DISTANCE_TILE], squares[PAIRS];
    const void *inputs[TERMS] = {terms[0], terms[1], terms[2]};
    DistanceJob job = {TERMS, inputs, dtypes, shares, PAIRS, pairs, rows, squares};
    bool agrees = kernel->distances(&job);
    for (size_t pair = 0; agrees && pair < PAIRS; pair++) {
        double sum = 0;
        for (size_t i = 0; i < DISTANCE_TILE; i++)
            sum += pow(values[pairs[pair].a][i] - values[pairs[pair].b][i], 2);
        agrees = fabs(squares[pair] - sum) < 1e-5 * sum;
    }
    dtype_store(DTYPE_F16, INFINITY, terms[1] + 2 * random_below(&random, DISTANCE_TILE));
    return agrees && !kernel->distances(&job);
}

static inline bool case_agrees(const Kernel *kernel, const Kernel *portable, uint64_t seed) {
    static const size_t usual_terms[] = {1, 2, 3, 4, 4, 4, 5, 7, 8, 9, 16, 17};
    static const double divisors[] = {1, 1, 2, 3, 4095, 4097, 0.7, -1, -3, 1e-300, 1e300, 0x1p-1023, 0x1p1023, 0};
    Random random = {seed};
    DType dtypes[MOST_TERMS];
    double weights[MOST_TERMS];
    uint8_t *inputs[MOST_TERMS];
    void *allocations[MOST_TERMS];
    KernelJob job = {.inputs = (const void *const *)inputs, .dtypes = dtypes, .weights = weights};
    job.term_count = seed % 8 ? RANDOM_ITEM(&random, usual_terms) : 1 + seed / 8 % MOST_TERMS;
    job.count = random_below(&random, random_below(&random, 8) ? 300 : 5000);
    job.out_dtype = RANDOM_ITEM(&random, FLOAT_DTYPES);
    bool is_mixed = random_below(&random, 4) == 0;
    unsigned weighting = random_below(&random, 11);
    for (size_t term = 0; term < job.term_count; term++) {
        dtypes[term] = is_mixed ? RANDOM_ITEM(&random, FLOAT_DTYPES) : job.out_dtype;
        inputs[term] = case_buffer(&random, job.count * dtype_size(dtypes[term]), &allocations[term]);
        job.divisor += weights[term] = case_weight(&random, weighting, term);
    }
    if (random_below(&random, 4) == 0)
        job.divisor = RANDOM_ITEM(&random, divisors);
    case_fill(&random, &job, inputs);
    bool agrees = case_compare(kernel, portable, &random, job);
    for (size_t term = 0; term < job.term_count; term++)
        free(allocations[term]);
    return agrees;
}

// Reports each difference on stderr.
static inline bool kernel_equals_portable(const Kernel *kernel, uint64_t case_count) {
    const Kernel *portable;
    if (kernel_choose("portable", &portable))
        return false;
    for (uint64_t seed = 0; seed < case_count; seed++) {
        if (!case_agrees(kernel, portable, seed) ||
            (kernel->distances && seed < 20 && !distances_agree(kernel, seed))) {
            fprintf(stderr, "in case %llu\n", (unsigned long long)seed);
            return false;
        }
    }
    return true;
}

#include "core/tensor/statistics.h"
#include "core/tensor/merge.h"
#include "core/tensor/non_finite.h"

#include <stdlib.h>
#include <string.h>

enum { STEP_VALUES = 8192 };

typedef struct {
    const Mix *mix;
    Reading *reading;
    uint64_t start;
    size_t count;
    uint8_t raw[STEP_VALUES * sizeof(double)];
    double result[STEP_VALUES], term[STEP_VALUES], base[STEP_VALUES];
    uint8_t kinds[STEP_VALUES];
} Step;

static size_t value_size(DType dtype) {
    return dtype_size(dtype_info(dtype)->component);
}

uint64_t statistics_value_count(const Mix *mix) {
    return dtype_info(mix->dtype)->kind == KIND_QUANTISED ? 0 : mix_size(mix, NULL) / value_size(mix->dtype);
}

static Error *load_values(Step *step, size_t term, double *values) {
    const Tensor *tensor = step->mix->terms[term];
    size_t size = value_size(tensor->dtype);
    TRY(reading_use_slot(step->reading, term));
    TRY(tensor_read(tensor, step->reading, NULL, step->start * size, step->count * size, step->raw));
    dtype_load_all(dtype_info(tensor->dtype)->component, step->raw, step->count, values);
    return NULL;
}

static Error *load_term(Step *step, size_t term) {
    const Merge *merge = step->mix->merge;
    TRY(load_values(step, term, step->term));
    if (!merge || term >= merge->count || !merge->terms[term].is_difference)
        return NULL;
    TRY(load_values(step, merge->count, step->base));
    for (size_t i = 0; i < step->count; i++)
        step->term[i] += step->base[i];
    return NULL;
}

/* Whether all are finite. */
static bool add_results(const Step *step, Statistics *statistics) {
    uint64_t before = statistics->nans + statistics->infinities;
    for (size_t i = 0; i < step->count; i++) {
        double value = step->result[i], finite = isfinite(value) ? value : 0;
        statistics->nans += isnan(value) != 0;
        statistics->infinities += isinf(value) != 0;
        statistics->min = fmin(statistics->min, value);
        statistics->max = fmax(statistics->max, value);
        statistics->sum += finite;
        statistics->squares += finite * finite;
    }
    return statistics->nans + statistics->infinities == before;
}

static Error *find_kinds(Step *step) {
    memset(step->kinds, 0, step->count);
    for (size_t term = 0; term < step->mix->term_count; term++) {
        TRY(load_term(step, term));
        for (size_t i = 0; i < step->count; i++)
            step->kinds[i] |= value_kind(step->term[i]);
    }
    return NULL;
}

static double squared_distance(const Step *step) {
    double sum = 0;
    for (size_t i = 0; i < step->count; i++) {
        double value = step->term[i];
        if (isfinite(step->result[i]))
            sum += (value - step->result[i]) * (value - step->result[i]);
        else if (value_is_to_blame(value_kind(value), step->kinds[i]))
            sum += fabs(value);
    }
    return sum;
}

static Error *add_step(Step *step, const Kernel *kernel, Statistics *statistics, double *distances) {
    const Mix *mix = step->mix;
    size_t size = value_size(mix->dtype);
    TRY(mix_compute(mix, kernel, step->reading, NULL, step->start * size, step->count * size, step->raw));
    dtype_load_all(dtype_info(mix->dtype)->component, step->raw, step->count, step->result);
    if (step->start < FIRST_VALUES)
        memcpy(statistics->first + step->start, step->result,
               min_u64(step->count, FIRST_VALUES - step->start) * sizeof(double));
    if (!add_results(step, statistics))
        TRY(find_kinds(step));
    for (size_t term = 0; term < mix->term_count; term++) {
        TRY(load_term(step, term));
        distances[term] += squared_distance(step);
    }
    return NULL;
}

Error *statistics_add(const Mix *mix, const Kernel *kernel, Reading *reading, Statistics *statistics,
                      double *distances) {
    Mix shown = *mix;
    if (shown.non_finite != NON_FINITE_ALLOW)
        shown.non_finite = NON_FINITE_SHOW;
    Step *step = calloc(1, sizeof *step);
    if (!step)
        return error_no_memory();
    step->mix = &shown;
    step->reading = reading;
    step->start = mix->first_rows ? statistics_value_count(mix->first_rows) : 0;
    Error *error = NULL;
    for (uint64_t count = statistics_value_count(mix); step->start < count && !error; step->start += STEP_VALUES) {
        step->count = min_u64(count - step->start, STEP_VALUES);
        error = add_step(step, kernel, statistics, distances);
    }
    free(step);
    return error;
}

/* The definition of the arithmetic of merges, in plain C. */
#include "core/kernel/rows_private.h"

#include <math.h>

INLINE bool load_as(DType dtype, const void *input, const double *origin, size_t count, double *row) {
    bool is_finite = true;
    for (size_t j = 0; j < count; j++) {
        row[j] = origin ? float_load(dtype, input, j) - origin[j] : float_load(dtype, input, j);
        is_finite &= isfinite(row[j]) != 0;
    }
    return is_finite;
}

static bool load(DType dtype, const void *input, const double *origin, size_t count, double *row) {
    return dtype == DTYPE_F64   ? load_as(DTYPE_F64, input, origin, count, row)
           : dtype == DTYPE_F32 ? load_as(DTYPE_F32, input, origin, count, row)
           : dtype == DTYPE_F16 ? load_as(DTYPE_F16, input, origin, count, row)
                                : load_as(DTYPE_BF16, input, origin, count, row);
}

static void add_products(const double *a, const double *b, size_t count, Lanes sums) {
    for (size_t j = 0; j < count; j++)
        sums[j % ROW_LANES] += a[j] * b[j];
}

static void add_magnitudes(const double *row, size_t count, Lanes sums) {
    for (size_t j = 0; j < count; j++)
        sums[j % ROW_LANES] += fabs(row[j]);
}

static size_t variances(ValueRow *rows, size_t row_count, size_t count, double *out) {
    size_t differing = 0;
    for (size_t j = 0; j < count; j++) {
        double mean = 0, squares = 0;
        bool differs = false;
        for (size_t i = 0; i < row_count; i++) {
            mean += rows[i][j];
            differs |= rows[i][j] != rows[0][j];
        }
        mean /= (double)row_count;
        for (size_t i = 0; i < row_count; i++)
            squares += (rows[i][j] - mean) * (rows[i][j] - mean);
        out[j] = squares / (double)row_count;
        differing += differs;
    }
    return differing;
}

static void make_keys(const double *row, size_t count, int32_t *keys) {
    for (size_t j = 0; j < count; j++) {
        float magnitude = (float)fabs(row[j]);
        memcpy(&keys[j], &magnitude, sizeof magnitude);
        keys[j] = isnan(magnitude) ? KEY_OF_NAN : keys[j];
    }
}

static uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * DRAW_FIRST_FACTOR;
    bits = (bits ^ bits >> 27) * DRAW_SECOND_FACTOR;
    return bits ^ bits >> 31;
}

uint64_t draw_stream(uint64_t seed, const char *id, uint64_t position) {
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (; *id; id++)
        hash = (hash ^ (unsigned char)*id) * 0x100000001B3;
    return scramble(scramble(seed ^ hash) + position);
}

static void make_draws(uint64_t stream, uint64_t group, size_t count, int32_t *draws) {
    for (size_t j = 0; j < count; j += 4) {
        uint64_t bits = scramble(stream + (group + j / 4 + 1) * DRAW_STEP);
        for (size_t k = 0; k < 4; k++)
            draws[j + k] = (int32_t)(bits >> 16 * k & 0xFFFF);
    }
}

static size_t select_keys(const int32_t *keys, size_t count, int32_t low, int32_t high, int32_t *selected) {
    size_t found = 0;
    for (size_t j = 0; j < count; j++) {
        selected[found] = keys[j];
        found += (keys[j] >= low) & (keys[j] <= high);
    }
    return found;
}

/* A branch here would be mispredicted half of the time. */
static double kept_if(bool is_kept, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= -(uint64_t)is_kept;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

static void keep(double *row, const int32_t *keys, size_t count, int32_t low, int32_t high) {
    for (size_t j = 0; j < count; j++)
        row[j] = kept_if((keys[j] >= low) & (keys[j] <= high), row[j]);
}

static double term_of(const RowSum *job, size_t i, size_t j) {
    return job->weights[i] * (job->factors[i] * job->rows[i][j]);
}

static double voter_of(const RowSum *job, size_t i, size_t j) {
    return job->vote == VOTE_UNWEIGHTED ? job->rows[i][j] : term_of(job, i, j);
}

static double elect(const RowSum *job, size_t j, double total) {
    double sum = 0, weight = 0, sign = total >= 0 ? 1 : -1;
    for (size_t i = 0; i < job->row_count; i++) {
        bool counts = sign * voter_of(job, i, j) > 0;
        sum += kept_if(counts, term_of(job, i, j));
        weight += kept_if(counts, job->weights[i]);
    }
    if (!job->normalizes)
        return sum / job->divisor;
    if (job->vote == VOTE_UNWEIGHTED)
        return sum / (weight < LEAST_UNWEIGHTED_DIVISOR ? LEAST_UNWEIGHTED_DIVISOR : weight);
    return sum / (weight == 0 ? 1 : weight);
}

static void sum_rows(const RowSum *job) {
    for (size_t j = 0; j < job->count; j++) {
        double total = 0;
        for (size_t i = 0; i < job->row_count; i++)
            total += voter_of(job, i, j);
        job->out[j] = job->base[j] + job->scale * (job->vote ? elect(job, j, total) : total / job->divisor);
    }
}

const RowKernel PORTABLE_ROWS = {load,       add_products, add_magnitudes, variances, make_keys,
                                 make_draws, select_keys,  keep,           sum_rows};

const RowKernel *row_kernel(__attribute__((unused)) const Kernel *kernel) {
#if defined(__x86_64__)
    if (strcmp(kernel->name, "portable") != 0)
        return &AVX2_ROWS;
#endif
    return &PORTABLE_ROWS;
}

/* rows.c, four binary64 lanes at a time. */
#include "core/kernel/rows_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx2.h"

#include <math.h>

#define EACH_QUARTER(k) _Pragma("GCC unroll 4") for (size_t k = 0; (k) < 4; (k)++)

AVX2 INLINE __m256d load_four(DType dtype, const uint8_t *at) {
    if (dtype == DTYPE_F64)
        return _mm256_castsi256_pd(load_bits(at));
    if (dtype == DTYPE_F32)
        return _mm256_cvtps_pd(_mm_castsi128_ps(load_half(at)));
    __m128i halves = _mm_loadl_epi64((const void *)at);
    return _mm256_cvtps_pd(dtype == DTYPE_F16 ? _mm_cvtph_ps(halves)
                                              : _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves)));
}

/* A sum is finite only if its terms are. */
AVX2 INLINE bool load_as(DType dtype, const uint8_t *input, const double *origin, size_t count, double *row) {
    size_t size = dtype == DTYPE_F64 ? 8 : dtype == DTYPE_F32 ? 4 : 2, j = 0;
    __m256d sum = _mm256_setzero_pd();
    for (; j + ROW_LANES <= count; j += ROW_LANES) {
        __m256d values[4];
        prefetch_ahead(input + j * size);
        EACH_QUARTER(k) {
            values[k] = load_four(dtype, input + (j + 4 * k) * size);
            if (origin)
                values[k] -= _mm256_load_pd(origin + j + 4 * k);
            _mm256_store_pd(row + j + 4 * k, values[k]);
        }
        sum += (values[0] + values[1]) + (values[2] + values[3]);
    }
    bool is_finite = isfinite(sum[0] + sum[1] + sum[2] + sum[3]);
    if (j < count)
        is_finite &= PORTABLE_ROWS.load(dtype, input + j * size, origin ? origin + j : NULL, count - j, row + j);
    return is_finite;
}

AVX2 INLINE bool load_any(DType dtype, const void *input, const double *origin, size_t count, double *row) {
    return dtype == DTYPE_F64   ? load_as(DTYPE_F64, input, origin, count, row)
           : dtype == DTYPE_F32 ? load_as(DTYPE_F32, input, origin, count, row)
           : dtype == DTYPE_F16 ? load_as(DTYPE_F16, input, origin, count, row)
                                : load_as(DTYPE_BF16, input, origin, count, row);
}

AVX2 static bool load(DType dtype, const void *input, const double *origin, size_t count, double *row) {
    return origin ? load_any(dtype, input, origin, count, row) : load_any(dtype, input, NULL, count, row);
}

AVX2 INLINE void add_to_lanes(bool multiplies, const double *a, const double *b, size_t count, Lanes sums) {
    __m256d lanes[4];
    EACH_QUARTER(k) lanes[k] = _mm256_loadu_pd(sums + 4 * k);
    for (size_t j = 0; j < count; j += ROW_LANES) {
        EACH_QUARTER(k) {
            __m256d value = _mm256_load_pd(a + j + 4 * k);
            lanes[k] += multiplies ? _mm256_mul_pd(value, _mm256_load_pd(b + j + 4 * k))
                                   : _mm256_andnot_pd(_mm256_set1_pd(-0.0), value);
        }
    }
    EACH_QUARTER(k) _mm256_storeu_pd(sums + 4 * k, lanes[k]);
}

AVX2 static void add_products(const double *a, const double *b, size_t count, Lanes sums) {
    add_to_lanes(true, a, b, count, sums);
}

AVX2 static void add_magnitudes(const double *row, size_t count, Lanes sums) {
    add_to_lanes(false, row, row, count, sums);
}

AVX2 static size_t variances(ValueRow *rows, size_t row_count, size_t count, double *out) {
    size_t differing = 0;
    __m256d divisor = _mm256_set1_pd((double)row_count);
    for (size_t j = 0; j < count; j += 4) {
        __m256d mean = _mm256_setzero_pd(), squares = mean, differs = mean, first = _mm256_load_pd(rows[0] + j);
        for (size_t i = 0; i < row_count; i++) {
            mean += _mm256_load_pd(rows[i] + j);
            differs = _mm256_or_pd(differs, _mm256_cmp_pd(_mm256_load_pd(rows[i] + j), first, _CMP_NEQ_UQ));
        }
        mean /= divisor;
        for (size_t i = 0; i < row_count; i++) {
            __m256d deviation = _mm256_load_pd(rows[i] + j) - mean;
            squares += deviation * deviation;
        }
        _mm256_store_pd(out + j, squares / divisor);
        differing += (size_t)__builtin_popcount((unsigned)_mm256_movemask_pd(differs));
    }
    return differing;
}

AVX2 static void make_keys(const double *row, size_t count, int32_t *keys) {
    __m256i magnitude = splat_32(INT32_MAX), nan = splat_32(KEY_OF_NAN);
    for (size_t j = 0; j < count; j += 8) {
        __m256 floats =
            _mm256_set_m128(_mm256_cvtpd_ps(_mm256_load_pd(row + j + 4)), _mm256_cvtpd_ps(_mm256_load_pd(row + j)));
        store_bits(keys + j, _mm256_min_epi32(_mm256_castps_si256(floats) & magnitude, nan));
    }
}

AVX2 static void make_draws(uint64_t stream, uint64_t group, size_t count, int32_t *draws) {
    typedef uint64_t Words __attribute__((vector_size(32)));
    Words state = ((Words){1, 2, 3, 4} + group) * DRAW_STEP + stream;
    for (size_t j = 0; j < count; j += ROW_LANES, state += 4 * DRAW_STEP) {
        Words bits = (state ^ state >> 30) * DRAW_FIRST_FACTOR;
        bits = (bits ^ bits >> 27) * DRAW_SECOND_FACTOR;
        __m256i halves = (__m256i)(bits ^ bits >> 31);
        store_bits(draws + j, _mm256_cvtepu16_epi32(_mm256_castsi256_si128(halves)));
        store_bits(draws + j + 8, _mm256_cvtepu16_epi32(_mm256_extracti128_si256(halves, 1)));
    }
}

AVX2 INLINE __m256i lie_outside(const int32_t *keys, __m256i low, __m256i high) {
    return _mm256_cmpgt_epi32(low, load_bits(keys)) | _mm256_cmpgt_epi32(load_bits(keys), high);
}

AVX2 INLINE uint64_t bits_outside(const int32_t *keys, __m256i low, __m256i high) {
    return (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(lie_outside(keys, low, high)));
}

/* Few are selected. Taking 64 at a time spares most of the mispredicted ends of the inner loop. */
AVX2 static size_t select_keys(const int32_t *keys, size_t count, int32_t low, int32_t high, int32_t *selected) {
    __m256i lows = _mm256_set1_epi32(low), highs = _mm256_set1_epi32(high);
    size_t found = 0;
    for (size_t j = 0; j < count; j += 64) {
        uint64_t inside = 0;
        for (size_t k = 0; k < min_u64(64, count - j); k += 8)
            inside |= (bits_outside(keys + j + k, lows, highs) ^ 0xFF) << k;
        for (; inside; inside &= inside - 1)
            selected[found++] = keys[j + (size_t)__builtin_ctzll(inside)];
    }
    return found;
}

AVX2 static void keep(double *row, const int32_t *keys, size_t count, int32_t low, int32_t high) {
    __m256i lows = _mm256_set1_epi32(low), highs = _mm256_set1_epi32(high);
    for (size_t j = 0; j < count; j += 8) {
        __m256i outside = lie_outside(keys + j, lows, highs);
        store_bits(row + j, ~_mm256_cvtepi32_epi64(_mm256_castsi256_si128(outside)) & load_bits(row + j));
        store_bits(row + j + 4, ~_mm256_cvtepi32_epi64(_mm256_extracti128_si256(outside, 1)) & load_bits(row + j + 4));
    }
}

/* Both sides are added up at once, before it is known which wins. */
AVX2 INLINE __m256d elect(Vote vote, const RowSum *job, size_t j) {
    __m256d zero = _mm256_setzero_pd(), total = zero, rising = zero, falling = zero, pro = zero, contra = zero;
    for (size_t i = 0; i < job->row_count; i++) {
        __m256d value = _mm256_load_pd(job->rows[i] + j), weight = _mm256_set1_pd(job->weights[i]);
        __m256d term = weight * (job->factors[i] * value), voter = vote == VOTE_UNWEIGHTED ? value : term;
        __m256d rises = _mm256_cmp_pd(voter, zero, _CMP_GT_OQ), falls = _mm256_cmp_pd(voter, zero, _CMP_LT_OQ);
        total += voter;
        rising += _mm256_and_pd(rises, term);
        falling += _mm256_and_pd(falls, term);
        pro += _mm256_and_pd(rises, weight);
        contra += _mm256_and_pd(falls, weight);
    }
    __m256d wins = _mm256_cmp_pd(total, zero, _CMP_GE_OQ);
    __m256d sum = _mm256_blendv_pd(falling, rising, wins), weight = _mm256_blendv_pd(contra, pro, wins);
    if (!job->normalizes)
        return job->divisor == 1 ? sum : _mm256_div_pd(sum, _mm256_set1_pd(job->divisor));
    if (vote == VOTE_UNWEIGHTED)
        return sum / _mm256_max_pd(_mm256_set1_pd(LEAST_UNWEIGHTED_DIVISOR), weight);
    return sum / _mm256_blendv_pd(weight, _mm256_set1_pd(1), _mm256_cmp_pd(weight, zero, _CMP_EQ_OQ));
}

AVX2 INLINE void sum_elected(Vote vote, RowSum job) {
    for (size_t j = 0; j < job.count; j += 4)
        _mm256_store_pd(job.out + j, _mm256_load_pd(job.base + j) + job.scale * elect(vote, &job, j));
}

AVX2 INLINE void sum_all(RowSum job) {
    for (size_t j = 0; j < job.count; j += ROW_LANES) {
        __m256d sums[4] = {0};
        for (size_t i = 0; i < job.row_count; i++)
            EACH_QUARTER(k) sums[k] += job.weights[i] * (job.factors[i] * _mm256_load_pd(job.rows[i] + j + 4 * k));
        EACH_QUARTER(k) {
            __m256d mean = job.divisor == 1 ? sums[k] : _mm256_div_pd(sums[k], _mm256_set1_pd(job.divisor));
            _mm256_store_pd(job.out + j + 4 * k, _mm256_load_pd(job.base + j + 4 * k) + job.scale * mean);
        }
    }
}

AVX2 static void sum_rows(const RowSum *job) {
    if (job->vote == VOTE_WEIGHTED)
        sum_elected(VOTE_WEIGHTED, *job);
    else if (job->vote == VOTE_UNWEIGHTED)
        sum_elected(VOTE_UNWEIGHTED, *job);
    else
        sum_all(*job);
}

const RowKernel AVX2_ROWS = {load,       add_products, add_magnitudes, variances, make_keys,
                             make_draws, select_keys,  keep,           sum_rows};
#endif

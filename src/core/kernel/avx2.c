/* The formula as it is written, four binary64 lanes at a time, for any mixture of dtypes. */
#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx2.h"
#include "core/kernel/finite.h"

#include <math.h>

#define STEP 16
#define TILE 1024

typedef struct {
    __m256d a, b, c, d;
} Wide;

AVX2 INLINE Wide wide_from_floats(__m256 low, __m256 high) {
    return (Wide){_mm256_cvtps_pd(_mm256_castps256_ps128(low)), _mm256_cvtps_pd(_mm256_extractf128_ps(low, 1)),
                  _mm256_cvtps_pd(_mm256_castps256_ps128(high)), _mm256_cvtps_pd(_mm256_extractf128_ps(high, 1))};
}

AVX2 INLINE __m256d doubles_from_f32(const uint8_t *at) {
    return _mm256_cvtps_pd(_mm_castsi128_ps(load_128(at)));
}

AVX2 INLINE Wide wide_load(DType dtype, const uint8_t *input, size_t index) {
    if (dtype == DTYPE_F32) {
        const uint8_t *at = input + 4 * index;
        prefetch_ahead(at);
        return (Wide){doubles_from_f32(at), doubles_from_f32(at + 16), doubles_from_f32(at + 32),
                      doubles_from_f32(at + 48)};
    }
    if (dtype == DTYPE_F64) {
        const uint8_t *at = input + 8 * index;
        prefetch_ahead(at);
        prefetch_ahead(at + 64);
        return (Wide){_mm256_castsi256_pd(load_256(at)), _mm256_castsi256_pd(load_256(at + 32)),
                      _mm256_castsi256_pd(load_256(at + 64)), _mm256_castsi256_pd(load_256(at + 96))};
    }
    const uint8_t *at = input + 2 * index;
    prefetch_ahead(at);
    if (dtype == DTYPE_F16)
        return wide_from_floats(_mm256_cvtph_ps(load_128(at)), _mm256_cvtph_ps(load_128(at + 16)));
    return wide_from_floats(floats_from_bf16(at), floats_from_bf16(at + 16));
}

AVX2 INLINE __m256i doubles_to_f64(__m256d value) {
    __m256d is_nan = _mm256_cmp_pd(value, value, _CMP_UNORD_Q);
    return _mm256_castpd_si256(_mm256_blendv_pd(value, _mm256_set1_pd(NAN), is_nan));
}

AVX2 INLINE __m256 doubles_to_f32(__m256d low, __m256d high) {
    __m256 value = _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
    return _mm256_blendv_ps(value, _mm256_set1_ps(NAN), _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}

AVX2 INLINE __m256d round_to_odd(__m256d value) {
    __m256i bits = _mm256_castpd_si256(value), dropped = _mm256_set1_epi64x(ODD_DROPPED_BITS);
    return _mm256_castsi256_pd((bits | ((bits & dropped) + dropped)) & ~dropped);
}

AVX2 INLINE void wide_store(DType dtype, Wide value, uint8_t *out, size_t index) {
    if (dtype == DTYPE_F32) {
        store_256(out + 4 * index, _mm256_castps_si256(doubles_to_f32(value.a, value.b)));
        store_256(out + 4 * index + 32, _mm256_castps_si256(doubles_to_f32(value.c, value.d)));
    } else if (dtype == DTYPE_F64) {
        store_256(out + 8 * index, doubles_to_f64(value.a));
        store_256(out + 8 * index + 32, doubles_to_f64(value.b));
        store_256(out + 8 * index + 64, doubles_to_f64(value.c));
        store_256(out + 8 * index + 96, doubles_to_f64(value.d));
    } else {
        __m256 low = doubles_to_f32(round_to_odd(value.a), round_to_odd(value.b));
        __m256 high = doubles_to_f32(round_to_odd(value.c), round_to_odd(value.d));
        if (dtype == DTYPE_F16) {
            store_256(out + 2 * index, floats_to_f16(low, high));
            return;
        }
        __m256i packed = _mm256_packus_epi32(_mm256_srli_epi32(bf16_in_high_halves(low), 16),
                                             _mm256_srli_epi32(bf16_in_high_halves(high), 16));
        store_256(out + 2 * index, _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
}

/* Leaves NaNs as they come. Gives zeros where all is finite, which costs less than making each NaN the quiet one. */
AVX2 INLINE __m256i store_raw_f32(Wide value, uint8_t *out, size_t index) {
    __m256 low = _mm256_set_m128(_mm256_cvtpd_ps(value.b), _mm256_cvtpd_ps(value.a));
    __m256 high = _mm256_set_m128(_mm256_cvtpd_ps(value.d), _mm256_cvtpd_ps(value.c));
    store_256(out + 4 * index, _mm256_castps_si256(low));
    store_256(out + 4 * index + 32, _mm256_castps_si256(high));
    return _mm256_castps_si256(_mm256_sub_ps(low, low)) | _mm256_castps_si256(_mm256_sub_ps(high, high));
}

/* Multiplying by the reciprocal is quicker, and the same where that is exact. */
static bool has_exact_reciprocal(double divisor) {
    uint64_t bits;
    memcpy(&bits, &divisor, sizeof bits);
    return isnormal(divisor) && bits << 12 == 0;
}

/* Adds terms [first, last) to the sums that earlier groups carried. The last group writes the output. A dtype other
 * than DTYPE_NONE is that of every term and of the output. False if the output must be made again in plain C. */
AVX2 INLINE bool add_group(DType dtype, KernelJob job, size_t first, size_t last, size_t start, size_t end,
                           Wide *carried) {
    bool multiplies = has_exact_reciprocal(job.divisor);
    __m256d scale = _mm256_set1_pd(multiplies ? 1 / job.divisor : job.divisor), zero = _mm256_set1_pd(-0.0);
    __m256i non_finite = _mm256_setzero_si256();
    for (size_t index = start; index < end; index += STEP, carried++) {
        Wide sum = {zero, zero, zero, zero};
        if (first > 0)
            sum = (Wide){carried->a, carried->b, carried->c, carried->d};
        for (size_t term = first; term < last; term++) {
            Wide x = wide_load(dtype ? dtype : job.dtypes[term], job.inputs[term], index);
            __m256d weight = _mm256_set1_pd(job.weights[term]);
            sum = (Wide){sum.a + weight * x.a, sum.b + weight * x.b, sum.c + weight * x.c, sum.d + weight * x.d};
        }
        if (last < job.term_count) {
            *carried = sum;
            continue;
        }
        if (multiplies)
            sum = (Wide){sum.a * scale, sum.b * scale, sum.c * scale, sum.d * scale};
        else
            sum = (Wide){sum.a / scale, sum.b / scale, sum.c / scale, sum.d / scale};
        if (dtype == DTYPE_F32)
            non_finite |= store_raw_f32(sum, job.out, index);
        else
            wide_store(job.out_dtype, sum, job.out, index);
    }
    return _mm256_testz_si256(non_finite, non_finite);
}

AVX2 INLINE void mix_tiles(DType dtype, const KernelJob *job, size_t start, size_t end) {
    Wide carried[TILE / STEP];
    for (; start < end; start += TILE) {
        size_t stop = min_u64(start + TILE, end);
        for (size_t first = 0; first < job->term_count; first += GROUP_TERMS)
            if (!add_group(dtype, *job, first, min_u64(first + GROUP_TERMS, job->term_count), start, stop, carried))
                portable_mix_range(job, start, stop);
        if (dtype != DTYPE_F32)
            watch_output(job, start, stop);
    }
}

AVX2 void avx2_mix_wide(const KernelJob *job, size_t start, size_t end) {
    mix_tiles(DTYPE_NONE, job, start, end);
}

/* DTYPE_NONE unless the terms and the output all have one. */
static DType common_dtype(const KernelJob *job) {
    for (size_t term = 0; term < job->term_count; term++)
        if (job->dtypes[term] != job->out_dtype)
            return DTYPE_NONE;
    return job->out_dtype;
}

AVX2 void avx2_mix(const KernelJob *job) {
    DType dtype = common_dtype(job);
    size_t end = job->count - job->count % STEP;
    if (dtype == DTYPE_F32)
        mix_tiles(DTYPE_F32, job, 0, end);
    else
        avx2_mix_wide(job, dtype == DTYPE_F16 || dtype == DTYPE_BF16 ? avx2_mix_narrow(job) : 0, end);
    portable_mix_range(job, end, job->count);
}
#endif

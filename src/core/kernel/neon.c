/* The formula as it is written, two binary64 lanes at a time. */
#include "core/kernel/finite.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <math.h>

#define STEP 8
#define TILE 1024

typedef struct {
    float64x2_t a, b, c, d;
} Wide;

INLINE Wide wide_from_floats(float32x4_t low, float32x4_t high) {
    return (Wide){vcvt_f64_f32(vget_low_f32(low)), vcvt_high_f64_f32(low), vcvt_f64_f32(vget_low_f32(high)),
                  vcvt_high_f64_f32(high)};
}

INLINE Wide wide_load(DType dtype, const uint8_t *input, size_t index) {
    if (dtype == DTYPE_F64) {
        Wide value;
        memcpy(&value, input + 8 * index, sizeof value);
        return value;
    }
    if (dtype == DTYPE_F32)
        return wide_from_floats(vreinterpretq_f32_u8(vld1q_u8(input + 4 * index)),
                                vreinterpretq_f32_u8(vld1q_u8(input + 4 * index + 16)));
    uint16x8_t bits = vreinterpretq_u16_u8(vld1q_u8(input + 2 * index));
    if (dtype == DTYPE_F16) {
        float16x8_t halves = vreinterpretq_f16_u16(bits);
        return wide_from_floats(vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves));
    }
    return wide_from_floats(vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(bits), 16)),
                            vreinterpretq_f32_u32(vshll_high_n_u16(bits, 16)));
}

INLINE uint8x16_t doubles_to_f64(float64x2_t value) {
    return vreinterpretq_u8_f64(vbslq_f64(vceqq_f64(value, value), value, vdupq_n_f64(NAN)));
}

INLINE float32x4_t doubles_to_f32(float64x2_t low, float64x2_t high) {
    float32x4_t value = vcvt_high_f32_f64(vcvt_f32_f64(low), high);
    return vbslq_f32(vceqq_f32(value, value), value, vdupq_n_f32(NAN));
}

INLINE float64x2_t round_to_odd(float64x2_t value) {
    uint64x2_t bits = vreinterpretq_u64_f64(value), dropped = vdupq_n_u64(ODD_DROPPED_BITS);
    return vreinterpretq_f64_u64((bits | ((bits & dropped) + dropped)) & ~dropped);
}

INLINE uint8x8_t doubles_to_16_bits(DType dtype, float64x2_t low, float64x2_t high) {
    float32x4_t value = doubles_to_f32(round_to_odd(low), round_to_odd(high));
    if (dtype == DTYPE_F16)
        return vreinterpret_u8_f16(vcvt_f16_f32(value));
    uint32x4_t bits = vreinterpretq_u32_f32(value);
    return vreinterpret_u8_u16(vaddhn_u32(bits, (vshrq_n_u32(bits, 16) & vdupq_n_u32(1)) + vdupq_n_u32(0x7FFF)));
}

INLINE void wide_store(DType dtype, Wide value, uint8_t *out, size_t index) {
    if (dtype == DTYPE_F64) {
        vst1q_u8(out + 8 * index, doubles_to_f64(value.a));
        vst1q_u8(out + 8 * index + 16, doubles_to_f64(value.b));
        vst1q_u8(out + 8 * index + 32, doubles_to_f64(value.c));
        vst1q_u8(out + 8 * index + 48, doubles_to_f64(value.d));
    } else if (dtype == DTYPE_F32) {
        vst1q_u8(out + 4 * index, vreinterpretq_u8_f32(doubles_to_f32(value.a, value.b)));
        vst1q_u8(out + 4 * index + 16, vreinterpretq_u8_f32(doubles_to_f32(value.c, value.d)));
    } else {
        vst1_u8(out + 2 * index, doubles_to_16_bits(dtype, value.a, value.b));
        vst1_u8(out + 2 * index + 8, doubles_to_16_bits(dtype, value.c, value.d));
    }
}

/* Adds a group of terms to the sums that earlier groups carried. The last group writes the output. */
static void add_group(KernelJob job, size_t first, size_t start, size_t end, Wide *carried) {
    size_t last = min_u64(first + GROUP_TERMS, job.term_count);
    float64x2_t divisor = vdupq_n_f64(job.divisor), zero = vdupq_n_f64(-0.0);
    for (size_t index = start; index < end; index += STEP, carried++) {
        Wide sum = first > 0 ? *carried : (Wide){zero, zero, zero, zero};
        for (size_t term = first; term < last; term++) {
            Wide x = wide_load(job.dtypes[term], job.inputs[term], index);
            float64x2_t weight = vdupq_n_f64(job.weights[term]);
            sum = (Wide){sum.a + weight * x.a, sum.b + weight * x.b, sum.c + weight * x.c, sum.d + weight * x.d};
        }
        if (last < job.term_count)
            *carried = sum;
        else
            wide_store(job.out_dtype, (Wide){sum.a / divisor, sum.b / divisor, sum.c / divisor, sum.d / divisor},
                       job.out, index);
    }
}

void neon_mix(const KernelJob *job) {
    size_t end = job->count - job->count % STEP;
    Wide carried[TILE / STEP];
    for (size_t start = 0; start < end; start += TILE) {
        for (size_t first = 0; first < job->term_count; first += GROUP_TERMS)
            add_group(*job, first, start, min_u64(start + TILE, end), carried);
        watch_output(job, start, min_u64(start + TILE, end));
    }
    portable_mix_range(job, end, job->count);
}
#endif

/* The formula as it is written, in binary64, for any mixture of dtypes. It follows avx2.h or avx512.h. */
#pragma once

#include "core/kernel/finite.h"
#include "core/kernel/x86.h"

#include <math.h>

/* Of 16 bits, in one vector. */
#define LANES (sizeof(Bits) / 2)
#define LINE_BYTES 64
#define WIDE_TILE 1024

typedef struct {
    Doubles a, b, c, d;
} Wide;

VECTOR INLINE Doubles doubles_from_half(Half floats) {
    return OP(cvtps_pd)((HalfSingles)floats);
}

VECTOR INLINE Wide wide_from_floats(Singles low, Singles high) {
    return (Wide){doubles_from_half(low_half((Bits)low)), doubles_from_half(high_half((Bits)low)),
                  doubles_from_half(low_half((Bits)high)), doubles_from_half(high_half((Bits)high))};
}

VECTOR INLINE Wide wide_load(DType dtype, const uint8_t *input, size_t index) {
    size_t size = dtype == DTYPE_F64 ? 8 : dtype == DTYPE_F32 ? 4 : 2, quarter = LANES * size / 4;
    const uint8_t *at = input + size * index;
    for (size_t line = 0; line < LANES * size; line += LINE_BYTES)
        prefetch_ahead(at + line);
    if (dtype == DTYPE_F32)
        return (Wide){doubles_from_half(load_half(at)), doubles_from_half(load_half(at + quarter)),
                      doubles_from_half(load_half(at + 2 * quarter)), doubles_from_half(load_half(at + 3 * quarter))};
    if (dtype == DTYPE_F64)
        return (Wide){(Doubles)load_bits(at), (Doubles)load_bits(at + quarter), (Doubles)load_bits(at + 2 * quarter),
                      (Doubles)load_bits(at + 3 * quarter)};
    if (dtype == DTYPE_F16)
        return wide_from_floats(OP(cvtph_ps)(load_half(at)), OP(cvtph_ps)(load_half(at + 2 * quarter)));
    return wide_from_floats(floats_from_bf16(at), floats_from_bf16(at + 2 * quarter));
}

VECTOR INLINE Singles singles_from_doubles(Doubles low, Doubles high) {
    return (Singles)join_halves((Half)OP(cvtpd_ps)(low), (Half)OP(cvtpd_ps)(high));
}

VECTOR INLINE Doubles round_to_odd(Doubles value) {
    Bits bits = (Bits)value, dropped = (Bits){0} + ODD_DROPPED_BITS;
    return (Doubles)((bits | ((bits & dropped) + dropped)) & ~dropped);
}

VECTOR INLINE void wide_store(DType dtype, Wide value, uint8_t *out, size_t index) {
    if (dtype == DTYPE_F32) {
        store_bits(out + 4 * index, (Bits)quiet_singles(singles_from_doubles(value.a, value.b)));
        store_bits(out + 4 * index + sizeof(Bits), (Bits)quiet_singles(singles_from_doubles(value.c, value.d)));
    } else if (dtype == DTYPE_F64) {
        store_bits(out + 8 * index, (Bits)quiet_doubles(value.a));
        store_bits(out + 8 * index + sizeof(Bits), (Bits)quiet_doubles(value.b));
        store_bits(out + 8 * index + 2 * sizeof(Bits), (Bits)quiet_doubles(value.c));
        store_bits(out + 8 * index + 3 * sizeof(Bits), (Bits)quiet_doubles(value.d));
    } else {
        Singles low = quiet_singles(singles_from_doubles(round_to_odd(value.a), round_to_odd(value.b)));
        Singles high = quiet_singles(singles_from_doubles(round_to_odd(value.c), round_to_odd(value.d)));
        store_bits(out + 2 * index, dtype == DTYPE_F16
                                        ? floats_to_f16(low, high)
                                        : pack_high_halves(bf16_in_high_halves(low), bf16_in_high_halves(high)));
    }
}

/* Leaves NaNs as they come. Gives zeros where all is finite, which costs less than making each NaN the quiet one. */
VECTOR INLINE Bits store_raw_f32(Wide value, uint8_t *out, size_t index) {
    Singles low = singles_from_doubles(value.a, value.b), high = singles_from_doubles(value.c, value.d);
    store_bits(out + 4 * index, (Bits)low);
    store_bits(out + 4 * index + sizeof(Bits), (Bits)high);
    return (Bits)OP(sub_ps)(low, low) | (Bits)OP(sub_ps)(high, high);
}

/* Multiplying by the reciprocal is quicker, and the same where that is exact. */
static bool has_exact_reciprocal(double divisor) {
    uint64_t bits;
    memcpy(&bits, &divisor, sizeof bits);
    return isnormal(divisor) && bits << 12 == 0;
}

/* Adds terms [first, last) to the sums that earlier groups carried. The last group writes the output. A dtype other
 * than DTYPE_NONE is that of every term and of the output. False if the output must be made again in plain C. */
VECTOR INLINE bool wide_add_group(DType dtype, KernelJob job, size_t first, size_t last, size_t start, size_t end,
                                  Wide *carried) {
    bool multiplies = has_exact_reciprocal(job.divisor);
    Doubles scale = OP(set1_pd)(multiplies ? 1 / job.divisor : job.divisor), zero = OP(set1_pd)(-0.0);
    Bits non_finite = (Bits){0};
    for (size_t index = start; index < end; index += LANES, carried++) {
        Wide sum = {zero, zero, zero, zero};
        if (first > 0)
            sum = (Wide){carried->a, carried->b, carried->c, carried->d};
        for (size_t term = first; term < last; term++) {
            Wide x = wide_load(dtype ? dtype : job.dtypes[term], job.inputs[term], index);
            Doubles weight = OP(set1_pd)(job.weights[term]);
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
    return is_all_zero(non_finite);
}

VECTOR INLINE void wide_tiles(DType dtype, const KernelJob *job, size_t start, size_t end) {
    Wide carried[WIDE_TILE / LANES];
    for (; start < end; start += WIDE_TILE) {
        size_t stop = min_u64(start + WIDE_TILE, end);
        for (size_t first = 0; first < job->term_count; first += GROUP_TERMS)
            if (!wide_add_group(dtype, *job, first, min_u64(first + GROUP_TERMS, job->term_count), start, stop,
                                carried))
                portable_mix_range(job, start, stop);
        if (dtype != DTYPE_F32)
            watch_output(job, start, stop);
    }
}

/* The length is a multiple of LANES. */
VECTOR static void mix_wide(const KernelJob *job, size_t start, size_t end) {
    wide_tiles(DTYPE_NONE, job, start, end);
}

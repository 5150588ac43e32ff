/* What is particular to vectors of 256 bits. avx512.h has the same names. */
#pragma once

#include "core/kernel/kernel_private.h"

#include <immintrin.h>
#include <math.h>

#define VECTOR AVX2
#define OP(name) _mm256_##name

typedef __m256i Bits;
typedef __m256 Singles;
typedef __m256d Doubles;
typedef __m128i Half;
typedef __m128 HalfSingles;

VECTOR INLINE Bits load_bits(const void *at) {
    return _mm256_loadu_si256(at);
}

VECTOR INLINE void store_bits(void *at, Bits value) {
    _mm256_storeu_si256(at, value);
}

VECTOR INLINE Half low_half(Bits value) {
    return _mm256_castsi256_si128(value);
}

VECTOR INLINE Half high_half(Bits value) {
    return _mm256_extracti128_si256(value, 1);
}

VECTOR INLINE Bits join_halves(Half low, Half high) {
    return _mm256_set_m128i(high, low);
}

VECTOR INLINE bool is_all_zero(Bits value) {
    return _mm256_testz_si256(value, value);
}

/* These two make each NaN the positive quiet one. */
VECTOR INLINE Singles quiet_singles(Singles value) {
    return _mm256_blendv_ps(value, _mm256_set1_ps(NAN), _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}

VECTOR INLINE Doubles quiet_doubles(Doubles value) {
    return _mm256_blendv_pd(value, _mm256_set1_pd(NAN), _mm256_cmp_pd(value, value, _CMP_UNORD_Q));
}

/* These two take the high 16 bits of each 32. */
VECTOR INLINE Bits interleave_high_halves(Bits even, Bits odd) {
    return _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xAA);
}

VECTOR INLINE Bits pack_high_halves(Bits first, Bits second) {
    Bits packed = _mm256_packus_epi32(_mm256_srli_epi32(first, 16), _mm256_srli_epi32(second, 16));
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

#include "core/kernel/x86.h"

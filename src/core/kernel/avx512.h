/* What is particular to vectors of 512 bits. avx2.h says what these names mean. */
#pragma once

#include "core/kernel/kernel_private.h"

#include <immintrin.h>
#include <math.h>

#define VECTOR __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,fma")))
#define OP(name) _mm512_##name

typedef __m512i Bits;
typedef __m512 Singles;
typedef __m512d Doubles;
typedef __m256i Half;
typedef __m256 HalfSingles;

VECTOR INLINE Bits load_bits(const void *at) {
    return _mm512_loadu_si512(at);
}

VECTOR INLINE void store_bits(void *at, Bits value) {
    _mm512_storeu_si512(at, value);
}

VECTOR INLINE Half low_half(Bits value) {
    return _mm512_castsi512_si256(value);
}

VECTOR INLINE Half high_half(Bits value) {
    return _mm512_extracti64x4_epi64(value, 1);
}

VECTOR INLINE Bits join_halves(Half low, Half high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

VECTOR INLINE bool is_all_zero(Bits value) {
    return !_mm512_test_epi32_mask(value, value);
}

VECTOR INLINE Singles quiet_singles(Singles value) {
    return _mm512_mask_mov_ps(value, _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q), _mm512_set1_ps(NAN));
}

VECTOR INLINE Doubles quiet_doubles(Doubles value) {
    return _mm512_mask_mov_pd(value, _mm512_cmp_pd_mask(value, value, _CMP_UNORD_Q), _mm512_set1_pd(NAN));
}

VECTOR INLINE Bits interleave_high_halves(Bits even, Bits odd) {
    return _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srli_epi32(even, 16), odd);
}

VECTOR INLINE Bits pack_high_halves(Bits first, Bits second) {
    Bits packed = _mm512_packus_epi32(_mm512_srli_epi32(first, 16), _mm512_srli_epi32(second, 16));
    return _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}

#include "core/kernel/x86.h"

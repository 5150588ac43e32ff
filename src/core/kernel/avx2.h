/* Loads, stores and roundings that the AVX2 paths share. */
#pragma once

#include "core/kernel/kernel_private.h"

#include <immintrin.h>

AVX2 INLINE __m128i load_128(const void *at) {
    return _mm_loadu_si128(at);
}

AVX2 INLINE __m256i load_256(const void *at) {
    return _mm256_loadu_si256(at);
}

AVX2 INLINE void store_256(void *at, __m256i value) {
    _mm256_storeu_si256(at, value);
}

/* Hides a constant from GCC, which would build it anew at each use, in three instructions. */
AVX2 INLINE __m256i kept(__m256i constant) {
    __asm__("" : "+x"(constant));
    return constant;
}

AVX2 INLINE __m256i splat_16(int value) {
    return kept(_mm256_set1_epi16((short)value));
}

AVX2 INLINE __m256i splat_32(int value) {
    return kept(_mm256_set1_epi32(value));
}

AVX2 INLINE __m256 floats_from_bf16(const uint8_t *at) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(at)), 16));
}

AVX2 INLINE __m256i floats_to_f16(__m256 low, __m256 high) {
    return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

/* Rounds to nearest even, and leaves rubbish in the low half of each lane. */
AVX2 INLINE __m256i bf16_in_high_halves(__m256 value) {
    __m256i bits = _mm256_castps_si256(value);
    __m256i is_odd = _mm256_srli_epi32(bits, 16) & splat_32(1);
    return _mm256_add_epi32(_mm256_add_epi32(bits, splat_32(0x7FFF)), is_odd);
}

/* Loads, stores and roundings for either width of vector. avx2.h and avx512.h end with it. */
#pragma once

VECTOR INLINE Half load_half(const void *at) {
    Half half;
    memcpy(&half, at, sizeof half);
    return half;
}

/* Hides a constant from GCC, which would build it anew at each use, in three instructions. */
VECTOR INLINE Bits kept(Bits constant) {
    __asm__("" : "+v"(constant));
    return constant;
}

VECTOR INLINE Bits splat_16(int value) {
    return kept(OP(set1_epi16)((short)value));
}

VECTOR INLINE Bits splat_32(int value) {
    return kept(OP(set1_epi32)(value));
}

VECTOR INLINE Singles floats_from_bf16(const uint8_t *at) {
    return (Singles)OP(slli_epi32)(OP(cvtepu16_epi32)(load_half(at)), 16);
}

VECTOR INLINE Bits floats_to_f16(Singles low, Singles high) {
    return join_halves(OP(cvtps_ph)(low, _MM_FROUND_TO_NEAREST_INT), OP(cvtps_ph)(high, _MM_FROUND_TO_NEAREST_INT));
}

/* Rounds to nearest even, and leaves rubbish in the low half of each lane. */
VECTOR INLINE Bits bf16_in_high_halves(Singles value) {
    Bits is_odd = OP(srli_epi32)((Bits)value, 16) & splat_32(1);
    return OP(add_epi32)(OP(add_epi32)((Bits)value, splat_32(0x7FFF)), is_odd);
}

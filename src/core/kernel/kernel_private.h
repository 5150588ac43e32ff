/* What the kernels share. */
#pragma once

#include "core/base/limits.h"
#include "core/kernel/kernel.h"

#include <string.h>

/* For functions that are specialised by a constant argument. */
#define INLINE static inline __attribute__((always_inline))

/* A vector kernel takes a tile's terms a group at a time: more streams than this defeat the CPU's prefetcher. */
#define GROUP_TERMS 4

/* A binary64 value is rounded to odd by dropping these bits, and setting the next if any was set. The 13 bits that
 * remain pass through float32 unharmed, even where bfloat16 is subnormal, and being two more than float16 has, they
 * round to 16 bits as the value itself would. */
#define ODD_DROPPED_BITS ((1LL << 40) - 1)

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float float_from_half(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x400)
        return (float)magnitude * float_from_bits(sign | (127 - 24) << 23);
    uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

INLINE double float_load(DType dtype, const void *array, size_t index) {
    const uint8_t *bytes = array;
    if (dtype == DTYPE_F64) {
        double value;
        memcpy(&value, bytes + 8 * index, sizeof value);
        return value;
    }
    if (dtype == DTYPE_F32) {
        float value;
        memcpy(&value, bytes + 4 * index, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, bytes + 2 * index, sizeof bits);
    return dtype == DTYPE_F16 ? float_from_half(bits) : float_from_bits((uint32_t)bits << 16);
}

/* Elements [start, end) of a job. */
void portable_mix_range(const KernelJob *job, size_t start, size_t end);

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2,f16c,fma")))

#define PREFETCH_BYTES 1024

/* May point past the input, which a prefetch allows. */
INLINE void prefetch_ahead(const void *input) {
    __asm__("prefetcht0 %c1(%0)" : : "r"(input), "i"(PREFETCH_BYTES));
}

void avx2_mix(const KernelJob *job);
void avx512_mix(const KernelJob *job);
bool avx2_distances(const DistanceJob *job);
#elif defined(__aarch64__)
void neon_mix(const KernelJob *job);
bool neon_distances(const DistanceJob *job);
#endif

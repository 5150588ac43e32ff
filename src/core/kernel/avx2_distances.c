#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx2.h"

#define VECTOR AVX2
#define LANES 8
typedef float Floats __attribute__((vector_size(32)));

AVX2 INLINE Floats floats_load(DType dtype, const uint8_t *input, size_t index) {
    const uint8_t *at = input + (dtype == DTYPE_F32 ? 4 : 2) * index;
    prefetch_ahead(at);
    return dtype == DTYPE_F32   ? _mm256_castsi256_ps(load_bits(at))
           : dtype == DTYPE_F16 ? _mm256_cvtph_ps(load_half(at))
                                : floats_from_bf16(at);
}

AVX2 INLINE Floats floats_add_product(Floats sum, Floats a, Floats b) {
    return _mm256_fmadd_ps(a, b, sum);
}

AVX2 INLINE float floats_total(Floats floats) {
    __m128 half = _mm256_castps256_ps128(floats) + _mm256_extractf128_ps(floats, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

#include "core/kernel/distances.h"

AVX2 bool avx2_distances(const DistanceJob *job) {
    return vector_distances(job);
}
#endif

#include "core/kernel/kernel_private.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define VECTOR
#define LANES 4
typedef float32x4_t Floats;

INLINE Floats floats_load(DType dtype, const uint8_t *input, size_t index) {
    if (dtype == DTYPE_F32)
        return vreinterpretq_f32_u8(vld1q_u8(input + 4 * index));
    uint8x8_t bits = vld1_u8(input + 2 * index);
    return dtype == DTYPE_F16 ? vcvt_f32_f16(vreinterpret_f16_u8(bits))
                              : vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(bits), 16));
}

INLINE Floats floats_add_product(Floats sum, Floats a, Floats b) {
    return vfmaq_f32(sum, a, b);
}

INLINE float floats_total(Floats floats) {
    return vaddvq_f32(floats);
}

#include "core/kernel/distances.h"

bool neon_distances(const DistanceJob *job) {
    return vector_distances(job);
}
#endif

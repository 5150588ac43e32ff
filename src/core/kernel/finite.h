/* Telling whether floats are all finite, in whatever vectors the including kernel is compiled for. */
#pragma once

#include "core/kernel/kernel_private.h"

/* Adding 1 to an exponent carries into the sign's place only if the exponent is all ones, as in NaN and infinity. */
INLINE bool floats_are_finite(DType dtype, const uint8_t *data, size_t count) {
    typedef uint64_t Words __attribute__((vector_size(32)));
    uint64_t exponents = dtype == DTYPE_F64   ? 0x7FF0000000000000
                         : dtype == DTYPE_F32 ? 0x7F8000007F800000
                         : dtype == DTYPE_F16 ? 0x7C007C007C007C00
                                              : 0x7F807F807F807F80;
    uint64_t ones = exponents & ~(exponents << 1);
    size_t size = count * dtype_size(dtype), done = 0;
    Words carries = {0};
#pragma GCC unroll 4
    for (; done < size - size % sizeof(Words); done += sizeof(Words)) {
        Words words;
        memcpy(&words, data + done, sizeof words);
        carries |= (words & exponents) + ones;
    }
    if (done < size) {
        Words rest = {0};
        memcpy(&rest, data + done, size - done);
        carries |= (rest & exponents) + ones;
    }
    return !((carries[0] | carries[1] | carries[2] | carries[3]) & (exponents + ones));
}

/* Looks at elements [start, end) of the output, while they are still in the nearest cache. */
INLINE void watch_output(const KernelJob *job, size_t start, size_t end) {
    if (job->has_non_finite &&
        !floats_are_finite(job->out_dtype, (const uint8_t *)job->out + start * dtype_size(job->out_dtype), end - start))
        *job->has_non_finite = true;
}

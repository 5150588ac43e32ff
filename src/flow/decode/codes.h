/* The values that quantised codes stand for, as float64 tensors that are decoded when they are read. Nothing is
 * rounded. Each function checks the dtypes and shapes that it is given. */
#pragma once

#include "core/tensor/tensor.h"

/* (codes - zeros) * scales. Over the last two axes of the codes, each block has one scale; edge blocks may be short. */
typedef struct {
    const Tensor *codes, *scales;
    const Tensor *zeros; /* like the scales, or NULL */
    uint64_t block_rows, block_columns;
} ScaledCodes;
MUST_USE Error *decode_scaled(Arena *arena, const ScaledCodes *codes, const Tensor **values);

/* blocks is [..., R, G, 16] and scales [..., R, G]. The values are [..., 32 * G, R], as transformers holds them. */
MUST_USE Error *decode_mxfp4(Arena *arena, const Tensor *blocks, const Tensor *scales, const Tensor **values);

/* bitsandbytes' four-bit codes. The last two are NULL unless absmax is itself quantised. */
typedef struct {
    const Tensor *state; /* JSON text */
    const Tensor *codes, *map, *absmax, *nested_map, *nested_absmax;
} Nf4Codes;
MUST_USE Error *decode_nf4(Arena *arena, Reading *reading, const Nf4Codes *codes, const Tensor **values);

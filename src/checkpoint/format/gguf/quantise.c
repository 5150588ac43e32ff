/* What the dtype option does to each tensor, and writing Q8_0. */
#include "checkpoint/format/gguf/gguf_private.h"
#include "checkpoint/naming/gguf_names.h"
#include "core/tensor/decoded.h"
#include "core/tensor/region.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { STEP_BLOCKS = 1024, BLOCK_INPUT = Q8_0_ELEMENTS * sizeof(float) };

/* llama.cpp aborts on a norm or a bias that is not float32. To it, one row is a vector whatever its rank. */
bool gguf_may_narrow(const char *name, const uint64_t *shape, unsigned rank) {
    return rank >= 2 && extent_volume(shape, rank - 1) > 1 && gguf_name_is_matrix(name);
}

static bool has_whole_blocks(const Tensor *tensor) {
    return tensor->shape[tensor->rank - 1] % Q8_0_ELEMENTS == 0;
}

DType gguf_choose_dtype(const char *name, const Tensor *tensor, DType own, DType wanted, bool quantises) {
    if (!gguf_may_narrow(name, tensor->shape, tensor->rank))
        return wanted == DTYPE_F32 && !quantises ? wanted : own;
    return quantises && !has_whole_blocks(tensor) ? DTYPE_F16 : wanted;
}

void gguf_note_encoding(Output *output, bool quantises) {
    const Tensor *tensor = output->entry->tensor;
    if (!tensor) {
        output->encoding = output->entry->opaque;
        output->encoded_size = ((const GgufTensor *)output->entry->origin)->stored->size;
    } else if (quantises && output->role == ROLE_WEIGHT && output->mix->dtype == DTYPE_F32 &&
               gguf_may_narrow(output->name, tensor->shape, tensor->rank) && has_whole_blocks(tensor)) {
        output->encoding = gguf_type(TYPE_Q8_0)->name;
        output->encoded_size = tensor_element_count(tensor) / Q8_0_ELEMENTS * Q8_0_BYTES;
    }
}

/* d = max|x| / 127 and code = x * (1 / d), rounded away from zero at a tie; only then is d rounded to float16. False
 * if that is not finite. */
static bool encode_block(const float *restrict values, uint8_t *restrict block) {
    /* Magnitudes order as their bits do, with NaN above the rest. */
    int32_t bits[Q8_0_ELEMENTS], most = 0;
    memcpy(bits, values, sizeof bits);
    for (size_t i = 0; i < Q8_0_ELEMENTS; i++)
        most = (bits[i] & INT32_MAX) > most ? bits[i] & INT32_MAX : most;
    float largest;
    memcpy(&largest, &most, sizeof largest);
    float d = largest / 127, inverse = d != 0 ? 1 / d : 0;
    dtype_store(DTYPE_F16, d, block);
    memset(block + 2, 0, Q8_0_ELEMENTS);
    if (!isfinite(d) || !isfinite(inverse))
        return isfinite(d);
    for (size_t i = 0; i < Q8_0_ELEMENTS; i++) {
        float scaled = values[i] * inverse;
        /* Just under a half, so that the sum cannot itself round up to a whole number. */
        block[2 + i] = (uint8_t)(int)(scaled + copysignf(0.5F - FLT_EPSILON / 4, scaled));
    }
    return dtype_all_finite(DTYPE_F16, block, 1);
}

typedef struct {
    Bytes bytes; /* named as the tensor is */
    const Mix *mix;
    const Kernel *kernel;
} Quantised;

static Error *encode_range(const Quantised *quantised, Reading *reading, uint64_t offset, size_t length, uint8_t *out) {
    float *values = reading_scratch(reading, SCRATCH_INPUTS, (size_t)STEP_BLOCKS * (BLOCK_INPUT + Q8_0_BYTES));
    if (!values)
        return error_no_memory();
    uint8_t *blocks = (uint8_t *)values + (size_t)STEP_BLOCKS * BLOCK_INPUT;
    for (uint64_t end = offset + length, taken; offset < end; offset += taken, out += taken) {
        uint64_t first = offset / Q8_0_BYTES, count = min_u64(STEP_BLOCKS, divide_up(end, Q8_0_BYTES) - first);
        TRY(mix_compute(quantised->mix, quantised->kernel, reading, NULL, first * BLOCK_INPUT, count * BLOCK_INPUT,
                        values));
        bool is_finite = true;
        for (size_t i = 0; i < count; i++)
            is_finite &= encode_block(values + i * Q8_0_ELEMENTS, blocks + i * Q8_0_BYTES);
        if (!is_finite && quantised->mix->non_finite != NON_FINITE_ALLOW)
            return error_because(CAUSE_NON_FINITE,
                                 "\"%s\" holds a NaN, an infinity or a value over 8 million, which q8_0 cannot hold\n"
                                 "Use --dtype bfloat16 or --dtype float32.",
                                 quantised->bytes.name);
        taken = min_u64(end, (first + count) * Q8_0_BYTES) - offset;
        memcpy(out, blocks + offset % Q8_0_BYTES, taken);
    }
    return NULL;
}

static Error *quantised_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    TRY(reading_descend(reading));
    Error *error = encode_range((const Quantised *)bytes, reading, offset, length, out);
    reading_ascend(reading);
    return error;
}

static void quantised_advise(const Bytes *bytes, Reading *advisor, uint64_t offset, uint64_t length) {
    uint64_t first = offset / Q8_0_BYTES, count = divide_up(offset + length, Q8_0_BYTES) - first;
    mix_advise(((const Quantised *)bytes)->mix, advisor, NULL, first * BLOCK_INPUT, count * BLOCK_INPUT);
}

Error *gguf_quantised(Arena *arena, const Kernel *kernel, const Output *output, const Tensor **blocks) {
    static const BytesOps ops = {.read = quantised_read, .advise = quantised_advise};
    Quantised *quantised = NEW(arena, Quantised);
    *quantised = (Quantised){{&ops, output->encoded_size, output->id}, output->mix, kernel};
    return tensor_contiguous(arena, DTYPE_U8, &output->encoded_size, 1, &quantised->bytes, 0, blocks);
}

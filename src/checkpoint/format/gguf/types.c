/* The types of tensors, and the values of quantised blocks. d and m are float16 factors, and the arithmetic is float32,
 * as in llama.cpp. */
#include "checkpoint/format/gguf/gguf_private.h"
#include "core/tensor/decoded.h"

/* Sixteen neighbouring values always share their scales, and have their bits at one place in sixteen bytes. */
enum { RUN = 16, SMALL_BLOCK = 32, K_BLOCK = 256 };

typedef struct {
    const uint8_t *bytes;
    unsigned shift, width;
} Bits;

static float half(const uint8_t *bytes) {
    return (float)dtype_load(DTYPE_F16, bytes);
}

/* Where fields of this width fill span bytes from the lowest bit up before they go on to the next span, those of the
 * run that starts at element i. */
static inline Bits field(const uint8_t *bytes, size_t i, unsigned width, size_t span) {
    size_t layers = 8 / width;
    return (Bits){bytes + i / (span * layers) * span + i % span, (unsigned)(i / span % layers) * width, width};
}

static inline int bits_at(Bits bits, size_t i) {
    return bits.bytes[i] >> bits.shift & ((1 << bits.width) - 1);
}

/* scale * (code - bias) - minimum, where a code is the low bits with the high ones above them. */
static inline void expand(Bits low, Bits high, int bias, float scale, float minimum, float *restrict values) {
    for (size_t i = 0; i < RUN; i++)
        values[i] = scale * (float)((bits_at(low, i) | bits_at(high, i) << low.width) - bias) - minimum;
}

static inline Bits none(const uint8_t *any) {
    return (Bits){any, 0, 0};
}

/* fifth is NULL, or has a further bit for each element, in order. */
static inline void expand_small(const uint8_t *nibbles, const uint8_t *fifth, int bias, float scale, float minimum,
                                float *values) {
    uint8_t high[SMALL_BLOCK] = {0};
    for (size_t i = 0; fifth && i < SMALL_BLOCK; i++)
        high[i] = fifth[i / 8] >> i % 8 & 1;
    for (size_t i = 0; i < SMALL_BLOCK; i += RUN)
        expand(field(nibbles, i, 4, 16), (Bits){high + i, 0, 1}, bias, scale, minimum, values + i);
}

/* | d | 16: nibbles | */
static void decode_q4_0(const uint8_t *block, float *values) {
    expand_small(block + 2, NULL, 8, half(block), 0, values);
}

/* | d | m | 16: nibbles | */
static void decode_q4_1(const uint8_t *block, float *values) {
    expand_small(block + 4, NULL, 0, half(block), -half(block + 2), values);
}

/* | d | 4: fifth bits | 16: nibbles | */
static void decode_q5_0(const uint8_t *block, float *values) {
    expand_small(block + 6, block + 2, 16, half(block), 0, values);
}

/* | d | m | 4: fifth bits | 16: nibbles | */
static void decode_q5_1(const uint8_t *block, float *values) {
    expand_small(block + 8, block + 4, 0, half(block), -half(block + 2), values);
}

/* | d | 32: signed codes | */
static void decode_q8_0(const uint8_t *restrict block, float *restrict values) {
    float d = half(block);
    for (size_t i = 0; i < SMALL_BLOCK; i++)
        values[i] = d * (float)(int8_t)block[2 + i];
}

/* | 16: for each run, a nibble times d and one times m | 64: two bits | d | m | */
static void decode_q2_k(const uint8_t *block, float *values) {
    float d = half(block + 80), m = half(block + 82);
    for (size_t i = 0; i < K_BLOCK; i += RUN)
        expand(field(block + 16, i, 2, 32), none(block), 0, d * (float)(block[i / RUN] & 15),
               m * (float)(block[i / RUN] >> 4), values + i);
}

/* | 32: third bits | 64: two bits | 8: the runs' scales, low nibbles | 4: their high two bits | d | */
static void decode_q3_k(const uint8_t *block, float *values) {
    float d = half(block + 108);
    for (size_t i = 0; i < K_BLOCK; i += RUN) {
        int scale = bits_at(field(block + 96, i / RUN, 4, 8), 0) | bits_at(field(block + 104, i / RUN, 2, 4), 0) << 4;
        expand(field(block + 32, i, 2, 32), field(block, i, 1, 32), 4, d * (float)(scale - 32), 0, values + i);
    }
}

/* | d | m | 12: six-bit scales and minimums, for 32 elements each |. The last four of each have a nibble in the last
 * four bytes, and their high bits above the first four. */
static inline void expand_with_minimums(const uint8_t *block, const uint8_t *nibbles, const uint8_t *fifth,
                                        float *values) {
    float d = half(block), m = half(block + 2);
    const uint8_t *packed = block + 4;
    for (size_t i = 0; i < K_BLOCK; i += RUN) {
        size_t j = i / 32;
        int scale = j < 4 ? packed[j] & 63 : (packed[j + 4] & 15) | packed[j - 4] >> 6 << 4;
        int minimum = j < 4 ? packed[j + 4] & 63 : packed[j + 4] >> 4 | packed[j] >> 6 << 4;
        expand(field(nibbles, i, 4, 32), fifth ? field(fifth, i, 1, 32) : none(block), 0, d * (float)scale,
               m * (float)minimum, values + i);
    }
}

/* | 16: as above | 128: nibbles | */
static void decode_q4_k(const uint8_t *block, float *values) {
    expand_with_minimums(block, block + 16, NULL, values);
}

/* | 16: as above | 32: fifth bits | 128: nibbles | */
static void decode_q5_k(const uint8_t *block, float *values) {
    expand_with_minimums(block, block + 48, block + 16, values);
}

/* | 128: nibbles | 64: high two bits | 16: the runs' signed scales | d | */
static void decode_q6_k(const uint8_t *block, float *values) {
    float d = half(block + 208);
    for (size_t i = 0; i < K_BLOCK; i += RUN)
        expand(field(block, i, 4, 64), field(block + 128, i, 2, 32), 32, d * (float)(int8_t)block[192 + i / RUN], 0,
               values + i);
}

/* By id. */
static const TensorType types[] = {
    [0] = {.dtype = DTYPE_F32},
    [1] = {.dtype = DTYPE_F16},
    [2] = {"q4_0", DTYPE_NONE, 32, 18, decode_q4_0},
    [3] = {"q4_1", DTYPE_NONE, 32, 20, decode_q4_1},
    [6] = {"q5_0", DTYPE_NONE, 32, 22, decode_q5_0},
    [7] = {"q5_1", DTYPE_NONE, 32, 24, decode_q5_1},
    [TYPE_Q8_0] = {"q8_0", DTYPE_NONE, Q8_0_ELEMENTS, Q8_0_BYTES, decode_q8_0},
    [10] = {"q2_k", DTYPE_NONE, 256, 84, decode_q2_k},
    [11] = {"q3_k", DTYPE_NONE, 256, 110, decode_q3_k},
    [12] = {"q4_k", DTYPE_NONE, 256, 144, decode_q4_k},
    [13] = {"q5_k", DTYPE_NONE, 256, 176, decode_q5_k},
    [14] = {"q6_k", DTYPE_NONE, 256, 210, decode_q6_k},
    [15] = {"q8_k", DTYPE_NONE, 256, 292, NULL},
    [16] = {"iq2_xxs", DTYPE_NONE, 256, 66, NULL},
    [17] = {"iq2_xs", DTYPE_NONE, 256, 74, NULL},
    [18] = {"iq3_xxs", DTYPE_NONE, 256, 98, NULL},
    [19] = {"iq1_s", DTYPE_NONE, 256, 50, NULL},
    [20] = {"iq4_nl", DTYPE_NONE, 32, 18, NULL},
    [21] = {"iq3_s", DTYPE_NONE, 256, 110, NULL},
    [22] = {"iq2_s", DTYPE_NONE, 256, 82, NULL},
    [23] = {"iq4_xs", DTYPE_NONE, 256, 136, NULL},
    [24] = {.dtype = DTYPE_I8},
    [25] = {.dtype = DTYPE_I16},
    [26] = {.dtype = DTYPE_I32},
    [27] = {.dtype = DTYPE_I64},
    [28] = {.dtype = DTYPE_F64},
    [29] = {"iq1_m", DTYPE_NONE, 256, 56, NULL},
    [30] = {.dtype = DTYPE_BF16},
    [34] = {"tq1_0", DTYPE_NONE, 256, 54, NULL},
    [35] = {"tq2_0", DTYPE_NONE, 256, 66, NULL},
    [39] = {"mxfp4", DTYPE_NONE, 32, 17, NULL},
    [40] = {"nvfp4", DTYPE_NONE, 64, 36, NULL},
    [41] = {"q1_0", DTYPE_NONE, 128, 18, NULL},
};

const TensorType *gguf_type(uint64_t id) {
    return id < COUNT_OF(types) && (types[id].dtype || types[id].name) ? &types[id] : NULL;
}

bool gguf_type_of_dtype(DType dtype, uint32_t *id) {
    for (*id = 0; *id < COUNT_OF(types); ++*id) {
        if (dtype && types[*id].dtype == dtype)
            return true;
    }
    return false;
}

typedef struct {
    Decoder decoder;
    const TensorType *type;
} BlockDecoder;

static Error *decode(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const TensorType *type = ((const BlockDecoder *)decoder)->type;
    size_t block_count = count / type->block_elements, size = block_count * type->block_bytes;
    uint8_t *blocks = reading_scratch(reading, SCRATCH_INPUTS, size);
    if (!blocks)
        return error_no_memory();
    TRY(tensor_read(decoder->bulk, reading, NULL, first / type->block_elements * type->block_bytes, size, blocks));
    for (size_t i = 0; i < block_count; i++)
        type->decode(blocks + i * type->block_bytes, (float *)out + i * type->block_elements);
    return NULL;
}

Error *gguf_decoded(Arena *arena, const TensorType *type, const Tensor *blocks, const uint64_t *shape, unsigned rank,
                    const Tensor **values) {
    BlockDecoder *decoder = NEW(arena, BlockDecoder);
    *decoder = (BlockDecoder){{.decode = decode, .group = type->block_elements, .bulk = blocks}, type};
    return tensor_decoded(arena, type->name, DTYPE_F32, shape, rank, &decoder->decoder, values);
}

#include "core/tensor/decoded.h"
#include "core/tensor/mix.h"
#include "core/tensor/region.h"

#include <math.h>
#include <string.h>

typedef struct {
    Bytes bytes;
    const Decoder *decoder;
    size_t size;    /* of an element */
    uint64_t group; /* in bytes */
} Decoded;

/* Whole groups go straight to the caller. The ends of a ragged or unaligned range go through a buffer. */
static Error *decode_range(const Decoded *decoded, Reading *reading, uint64_t offset, size_t length, uint8_t *out) {
    const Decoder *decoder = decoded->decoder;
    uint64_t group = decoded->group, step = max_u64(DECODE_STEP_ELEMENTS * decoded->size / group, 1) * group;
    for (uint64_t end = offset + length, taken; offset < end; offset += taken, out += taken) {
        uint64_t start = offset - offset % group;
        uint64_t stop = min_u64(min_u64(start + step, divide_up(end, group) * group), decoded->bytes.size);
        taken = min_u64(stop, end) - offset;
        bool is_direct = taken == stop - start && (uintptr_t)out % decoded->size == 0;
        uint8_t *buffer = is_direct ? out : reading_scratch(reading, SCRATCH_DECODED, stop - start);
        if (!buffer)
            return error_no_memory();
        TRY(decoder->decode(decoder, reading, start / decoded->size, (stop - start) / decoded->size, buffer));
        if (!is_direct)
            memcpy(out, buffer + (offset - start), taken);
    }
    return NULL;
}

static Error *decoded_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    TRY(reading_descend(reading));
    Error *error = decode_range((const Decoded *)bytes, reading, offset, length, out);
    reading_ascend(reading);
    return error;
}

static void decoded_advise(const Bytes *bytes, Reading *advisor, uint64_t offset, uint64_t length) {
    const Tensor *bulk = ((const Decoded *)bytes)->decoder->bulk;
    if (!bulk)
        return;
    Mix copy = {.op = MIX_COPY, .dtype = bulk->dtype, .term_count = 1, .terms = &bulk};
    mix_advise(&copy, advisor, NULL, (uint64_t)((WideInteger)offset * bulk->size / bytes->size),
               (uint64_t)((WideInteger)length * bulk->size / bytes->size));
}

Error *tensor_decoded(Arena *arena, const char *name, DType dtype, const uint64_t *shape, unsigned rank,
                      const Decoder *decoder, const Tensor **tensor) {
    static const BytesOps ops = {.read = decoded_read, .advise = decoded_advise};
    Decoded *decoded = NEW(arena, Decoded);
    *decoded = (Decoded){.bytes = {.ops = &ops, .name = name}, .decoder = decoder, .size = dtype_size(dtype)};
    TRY(shape_size(dtype, shape, rank, &decoded->bytes.size));
    if (!checked_multiply(max_u64(decoder->group, 1), decoded->size, &decoded->group) || !decoded->group ||
        decoded->group > MAX_CHUNK_BYTES)
        return error_new("%s: a decoded block is over the limit of 2 GiB", name);
    return tensor_contiguous(arena, dtype, shape, rank, &decoded->bytes, 0, tensor);
}

uint64_t tensor_element_count(const Tensor *tensor) {
    return extent_volume(tensor->shape, tensor->rank);
}

typedef struct {
    int fraction_bits, bias;
} SmallFloat;

static const SmallFloat SMALL_FLOATS[DTYPE_COUNT] = {
    [DTYPE_F8_E4M3] = {3, 7},      [DTYPE_F8_E5M2] = {2, 15},  [DTYPE_F8_E4M3FNUZ] = {3, 8},
    [DTYPE_F8_E5M2FNUZ] = {2, 16}, [DTYPE_F8_E8M0] = {0, 127},
};

bool tensor_has_values(const Tensor *tensor) {
    DTypeKind kind = dtype_info(tensor->dtype)->kind;
    return kind != KIND_COMPLEX && (kind != KIND_QUANTISED || SMALL_FLOATS[tensor->dtype].bias);
}

/* A sign, an exponent and a fraction, but for E8M0, which is all exponent. Each type has its own codes for NaN. */
static double small_float_value(DType dtype, unsigned code) {
    SmallFloat layout = SMALL_FLOATS[dtype];
    if (dtype == DTYPE_F8_E8M0)
        return code == 0xFF ? NAN : ldexp(1, (int)code - layout.bias);
    unsigned magnitude = code & 0x7F, one = 1U << layout.fraction_bits;
    if (dtype == DTYPE_F8_E4M3 ? magnitude == 0x7F : dtype == DTYPE_F8_E5M2 ? magnitude > 0x7C : code == 0x80)
        return NAN;
    int exponent = (int)(magnitude / one), shift = layout.bias + layout.fraction_bits;
    double value = exponent ? ldexp(one + magnitude % one, exponent - shift) : ldexp(magnitude, 1 - shift);
    if (dtype == DTYPE_F8_E5M2 && magnitude == 0x7C)
        value = INFINITY;
    return code & 0x80 ? -value : value;
}

static void widen_bytes(DType dtype, const uint8_t *raw, size_t count, double *out) {
    double values[256];
    for (unsigned code = 0; code < COUNT_OF(values); code++)
        values[code] = SMALL_FLOATS[dtype].bias ? small_float_value(dtype, code) : dtype_load(dtype, &(uint8_t){code});
    for (size_t i = 0; i < count; i++)
        out[i] = values[raw[i]];
}

/* bfloat16 is the upper half of a float32. */
static inline void widen_floats(size_t size, const uint8_t *raw, size_t count, double *out) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        float value;
        memcpy(&bits, raw + i * size, size);
        bits <<= 8 * (sizeof bits - size);
        memcpy(&value, &bits, sizeof value);
        out[i] = value;
    }
}

Error *tensor_read_values(const Tensor *tensor, Reading *reading, uint64_t first, size_t count, double *out) {
    DType dtype = tensor->dtype;
    size_t size = dtype_size(dtype);
    /* The elements are read into the end of out, where widening them in order overwrites none that is still needed. */
    uint8_t *raw = (uint8_t *)out + count * (sizeof *out - size);
    TRY(tensor_read(tensor, reading, NULL, first * size, count * size, raw));
    if (size == 1)
        widen_bytes(dtype, raw, count, out);
    else if (dtype == DTYPE_BF16)
        widen_floats(2, raw, count, out);
    else if (dtype == DTYPE_F32)
        widen_floats(4, raw, count, out);
    else if (dtype != DTYPE_F64)
        for (size_t i = 0; i < count; i++)
            out[i] = dtype_load(dtype, raw + i * size);
    return NULL;
}

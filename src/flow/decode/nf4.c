/* Element j is map[nibble j] * absmax[j / block], the high nibble first. If nested, absmax k is, in float32,
 *
 *     nested_map[absmax[k]] * nested_absmax[k / nested_block] + nested_offset */
#include "core/io/json.h"
#include "core/tensor/decoded.h"
#include "flow/decode/codes.h"

#include <math.h>

/* The codes may be stored as any dtype, so a read starts at a multiple of eight bytes. */
enum { ALIGNED_CODES = 16, MAP_SIZE = 16, NESTED_MAP_SIZE = 256, LONGEST_STATE = 65536 };

typedef struct {
    Decoder decoder;
    Nf4Codes codes;
    uint64_t block, nested_block;
    float nested_offset;
} Nf4;

/* spare holds as many numbers. */
static Error *read_absmax(const Nf4 *nf4, Reading *reading, uint64_t first, size_t count, double *out, double *spare) {
    TRY(tensor_read_values(nf4->codes.absmax, reading, first, count, out));
    if (!nf4->codes.nested_map)
        return NULL;
    double map[NESTED_MAP_SIZE];
    uint64_t from = first / nf4->nested_block;
    TRY(tensor_read_values(nf4->codes.nested_map, reading, 0, NESTED_MAP_SIZE, map));
    TRY(tensor_read_values(nf4->codes.nested_absmax, reading, from, (first + count - 1) / nf4->nested_block - from + 1,
                           spare));
    for (size_t i = 0; i < count; i++)
        out[i] =
            (float)map[(uint8_t)out[i]] * (float)spare[(first + i) / nf4->nested_block - from] + nf4->nested_offset;
    return NULL;
}

static Error *decode(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Nf4 *nf4 = (const Nf4 *)decoder;
    const Tensor *packed = nf4->codes.codes;
    uint64_t from = first / nf4->block, blocks = (first + count - 1) / nf4->block - from + 1;
    size_t length = min_u64(divide_up(count, ALIGNED_CODES) * ALIGNED_CODES / 2, packed->size - first / 2);
    double map[MAP_SIZE], *values = out;
    double *absmax = reading_scratch(reading, SCRATCH_INPUTS, 2 * blocks * sizeof *absmax + length);
    if (!absmax)
        return error_no_memory();
    uint8_t *codes = (uint8_t *)(absmax + 2 * blocks);
    TRY(tensor_read_values(nf4->codes.map, reading, 0, MAP_SIZE, map));
    TRY(read_absmax(nf4, reading, from, blocks, absmax, absmax + blocks));
    TRY(tensor_read(packed, reading, NULL, first / 2, length, codes));
    for (size_t i = 0, k = 0; k < blocks; k++) {
        double scale = absmax[k];
        for (size_t end = min_u64(count, (from + k + 1) * nf4->block - first); i < end; i++)
            values[i] = map[codes[i / 2] >> (i % 2 ? 0 : 4) & 15] * scale;
    }
    return NULL;
}

static bool holds_floats(const Tensor *tensor, uint64_t count) {
    return tensor && dtype_info(tensor->dtype)->kind == KIND_FLOAT && tensor_element_count(tensor) == count;
}

static Error *read_state(Arena *arena, Reading *reading, const Tensor *tensor, const cJSON **state) {
    if (tensor->dtype != DTYPE_U8 || tensor->size > LONGEST_STATE)
        return error_new("it is not a short text");
    char *text = NEW_ARRAY(arena, char, tensor->size + 1);
    TRY(tensor_read(tensor, reading, NULL, 0, tensor->size, text));
    return json_parse(arena, (Span){text, tensor->size}, state);
}

static Error *check_absmax(Nf4 *nf4, const cJSON *state, uint64_t blocks) {
    const Nf4Codes *codes = &nf4->codes;
    const cJSON *offset = json_get(state, "nested_offset");
    if (!offset && !codes->nested_map && !codes->nested_absmax)
        return holds_floats(codes->absmax, blocks) ? NULL : error_new("its absmax is not one float for each block");
    if (!offset || !cJSON_IsNumber(offset) || !isfinite((float)offset->valuedouble) ||
        !json_to_count(json_get(state, "nested_blocksize"), &nf4->nested_block) || !nf4->nested_block)
        return error_new("its quant_state lacks nested_offset or nested_blocksize");
    nf4->nested_offset = (float)offset->valuedouble;
    if (!codes->absmax || codes->absmax->dtype != DTYPE_U8 || codes->absmax->size != blocks ||
        !holds_floats(codes->nested_map, NESTED_MAP_SIZE) ||
        !holds_floats(codes->nested_absmax, divide_up(blocks, nf4->nested_block)))
        return error_new("its absmax, nested_absmax or nested_quant_map is missing, or does not fit its shape");
    return NULL;
}

Error *decode_nf4(Arena *arena, Reading *reading, const Nf4Codes *codes, const Tensor **values) {
    AUTO(arena) Arena *scratch = arena_new();
    Nf4 *nf4 = NEW(arena, Nf4);
    *nf4 = (Nf4){.decoder = {.decode = decode, .group = ALIGNED_CODES, .bulk = codes->codes}, .codes = *codes};
    const cJSON *state = NULL;
    uint64_t shape[MAX_RANK];
    unsigned rank;
    TRY_IN(read_state(scratch, reading, codes->state, &state), "its quant_state");
    TRY_IN(json_to_shape(json_get(state, "shape"), shape, &rank), "its quant_state");
    if (!json_to_count(json_get(state, "blocksize"), &nf4->block) || !nf4->block)
        return error_new("its quant_state has no blocksize");
    TRY(tensor_decoded(arena, "nf4 weights", DTYPE_F64, shape, rank, &nf4->decoder, values));
    uint64_t count = tensor_element_count(*values);
    size_t size = dtype_size(codes->codes->dtype);
    if (!size || size > ALIGNED_CODES / 2 || codes->codes->size != divide_up(count, 2))
        return error_new("its codes do not fill the shape in its quant_state, %s",
                         shape_to_string(scratch, shape, rank));
    if (!holds_floats(codes->map, MAP_SIZE))
        return error_new("its quant_map is not 16 floats");
    return check_absmax(nf4, state, divide_up(count, nf4->block));
}

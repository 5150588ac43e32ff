#include "../support/seeded.h"
#include "../support/unit.h"
#include "core/io/json.h"
#include "core/tensor/decoded.h"

#include <math.h>
#include <string.h>

static void ok(Error *error) {
    if (error)
        ck_abort_msg("%s", error_message(error));
}

// Element i is i, or twice the element of its input.
typedef struct {
    Decoder decoder;
    const Tensor *input;
    uint64_t count;
} Doubler;

static Error *decode(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Doubler *doubler = (const Doubler *)decoder;
    ck_assert(first % decoder->group == 0 && (count % decoder->group == 0 || first + count == doubler->count));
    ck_assert((uintptr_t)out % sizeof(float) == 0 && count <= DECODE_STEP_ELEMENTS);
    double *values = reading_scratch(reading, SCRATCH_INPUTS, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (double)(first + i) / 2;
    if (doubler->input)
        TRY(tensor_read_values(doubler->input, reading, first, count, values));
    for (size_t i = 0; i < count; i++)
        ((float *)out)[i] = (float)(2 * values[i]);
    return NULL;
}

static const Tensor *doubled(Arena *arena, const Tensor *input, const uint64_t *shape, uint64_t group) {
    Doubler *doubler = NEW(arena, Doubler);
    *doubler = (Doubler){{.decode = decode, .group = group}, input, shape[0] * shape[1]};
    const Tensor *tensor;
    ok(tensor_decoded(arena, "doubled", DTYPE_F32, shape, 2, &doubler->decoder, &tensor));
    return tensor;
}

START_TEST(any_box_of_nested_decoders_reads_right_at_any_alignment) {
    AUTO(arena) Arena *arena = arena_new();
    AUTO(reading) Reading *reading = reading_new(NULL);
    Random random = {1};
    const uint64_t shape[] = {401, 703};
    const Tensor *tensor = doubled(arena, doubled(arena, NULL, shape, 256), shape, 48);
    uint8_t *buffer = NEW_ARRAY(arena, uint8_t, tensor->size + 4);
    for (unsigned round = 0; round < 24; round++) {
        uint64_t start[2] = {0}, extent[] = {shape[0], shape[1]};
        for (unsigned axis = 0; axis < round % 3; axis++) {
            start[axis] = random_below(&random, shape[axis]);
            extent[axis] = 1 + random_below(&random, shape[axis] - start[axis]);
        }
        uint8_t *out = buffer + round % 4;
        ok(tensor_read(tensor, reading, &(Box){start, extent}, 0, extent[0] * extent[1] * sizeof(float), out));
        size_t wrong = 0;
        for (uint64_t i = 0; i < extent[0] * extent[1]; i++) {
            uint64_t position = (start[0] + i / extent[1]) * shape[1] + start[1] + i % extent[1];
            wrong += dtype_load(DTYPE_F32, out + i * sizeof(float)) != 2 * (double)position;
        }
        ck_assert_uint_eq(wrong, 0);
    }
}
END_TEST

START_TEST(eight_bit_floats_have_their_published_limits) {
    AUTO(arena) Arena *arena = arena_new();
    AUTO(reading) Reading *reading = reading_new(NULL);
    const struct {
        DType dtype;
        uint8_t codes[3];
        double least, largest;
    } types[] = {
        {DTYPE_F8_E4M3, {0x01, 0x7E, 0xFF}, 0x1p-9, 448},       {DTYPE_F8_E5M2, {0x01, 0x7B, 0x7D}, 0x1p-16, 57344},
        {DTYPE_F8_E4M3FNUZ, {0x01, 0x7F, 0x80}, 0x1p-10, 240},  {DTYPE_F8_E5M2FNUZ, {0x01, 0x7F, 0x80}, 0x1p-17, 57344},
        {DTYPE_F8_E8M0, {0x00, 0xFE, 0xFF}, 0x1p-127, 0x1p127},
    };
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        const Tensor *tensor;
        double values[3];
        ok(tensor_contiguous(arena, types[i].dtype, (uint64_t[]){3}, 1, bytes_memory(arena, "codes", types[i].codes, 3),
                             0, &tensor));
        ok(tensor_read_values(tensor, reading, 0, 3, values));
        ck_assert(values[0] == types[i].least && values[1] == types[i].largest && isnan(values[2]));
    }
}
END_TEST

START_TEST(removing_a_json_member_keeps_the_rest) {
    AUTO(arena) Arena *arena = arena_new();
    const char *const cases[][2] = {
        {"{\"x\": 1, \"a\": 1.50}", "{ \"a\": 1.50}"},
        {"{\"a\": [1],\r\n \"x\": {\"x\": 2},\r\n \"b,\": 2}\n", "{\"a\": [1],\r\n \"b,\": 2}\n"},
        {"{\"a\": 1, \"x\": 2}", "{\"a\": 1}"},
        {"{\"x\": 1, \"x\": 2, \"a\": 3}", "{ \"a\": 3}"},
        {"{\"x\": 1}", "{}"},
        {"{ }", "{ }"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Span edited;
        ok(json_remove_member(arena, (Span){cases[i][0], strlen(cases[i][0])}, "x", &edited));
        ck_assert_str_eq(edited.start, cases[i][1]);
    }
}
END_TEST

UNIT_MAIN(any_box_of_nested_decoders_reads_right_at_any_alignment, eight_bit_floats_have_their_published_limits,
          removing_a_json_member_keeps_the_rest)

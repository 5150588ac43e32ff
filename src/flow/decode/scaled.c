#include "core/tensor/decoded.h"
#include "flow/decode/codes.h"

typedef struct {
    Decoder decoder;
    ScaledCodes codes;
    uint64_t rows, columns;             /* of one matrix */
    uint64_t scale_rows, scale_columns; /* the same of the scales */
    bool has_one_scale;                 /* even if there are several matrices */
} Scaled;

/* Where the scale of an element lies. */
static uint64_t scale_index(const Scaled *scaled, uint64_t row, uint64_t column) {
    uint64_t scale_row = row / scaled->rows * scaled->scale_rows + row % scaled->rows / scaled->codes.block_rows;
    return scaled->has_one_scale ? 0 : scale_row * scaled->scale_columns + column / scaled->codes.block_columns;
}

static Error *decode(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Scaled *scaled = (const Scaled *)decoder;
    const ScaledCodes *codes = &scaled->codes;
    uint64_t columns = scaled->columns, last = first + count - 1;
    bool is_one_row = first / columns == last / columns;
    uint64_t from = scale_index(scaled, first / columns, is_one_row ? first % columns : 0);
    size_t length = scale_index(scaled, last / columns, is_one_row ? last % columns : columns - 1) - from + 1;
    double *values = out, *scales = reading_scratch(reading, SCRATCH_INPUTS, 2 * length * sizeof *scales);
    if (!scales)
        return error_no_memory();
    double *zeros = scales + length;
    TRY(tensor_read_values(codes->scales, reading, from, length, scales));
    if (codes->zeros)
        TRY(tensor_read_values(codes->zeros, reading, from, length, zeros));
    TRY(tensor_read_values(codes->codes, reading, first, count, values));
    for (size_t done = 0, run; done < count; done += run) {
        uint64_t column = (first + done) % columns, at = scale_index(scaled, (first + done) / columns, column) - from;
        run = min_u64(count - done, min_u64(columns - column, codes->block_columns - column % codes->block_columns));
        double scale = scales[at], zero = codes->zeros ? zeros[at] : 0;
        for (double *value = values + done; value < values + done + run; value++)
            *value = (*value - zero) * scale;
    }
    return NULL;
}

static bool scales_fit(const Scaled *scaled, const Tensor *scales) {
    const Tensor *codes = scaled->codes.codes;
    uint64_t count = tensor_element_count(scales), matrices = codes->size / scaled->rows / scaled->columns;
    if (scaled->has_one_scale)
        return count == 1;
    /* One scale for each row may be a vector. */
    bool has_columns = scales->rank && scales->shape[scales->rank - 1] == scaled->scale_columns;
    return count == matrices * scaled->scale_rows * scaled->scale_columns &&
           (has_columns || (scaled->scale_columns == 1 && scales->rank < codes->rank));
}

Error *decode_scaled(Arena *arena, const ScaledCodes *codes, const Tensor **values) {
    const Tensor *tensor = codes->codes;
    if (tensor->rank < 2 || !tensor->size || dtype_size(tensor->dtype) != 1 || !tensor_has_values(tensor))
        return error_new("it is no matrix of 8-bit codes");
    DTypeKind kind = dtype_info(codes->scales->dtype)->kind;
    if (!tensor_has_values(codes->scales) || (kind != KIND_FLOAT && kind != KIND_QUANTISED))
        return error_new("its scales are %s, not floats", dtype_info(codes->scales->dtype)->name);
    Scaled *scaled = NEW(arena, Scaled);
    *scaled = (Scaled){.decoder = {.decode = decode, .bulk = tensor},
                       .codes = *codes,
                       .rows = tensor->shape[tensor->rank - 2],
                       .columns = tensor->shape[tensor->rank - 1]};
    scaled->scale_rows = divide_up(scaled->rows, codes->block_rows);
    scaled->scale_columns = divide_up(scaled->columns, codes->block_columns);
    scaled->has_one_scale = scaled->scale_rows * scaled->scale_columns == 1 && tensor_element_count(codes->scales) == 1;
    if (!scales_fit(scaled, codes->scales))
        return error_new("its scales, of shape %s, do not fit its shape, %s, in blocks of %llu by %llu",
                         shape_to_string(arena, codes->scales->shape, codes->scales->rank),
                         shape_to_string(arena, tensor->shape, tensor->rank),
                         (unsigned long long)min_u64(codes->block_rows, scaled->rows),
                         (unsigned long long)min_u64(codes->block_columns, scaled->columns));
    if (codes->zeros && (!tensor_has_values(codes->zeros) || !scales_fit(scaled, codes->zeros)))
        return error_new("its zero points do not have the shape of its scales");
    return tensor_decoded(arena, "dequantised weights", DTYPE_F64, tensor->shape, tensor->rank, &scaled->decoder,
                          values);
}

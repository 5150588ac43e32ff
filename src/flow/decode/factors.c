#include "flow/decode/factors.h"
#include "core/tensor/decoded.h"
#include "core/tensor/region.h"

#include <math.h>
#include <string.h>

/* The result is rows of equal width, and each part gives a run of columns in every row. */
typedef struct {
    ScaledFactor factor;
    uint64_t start, width;
} Part;

typedef struct {
    Decoder decoder;
    Part *parts;
    size_t part_count;
    uint64_t width;
} Combination;

/* How many of a part's elements come before a position of the result. */
static uint64_t count_before(const Part *part, uint64_t width, uint64_t position) {
    uint64_t column = position % width;
    return position / width * part->width + (column > part->start ? min_u64(column - part->start, part->width) : 0);
}

static Error *check_finite(const ScaledFactor *factor, const double *values, size_t count) {
    for (size_t i = 0; factor->name && i < count; i++) {
        if (!isfinite(values[i]))
            return error_because(CAUSE_NON_FINITE, "\"%s\" holds %s in %s", factor->name,
                                 isnan(values[i]) ? "a NaN" : "an infinity", factor->source);
    }
    return NULL;
}

static Error *decode_combination(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Combination *combination = (const Combination *)decoder;
    double *sums = out, *values = reading_scratch(reading, SCRATCH_INPUTS, count * sizeof *values);
    if (!values)
        return error_no_memory();
    /* Adding to -0 changes nothing, whereas +0 would lose the sign of a zero. */
    for (size_t i = 0; i < count; i++)
        sums[i] = -0.0;
    for (const Part *part = combination->parts; part < combination->parts + combination->part_count; part++) {
        uint64_t from = count_before(part, combination->width, first);
        size_t length = count_before(part, combination->width, first + count) - from;
        if (length == 0 || part->factor.scale == 0)
            continue;
        TRY(tensor_read_values(part->factor.tensor, reading, from, length, values));
        TRY(check_finite(&part->factor, values, length));
        for (size_t done = 0, run; done < length; done += run) {
            uint64_t row = (from + done) / part->width, column = (from + done) % part->width;
            double *to = sums + (row * combination->width + part->start + column - first);
            run = min_u64(length - done, part->width - column);
            for (size_t i = 0; i < run; i++)
                to[i] += part->factor.scale * values[done + i];
        }
    }
    return NULL;
}

static Error *combine(Arena *arena, const ScaledFactor *factors, size_t count, unsigned axis, bool joins,
                      const Tensor **result) {
    const Tensor *first = factors[0].tensor;
    uint64_t shape[MAX_RANK], inner = extent_volume(first->shape + axis + 1, first->rank - axis - 1), length = 0;
    Combination *combination = NEW(arena, Combination);
    *combination = (Combination){{.decode = decode_combination}, NEW_ARRAY(arena, Part, count), count, 0};
    for (size_t i = 0; i < count; i++) {
        uint64_t start = joins ? length : 0, extent = factors[i].tensor->shape[axis];
        combination->parts[i] = (Part){factors[i], start * inner, extent * inner};
        if (!checked_add(start, extent, &length))
            return error_new("the joined shape is too large");
    }
    combination->width = length * inner;
    memcpy(shape, first->shape, first->rank * sizeof *shape);
    shape[axis] = length;
    return tensor_decoded(arena, "combined LoRA factors", DTYPE_F64, shape, first->rank, &combination->decoder, result);
}

Error *factors_join(Arena *arena, const ScaledFactor *factors, size_t count, unsigned axis, const Tensor **joined) {
    return combine(arena, factors, count, axis, true, joined);
}

Error *factors_add(Arena *arena, const ScaledFactor *factors, size_t count, const Tensor **sum) {
    return combine(arena, factors, count, 0, false, sum);
}

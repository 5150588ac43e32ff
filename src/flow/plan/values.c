/* Looking at the elements of source tensors, where names and shapes do not tell enough. */
#include "core/tensor/region.h"
#include "flow/plan/plan_private.h"

#include <string.h>

enum { STEP_BYTES = 32768 };

uint64_t element_count(const Tensor *tensor) {
    return extent_volume(tensor->shape, tensor->rank);
}

bool is_float(const Tensor *tensor) {
    return tensor && dtype_info(tensor->dtype)->kind == KIND_FLOAT;
}

bool have_same_rows(const Tensor *a, const Tensor *b) {
    return a && b && a->rank == b->rank &&
           (a->rank < 2 || !memcmp(a->shape + 1, b->shape + 1, (a->rank - 1) * sizeof *a->shape));
}

Error *tensor_first_rows(Arena *arena, const Tensor *tensor, uint64_t rows, const Tensor **first) {
    if (!tensor->grid)
        return tensor_slice(arena, tensor, 0, 0, rows, first);
    /* A grid's cells may overhang. */
    uint64_t shape[MAX_RANK];
    memcpy(shape, tensor->shape, tensor->rank * sizeof *shape);
    shape[0] = rows;
    return tensor_from_grid(arena, tensor->dtype, shape, tensor->rank, tensor->grid, first);
}

Error *tensor_values(Reading *reading, const Tensor *tensor, uint64_t first, size_t count, double *values) {
    uint8_t raw[VALUES_AT_ONCE * sizeof(double)];
    size_t size = dtype_size(tensor->dtype);
    TRY(tensor_read(tensor, reading, NULL, first * size, count * size, raw));
    for (size_t i = 0; i < count; i++)
        values[i] = dtype_load(tensor->dtype, raw + i * size);
    return NULL;
}

static Error *floats_differ(Reading *reading, const Tensor *a, const Tensor *b, bool *differ) {
    double first[VALUES_AT_ONCE], second[VALUES_AT_ONCE];
    for (uint64_t done = 0, total = element_count(a); done < total && !*differ; done += VALUES_AT_ONCE) {
        size_t count = min_u64(total - done, VALUES_AT_ONCE);
        TRY(reading_use_slot(reading, 0));
        TRY(tensor_values(reading, a, done, count, first));
        TRY(reading_use_slot(reading, 1));
        TRY(tensor_values(reading, b, done, count, second));
        for (size_t i = 0; i < count; i++)
            *differ |= first[i] != second[i];
    }
    return NULL;
}

Error *tensors_differ(Reading *reading, const Tensor *a, const Tensor *b, bool *differ) {
    *differ = !tensor_same_shape(a, b) || (a->dtype != b->dtype && !(is_float(a) && is_float(b)));
    if (*differ || tensor_same(a, b))
        return NULL;
    if (a->dtype != b->dtype)
        return floats_differ(reading, a, b, differ);
    uint8_t first[STEP_BYTES], second[STEP_BYTES];
    for (uint64_t offset = 0; offset < a->size && !*differ; offset += STEP_BYTES) {
        size_t length = min_u64(a->size - offset, STEP_BYTES);
        TRY(reading_use_slot(reading, 0));
        TRY(tensor_read(a, reading, NULL, offset, length, first));
        TRY(reading_use_slot(reading, 1));
        TRY(tensor_read(b, reading, NULL, offset, length, second));
        *differ = memcmp(first, second, length) != 0;
    }
    return NULL;
}

Error *slot_differs(Planner *planner, const Slot *slot, const Tensor *usual, bool *differs) {
    *differs = false;
    for (size_t source = 0; source < planner->source_count && !*differs; source++) {
        const Entry *entry = slot->entries[source];
        if (!entry || planner_weight(planner, source) == 0)
            continue;
        *differs = !entry->tensor;
        if (entry->tensor)
            TRY(tensors_differ(planner->reading, usual, entry->tensor, differs));
    }
    return NULL;
}

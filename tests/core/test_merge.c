#include "../support/unit.h"
#include "core/base/cancellation.h"
#include "core/tensor/merge.h"

enum { COUNT = 1 << 20 };

static bool is_second_call(void *calls) {
    return ++*(int *)calls == 2;
}

static const Tensor *vector_of(Arena *arena, float slope) {
    float *values = NEW_ARRAY(arena, float, COUNT);
    for (size_t j = 0; j < COUNT; j++)
        values[j] = slope * (float)j;
    const Tensor *tensor;
    const Bytes *bytes = bytes_memory(arena, "vector", values, COUNT * sizeof *values);
    ck_assert(!tensor_contiguous(arena, DTYPE_F32, &(uint64_t){COUNT}, 1, bytes, 0, &tensor));
    return tensor;
}

START_TEST(a_tally_that_was_cancelled_half_way_is_taken_again) {
    AUTO(arena) Arena *arena = arena_new();
    const Kernel *kernel;
    ck_assert(!kernel_choose("auto", &kernel));
    Merge top_half = {{.sieve = SIEVE_TOP}, true, 1, 1, .terms = &(MergeTerm){1, .density = 0.5}};
    Mix mix = {MIX_MERGE, DTYPE_F32, 2, (const Tensor *[]){vector_of(arena, 3), vector_of(arena, 1)},
               .merge = merge_new(arena, top_half)};
    AUTO(reading) Reading *reading = reading_new(NULL);
    float middle[2];
    uint64_t offset = (COUNT / 2 - 1) * sizeof(float);
    int calls = 0;
    cancellation_set(is_second_call, &calls);
    AUTO(error) Error *error = mix_compute(&mix, kernel, reading, NULL, offset, sizeof middle, middle);
    cancellation_set(NULL, NULL);
    ck_assert(error && error_cause(error) == CAUSE_CANCELLED && calls == 2);
    ck_assert(!mix_compute(&mix, kernel, reading, NULL, offset, sizeof middle, middle));
    ck_assert(middle[0] == COUNT / 2.0 - 1 && middle[1] == 3 * COUNT / 2.0);
}
END_TEST

UNIT_MAIN(a_tally_that_was_cancelled_half_way_is_taken_again)

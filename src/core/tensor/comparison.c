#include "core/tensor/comparison.h"
#include "core/tensor/gather.h"
#include "core/tensor/non_finite.h"

#include <string.h>

/* For all the terms together, where they cannot be borrowed. */
#define GATHER_BYTES (4 * MIB)
#define ROW_ALIGNMENT 64

typedef double Row[DISTANCE_TILE];

struct ComparisonRoom {
    const void **inputs;
    DType *dtypes;
    double *shares;
    float *squares;
    Row *rows;
};

Comparison comparison_new(Arena *arena, size_t most_terms, size_t most_pairs) {
    struct ComparisonRoom *room = NEW(arena, struct ComparisonRoom);
    uint8_t *rows = NEW_ARRAY(arena, uint8_t, (most_terms + 2) * sizeof(Row) + ROW_ALIGNMENT);
    *room = (struct ComparisonRoom){.inputs = NEW_ARRAY(arena, const void *, most_terms),
                                    .dtypes = NEW_ARRAY(arena, DType, most_terms),
                                    .shares = NEW_ARRAY(arena, double, most_terms),
                                    .squares = NEW_ARRAY(arena, float, most_pairs),
                                    .rows = (Row *)(rows + -(uintptr_t)rows % ROW_ALIGNMENT)};
    return (Comparison){.pairs = NEW_ARRAY(arena, RowPair, most_pairs),
                        .squares = NEW_ARRAY(arena, double, most_pairs),
                        .counts = NEW_ARRAY(arena, NonFiniteCount, most_terms),
                        .room = room};
}

/* Counts the values of one element that are not finite, and replaces them, so that the other terms can be compared. */
static void mend_element(Comparison *comparison, size_t term_count, size_t index) {
    Row *rows = comparison->room->rows;
    unsigned kinds = 0;
    double sum = 0, finite_count = 0;
    for (size_t term = 0; term < term_count; term++) {
        unsigned kind = value_kind(rows[term][index]);
        kinds |= kind;
        sum += kind == VALUE_FINITE ? rows[term][index] : 0;
        finite_count += kind == VALUE_FINITE;
    }
    for (size_t term = 0; term < term_count; term++) {
        unsigned kind = value_kind(rows[term][index]);
        if (kind == VALUE_FINITE)
            continue;
        NonFiniteCount *count = &comparison->counts[term];
        ++*(kind == VALUE_NAN ? &count->nans : &count->infinities);
        count->unshared += value_is_to_blame(kind, kinds);
        rows[term][index] = finite_count ? sum / finite_count : 0;
    }
}

/* The rows are padded with zeros to a multiple of four. */
static double squared_distance(const double *a, const double *b, size_t count) {
    double sums[4] = {0};
    for (size_t i = 0; i < count; i += 4)
        for (size_t k = 0; k < 4; k++)
            sums[k] += (a[i + k] - b[i + k]) * (a[i + k] - b[i + k]);
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* In binary64, for any tile. */
static void add_tile_plainly(Comparison *comparison, const DistanceJob *job, size_t count) {
    Row *rows = comparison->room->rows;
    double total = 0, *average = rows[job->term_count];
    bool is_finite = true;
    for (size_t term = 0; term < job->term_count; term++) {
        dtype_load_all(job->dtypes[term], job->inputs[term], count, rows[term]);
        memset(rows[term] + count, 0, -count % 4 * sizeof(double));
        is_finite &= dtype_all_finite(job->dtypes[term], job->inputs[term], count);
        total += job->shares[term];
    }
    for (size_t i = 0; i < count && !is_finite; i++)
        mend_element(comparison, job->term_count, i);
    memset(rows + job->term_count, 0, 2 * sizeof(Row));
    for (size_t term = 0; term < job->term_count; term++)
        for (size_t i = 0; i < count; i++)
            average[i] += term ? job->shares[term] * (rows[term][i] - rows[0][i]) : total * rows[0][i];
    for (size_t pair = 0; pair < job->pair_count; pair++)
        comparison->squares[pair] += squared_distance(rows[job->pairs[pair].a], rows[job->pairs[pair].b], count);
}

/* Uses up count values of the inputs. */
static void add_tiles(Comparison *comparison, const Kernel *kernel, size_t term_count, size_t count) {
    const struct ComparisonRoom *room = comparison->room;
    DistanceJob job = {.term_count = term_count,
                       .inputs = room->inputs,
                       .dtypes = room->dtypes,
                       .shares = room->shares,
                       .pair_count = comparison->pair_count,
                       .pairs = comparison->pairs,
                       .rows = room->rows,
                       .squares = room->squares};
    for (size_t done = 0, step; done < count; done += step) {
        step = min_u64(DISTANCE_TILE, count - done);
        if (step == DISTANCE_TILE && kernel->distances && kernel->distances(&job)) {
            for (size_t pair = 0; pair < job.pair_count; pair++)
                comparison->squares[pair] += job.squares[pair];
        } else {
            add_tile_plainly(comparison, &job, step);
        }
        for (size_t term = 0; term < term_count; term++)
            room->inputs[term] = (const uint8_t *)room->inputs[term] + step * dtype_size(room->dtypes[term]);
    }
}

static Error *fetch(const Mix *mix, Reading *reading, const Range *range, size_t all_terms_size, const void **inputs) {
    for (size_t term = 0, place = 0; term < mix->term_count; term++) {
        const Tensor *tensor = mix->terms[term];
        TRY(reading_use_slot(reading, term));
        TRY(gather_borrow(tensor, reading, range, &inputs[term]));
        if (inputs[term])
            continue;
        uint8_t *buffer = reading_scratch(reading, SCRATCH_TERMS, range->count * all_terms_size);
        if (!buffer)
            return error_no_memory();
        TRY(gather_read(tensor, reading, range, buffer + place));
        inputs[term] = buffer + place;
        place += range->count * dtype_size(tensor->dtype);
    }
    return NULL;
}

Error *comparison_run(Comparison *comparison, const Mix *mix, const Kernel *kernel, Reading *reading, uint64_t first,
                      uint64_t count) {
    struct ComparisonRoom *room = comparison->room;
    memset(comparison->squares, 0, comparison->pair_count * sizeof(double));
    size_t all_terms_size = 0, values = dtype_info(mix->dtype)->kind == KIND_COMPLEX ? 2 : 1;
    for (size_t term = 0; term < mix->term_count; term++) {
        comparison->counts[term] = (NonFiniteCount){0};
        room->dtypes[term] = dtype_info(mix->terms[term]->dtype)->component;
        room->shares[term] = mix->weights[term] / mix->divisor;
        all_terms_size += dtype_size(mix->terms[term]->dtype);
    }
    Region whole;
    region_of_box(&whole, NULL, mix_shape(mix), mix_rank(mix));
    uint64_t step = divide_up(GATHER_BYTES, max_u64(all_terms_size, 1) * DISTANCE_TILE) * DISTANCE_TILE;
    for (uint64_t done = 0; done < count; done += step) {
        Range range;
        range_init(&range, &whole, first + done, min_u64(step, count - done));
        TRY(fetch(mix, reading, &range, all_terms_size, room->inputs));
        add_tiles(comparison, kernel, mix->term_count, range.count * values);
    }
    return NULL;
}

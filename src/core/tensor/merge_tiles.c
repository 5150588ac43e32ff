/* Reading a merge's terms into rows. */
#include "core/tensor/gather.h"
#include "core/tensor/merge_private.h"
#include "core/tensor/non_finite.h"

#include <string.h>

/* For all the terms together, where they cannot be borrowed. */
#define GATHER_BYTES (4 * MIB)

static size_t bytes_for_each_element(const Mix *mix) {
    size_t size = 0;
    for (size_t term = 0; term < mix->term_count; term++)
        size += dtype_size(mix->terms[term]->dtype);
    return size;
}

uint64_t tiler_step(const Tiler *tiler) {
    uint64_t step = divide_up(GATHER_BYTES, max_u64(bytes_for_each_element(tiler->mix), 1) * ROW_LENGTH) * ROW_LENGTH;
    return tiler->mix->merge->rule.sieve == SIEVE_RANKED ? min_u64(step, SUM_BLOCK) : step;
}

static void *carve(uint8_t **room, size_t size) {
    *room += size;
    return *room - size;
}

Error *tiler_open(Tiler *tiler, const Mix *mix, const Kernel *kernel, Reading *reading, bool is_strict) {
    const Merge *merge = mix->merge;
    *tiler = (Tiler){mix, row_kernel(kernel), reading, is_strict, .first_flaw = NO_FLAW};
    uint64_t slab = merge->rule.sieve == SIEVE_RANKED ? merge_slab_size(mix->terms[0]) : 0;
    /* Draws start up to three elements before the tile. */
    size_t rows = (merge->count + 2) * sizeof(ValueRow), keys = (ROW_LENGTH + ROW_LANES) * sizeof(int32_t);
    size_t inputs = mix->term_count * sizeof(void *), dtypes = mix->term_count * sizeof(DType);
    size_t sorting = 2 * slab * sizeof(uint64_t), places = slab * sizeof(int32_t);
    size_t limits = slab ? merge->count * (tiler_step(tiler) + 2 * slab) * sizeof(int32_t) : 0;
    uint8_t *room =
        reading_scratch(reading, SCRATCH_POINTERS, rows + 2 * keys + inputs + sorting + dtypes + places + limits);
    if (!room)
        return error_no_memory();
    tiler->rows = carve(&room, rows);
    tiler->base = tiler->rows[merge->count];
    tiler->spare = tiler->rows[merge->count + 1];
    tiler->keys = carve(&room, keys);
    tiler->selected = carve(&room, keys);
    tiler->inputs = carve(&room, inputs);
    tiler->sorting = carve(&room, sorting);
    tiler->dtypes = carve(&room, dtypes);
    tiler->place_limits = carve(&room, places);
    tiler->limits = carve(&room, limits);
    for (size_t term = 0; term < mix->term_count; term++)
        tiler->dtypes[term] = mix->terms[term]->dtype;
    return NULL;
}

Error *tiler_gather(Tiler *tiler, const Range *range) {
    const Mix *mix = tiler->mix;
    uint8_t *buffer = NULL;
    for (size_t term = 0; term < mix->term_count; term++) {
        const Tensor *tensor = mix->terms[term];
        TRY(reading_use_slot(tiler->reading, term));
        TRY(gather_borrow(tensor, tiler->reading, range, &tiler->inputs[term]));
        if (tiler->inputs[term])
            continue;
        if (!buffer)
            buffer = reading_scratch(tiler->reading, SCRATCH_TERMS, range->count * bytes_for_each_element(mix));
        if (!buffer)
            return error_no_memory();
        TRY(gather_read(tensor, tiler->reading, range, buffer));
        tiler->inputs[term] = carve(&buffer, range->count * dtype_size(tensor->dtype));
    }
    return NULL;
}

Error *tiler_refuse(const Tiler *tiler, size_t index, unsigned kinds) {
    const Mix *mix = tiler->mix;
    KernelJob job = {mix->term_count, tiler->inputs, tiler->dtypes, mix->weights, .divisor = mix->divisor};
    return mix->witness ? mix->witness->explain(mix->witness, mix, &(Flaw){&job, index, kinds})
                        : non_finite_unexplained();
}

static unsigned kinds_at(const Tiler *tiler, size_t j) {
    const Merge *merge = tiler->mix->merge;
    unsigned kinds = 0;
    for (size_t term = 0; term < tiler->mix->term_count; term++) {
        DType dtype = tiler->dtypes[term];
        double value = dtype_load(dtype, (const uint8_t *)tiler->inputs[term] + j * dtype_size(dtype));
        bool is_difference = term < merge->count && merge->terms[term].is_difference;
        kinds |= value_kind(is_difference && isfinite(value) ? tiler->base[j] : value);
    }
    return kinds;
}

/* A flaw is refused before any sieve or vote could hide it. */
static Error *settle_non_finite(Tiler *tiler) {
    for (size_t j = 0; j < tiler->count; j++) {
        unsigned kinds = kinds_at(tiler, j);
        bool is_flaw = kinds & (kinds - 1);
        if (is_flaw && tiler->is_strict)
            return tiler_refuse(tiler, j, kinds);
        if (is_flaw)
            tiler->first_flaw = min_u64(tiler->first_flaw, tiler->first + j);
        for (size_t i = 0; !is_flaw && kinds != VALUE_FINITE && i < tiler->mix->merge->count; i++)
            tiler->rows[i][j] = 0;
    }
    return NULL;
}

static bool load_row(Tiler *tiler, size_t term, const double *origin) {
    double *row = tiler->rows[term];
    for (size_t j = tiler->count; j < tiler->padded; j++)
        row[j] = 0;
    return tiler->kernel->load(tiler->dtypes[term], tiler->inputs[term], origin, tiler->count, row);
}

static Error *load_tile(Tiler *tiler) {
    const Merge *merge = tiler->mix->merge;
    bool is_finite = !merge->has_base || load_row(tiler, merge->count, NULL);
    for (size_t i = 0; i < merge->count; i++)
        is_finite &= load_row(tiler, i, merge->has_base && !merge->terms[i].is_difference ? tiler->base : NULL);
    return is_finite ? NULL : settle_non_finite(tiler);
}

/* The place in the whole tensor of a box's element, and how many follow it there without a gap, itself included. */
static uint64_t locate_run(const Region *box, const uint64_t *shape, uint64_t element, uint64_t *index) {
    uint64_t run = 1, stride = 1, rest = element;
    bool is_unbroken = true;
    *index = 0;
    for (unsigned axis = box->rank; axis-- > 0;) {
        *index += (box->start[axis] + rest % box->extent[axis]) * stride;
        rest /= box->extent[axis];
        stride *= shape[axis];
        run *= is_unbroken ? box->extent[axis] : 1;
        is_unbroken &= box->extent[axis] == shape[axis];
    }
    return run - element % run;
}

static Error *walk_run(Tiler *tiler, uint64_t first, uint64_t count, TileVisit visit, void *context) {
    for (uint64_t done = 0; done < count; done += ROW_LENGTH) {
        tiler->first = first + done;
        tiler->count = min_u64(ROW_LENGTH, count - done);
        tiler->padded = divide_up(tiler->count, ROW_LANES) * ROW_LANES;
        TRY(load_tile(tiler));
        TRY(visit(tiler, context));
        for (size_t term = 0; term < tiler->mix->term_count; term++)
            tiler->inputs[term] = (const uint8_t *)tiler->inputs[term] + tiler->count * dtype_size(tiler->dtypes[term]);
    }
    return NULL;
}

Error *tiler_walk(Tiler *tiler, const Range *range, bool sifts, TileVisit visit, void *context) {
    const uint64_t *shape = mix_shape(tiler->mix);
    uint64_t end = range->first + range->count, step = tiler_step(tiler), index;
    for (uint64_t at = range->first; at < end;) {
        uint64_t stop = min_u64(at + step, end);
        if (sifts && tiler->mix->merge->rule.sieve == SIEVE_RANKED) {
            stop = min_u64(stop, at + locate_run(range->box, shape, at, &index));
            TRY(tiler_rank(tiler, index, stop - at));
        }
        Range part;
        range_init(&part, range->box, at, stop - at);
        TRY(tiler_gather(tiler, &part));
        for (uint64_t run; at < stop; at += run) {
            run = min_u64(locate_run(range->box, shape, at, &index), stop - at);
            TRY(walk_run(tiler, index, run, visit, context));
        }
    }
    return NULL;
}

Error *tiler_walk_span(Tiler *tiler, uint64_t first, uint64_t count, bool sifts, TileVisit visit, void *context) {
    Region whole;
    Range range;
    region_of_box(&whole, NULL, mix_shape(tiler->mix), mix_rank(tiler->mix));
    range_init(&range, &whole, first, count);
    return tiler_walk(tiler, &range, sifts, visit, context);
}

#include "core/tensor/mix.h"
#include "core/tensor/gather.h"
#include "core/tensor/merge.h"
#include "core/tensor/non_finite.h"
#include "core/tensor/strided.h"

#include <string.h>

/* For all the terms that cannot be borrowed, together. */
#define GATHER_BYTES (4 * MIB)
/* For output that is computed in one place and then spread out. */
#define SPREAD_BYTES (512 * KIB)
#define GRID_BLOCK_BYTES (256 * KIB)
#define LARGE_BLOCK_BYTES (2 * MIB)
#define DECODED_BLOCK_BYTES (32 * MIB)

typedef struct {
    const Mix *mix;
    const Kernel *kernel;
    Reading *reading;
    size_t size; /* of an output element */
    /* For each term: */
    const void **borrowed; /* all of the range, or NULL */
    const void **inputs;   /* the tile */
    DType *components;
} Mixer;

uint64_t mix_size(const Mix *mix, const Box *box) {
    uint64_t volume = extent_volume(box ? box->extent : mix_shape(mix), mix_rank(mix));
    return (uint64_t)((WideInteger)volume * dtype_info(mix->dtype)->bits / 8);
}

/* The grid whose cells are dearest to come back to, or NULL. */
static const Grid *leading_grid(const Mix *mix) {
    const Grid *leader = NULL;
    for (size_t term = 0; term < mix->term_count; term++) {
        const Grid *grid = mix->terms[term]->grid;
        if (grid && (!leader || (grid->is_decoded && !leader->is_decoded)))
            leader = grid;
    }
    return leader;
}

static bool is_transposed(const Tensor *tensor) {
    uint64_t inner = 0;
    for (unsigned axis = tensor->rank; tensor->piece_count && axis-- > 0;) {
        uint64_t stride = tensor->pieces->stride[axis];
        if (tensor->pieces->box.extent[axis] == 1 || stride == 0)
            continue;
        if (stride < inner)
            return true;
        inner = stride;
    }
    return false;
}

/* Whole bands of cells where they fit, since a block that cuts a cell opens or decodes it again. */
static uint64_t grid_block_size(const Mix *mix, const Grid *grid, const uint64_t *extent) {
    uint64_t band = dtype_size(mix->dtype);
    bool is_thick = false, is_wide = false;
    for (unsigned axis = 0; axis < mix_rank(mix); axis++) {
        uint64_t height = min_u64(extent[axis], grid->cell_shape[axis]);
        band *= is_thick ? extent[axis] : height;
        is_wide |= is_thick && extent[axis] > height;
        is_thick |= height > 1;
    }
    if (band == 0 || (!grid->is_decoded && !is_wide))
        return GRID_BLOCK_BYTES;
    if (band <= (grid->is_decoded ? DECODED_BLOCK_BYTES : LARGE_BLOCK_BYTES))
        return band * divide_up(MIX_BLOCK_BYTES, band);
    /* A band that is one cell wide stays in the reader's slot from block to block. */
    return grid->is_decoded && is_wide ? DECODED_BLOCK_BYTES : LARGE_BLOCK_BYTES;
}

uint64_t mix_block_size(const Mix *mix, const Box *box) {
    const Grid *grid = leading_grid(mix);
    if (grid)
        return grid_block_size(mix, grid, box ? box->extent : mix_shape(mix));
    /* A block that cuts a slab ranks all of it. */
    if (mix->merge && mix->merge->rule.sieve == SIEVE_RANKED && merge_slab_size(mix->terms[0]) > MIX_BLOCK_BYTES / 16)
        return LARGE_BLOCK_BYTES;
    for (size_t term = 0; term < mix->term_count; term++)
        if (is_transposed(mix->terms[term]))
            return LARGE_BLOCK_BYTES;
    return MIX_BLOCK_BYTES;
}

static Error *combine_integers(const Mixer *mixer, size_t count, uint8_t *out) {
    const Mix *mix = mixer->mix;
    WideInteger divisor = mix->op == MIX_INTEGER_MEAN ? mix->term_count : 1;
    for (size_t i = 0; i < count; i++) {
        WideInteger sum = 0;
        for (size_t term = 0; term < mix->term_count; term++) {
            DType dtype = mixer->components[term];
            sum += dtype_load_integer(dtype, (const uint8_t *)mixer->inputs[term] + i * dtype_size(dtype));
        }
        if (!dtype_store_integer(mix->dtype, sum / divisor - (sum % divisor < 0), out + i * mixer->size))
            return error_new("the integer %s overflows %s; use --ints template, or --keep for this tensor",
                             mix->op == MIX_INTEGER_MEAN ? "mean" : "sum", dtype_info(mix->dtype)->name);
    }
    return NULL;
}

static Error *combine(const Mixer *mixer, size_t count, uint8_t *out) {
    const Mix *mix = mixer->mix;
    if (mix->op != MIX_AVERAGE)
        return combine_integers(mixer, count, out);
    const DTypeInfo *info = dtype_info(mix->dtype);
    bool has_non_finite = false;
    KernelJob job = {.term_count = mix->term_count,
                     .inputs = mixer->inputs,
                     .dtypes = mixer->components,
                     .weights = mix->weights,
                     .divisor = mix->divisor,
                     .out_dtype = info->component,
                     .out = out,
                     .count = info->kind == KIND_COMPLEX ? 2 * count : count,
                     .has_non_finite = mix->non_finite == NON_FINITE_ALLOW ? NULL : &has_non_finite};
    mixer->kernel->mix(&job);
    return has_non_finite ? non_finite_settle(mix, &job) : NULL;
}

/* Points inputs at a tile that starts done elements into the range. */
static Error *fetch_tile(const Mixer *mixer, const Range *tile, uint64_t done, uint8_t *buffer) {
    for (size_t term = 0; term < mixer->mix->term_count; term++) {
        const Tensor *tensor = mixer->mix->terms[term];
        size_t size = dtype_size(tensor->dtype);
        if (mixer->borrowed[term]) {
            mixer->inputs[term] = (const uint8_t *)mixer->borrowed[term] + done * size;
            continue;
        }
        TRY(reading_use_slot(mixer->reading, term));
        TRY(gather_read(tensor, mixer->reading, tile, buffer));
        mixer->inputs[term] = buffer;
        buffer += tile->count * size;
    }
    return NULL;
}

static Error *compute_range(const Mixer *mixer, const Range *range, uint8_t *out) {
    const Mix *mix = mixer->mix;
    if (mix->op == MIX_MERGE)
        return merge_compute(mix, mixer->kernel, mixer->reading, range, out);
    if (mix->op == MIX_COPY) {
        TRY(reading_use_slot(mixer->reading, 0));
        return gather_read(mix->terms[0], mixer->reading, range, out);
    }
    size_t gathered = 0; /* bytes for each element */
    for (size_t term = 0; term < mix->term_count; term++) {
        TRY(reading_use_slot(mixer->reading, term));
        TRY(gather_borrow(mix->terms[term], mixer->reading, range, &mixer->borrowed[term]));
        mixer->inputs[term] = mixer->borrowed[term];
        gathered += mixer->borrowed[term] ? 0 : dtype_size(mix->terms[term]->dtype);
    }
    if (gathered == 0)
        return combine(mixer, range->count, out);

    uint64_t step = divide_up(range->count, divide_up(range->count, divide_up(GATHER_BYTES, gathered)));
    uint8_t *buffer = reading_scratch(mixer->reading, SCRATCH_TERMS, step * gathered);
    if (!buffer)
        return error_no_memory();
    for (uint64_t done = 0; done < range->count; done += step) {
        Range tile;
        range_init(&tile, range->box, range->first + done, min_u64(step, range->count - done));
        TRY(fetch_tile(mixer, &tile, done, buffer));
        TRY(combine(mixer, tile.count, out + done * mixer->size));
    }
    return NULL;
}

/* Moves a range from buffer to its place in out, which has the given strides and starts where the range's box does. */
static void spread(const Range *range, size_t size, const uint8_t *buffer, const uint64_t *stride, uint8_t *out) {
    for (uint64_t done = 0, volume; done < range->count; done += volume) {
        Region part;
        uint64_t packed[MAX_RANK];
        Strided copy;
        volume = range_part(range, done, &part);
        extent_strides(part.extent, part.rank, size, packed);
        strided_init(&copy, &part, size, packed, stride);
        strided_copy(&copy, buffer + done * size, out + index_offset(part.start, range->box->start, stride, part.rank));
    }
}

/* out holds all of part in C order; this computes a region of it. */
static Error *compute_region(const Mixer *mixer, const Region *region, const Region *part, uint8_t *out) {
    uint64_t stride[MAX_RANK], volume = extent_volume(region->extent, region->rank);
    extent_strides(part->extent, part->rank, mixer->size, stride);
    out += index_offset(region->start, part->start, stride, part->rank);
    Range range;
    if (region_is_run(region, stride, mixer->size)) {
        range_init(&range, region, 0, volume);
        return compute_range(mixer, &range, out);
    }
    uint64_t step = min_u64(volume, SPREAD_BYTES / mixer->size);
    uint8_t *buffer = reading_scratch(mixer->reading, SCRATCH_CLIPPED, step * mixer->size);
    if (!buffer)
        return error_no_memory();
    for (uint64_t done = 0; done < volume; done += step) {
        range_init(&range, region, done, min_u64(step, volume - done));
        TRY(compute_range(mixer, &range, buffer));
        spread(&range, mixer->size, buffer, stride, out);
    }
    return NULL;
}

/* Finishes one cell of the grid before the next, so that none is decoded twice however small the cache is. */
static Error *compute_part(const Mixer *mixer, const uint64_t *cell_shape, const Region *part, uint8_t *out) {
    Box shape = {NULL, mix_shape(mixer->mix)};
    if (!region_within(part, shape))
        memset(out, 0, extent_volume(part->extent, part->rank) * mixer->size);
    Region inside, cells, region;
    if (!region_intersect(part, shape, &inside))
        return NULL;
    region_cells(&inside, cell_shape, &cells);
    Region cell = cells;
    do {
        uint64_t start[MAX_RANK];
        for (unsigned axis = 0; axis < cells.rank; axis++)
            start[axis] = cell.start[axis] * cell_shape[axis];
        if (region_intersect(&inside, (Box){start, cell_shape}, &region))
            TRY(compute_region(mixer, &region, part, out));
    } while (region_advance(&cells, cell.start));
    return NULL;
}

static Error *mixer_prepare(Mixer *mixer) {
    size_t count = mixer->mix->term_count;
    const void **pointers =
        reading_scratch(mixer->reading, SCRATCH_POINTERS, count * (2 * sizeof(void *) + sizeof(DType)));
    if (!pointers)
        return error_no_memory();
    mixer->borrowed = pointers;
    mixer->inputs = pointers + count;
    mixer->components = (DType *)(pointers + 2 * count);
    for (size_t term = 0; term < count; term++)
        mixer->components[term] = dtype_info(mixer->mix->terms[term]->dtype)->component;
    return NULL;
}

static bool is_inside_one_cell(const Mix *mix, const Grid *grid, const Region *region) {
    if (!region_within(region, (Box){NULL, mix_shape(mix)}))
        return false;
    if (!grid)
        return true;
    Region cells;
    region_cells(region, grid->cell_shape, &cells);
    return extent_volume(cells.extent, cells.rank) == 1;
}

static Error *compute_own_terms(const Mix *mix, const Kernel *kernel, Reading *reading, const Box *box, uint64_t offset,
                                size_t length, void *out) {
    Mixer mixer = {.mix = mix, .kernel = kernel, .reading = reading, .size = dtype_size(mix->dtype)};
    if (length == 0 || mixer.size == 0)
        return tensor_read(mix->terms[0], reading, box, offset, length, out);
    Region region, part;
    Range range;
    region_of_box(&region, box, mix_shape(mix), mix_rank(mix));
    TRY(gather_check_request(&region, mixer.size, offset, length));
    TRY(mixer_prepare(&mixer));
    range_init(&range, &region, offset / mixer.size, length / mixer.size);
    const Grid *grid = leading_grid(mix);
    if (is_inside_one_cell(mix, grid, &range.hull))
        return compute_range(&mixer, &range, out);
    for (uint64_t done = 0, volume; done < range.count; done += volume) {
        volume = range_part(&range, done, &part);
        TRY(compute_part(&mixer, grid ? grid->cell_shape : mix_shape(mix), &part, (uint8_t *)out + done * mixer.size));
    }
    return NULL;
}

static void advise_terms(const Mix *mix, Reading *advisor, const Range *range) {
    for (size_t term = 0; term < mix->term_count; term++)
        gather_advise(mix->terms[term], advisor, range);
}

/* How many of a box's bytes lie in the first rows. */
static uint64_t size_of_first_rows(const Mix *mix, const Box *box) {
    uint64_t start = box && box->start ? box->start[0] : 0, height = box ? box->extent[0] : mix_shape(mix)[0];
    uint64_t rows = mix_shape(mix->first_rows)[0];
    return rows > start && height ? mix_size(mix, box) / height * min_u64(height, rows - start) : 0;
}

Error *mix_compute(const Mix *mix, const Kernel *kernel, Reading *reading, const Box *box, uint64_t offset,
                   size_t length, void *out) {
    for (; mix->first_rows && length; mix = mix->first_rows) {
        uint64_t split = size_of_first_rows(mix, box);
        size_t first = split > offset ? min_u64(split - offset, length) : 0;
        if (first < length)
            TRY(compute_own_terms(mix, kernel, reading, box, offset + first, length - first, (uint8_t *)out + first));
        if (!first)
            return NULL;
        length = first;
    }
    return compute_own_terms(mix, kernel, reading, box, offset, length, out);
}

void mix_advise(const Mix *mix, Reading *advisor, const Box *box, uint64_t offset, uint64_t length) {
    size_t size = dtype_size(mix->dtype);
    uint64_t total = mix_size(mix, box);
    if (size == 0 || offset >= total || length == 0)
        return;
    Region region, part, inside;
    Range range, clipped;
    Box shape = {NULL, mix_shape(mix)};
    region_of_box(&region, box, mix_shape(mix), mix_rank(mix));
    range_init(&range, &region, offset / size, divide_up(offset % size + min_u64(length, total - offset), size));
    if (region_within(&range.hull, shape)) {
        advise_terms(mix, advisor, &range);
        return;
    }
    for (uint64_t done = 0, volume; done < range.count; done += volume) {
        volume = range_part(&range, done, &part);
        if (!region_intersect(&part, shape, &inside))
            continue;
        range_init(&clipped, &inside, 0, extent_volume(inside.extent, inside.rank));
        advise_terms(mix, advisor, &clipped);
    }
}

#include "core/tensor/gather.h"
#include "core/io/fetch.h"
#include "core/tensor/strided.h"

/* A strided read is advised only if at least one part in this many of its span is wanted. */
#define ADVISED_SPARSENESS 8
/* Many blocks share a decoded cell that is larger, and each would fetch it. */
#define LARGEST_ADVISED_CELL (32 * MIB)

/* Takes each piece that meets a region. */
struct PieceSink {
    const Tensor *tensor;
    Reading *reading;
    const Range *range;
    const Region *region;
    Error *(*take)(PieceSink *sink, const Piece *piece, const Region *shared);
    uint64_t found; /* elements of the region */
    uint8_t *out;
    const void *borrowed;
};

static Error *sink_offer(PieceSink *sink, const Piece *piece) {
    Region shared;
    if (!region_intersect(sink->region, piece->box, &shared))
        return NULL;
    sink->found += extent_volume(shared.extent, shared.rank);
    return sink->take(sink, piece, &shared);
}

Error *piece_sink_accept(PieceSink *sink, const Piece *piece) {
    unsigned rank = sink->tensor->rank;
    size_t size = dtype_size(sink->tensor->dtype);
    uint64_t stride[MAX_RANK], bytes;
    Piece filled = *piece;
    if (!filled.stride) {
        TRY(shape_size(sink->tensor->dtype, piece->box.extent, rank, &bytes));
        extent_strides(piece->box.extent, rank, size, stride);
        filled.stride = stride;
    }
    TRY(piece_check_bounds(&filled, rank, size));
    return sink_offer(sink, &filled);
}

/* The first listed piece that may reach a region. */
static const Piece *first_candidate(const Tensor *tensor, const Region *region) {
    size_t low = 0, high = tensor->rank ? tensor->piece_count - 1 : 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (tensor->pieces[middle].box.start[0] + tensor->tallest <= region->start[0])
            low = middle + 1;
        else
            high = middle;
    }
    return tensor->pieces + low;
}

static bool is_candidate(const Tensor *tensor, const Region *region, const Piece *piece) {
    return piece < tensor->pieces + tensor->piece_count &&
           (tensor->rank == 0 || piece->box.start[0] < region->start[0] + region->extent[0]);
}

static Error *sink_fill(PieceSink *sink, const Region *region) {
    const Tensor *tensor = sink->tensor;
    sink->region = region;
    sink->found = 0;
    if (tensor->grid) {
        Region cells;
        region_cells(region, tensor->grid->cell_shape, &cells);
        Region cell = cells;
        do
            TRY(tensor->grid->visit(tensor->grid, sink->reading, cell.start, sink));
        while (region_advance(&cells, cell.start));
    } else {
        for (const Piece *piece = first_candidate(tensor, region); is_candidate(tensor, region, piece); piece++)
            TRY(sink_offer(sink, piece));
    }
    if (sink->found != extent_volume(region->extent, region->rank))
        return error_new("the pieces of a tensor do not cover it");
    return NULL;
}

static bool lies_in_one_piece(const Tensor *tensor, const Region *region) {
    if (tensor->grid) {
        Region cells;
        region_cells(region, tensor->grid->cell_shape, &cells);
        return extent_volume(cells.extent, cells.rank) == 1;
    }
    for (const Piece *piece = first_candidate(tensor, region); is_candidate(tensor, region, piece); piece++)
        if (region_within(region, piece->box))
            return true;
    return false;
}

static uint64_t piece_offset(const Piece *piece, const uint64_t *index, unsigned rank) {
    return piece->offset + index_offset(index, piece->box.start, piece->stride, rank);
}

/* Whether the sink's range is one run of the piece's bytes, to be taken as they are. */
static bool holds_as_run(const PieceSink *sink, const Piece *piece) {
    const Region *hull = &sink->range->hull;
    return !piece->flags && region_within(hull, piece->box) &&
           region_is_run(hull, piece->stride, dtype_size(sink->tensor->dtype));
}

static Error *take_borrowed(PieceSink *sink, const Piece *piece, const Region *shared) {
    if (!holds_as_run(sink, piece))
        return NULL;
    return bytes_borrow(piece->bytes, sink->reading, piece_offset(piece, sink->range->origin, shared->rank),
                        sink->range->count * dtype_size(sink->tensor->dtype), &sink->borrowed);
}

Error *gather_borrow(const Tensor *tensor, Reading *reading, const Range *range, const void **data) {
    PieceSink sink = {.tensor = tensor, .reading = reading, .range = range, .take = take_borrowed};
    bool may_lend = !tensor->grid || (tensor->grid->is_decoded && range->count > 1);
    if (may_lend && lies_in_one_piece(tensor, &range->hull))
        TRY(sink_fill(&sink, &range->hull));
    *data = sink.borrowed;
    return NULL;
}

/* out holds all of part in C order; this fills in what the piece shares with it. */
static Error *read_shared(PieceSink *sink, const Piece *piece, const Region *shared, const Region *part, uint8_t *out) {
    DType dtype = sink->tensor->dtype;
    uint64_t stride[MAX_RANK];
    Strided copy;
    extent_strides(part->extent, part->rank, dtype_size(dtype), stride);
    strided_init(&copy, shared, dtype_size(dtype), piece->stride, stride);
    out += index_offset(shared->start, part->start, stride, part->rank);
    TRY(strided_read(&copy, piece->bytes, sink->reading, piece_offset(piece, shared->start, part->rank), out));
    strided_apply_flags(&copy, dtype, piece->flags, out);
    return NULL;
}

static Error *take_part(PieceSink *sink, const Piece *piece, const Region *shared) {
    return read_shared(sink, piece, shared, sink->region, sink->out);
}

static Error *take_range(PieceSink *sink, const Piece *piece, const Region *shared) {
    const Range *range = sink->range;
    size_t size = dtype_size(sink->tensor->dtype);
    if (holds_as_run(sink, piece))
        return bytes_read(piece->bytes, sink->reading, piece_offset(piece, range->origin, shared->rank),
                          range->count * size, sink->out);
    for (uint64_t done = 0, volume; done < range->count; done += volume) {
        Region part, held;
        volume = range_part(range, done, &part);
        if (region_intersect(&part, piece->box, &held))
            TRY(read_shared(sink, piece, &held, &part, sink->out + done * size));
    }
    return NULL;
}

Error *gather_read(const Tensor *tensor, Reading *reading, const Range *range, void *out) {
    PieceSink sink = {.tensor = tensor, .reading = reading, .range = range, .take = take_range, .out = out};
    if (lies_in_one_piece(tensor, &range->hull))
        return sink_fill(&sink, &range->hull);
    /* The hull may touch far more pieces than the range does. */
    sink.take = take_part;
    Region part;
    for (uint64_t done = 0, volume; done < range->count; done += volume) {
        volume = range_part(range, done, &part);
        sink.out = (uint8_t *)out + done * dtype_size(tensor->dtype);
        TRY(sink_fill(&sink, &part));
    }
    return NULL;
}

static Error *advise_part(PieceSink *sink, const Piece *piece, const Region *shared) {
    Strided copy;
    strided_init(&copy, shared, dtype_size(sink->tensor->dtype), piece->stride, piece->stride);
    uint64_t span = strided_span(&copy);
    bool is_decoded = sink->tensor->grid && sink->tensor->grid->is_decoded;
    if (is_decoded || span / ADVISED_SPARSENESS <= strided_bytes(&copy))
        bytes_advise(piece->bytes, sink->reading, piece_offset(piece, shared->start, shared->rank), span);
    return NULL;
}

/* For a range that lies in the piece. */
static Error *advise_range(PieceSink *sink, const Piece *piece, const Region *shared) {
    const Range *range = sink->range;
    if (!holds_as_run(sink, piece))
        return advise_part(sink, piece, shared);
    bytes_advise(piece->bytes, sink->reading, piece_offset(piece, range->origin, shared->rank),
                 range->count * dtype_size(sink->tensor->dtype));
    return NULL;
}

/* A range inside one cell, by value. */
typedef struct {
    const Tensor *tensor;
    Region box;
    uint64_t first, count;
} CellJob;

static Error *advise_cell(const void *context, Reading *reading) {
    const CellJob *job = context;
    Range range;
    range_init(&range, &job->box, job->first, job->count);
    PieceSink sink = {.tensor = job->tensor, .reading = reading, .range = &range, .take = advise_range};
    return sink_fill(&sink, &range.hull);
}

static void add_cell_job(Reading *advisor, const CellJob *job) {
    const Tensor *tensor = job->tensor;
    uint64_t count = tensor->grid->is_decoded ? extent_volume(tensor->grid->cell_shape, tensor->rank) : job->count;
    uint64_t size = count * dtype_size(tensor->dtype);
    if (size <= LARGEST_ADVISED_CELL)
        fetch_add_job(advisor, advise_cell, job, sizeof *job, size);
}

static void add_cell_jobs(const Tensor *tensor, Reading *advisor, const Region *part) {
    const uint64_t *cell_shape = tensor->grid->cell_shape;
    Region cells;
    region_cells(part, cell_shape, &cells);
    Region cell = cells;
    do {
        uint64_t start[MAX_RANK];
        for (unsigned axis = 0; axis < cells.rank; axis++)
            start[axis] = cell.start[axis] * cell_shape[axis];
        CellJob job = {.tensor = tensor};
        region_intersect(part, (Box){start, cell_shape}, &job.box);
        job.count = extent_volume(job.box.extent, job.box.rank);
        add_cell_job(advisor, &job);
    } while (region_advance(&cells, cell.start));
}

void gather_advise(const Tensor *tensor, Reading *advisor, const Range *range) {
    if (tensor->grid && !tensor->grid->takes_advice)
        return;
    if (tensor->grid && lies_in_one_piece(tensor, &range->hull)) {
        add_cell_job(advisor, &(CellJob){tensor, *range->box, range->first, range->count});
        return;
    }
    PieceSink sink = {.tensor = tensor, .reading = advisor, .range = range, .take = advise_part};
    Region part;
    for (uint64_t done = 0, volume; done < range->count; done += volume) {
        volume = range_part(range, done, &part);
        if (tensor->grid)
            add_cell_jobs(tensor, advisor, &part);
        else
            error_free(sink_fill(&sink, &part));
    }
}

Error *gather_check_request(const Region *box, size_t size, uint64_t offset, uint64_t length) {
    if (!size || offset % size || length % size ||
        !range_within(offset / size, length / size, extent_volume(box->extent, box->rank)))
        return error_new("a read of a tensor is not whole elements inside it");
    return NULL;
}

static Error *read_narrow(const Tensor *tensor, Reading *reading, const Region *box, uint64_t offset, size_t length,
                          void *out) {
    if (extent_volume(box->extent, box->rank) != extent_volume(tensor->shape, tensor->rank) ||
        !range_within(offset, length, tensor->size))
        return error_new("a %s tensor can only be copied whole", dtype_info(tensor->dtype)->name);
    return bytes_read(tensor->pieces->bytes, reading, tensor->pieces->offset + offset, length, out);
}

Error *tensor_read(const Tensor *tensor, Reading *reading, const Box *box, uint64_t offset, size_t length, void *out) {
    if (length == 0)
        return NULL;
    size_t size = dtype_size(tensor->dtype);
    Region region;
    region_of_box(&region, box, tensor->shape, tensor->rank);
    if (!region_within(&region, (Box){NULL, tensor->shape}))
        return error_new("a read of a tensor passes its edge");
    if (size == 0)
        return read_narrow(tensor, reading, &region, offset, length, out);
    TRY(gather_check_request(&region, size, offset, length));
    Range range;
    range_init(&range, &region, offset / size, length / size);
    return gather_read(tensor, reading, &range, out);
}

#include "core/tensor/region.h"

void region_of_box(Region *region, const Box *box, const uint64_t *shape, unsigned rank) {
    region->rank = rank;
    for (unsigned axis = 0; axis < rank; axis++) {
        region->start[axis] = box && box->start ? box->start[axis] : 0;
        region->extent[axis] = box ? box->extent[axis] : shape[axis];
    }
}

uint64_t extent_volume(const uint64_t *extent, unsigned rank) {
    uint64_t volume = 1;
    for (unsigned axis = 0; axis < rank; axis++)
        volume *= extent[axis];
    return volume;
}

void extent_strides(const uint64_t *extent, unsigned rank, size_t size, uint64_t *stride) {
    uint64_t step = size;
    for (unsigned axis = rank; axis-- > 0; step *= extent[axis])
        stride[axis] = step;
}

uint64_t index_offset(const uint64_t *index, const uint64_t *start, const uint64_t *stride, unsigned rank) {
    uint64_t offset = 0;
    for (unsigned axis = 0; axis < rank; axis++)
        offset += (index[axis] - (start ? start[axis] : 0)) * stride[axis];
    return offset;
}

bool region_intersect(const Region *region, Box box, Region *shared) {
    shared->rank = region->rank;
    for (unsigned axis = 0; axis < region->rank; axis++) {
        uint64_t box_start = box.start ? box.start[axis] : 0;
        uint64_t start = max_u64(region->start[axis], box_start);
        uint64_t end = min_u64(region->start[axis] + region->extent[axis], box_start + box.extent[axis]);
        if (start >= end)
            return false;
        shared->start[axis] = start;
        shared->extent[axis] = end - start;
    }
    return true;
}

bool region_within(const Region *region, Box box) {
    for (unsigned axis = 0; axis < region->rank; axis++) {
        uint64_t start = box.start ? box.start[axis] : 0;
        if (region->start[axis] < start ||
            !range_within(region->start[axis] - start, region->extent[axis], box.extent[axis]))
            return false;
    }
    return true;
}

bool region_is_run(const Region *region, const uint64_t *stride, size_t size) {
    uint64_t step = size;
    for (unsigned axis = region->rank; axis-- > 0; step *= region->extent[axis])
        if (region->extent[axis] > 1 && stride[axis] != step)
            return false;
    return true;
}

void region_cells(const Region *region, const uint64_t *cell_shape, Region *cells) {
    cells->rank = region->rank;
    for (unsigned axis = 0; axis < region->rank; axis++) {
        uint64_t last = (region->start[axis] + region->extent[axis] - 1) / cell_shape[axis];
        cells->start[axis] = region->start[axis] / cell_shape[axis];
        cells->extent[axis] = last - cells->start[axis] + 1;
    }
}

bool region_advance(const Region *region, uint64_t *index) {
    for (unsigned axis = region->rank; axis-- > 0;) {
        if (++index[axis] < region->start[axis] + region->extent[axis])
            return true;
        index[axis] = region->start[axis];
    }
    return false;
}

static void region_index(const Region *region, uint64_t position, uint64_t *index) {
    for (unsigned axis = region->rank; axis-- > 0; position /= region->extent[axis])
        index[axis] = region->start[axis] + position % region->extent[axis];
}

void range_init(Range *range, const Region *box, uint64_t first, uint64_t count) {
    uint64_t last[MAX_RANK];
    range->box = box;
    range->first = first;
    range->count = count;
    range->hull.rank = box->rank;
    region_index(box, first, range->origin);
    region_index(box, first + count - 1, last);
    bool wraps = false;
    for (unsigned axis = 0; axis < box->rank; axis++) {
        range->hull.start[axis] = wraps ? box->start[axis] : range->origin[axis];
        range->hull.extent[axis] = wraps ? box->extent[axis] : last[axis] - range->origin[axis] + 1;
        wraps |= last[axis] != range->origin[axis];
    }
}

uint64_t range_part(const Range *range, uint64_t done, Region *part) {
    const Region *box = range->box;
    uint64_t volume = 1;
    bool grows = true;
    part->rank = box->rank;
    region_index(box, range->first + done, part->start);
    for (unsigned axis = box->rank; axis-- > 0;) {
        uint64_t room = box->start[axis] + box->extent[axis] - part->start[axis];
        part->extent[axis] = grows ? min_u64(room, (range->count - done) / volume) : 1;
        volume *= part->extent[axis];
        grows &= part->extent[axis] == box->extent[axis];
    }
    return volume;
}

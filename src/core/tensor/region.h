/* Boxes by value, and the geometry of reading them. All of it is in elements, unless it says bytes. */
#pragma once

#include "core/tensor/tensor.h"

typedef struct {
    unsigned rank;
    uint64_t start[MAX_RANK], extent[MAX_RANK];
} Region;

/* Elements [first, first + count) of a box, in C order. count is not 0. */
typedef struct {
    const Region *box;
    uint64_t first, count;
    uint64_t origin[MAX_RANK]; /* the index of the first element */
    Region hull;               /* the least box around them */
} Range;

/* box is NULL for all of the shape. */
void region_of_box(Region *region, const Box *box, const uint64_t *shape, unsigned rank);
uint64_t extent_volume(const uint64_t *extent, unsigned rank);
/* The strides of C order, in bytes. */
void extent_strides(const uint64_t *extent, unsigned rank, size_t size, uint64_t *stride);
/* How far index lies from start, which may be NULL for the origin. */
uint64_t index_offset(const uint64_t *index, const uint64_t *start, const uint64_t *stride, unsigned rank);
/* False if they share nothing. */
bool region_intersect(const Region *region, Box box, Region *shared);
bool region_within(const Region *region, Box box);
/* Whether the strides lay the region out as one run in C order. */
bool region_is_run(const Region *region, const uint64_t *stride, size_t size);

/* The cells of a grid that a region touches. */
void region_cells(const Region *region, const uint64_t *cell_shape, Region *cells);
/* Steps index through a region in C order; false after the last. */
bool region_advance(const Region *region, uint64_t *index);

void range_init(Range *range, const Region *box, uint64_t first, uint64_t count);
/* Cuts a range into at most 2 * rank - 1 boxes: gives the one that follows the first done elements, and its volume. */
uint64_t range_part(const Range *range, uint64_t done, Region *part);

/* Copying a region from one strided layout to another. */
#pragma once

#include "core/tensor/region.h"

typedef struct {
    uint64_t extent;
    uint64_t from, to; /* strides, in bytes */
} Axis;

/* Axes of one element are left out and those that continue one another are merged, but there is always one. */
typedef struct {
    size_t size; /* of an element */
    unsigned rank;
    Axis axes[MAX_RANK];
} Strided;

void strided_init(Strided *copy, const Region *region, size_t size, const uint64_t *from, const uint64_t *to);
/* Bytes from the first element of the source to the end of its last, and how many of them are wanted. */
uint64_t strided_span(const Strided *copy);
uint64_t strided_bytes(const Strided *copy);
void strided_copy(const Strided *copy, const uint8_t *from, uint8_t *to);
MUST_USE Error *strided_read(const Strided *copy, const Bytes *bytes, Reading *reading, uint64_t offset, uint8_t *to);
/* Applies a piece's flags to what was copied. */
void strided_apply_flags(const Strided *copy, DType dtype, unsigned flags, uint8_t *to);

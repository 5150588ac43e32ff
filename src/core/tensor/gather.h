/* Finding a tensor's elements in its pieces. Every range lies inside the tensor, whose elements are whole bytes. */
#pragma once

#include "core/tensor/region.h"

/* Refuses a piece that passes the end of its bytes. Its strides are filled in, and it is not empty. */
MUST_USE Error *piece_check_bounds(const Piece *piece, unsigned rank, size_t size);
/* Refuses pieces that leave a gap or overlap. Each lies inside the shape and is not empty. */
MUST_USE Error *pieces_check_cover(const Piece *pieces, size_t count, const uint64_t *shape, unsigned rank);

/* The range as a run in memory, on the terms of bytes_borrow; or NULL. */
MUST_USE Error *gather_borrow(const Tensor *tensor, Reading *reading, const Range *range, const void **data);
MUST_USE Error *gather_read(const Tensor *tensor, Reading *reading, const Range *range, void *out);
void gather_advise(const Tensor *tensor, Reading *advisor, const Range *range);
/* Refuses bytes that are not whole elements of the box. */
MUST_USE Error *gather_check_request(const Region *box, size_t size, uint64_t offset, uint64_t length);

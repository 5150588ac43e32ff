/* A small tile of a matrix product. Each element is summed in rank order, in binary64 and unfused, so every kernel
 * gives the same bits. */
#pragma once

#include "core/kernel/kernel.h"

enum { PRODUCT_ROWS = 4, PRODUCT_COLUMNS = 64 };

typedef double ProductRow[PRODUCT_COLUMNS];

/* out[i][j] is the sum over k of left[i][k] * right[k][j]. */
typedef void (*TileProduct)(const double *const left[PRODUCT_ROWS], ProductRow *right, size_t rank,
                            ProductRow out[PRODUCT_ROWS]);

TileProduct tile_product_of(const Kernel *kernel);

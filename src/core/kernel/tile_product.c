#include "core/kernel/tile_product.h"
#include "core/kernel/kernel_private.h"

static void portable_product(const double *const left[PRODUCT_ROWS], ProductRow *right, size_t rank,
                             ProductRow out[PRODUCT_ROWS]) {
    for (size_t i = 0; i < PRODUCT_ROWS; i++) {
        ProductRow sums;
        /* Adding to -0 changes nothing, whereas +0 would lose the sign of a zero. */
        for (size_t j = 0; j < PRODUCT_COLUMNS; j++)
            sums[j] = -0.0;
        for (size_t k = 0; k < rank; k++)
            for (size_t j = 0; j < PRODUCT_COLUMNS; j++)
                sums[j] += left[i][k] * right[k][j];
        memcpy(out[i], sums, sizeof sums);
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

#define EACH_ROW(i) _Pragma("GCC unroll 4") for (size_t i = 0; (i) < PRODUCT_ROWS; (i)++)

/* Eight columns of all the rows stay in registers. */
AVX2 static void avx2_product(const double *const left[PRODUCT_ROWS], ProductRow *right, size_t rank,
                              ProductRow out[PRODUCT_ROWS]) {
    for (size_t j = 0; j < PRODUCT_COLUMNS; j += 8) {
        __m256d lows[PRODUCT_ROWS], highs[PRODUCT_ROWS];
        EACH_ROW(i) lows[i] = highs[i] = _mm256_set1_pd(-0.0);
        for (size_t k = 0; k < rank; k++) {
            __m256d low = _mm256_loadu_pd(right[k] + j), high = _mm256_loadu_pd(right[k] + j + 4);
            EACH_ROW(i) {
                __m256d factor = _mm256_set1_pd(left[i][k]);
                lows[i] += factor * low;
                highs[i] += factor * high;
            }
        }
        EACH_ROW(i) {
            _mm256_storeu_pd(out[i] + j, lows[i]);
            _mm256_storeu_pd(out[i] + j + 4, highs[i]);
        }
    }
}
#endif

TileProduct tile_product_of(__attribute__((unused)) const Kernel *kernel) {
#if defined(__x86_64__)
    if (strcmp(kernel->name, "portable") != 0)
        return avx2_product;
#endif
    return portable_product;
}

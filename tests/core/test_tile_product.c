#include "../support/seeded.h"
#include "../support/unit.h"
#include "core/kernel/tile_product.h"

enum { MOST_RANK = 70 };

static TileProduct product_named(const char *name) {
    const Kernel *kernel;
    ck_assert(!kernel_choose(name, &kernel));
    return tile_product_of(kernel);
}

static double random_value(Random *random) {
    static const double odd[] = {0.0, -0.0, 1e-310, 1e150};
    return random_below(random, 8) ? random_signed(random) : RANDOM_ITEM(random, odd);
}

START_TEST(the_vector_product_equals_the_portable_one) {
    static double left[PRODUCT_ROWS][MOST_RANK];
    static ProductRow right[MOST_RANK];
    Random random = {1};
    for (size_t rank = 1; rank <= MOST_RANK; rank++) {
        for (size_t k = 0; k < rank; k++) {
            for (size_t i = 0; i < PRODUCT_ROWS; i++)
                left[i][k] = random_value(&random);
            for (size_t j = 0; j < PRODUCT_COLUMNS; j++)
                right[k][j] = random_value(&random);
        }
        const double *rows[] = {left[0], left[1], left[2], left[3]};
        ProductRow plain[PRODUCT_ROWS], vector[PRODUCT_ROWS];
        product_named("portable")(rows, right, rank, plain);
        product_named("auto")(rows, right, rank, vector);
        ck_assert_mem_eq(plain, vector, sizeof plain);
    }
}
END_TEST

UNIT_MAIN(the_vector_product_equals_the_portable_one)

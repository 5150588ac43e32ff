/* The sums over a tensor that weights and rescaling need. */
#include "core/tensor/merge_private.h"

#include <string.h>

#define LEAST_RESCALED 1e-7

static void add_dot_products(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
    (void)bins;
    for (size_t i = 0; i < pass->mix->merge->count; i++)
        for (size_t j = 0; j <= i; j++)
            tiler->kernel->add_products(tiler->rows[i], tiler->rows[j], tiler->padded, *sums++);
}

static void add_to_matrix(const Pass *pass, uint64_t block, const double *sums) {
    size_t count = pass->mix->merge->count;
    double *matrix = pass->figures->products;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j <= i; j++)
            matrix[j * count + i] = matrix[i * count + j] = (block ? matrix[i * count + j] : 0) + *sums++;
}

static void add_kept_squares(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
    (void)bins;
    tiler_sift(tiler, pass->figures);
    for (size_t i = 0; i < pass->mix->merge->count; i++)
        tiler->kernel->add_products(tiler->rows[i], tiler->rows[i], tiler->padded, sums[i]);
}

/* Of each source whole, and then of what is kept of each. */
static void add_magnitudes(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
    (void)bins;
    size_t count = pass->mix->merge->count;
    for (size_t i = 0; i < count; i++)
        tiler->kernel->add_magnitudes(tiler->rows[i], tiler->padded, sums[i]);
    tiler_sift(tiler, pass->figures);
    for (size_t i = 0; i < count; i++)
        tiler->kernel->add_magnitudes(tiler->rows[i], tiler->padded, sums[count + i]);
}

static Error *find_factors(Pass pass) {
    size_t count = pass.mix->merge->count;
    double totals[2 * MAX_MERGED_SOURCES] = {0};
    pass.sifts = true;
    pass.sum_count = 2 * count;
    pass.add_tile = add_magnitudes;
    pass.totals = totals;
    TRY(pass_run(&pass));
    for (size_t i = 0; i < count; i++) {
        double whole = totals[i], kept = totals[count + i];
        bool stays = !term_is_sifted(pass.mix->merge, i) || whole < LEAST_RESCALED || kept < LEAST_RESCALED;
        pass.figures->factors[i] = stays ? 1 : whole / kept;
    }
    return NULL;
}

Error *find_sums(Pass pass) {
    const Merge *merge = pass.mix->merge;
    bool is_sifted = false;
    for (size_t i = 0; i < merge->count; i++) {
        pass.figures->factors[i] = 1;
        is_sifted |= term_is_sifted(merge, i);
    }
    if (merge_needs_angles(merge)) {
        pass.sum_count = merge->count * (merge->count + 1) / 2;
        pass.add_tile = add_dot_products;
        pass.add_block = add_to_matrix;
        return pass_run(&pass);
    }
    if (merge->rule.weighing == WEIGH_BY_ENERGY) {
        pass.sifts = true;
        pass.sum_count = merge->count;
        pass.add_tile = add_kept_squares;
        pass.totals = memset(pass.figures->products, 0, merge->count * sizeof(double));
        return pass_run(&pass);
    }
    return merge->rule.rescales && is_sifted ? find_factors(pass) : NULL;
}

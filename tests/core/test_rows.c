#include "../support/seeded.h"
#include "../support/unit.h"
#include "core/base/limits.h"
#include "core/kernel/rows.h"
#include "core/kernel/trigonometry.h"

#include <math.h>
#include <string.h>

enum { CASES = 400, ROWS = 5 };

typedef struct {
    _Alignas(64) ValueRow rows[ROWS];
    ValueRow base, variances, sum;
    Lanes products, magnitudes;
    int32_t keys[ROW_LENGTH], draws[ROW_LENGTH], selected[ROW_LENGTH];
    size_t differing, selected_count;
} Results;

static const RowKernel *rows_named(const char *name) {
    const Kernel *kernel;
    ck_assert(!kernel_choose(name, &kernel));
    return row_kernel(kernel);
}

// Small whole numbers make equal keys, zeros and tied votes.
static double random_value(Random *random, uint64_t style) {
    static const double odd[] = {NAN, INFINITY, -INFINITY, -0.0, 1e-42, 1e-310, 1e300, 65504};
    if (style == 0 && random_below(random, 50) == 0)
        return RANDOM_ITEM(random, odd);
    return style == 1 ? (double)random_below(random, 5) - 2 : random_signed(random);
}

static void load_row(const RowKernel *kernel, Random *random, uint64_t style, const double *origin, size_t count,
                     double *row) {
    static const DType dtypes[] = {DTYPE_F64, DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    DType dtype = RANDOM_ITEM(random, dtypes);
    uint8_t bytes[1 + sizeof(ValueRow)];
    for (size_t j = 0; j < count; j++)
        dtype_store(dtype, random_value(random, style), bytes + 1 + j * dtype_size(dtype));
    bool is_finite = kernel->load(dtype, bytes + 1, origin, count, row);
    ck_assert(is_finite == dtype_all_finite(DTYPE_F64, row, count));
}

// A NaN's sign and payload never reach an output.
static void quiet(double *values, size_t count) {
    for (size_t j = 0; j < count; j++)
        values[j] = isnan(values[j]) ? NAN : values[j];
}

static void run_case(const RowKernel *kernel, uint64_t seed, Results *out) {
    Random random = {seed};
    memset(out, 0, sizeof *out);
    size_t used = 1 + random_below(&random, ROW_LENGTH), count = divide_up(used, ROW_LANES) * ROW_LANES;
    size_t row_count = 1 + random_below(&random, ROWS);
    double weights[ROWS], factors[ROWS];
    load_row(kernel, &random, seed % 3, NULL, used, out->base);
    for (size_t i = 0; i < row_count; i++) {
        load_row(kernel, &random, seed % 3, out->base, used, out->rows[i]);
        weights[i] = random_value(&random, 1 + seed % 2);
        factors[i] = 1 + (double)(seed % 2) * random_signed(&random);
    }
    kernel->add_products(out->rows[0], out->base, count, out->products);
    kernel->add_magnitudes(out->rows[0], count, out->magnitudes);
    out->differing = kernel->variances(out->rows, row_count, count, out->variances);
    kernel->keys(out->rows[0], count, out->keys);
    int32_t low = out->keys[random_below(&random, count)], high = out->keys[random_below(&random, count)];
    int32_t selected[ROW_LENGTH];
    out->selected_count = kernel->select(out->keys, count, low, high, selected);
    memcpy(out->selected, selected, out->selected_count * sizeof *selected);
    kernel->keep(out->rows[0], out->keys, count, low, high);
    kernel->draws(random_bits(&random), seed << 40, count, out->draws);
    Vote vote = (Vote)random_below(&random, 3);
    bool normalizes = random_below(&random, 2);
    kernel->sum(&(RowSum){row_count, out->rows, weights, factors, vote, normalizes, seed % 5 ? 1 : 0.3,
                          random_signed(&random), out->base, out->sum, count});
    for (size_t i = 0; i < row_count; i++)
        quiet(out->rows[i], count);
    quiet(out->base, count);
    quiet(out->variances, count);
    quiet(out->sum, count);
    quiet(out->products, ROW_LANES);
    quiet(out->magnitudes, ROW_LANES);
}

START_TEST(the_vector_rows_equal_the_portable_ones) {
    static Results plain, vector;
    for (uint64_t seed = 0; seed < CASES; seed++) {
        run_case(rows_named("portable"), seed, &plain);
        run_case(rows_named("auto"), seed, &vector);
        ck_assert_msg(memcmp((const char *)&plain, (const char *)&vector, sizeof plain) == 0, "case %d", (int)seed);
    }
}
END_TEST

START_TEST(draws_are_the_documented_ones) {
    static const int32_t wanted[] = {21034, 60340, 37715, 27615, 41390};
    int32_t draws[ROW_LANES];
    rows_named("portable")->draws(draw_stream(0, "w", 0), 0, ROW_LANES, draws);
    ck_assert_mem_eq(draws, wanted, sizeof wanted);
}
END_TEST

START_TEST(trigonometry_is_near_the_c_librarys) {
    Random random = {1};
    for (int i = 0; i < 3000; i++) {
        double angle = ldexp(random_signed(&random), i % 40 - 20);
        double likeness = i % 2 ? random_signed(&random) : copysign(1 - ldexp(1, -i % 60), angle);
        ck_assert_double_eq_tol(sine(angle), sin(angle), 1e-15 * fmin(1, fabs(angle)));
        ck_assert_double_eq_tol(cosine(angle), cos(angle), 1e-15);
        ck_assert(fabs(arc_cosine(likeness) - acos(likeness)) <= 2e-15 * acos(likeness));
    }
}
END_TEST

// Saved recipes rest on these.
START_TEST(trigonometry_keeps_its_bits) {
    const double values[] = {sine(0.3), sine(2.5),       sine(-40),       cosine(0.7),
                             cosine(4), arc_cosine(0.9), arc_cosine(-0.2)};
    const double pinned[] = {0x1.2e9cd95baba33p-2,  0x1.326af0dcfcabp-1,  -0x1.7d7f78e027fp-1, 0x1.87996529f9d93p-1,
                             -0x1.4eaa606db24c1p-1, 0x1.cdd9f8f922e99p-2, 0x1.c5abe698d895fp+0};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        ck_assert_msg(values[i] == pinned[i], "value %zu is %a", i, values[i]);
}
END_TEST

UNIT_MAIN(the_vector_rows_equal_the_portable_ones, draws_are_the_documented_ones, trigonometry_is_near_the_c_librarys,
          trigonometry_keeps_its_bits)

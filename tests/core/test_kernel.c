#include "../support/unit.h"
#include "core/base/limits.h"
#include "kernel_cases.h"

enum { REPEATS = 67 }; // fills whole vectors, and leaves a tail

static const Kernel *kernel_named(const char *name) {
    const Kernel *kernel = NULL;
    ck_assert_ptr_null(kernel_choose(name, &kernel));
    return kernel;
}

// Those that this CPU has. NULL past the end.
static const Kernel *vector_kernel_at(size_t index) {
    static const char *const names[] = {"avx2", "avx512", "neon"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const Kernel *kernel = NULL;
        AUTO(error) Error *absent = kernel_choose(names[i], &kernel);
        if (!absent && !index--)
            return kernel;
    }
    return NULL;
}

static uint64_t stored(DType dtype, double value) {
    uint64_t bits = 0;
    dtype_store(dtype, value, &bits);
    return bits;
}

// The value of a 16-bit pattern, by the textbook formula. Infinity reads as the next power of two.
static double decode(unsigned bits, int fraction_bits) {
    int bias = fraction_bits == 10 ? 15 : 127, exponent = (int)(bits >> fraction_bits);
    double fraction = ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
    return exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
}

static void check_every_value(DType dtype, int fraction_bits, uint16_t infinity) {
    for (uint16_t bits = 0; bits < infinity; bits++) {
        uint16_t negative = bits | 0x8000;
        double value = decode(bits, fraction_bits), midpoint = (value + decode(bits + 1, fraction_bits)) / 2;
        if (dtype_load(dtype, &bits) != value || dtype_load(dtype, &negative) != -value ||
            !signbit(dtype_load(dtype, &negative)) || stored(dtype, value) != bits ||
            stored(dtype, -value) != negative || stored(dtype, nextafter(midpoint, 0)) != bits ||
            stored(dtype, midpoint) != bits + bits % 2U || stored(dtype, nextafter(midpoint, INFINITY)) != bits + 1U)
            ck_abort_msg("%s %#x", dtype_info(dtype)->name, bits);
    }
    uint16_t not_a_number = infinity + 1;
    ck_assert(dtype_load(dtype, &infinity) == INFINITY && isnan(dtype_load(dtype, &not_a_number)));
    ck_assert_uint_eq(stored(dtype, 1e300), infinity);
    ck_assert_uint_eq(stored(dtype, -INFINITY), infinity | 0x8000);
    ck_assert_uint_eq(stored(dtype, -5e-324), 0x8000);
}

START_TEST(every_16_bit_value_and_midpoint_converts) {
    check_every_value(DTYPE_F16, 10, 0x7C00);
    check_every_value(DTYPE_BF16, 7, 0x7F80);
}
END_TEST

START_TEST(dtypes_are_found_by_name_and_integers_load) {
    for (DType dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++)
        ck_assert_int_eq(dtype_from_name(dtype_info(dtype)->name), dtype);
    ck_assert_int_eq(dtype_from_name("float"), DTYPE_NONE);
    uint64_t ones = UINT64_MAX;
    ck_assert(dtype_load(DTYPE_I16, &ones) == -1 && dtype_load(DTYPE_U16, &ones) == 65535);
    ck_assert(dtype_load_integer(DTYPE_I64, &ones) == -1 && dtype_load_integer(DTYPE_U64, &ones) == UINT64_MAX);
}
END_TEST

typedef struct {
    const char *why;
    DType dtype;
    size_t term_count;
    double values[4], weights[4], divisor;
    uint64_t expected;
} Example;

static const Example EXAMPLES[] = {
    {"a tie goes down to even", DTYPE_BF16, 2, {1, 0x1.02p0}, {1, 1}, 2, 0x3F80},
    {"a tie goes up to even", DTYPE_BF16, 2, {0x1.02p0, 0x1.04p0}, {1, 1}, 2, 0x3F82},
    {"one rounding, not two", DTYPE_BF16, 4, {2, 2, 0x1p-6, 0x1p-40}, {1, 1, 1, 1}, 4, 0x3F81},
    {"one rounding, not two", DTYPE_F16, 4, {2, 2, 0x1p-9, 0x1p-24}, {1, 1, 1, 1}, 4, 0x3C01},
    {"one rounding of a subnormal", DTYPE_BF16, 1, {0x1p-133}, {0.5 + 0x1p-40}, 1, 0x0001},
    {"no overflow on the way", DTYPE_F16, 3, {65504, 65504, 65504}, {1, 1, 1}, 3, 0x7BFF},
    {"no overflow on the way", DTYPE_BF16, 2, {0x1.FEp127, 0x1.FEp127}, {1, 1}, 2, 0x7F7F},
    {"overflow at the end", DTYPE_F16, 2, {65504, 16}, {1, 1}, 1, 0x7C00},
    {"subnormals are kept", DTYPE_F32, 2, {0x1p-149, 0x3p-149}, {1, 1}, 2, 2},
    {"negative zeros stay", DTYPE_BF16, 2, {-0.0, -0.0}, {1, 1}, 2, 0x8000},
    {"negative zeros stay", DTYPE_F16, 2, {-0.0, -0.0}, {0.3, 0.7}, 1, 0x8000},
    {"negative zeros stay", DTYPE_F64, 1, {-0.0}, {1}, 1, 1ULL << 63},
    {"cancelling gives positive zero", DTYPE_F16, 2, {-3, 3}, {0.3, 0.3}, 0.6, 0},
    {"a negative divisor turns zero", DTYPE_BF16, 2, {0.0, -0.0}, {1, 1}, -1, 0x8000},
    {"left to right", DTYPE_F32, 3, {0x1p60, 1, -0x1p60}, {1, 1, 1}, 1, 0},
    {"left to right", DTYPE_BF16, 3, {0x1p59, 1, -0x1p59}, {1, 1, 1}, 1, 0},
    {"unfused", DTYPE_F64, 2, {-1, 1 + 0x1p-30}, {1, 1 - 0x1p-30}, 1, 0},
    {"divided, not multiplied", DTYPE_F64, 1, {49}, {1}, 49, 0x3FF0000000000000},
    {"infinity stays", DTYPE_BF16, 2, {-INFINITY, 1}, {1, 1}, 2, 0xFF80},
    {"the positive quiet NaN", DTYPE_BF16, 2, {INFINITY, -INFINITY}, {1, 1}, 2, 0x7FC0},
    {"the positive quiet NaN", DTYPE_F16, 2, {INFINITY, -INFINITY}, {1, 1}, 2, 0x7E00},
    {"the positive quiet NaN", DTYPE_F32, 2, {INFINITY, -INFINITY}, {1, 1}, 2, 0x7FC00000},
    {"the positive quiet NaN", DTYPE_F64, 2, {INFINITY, -INFINITY}, {1, 1}, 2, 0x7FF8000000000000},
};

static void check_example(const Kernel *kernel, const Example *example) {
    DType dtype = example->dtype, dtypes[] = {dtype, dtype, dtype, dtype};
    size_t size = dtype_size(dtype);
    uint8_t data[4][REPEATS * 8], out[REPEATS * 8];
    const void *inputs[] = {data[0], data[1], data[2], data[3]};
    for (size_t term = 0; term < example->term_count; term++)
        for (size_t i = 0; i < REPEATS; i++)
            dtype_store(dtype, example->values[term], data[term] + i * size);
    kernel->mix(&(KernelJob){example->term_count, inputs, dtypes, example->weights, example->divisor, dtype, out,
                             REPEATS, NULL});
    for (size_t i = 0; i < REPEATS; i++)
        ck_assert_msg(load_little_endian(out + i * size, size) == example->expected, "%s, %s: %s", kernel->name,
                      dtype_info(dtype)->name, example->why);
}

START_TEST(worked_examples_hold_in_every_kernel) {
    for (size_t i = 0; i < COUNT_OF(EXAMPLES); i++) {
        check_example(kernel_named("portable"), &EXAMPLES[i]);
        for (size_t kernel = 0; vector_kernel_at(kernel); kernel++)
            check_example(vector_kernel_at(kernel), &EXAMPLES[i]);
    }
}
END_TEST

static void check_copies_come_back(DType dtype, uint16_t quiet_nan, size_t term_count, double decay) {
    static uint16_t every[65536], out[65536];
    const void *inputs[MOST_TERMS];
    DType dtypes[MOST_TERMS];
    double weights[MOST_TERMS], divisor = 0;
    for (size_t i = 0; i < COUNT_OF(every); i++)
        every[i] = i * 257 + 0x3000; // all of them, starting with ordinary ones
    for (size_t term = 0; term < term_count; term++) {
        inputs[term] = every;
        dtypes[term] = dtype;
        divisor += weights[term] = pow(decay, (double)term);
    }
    kernel_named("auto")->mix(
        &(KernelJob){term_count, inputs, dtypes, weights, divisor, dtype, out, COUNT_OF(out), NULL});
    for (size_t i = 0; i < COUNT_OF(every); i++)
        if (out[i] != (isnan(dtype_load(dtype, &every[i])) ? quiet_nan : every[i]))
            ck_abort_msg("%zu copies of %#x gave %#x", term_count, every[i], out[i]);
}

START_TEST(copies_of_any_value_average_to_it) {
    for (size_t term_count = 1; term_count <= MOST_TERMS; term_count = 3 * term_count / 2 + 1) {
        check_copies_come_back(DTYPE_F16, 0x7E00, term_count, 1);
        check_copies_come_back(DTYPE_F16, 0x7E00, term_count, 0.9);
        check_copies_come_back(DTYPE_BF16, 0x7FC0, term_count, 1);
        check_copies_come_back(DTYPE_BF16, 0x7FC0, term_count, 0.9);
    }
}
END_TEST

START_TEST(each_vector_kernel_equals_the_portable_one) {
    for (size_t kernel = 0; vector_kernel_at(kernel); kernel++)
        ck_assert(kernel_equals_portable(vector_kernel_at(kernel), 8000));
}
END_TEST

START_TEST(a_kernel_that_the_cpu_lacks_is_a_usage_error) {
    const Kernel *kernel;
    const char *foreign = strcmp(kernel_named("auto")->name, "neon") == 0 ? "avx2" : "neon";
    AUTO(error) Error *error = kernel_choose(foreign, &kernel);
    ck_assert(error && error_cause(error) == CAUSE_USAGE && strstr(error_message(error), foreign));
}
END_TEST

UNIT_MAIN(every_16_bit_value_and_midpoint_converts, dtypes_are_found_by_name_and_integers_load,
          worked_examples_hold_in_every_kernel, copies_of_any_value_average_to_it,
          each_vector_kernel_equals_the_portable_one, a_kernel_that_the_cpu_lacks_is_a_usage_error)

/* How far the product of the mean factors lies from the mean of the products.
 *
 * Both are folded to at most FOLDED rows and columns first: row i is added to row i mod FOLDED with a sign that
 * looks random. That leaves a small module as it is, and keeps the squared norms of a large one in expectation. */
#include "core/tensor/decoded.h"
#include "flow/decode/factors.h"

enum { FOLDED = 256, STEP = 4096 };

/* Rank by size. */
typedef struct {
    double *values;
    size_t size;
} Folded;

static double sign_of(uint64_t seed, uint64_t index) {
    uint64_t bits = (index + (seed << 32)) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9ULL;
    return (bits ^ bits >> 32) * 0x94D049BB133111EBULL >> 63 ? -1 : 1;
}

/* An up factor has the rank as its inner axis, and a down factor as its outer. */
static Error *fold(Arena *arena, Reading *reading, const Tensor *tensor, bool is_up, uint64_t seed, Folded *folded) {
    uint64_t rank = tensor->shape[is_up], total = tensor_element_count(tensor), length = total / rank;
    folded->size = min_u64(length, FOLDED);
    folded->values = NEW_ARRAY(arena, double, rank * folded->size);
    double values[STEP];
    for (uint64_t first = 0; first < total; first += STEP) {
        size_t count = min_u64(STEP, total - first);
        TRY(tensor_read_values(tensor, reading, first, count, values));
        for (uint64_t at = first; at < first + count; at++) {
            uint64_t k = is_up ? at % rank : at / length, index = is_up ? at / rank : at % length;
            folded->values[k * folded->size + index % FOLDED] += sign_of(2 * seed + is_up, index) * values[at - first];
        }
    }
    return NULL;
}

static void add_scaled(double *restrict sums, const double *restrict values, size_t count, double scale) {
    for (size_t i = 0; i < count; i++)
        sums[i] += scale * values[i];
}

static void add_product(double *sums, const Folded *up, const Folded *down, uint64_t rank, double scale) {
    for (size_t row = 0; row < up->size; row++)
        for (uint64_t k = 0; k < rank; k++)
            add_scaled(sums + row * down->size, down->values + k * down->size, down->size,
                       scale * up->values[k * up->size + row]);
}

static double sum_of_squares(const double *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sum;
}

Error *factors_add_error(Reading *reading, const Product *products, const double *weights, size_t count,
                         FactorsError *error) {
    AUTO(arena) Arena *arena = arena_new();
    uint64_t rank = products->down->shape[0], seed = error->module_count++;
    Folded mean_up = {NULL, min_u64(products->up->shape[0], FOLDED)};
    Folded mean_down = {NULL, min_u64(tensor_element_count(products->down) / rank, FOLDED)};
    size_t size = mean_up.size * mean_down.size;
    mean_up.values = NEW_ARRAY(arena, double, rank *mean_up.size);
    mean_down.values = NEW_ARRAY(arena, double, rank *mean_down.size);
    double *sums = NEW_ARRAY(arena, double, size);
    for (size_t i = 0; i < count; i++) {
        AUTO(arena) Arena *scratch = arena_new();
        Folded up, down;
        TRY(fold(scratch, reading, products[i].up, true, seed, &up));
        TRY(fold(scratch, reading, products[i].down, false, seed, &down));
        add_product(sums, &up, &down, rank, weights[i] * products[i].scale);
        add_scaled(mean_up.values, up.values, rank * up.size, weights[i]);
        add_scaled(mean_down.values, down.values, rank * down.size, weights[i]);
    }
    error->update += sum_of_squares(sums, size);
    add_product(sums, &mean_up, &mean_down, rank, -products->scale);
    error->difference += sum_of_squares(sums, size);
    return NULL;
}

/* Whether boxes tile a shape, in linear time.
 *
 * Give each coordinate c of each axis a variable h(c), and each box the product over the axes of h(end) - h(start).
 * That is the sum of the same product over the box's elements, and those of different elements are linearly
 * independent. So the boxes' products add up to the shape's, as polynomials, exactly when each element is covered once.
 * They are compared at a random point modulo 2^61 - 1, which misses a fault with a chance of about rank / 2^61. */
#include "core/tensor/gather.h"

#include <sys/random.h>
#include <time.h>

#define PRIME ((1ULL << 61) - 1)

static uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL;
    return value ^ value >> 31;
}

static uint64_t variable(uint64_t seed, unsigned axis, uint64_t coordinate) {
    return scramble(scramble(seed + axis) ^ scramble(seed ^ coordinate)) % PRIME;
}

static uint64_t box_product(uint64_t seed, Box box, unsigned rank) {
    uint64_t product = 1;
    for (unsigned axis = 0; axis < rank; axis++) {
        uint64_t start = box.start ? box.start[axis] : 0;
        uint64_t factor = variable(seed, axis, start + box.extent[axis]) + PRIME - variable(seed, axis, start);
        product = (uint64_t)((WideInteger)product * factor % PRIME);
    }
    return product;
}

static bool products_agree(const Piece *pieces, size_t count, const uint64_t *shape, unsigned rank) {
    uint64_t seed, sum = 0;
    if (getrandom(&seed, sizeof seed, GRND_NONBLOCK) != sizeof seed)
        seed = (uintptr_t)pieces ^ (uint64_t)time(NULL);
    for (size_t i = 0; i < count; i++)
        sum = (sum + box_product(seed, pieces[i].box, rank)) % PRIME;
    return sum == box_product(seed, (Box){NULL, shape}, rank);
}

Error *pieces_check_cover(const Piece *pieces, size_t count, const uint64_t *shape, unsigned rank) {
    uint64_t volume = extent_volume(shape, rank), covered = 0;
    for (size_t i = 0; i < count && covered <= volume; i++)
        covered += extent_volume(pieces[i].box.extent, rank);
    if (covered < volume)
        return error_new("its pieces leave a gap: they hold %llu of its %llu elements", (unsigned long long)covered,
                         (unsigned long long)volume);
    if (covered > volume || (count > 1 && !products_agree(pieces, count, shape, rank)))
        return error_new("its pieces overlap");
    return NULL;
}

// A seeded generator that gives the same numbers on every machine.
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t state;
} Random;

static inline uint64_t random_bits(Random *random) {
    uint64_t value = random->state += 0x9E3779B97F4A7C15ULL;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL;
    return value ^ value >> 31;
}

static inline uint64_t random_below(Random *random, uint64_t bound) {
    return random_bits(random) % bound;
}

// In [-1, 1).
static inline double random_signed(Random *random) {
    return (double)(random_bits(random) >> 11) * 0x1p-52 - 1;
}

#define RANDOM_ITEM(random, array) ((array)[random_below(random, sizeof(array) / sizeof((array)[0]))])

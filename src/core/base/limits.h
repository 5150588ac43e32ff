/* Past these comes a quick refusal that names the limit. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define KIB 1024ULL
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

#define MAX_SOURCES 4096
#define MAX_TENSORS 1000000
#define MAX_RANK 32
#define MAX_JSON_BYTES 100000000
#define MAX_PICKLE_BYTES (256 * MIB)
#define MAX_NESTING 1000
#define MAX_CHUNK_BYTES (2 * GIB)
#define MAX_VIEWS 1024
/* Leaves room to add sizes without passing what a file offset holds. */
#define MAX_FILE_BYTES (1ULL << 60)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* These three are false on overflow. */
static inline bool checked_add(uint64_t a, uint64_t b, uint64_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool checked_multiply(uint64_t a, uint64_t b, uint64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

static inline bool range_within(uint64_t offset, uint64_t length, uint64_t size) {
    return offset <= size && length <= size - offset;
}

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t a, uint64_t b) {
    return a / b + (a % b != 0);
}

static inline uint64_t load_little_endian(const void *bytes, unsigned width) {
    uint64_t value = 0;
    while (width--)
        value = value << 8 | ((const uint8_t *)bytes)[width];
    return value;
}

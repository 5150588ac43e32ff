/* The encoding that manifests and nodes share. Tables are stored column by column. */
#pragma once

#include "core/base/text.h"
#include "core/io/bytes.h"

/* A frame's decoded body. A read past its end gives zeros and sets is_damaged, so that a caller may check once. */
typedef struct {
    Arena *arena;
    const uint8_t *data;
    size_t size, at;
    uint64_t *budget; /* the bytes that the whole database may still take in memory */
    bool is_damaged;
} Body;

/* Checks the header and the checksum, and fills in data and size. */
MUST_USE Error *body_open(Body *body, const Bytes *frame, Reading *reading, uint32_t magic);
/* False, and damaged, if the budget is spent. */
bool body_spend(Body *body, uint64_t bytes);
/* NULL past the end. */
const uint8_t *body_take(Body *body, uint64_t length);
uint8_t body_byte(Body *body);
uint64_t body_number(Body *body);
/* The rows of a table, each of which takes at least a byte. */
size_t body_count(Body *body);
uint64_t *body_column(Body *body, size_t count);
/* Strings that share their beginnings. If cuts is not NULL, a further column gives a place in each. */
const char **body_strings(Body *body, size_t count, uint64_t **cuts);

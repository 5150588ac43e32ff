/* The reader's input: buffered bytes, the values spelled in them, and the memory that those may take. */
#pragma once

#include "checkpoint/container/pickle/pickle.h"

typedef struct {
    Arena *arena;        /* the graph's */
    Arena *common_arena; /* outlives it */
    const Bytes *bytes;
    Reading *reading;
    uint64_t start;
    uint64_t fetched; /* the offset just past the buffer's contents */
    size_t at, filled;
    uint64_t charged;
    Text line;
    Pickle *common[PICKLE_INT + 1][UINT8_MAX + 1]; /* by kind and value: one node serves for each small number */
    uint8_t buffer[16 * KIB];
} PickleInput;

static inline uint64_t pickle_input_offset(const PickleInput *input) {
    return input->fetched - (input->filled - input->at);
}

void pickle_input_seek(PickleInput *input, uint64_t offset);
MUST_USE Error *pickle_input_refill(PickleInput *input);

MUST_USE static inline Error *pickle_input_byte(PickleInput *input, uint8_t *byte) {
    if (input->at == input->filled)
        TRY(pickle_input_refill(input));
    *byte = input->buffer[input->at++];
    return NULL;
}

/* Counts memory against PICKLE_GRAPH_BYTES, before it is taken. */
MUST_USE Error *pickle_input_charge(PickleInput *input, uint64_t size);
/* Little-endian, of 1 to 8 bytes. */
MUST_USE Error *pickle_input_count(PickleInput *input, unsigned width, uint64_t *value);
/* The value of an opcode that takes nothing from the stack. Any other opcode is an error. */
MUST_USE Error *pickle_input_value(PickleInput *input, uint8_t opcode, Pickle **node);
MUST_USE Error *pickle_input_global(PickleInput *input, const char *module, const char *name, Pickle **node);

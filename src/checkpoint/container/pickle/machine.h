/* The pickle machine's state, which read.c runs and fold.c steers. */
#pragma once

#include "checkpoint/container/pickle/input.h"

typedef struct {
    PickleInput input;
    Arena *arena, *scratch;
    VEC(Pickle *) stack, memo;
    VEC(size_t) marks;
    uint64_t memo_count;
    /* If set, it stands for memo: a place, a Pickle **, for just those indexes that are ever recalled. */
    const Map *recalled;
    /* While one folded object is read, it may share nothing but strings and classes from before it. On trial, that is
     * checked; after that, it is known. */
    enum { FOLD_NONE, FOLD_ON_TRIAL, FOLD_KNOWN } fold;
} Machine;

/* The stack and the memo live in scratch. */
void machine_start(Machine *machine, Arena *arena, Arena *scratch, const Bytes *bytes, Reading *reading,
                   uint64_t offset);
MUST_USE Error *machine_step(Machine *machine, uint8_t opcode);
MUST_USE Error *machine_peek(Machine *machine, Pickle **node);

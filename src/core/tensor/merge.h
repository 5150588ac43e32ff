/* A mix that is no weighted average: its weights follow from the data, or it works on differences from a base.
 * avgfs-methods(7) gives the formulas. What it needs to know of the whole tensor is its *tally*. */
#pragma once

#include "core/kernel/rows.h"
#include "core/tensor/mix.h"
#include "core/tensor/region.h"

enum { MAX_MERGED_SOURCES = 256 };
/* SIEVE_RANKED holds a slab of each source at once. */
#define MAX_RANKED_ELEMENTS (4 * MIB)

/* Where the weights come from. */
typedef enum {
    WEIGH_AS_GIVEN,
    WEIGH_SLERP,
    WEIGH_NUSLERP,
    WEIGH_MULTISLERP,
    WEIGH_KARCHER,
    WEIGH_MODEL_STOCK,
    WEIGH_BY_ENERGY,
} Weighing;

/* Which elements of a difference are kept. */
typedef enum { SIEVE_NONE, SIEVE_TOP, SIEVE_BAND, SIEVE_RANDOM, SIEVE_RANKED, SIEVE_VARIANCE } Sieve;

typedef struct {
    Weighing weighing;
    Sieve sieve; /* this and the rest need a base */
    Vote vote;
    bool normalizes, rescales;
} MergeRule;

/* One source's part. What the rule does not use is 0. */
typedef struct {
    double weight, density, gamma, epsilon;
    uint64_t stream;    /* of its draws */
    bool is_difference; /* its tensor holds its difference from the base, as a LoRA product does */
} MergeTerm;

/* The mix's terms are the sources and then, if it has one, the base. All are real floats. */
struct Merge {
    MergeRule rule;
    bool has_base;
    double scale;
    size_t count; /* of sources; at least 1 */
    const MergeTerm *terms;
    struct MergeState *state;
};

/* The terms are copied. */
const Merge *merge_new(Arena *arena, Merge merge);
/* Either may be NULL. */
bool merge_same(const Merge *a, const Merge *b);
/* The elements that are ranked together with any one: those of one index on the first axis, or all of a vector. */
uint64_t merge_slab_size(const Tensor *tensor);

/* The tallies that merges share, and the threads that help to take them. A tally lasts as long as a merge that has used
 * it. Thread-safe. */
typedef struct Tallies Tallies;
/* NULL without memory. It must outlive its merges. */
Tallies *tallies_new(size_t threads);
void tallies_free(Tallies *tallies);
/* Makes every tally fail that is being taken, or would be. */
void tallies_stop(Tallies *tallies);
uint64_t tallies_source_bytes(const Tallies *tallies);
/* Before its first read. Without this a merge takes its own tally, on the reader's thread alone. */
void merge_share(const Merge *merge, Tallies *tallies, bool is_remote);

/* For mix_compute. The first call reads all of the terms, if the merge needs a tally that no other has taken. */
MUST_USE Error *merge_compute(const Mix *mix, const Kernel *kernel, Reading *reading, const Range *range, void *out);

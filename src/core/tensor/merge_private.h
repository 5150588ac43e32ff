#pragma once

#include "core/tensor/merge.h"

#include <pthread.h>
#include <stdatomic.h>

#define NO_FLAW UINT64_MAX
/* Sums over a tensor are taken a block at a time, and the blocks' sums are added in order. */
enum { SUM_BLOCK = 65536 };

/* A limit on keys, which changes at one index to part the elements that have equal keys. */
typedef struct {
    int32_t before, after;
    uint64_t index;
} Bound;

/* What is known of a merge's whole tensor. It depends on neither the weights nor the scale. */
typedef struct {
    uint64_t first_flaw; /* the first element with a NaN or infinity that the terms do not share */
    /* For each source: */
    Bound *lows, *highs; /* of the keys that are kept */
    double *factors;     /* that rescale it */
    double *products;    /* a matrix of dot products; or for WEIGH_BY_ENERGY each source's sum of kept squares */
} Figures;

typedef struct Tally Tally;

struct MergeState {
    Tallies *tallies;
    bool is_remote;
    pthread_mutex_t lock; /* held while the rest is settled */
    atomic_bool is_settled;
    Tally *tally;
    const Figures *figures;
    double *weights;
};

/* tally.c. The figures last until *tally is released. On failure nothing is kept, so a later call tries again. */
MUST_USE Error *tally_take(const Mix *mix, const Kernel *kernel, Cache *cache, Tally **tally, const Figures **figures);
void tally_release(Tallies *tallies, Tally *tally);
/* These accept NULL for tallies. */
size_t tallies_borrow_helpers(Tallies *tallies, size_t wanted);
void tallies_return_helpers(Tallies *tallies, size_t count);
void tallies_count(Tallies *tallies, uint64_t source_bytes);
bool tallies_are_stopped(const Tallies *tallies);

/* merge_tiles.c. One thread's way through a merge's terms, a tile of at most ROW_LENGTH elements at a time. */
typedef struct {
    const Mix *mix;
    const RowKernel *kernel;
    Reading *reading;
    bool is_strict; /* a flaw is an error; otherwise it is only noted */
    uint64_t first_flaw;
    const void **inputs; /* of each term, at the tile */
    DType *dtypes;

    /* The tile: consecutive elements of the tensor, padded with zeros. */
    uint64_t first;
    size_t count, padded;
    ValueRow *rows; /* of each source, less the base. A non-finite value that all share is 0 here */
    double *base, *spare;
    int32_t *keys, *selected;

    /* For SIEVE_RANKED: the draw below which each element of some whole slabs is kept, one source after another. */
    uint64_t ranked_first, ranked_count;
    int32_t *limits;
    int32_t *place_limits; /* for each place in a line */
    uint64_t *sorting;
} Tiler;

typedef Error *(*TileVisit)(Tiler *tiler, void *context);

/* It lives in the reading's scratch buffers. */
MUST_USE Error *tiler_open(Tiler *tiler, const Mix *mix, const Kernel *kernel, Reading *reading, bool is_strict);
/* How many elements tiler_gather takes at once. */
uint64_t tiler_step(const Tiler *tiler);
/* Points the inputs at a range. */
MUST_USE Error *tiler_gather(Tiler *tiler, const Range *range);
/* A visit may call tiler_sift only if sifts is set. */
MUST_USE Error *tiler_walk(Tiler *tiler, const Range *range, bool sifts, TileVisit visit, void *context);
MUST_USE Error *tiler_walk_span(Tiler *tiler, uint64_t first, uint64_t count, bool sifts, TileVisit visit,
                                void *context);
/* Words the failure of one element of the tile. */
MAKES_ERROR Error *tiler_refuse(const Tiler *tiler, size_t index, unsigned kinds);

/* merge_sieve.c */
bool term_is_sifted(const Merge *merge, size_t source);
/* Fills in the keys of a source, with -1 for the padding. For SIEVE_VARIANCE they are all the sources' alike, and the
 * result is the number of elements at which those differ. */
size_t tiler_make_keys(Tiler *tiler, size_t source);
/* Zeroes what the sieve does not keep. */
void tiler_sift(Tiler *tiler, const Figures *figures);
/* Makes the limits cover these elements. */
MUST_USE Error *tiler_rank(Tiler *tiler, uint64_t first, uint64_t count);

/* tally_pass.c. One reading of the whole tensor, by several threads. */
typedef struct Pass Pass;
struct Pass {
    const Mix *mix;
    const Kernel *kernel;
    Cache *cache;
    Figures *figures;
    bool sifts;
    size_t sum_count, bin_count;
    /* From any thread, with that thread's own sums and bins. */
    void (*add_tile)(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins);
    /* Gets each block's sums, in order. If it is NULL, they are added to totals. */
    void (*add_block)(const Pass *pass, uint64_t block, const double *sums);
    double *totals;
    uint64_t *bins; /* added to */
    void *context;
};
MUST_USE Error *pass_run(const Pass *pass);
/* Visits one block on this thread. */
MUST_USE Error *pass_visit_block(const Pass *pass, uint64_t block, TileVisit visit, void *context);

/* tally_cuts.c and tally_sums.c. pass has its first four fields. */
MUST_USE Error *find_bounds(Pass pass);
MUST_USE Error *find_sums(Pass pass);
bool merge_needs_angles(const Merge *merge);

/* merge_weights.c */
void merge_weigh(const Mix *mix, const Figures *figures, double *weights);

static inline uint64_t mix_element_count(const Mix *mix) {
    return extent_volume(mix_shape(mix), mix_rank(mix));
}

/* One output tensor: weighted terms of one shape, a divisor and an output dtype. */
#pragma once

#include "core/kernel/kernel.h"
#include "core/tensor/tensor.h"

typedef enum {
    MIX_AVERAGE,      /* the kernel's formula; complex by component */
    MIX_COPY,         /* the one term's bits, in its own dtype */
    MIX_INTEGER_SUM,  /* unweighted; overflow is an error */
    MIX_INTEGER_MEAN, /* unweighted; rounds down */
    MIX_MERGE,        /* as merge says; the weights and the divisor give only a mean to compare the terms with */
} MixOp;

/* What a NaN or infinity in the result does. */
typedef enum {
    NON_FINITE_SHARED, /* one that all the terms share stays as it is, and so does a copy's; any other is an error */
    NON_FINITE_SHOW,   /* as the first, but the others follow IEEE: for looking at what went wrong */
    NON_FINITE_ALLOW,  /* all follow IEEE, and nothing is looked at */
} NonFiniteRule;

typedef struct Mix Mix;
typedef struct Flaw Flaw;
typedef struct Merge Merge;

/* Words such an error, since a mix knows no names. Called on any thread. */
typedef struct MixWitness MixWitness;
struct MixWitness {
    Error *(*explain)(const MixWitness *witness, const Mix *mix, const Flaw *flaw);
};

struct Mix {
    MixOp op;
    DType dtype;
    size_t term_count;
    const Tensor *const *terms;
    const double *weights; /* MIX_AVERAGE only, as is the divisor */
    double divisor;
    /* A shorter mix that gives the first rows in place of these terms, where only some sources have the rest; or NULL.
     */
    const Mix *first_rows;
    NonFiniteRule non_finite;
    const MixWitness *witness; /* may be NULL */
    const Merge *merge;        /* MIX_MERGE only */
};

static inline unsigned mix_rank(const Mix *mix) {
    return mix->terms[0]->rank;
}

static inline const uint64_t *mix_shape(const Mix *mix) {
    return mix->terms[0]->shape;
}

/* Bytes in a box of the output; NULL is all of it. */
uint64_t mix_size(const Mix *mix, const Box *box);
/* The unit in which a box is best computed and cached: MIX_BLOCK_BYTES, or more where small reads are dear
 * (transposed or compressed sources). A multiple of the element size. */
#define MIX_BLOCK_BYTES (128 * KIB)
uint64_t mix_block_size(const Mix *mix, const Box *box);

/* Bytes [offset, offset + length) of a box of the output, in C order; whole elements only. The box may overhang the
 * shape, and is all zero bits there. The caller then calls reading_verify. */
MUST_USE Error *mix_compute(const Mix *mix, const Kernel *kernel, Reading *reading, const Box *box, uint64_t offset,
                            size_t length, void *out);
/* Names what such a range reads to a fetch (fetch.h). */
void mix_advise(const Mix *mix, Reading *advisor, const Box *box, uint64_t offset, uint64_t length);

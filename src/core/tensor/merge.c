#include "core/base/cancellation.h"
#include "core/tensor/merge_private.h"
#include "core/tensor/non_finite.h"

#include <string.h>

static void release_state(void *object) {
    struct MergeState *state = object;
    tally_release(state->tallies, state->tally);
}

const Merge *merge_new(Arena *arena, Merge merge) {
    merge.terms = arena_copy(arena, merge.terms, merge.count * sizeof *merge.terms);
    merge.state = NEW(arena, struct MergeState);
    *merge.state =
        (struct MergeState){.lock = PTHREAD_MUTEX_INITIALIZER, .weights = NEW_ARRAY(arena, double, merge.count)};
    arena_defer(arena, release_state, merge.state);
    return arena_copy(arena, &merge, sizeof merge);
}

static bool same_term(const MergeTerm *a, const MergeTerm *b) {
    return a->weight == b->weight && a->density == b->density && a->gamma == b->gamma && a->epsilon == b->epsilon &&
           a->stream == b->stream && a->is_difference == b->is_difference;
}

bool merge_same(const Merge *a, const Merge *b) {
    if (!a || !b)
        return a == b;
    bool same = a->rule.weighing == b->rule.weighing && a->rule.sieve == b->rule.sieve &&
                a->rule.vote == b->rule.vote && a->rule.normalizes == b->rule.normalizes &&
                a->rule.rescales == b->rule.rescales && a->has_base == b->has_base && a->scale == b->scale &&
                a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = same_term(&a->terms[i], &b->terms[i]);
    return same;
}

void merge_share(const Merge *merge, Tallies *tallies, bool is_remote) {
    merge->state->tallies = tallies;
    merge->state->is_remote = is_remote;
}

static Error *settle_locked(const Mix *mix, const Kernel *kernel, Cache *cache) {
    struct MergeState *state = mix->merge->state;
    if (state->is_settled)
        return NULL;
    TRY(tally_take(mix, kernel, cache, &state->tally, &state->figures));
    merge_weigh(mix, state->figures, state->weights);
    state->is_settled = true;
    return NULL;
}

static Error *settle(const Mix *mix, const Kernel *kernel, Cache *cache) {
    struct MergeState *state = mix->merge->state;
    if (state->is_settled)
        return NULL;
    TRY(cancellation_lock(&state->lock));
    Error *error = settle_locked(mix, kernel, cache);
    pthread_mutex_unlock(&state->lock);
    return error;
}

typedef struct {
    const Kernel *kernel;
    RowSum sum;
    uint8_t *out;
} Writer;

/* The tile had no flaw, so where its base is not finite, all share that value. */
static Error *find_overflow(const Tiler *tiler, const uint8_t *out) {
    DType dtype = tiler->mix->dtype;
    for (size_t j = 0; j < tiler->count; j++) {
        if (isfinite(tiler->base[j]) && !isfinite(dtype_load(dtype, out + j * dtype_size(dtype))))
            return tiler_refuse(tiler, j, VALUE_FINITE);
    }
    return NULL;
}

static Error *write_tile(Tiler *tiler, void *context) {
    Writer *writer = context;
    const Mix *mix = tiler->mix;
    tiler_sift(tiler, mix->merge->state->figures);
    writer->sum.count = tiler->padded;
    tiler->kernel->sum(&writer->sum);
    bool has_non_finite = false;
    uint8_t *out = writer->out;
    writer->out += tiler->count * dtype_size(mix->dtype);
    writer->kernel->mix(&(KernelJob){.term_count = 1,
                                     .inputs = &(const void *){writer->sum.out},
                                     .dtypes = &(DType){DTYPE_F64},
                                     .weights = &(double){1},
                                     .divisor = 1,
                                     .out_dtype = mix->dtype,
                                     .out = out,
                                     .count = tiler->count,
                                     .has_non_finite = tiler->is_strict ? &has_non_finite : NULL});
    return has_non_finite ? find_overflow(tiler, out) : NULL;
}

static double divisor_of(const Merge *merge) {
    double sum = 0, magnitude = 0;
    for (size_t i = 0; merge->rule.normalizes && !merge->rule.vote && i < merge->count; i++) {
        sum += merge->terms[i].weight;
        magnitude += fabs(merge->terms[i].weight);
    }
    /* 0.1 + 0.2 - 0.3 is not 0 in binary, but it was meant to be. */
    return fabs(sum) <= magnitude * 0x1p-50 ? 1 : sum;
}

static Error *add_to_base(Tiler *tiler, const Kernel *kernel, const Range *range, void *out) {
    const Merge *merge = tiler->mix->merge;
    RowSum sum = {.row_count = merge->count,
                  .rows = tiler->rows,
                  .weights = merge->state->weights,
                  .factors = merge->state->figures->factors,
                  .vote = merge->rule.vote,
                  .normalizes = merge->rule.normalizes,
                  .divisor = divisor_of(merge),
                  .scale = merge->scale,
                  .base = tiler->base,
                  .out = tiler->spare};
    return tiler_walk(tiler, range, true, write_tile, &(Writer){kernel, sum, out});
}

/* Without a base, a merge is a weighted sum once its weights are known. */
static Error *add_sources(Tiler *tiler, const Kernel *kernel, const Range *range, uint8_t *out) {
    const Mix *mix = tiler->mix;
    for (uint64_t done = 0, step = tiler_step(tiler); done < range->count; done += step) {
        Range part;
        range_init(&part, range->box, range->first + done, min_u64(step, range->count - done));
        TRY(tiler_gather(tiler, &part));
        bool has_non_finite = false;
        KernelJob job = {.term_count = mix->term_count,
                         .inputs = tiler->inputs,
                         .dtypes = tiler->dtypes,
                         .weights = mix->merge->state->weights,
                         .divisor = 1,
                         .out_dtype = mix->dtype,
                         .out = out + done * dtype_size(mix->dtype),
                         .count = part.count,
                         .has_non_finite = mix->non_finite == NON_FINITE_ALLOW ? NULL : &has_non_finite};
        kernel->mix(&job);
        if (has_non_finite)
            TRY(non_finite_settle(mix, &job));
    }
    return NULL;
}

static Error *refuse_unexplained(Tiler *tiler, void *context) {
    (void)tiler, (void)context;
    return non_finite_unexplained();
}

Error *merge_compute(const Mix *mix, const Kernel *kernel, Reading *reading, const Range *range, void *out) {
    TRY(settle(mix, kernel, reading_cache(reading)));
    Tiler tiler;
    TRY(tiler_open(&tiler, mix, kernel, reading, mix->non_finite == NON_FINITE_SHARED));
    /* One flaw spoils the tally, and so every element. Loading it again names the source. */
    uint64_t flaw = mix->merge->state->figures->first_flaw;
    if (tiler.is_strict && flaw != NO_FLAW)
        return tiler_walk_span(&tiler, flaw, 1, false, refuse_unexplained, NULL);
    return mix->merge->has_base ? add_to_base(&tiler, kernel, range, out) : add_sources(&tiler, kernel, range, out);
}

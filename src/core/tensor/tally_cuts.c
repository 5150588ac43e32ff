/* Where to cut a tensor's elements, sorted by key, without sorting them. Histograms find the key at the cut, some bits
 * at a time. Counting the elements that have this key then finds the index at which they part. */
#include "core/tensor/merge_private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Wide digits save a pass, but their bins are dear for a small tensor or many cuts. */
enum { KEY_BITS = 31, WIDE_DIGIT = 16, NARROW_DIGIT = 11, MOST_WIDE_CUTS = 8 };

typedef enum { KEEP_FIRST_ABOVE, KEEP_LAST_ABOVE, KEEP_FIRST_BELOW } CutKind;

typedef struct {
    size_t source;
    CutKind kind;    /* which of the elements with its key are kept, and on which side of it the others are */
    uint64_t below;  /* how many lie below it, of those whose keys start as its does */
    uint64_t equal;  /* how many such there are */
    int32_t key;     /* as far as it is known */
    uint64_t passed; /* how many with its key are still to come before its index */
    uint64_t index;
    bool is_sought; /* the block of its index */
} Cut;

typedef struct {
    size_t count;
    Cut cuts[2 * MAX_MERGED_SOURCES];
    unsigned unknown_bits, digit_bits;
} Cuts;

static uint64_t share_of(double density, uint64_t count) {
    return min_u64((uint64_t)floor(density * (double)count), count);
}

static void keep_nothing(Figures *figures, size_t source) {
    figures->highs[source] = (Bound){-1, -1, 0};
}

static void add_cut(Cuts *cuts, size_t source, CutKind kind, uint64_t below) {
    cuts->cuts[cuts->count++] = (Cut){source, kind, .below = below};
}

static void list_cuts(Cuts *cuts, const Pass *pass, size_t source) {
    const Merge *merge = pass->mix->merge;
    const MergeTerm *term = &merge->terms[source];
    uint64_t count = mix_element_count(pass->mix), kept = share_of(term->density, count);
    if (term->density == 0 || (kept == 0 && merge->rule.sieve == SIEVE_BAND)) {
        keep_nothing(pass->figures, source);
    } else if (merge->rule.sieve == SIEVE_BAND) {
        uint64_t skipped = count - kept - min_u64(share_of(term->gamma, count), count - kept);
        if (skipped)
            add_cut(cuts, source, KEEP_LAST_ABOVE, skipped);
        if (skipped + kept < count)
            add_cut(cuts, source, KEEP_FIRST_BELOW, skipped + kept);
    } else {
        add_cut(cuts, source, KEEP_FIRST_ABOVE, count - max_u64(kept, 1));
    }
}

/* The last bin counts the elements at which the sources differ. */
static void add_digits(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
    (void)sums;
    const Cuts *cuts = pass->context;
    unsigned shift = cuts->unknown_bits - cuts->digit_bits;
    int32_t unknown = (int32_t)((1U << cuts->unknown_bits) - 1);
    for (size_t i = 0; i < cuts->count; i++) {
        const Cut *cut = &cuts->cuts[i];
        if (i == 0 || cut[-1].source != cut->source)
            bins[pass->bin_count - 1] += tiler_make_keys(tiler, cut->source);
        const int32_t *keys = tiler->keys;
        size_t count = tiler->count;
        if (cuts->unknown_bits < KEY_BITS) {
            count = tiler->kernel->select(keys, tiler->padded, cut->key, cut->key | unknown, tiler->selected);
            keys = tiler->selected;
        }
        uint64_t *own = bins + (i << cuts->digit_bits);
        for (size_t j = 0; j < count; j++)
            own[(keys[j] & unknown) >> shift]++;
    }
}

static void take_digits(Cuts *cuts, const uint64_t *bins) {
    cuts->unknown_bits -= cuts->digit_bits;
    for (size_t i = 0; i < cuts->count; i++) {
        Cut *cut = &cuts->cuts[i];
        const uint64_t *own = bins + (i << cuts->digit_bits);
        int32_t digit = 0;
        for (; digit + 1 < 1 << cuts->digit_bits && cut->below >= own[digit]; digit++)
            cut->below -= own[digit];
        cut->key |= digit << cuts->unknown_bits;
        cut->equal = own[digit];
    }
}

static void cut_among_differing(Cuts *cuts, const Pass *pass, uint64_t differing) {
    uint64_t kept = share_of(pass->mix->merge->terms[0].density, differing);
    cuts->cuts[0].below = mix_element_count(pass->mix) - kept;
    if (kept == 0) {
        keep_nothing(pass->figures, 0);
        cuts->count = 0;
    }
}

static Error *find_digits(Cuts *cuts, Pass pass) {
    bool is_wide = cuts->count <= MOST_WIDE_CUTS && mix_element_count(pass.mix) > 4ULL * SUM_BLOCK;
    cuts->digit_bits = min_u64(is_wide ? WIDE_DIGIT : NARROW_DIGIT, cuts->unknown_bits);
    pass.bin_count = (cuts->count << cuts->digit_bits) + 1;
    pass.bins = calloc(pass.bin_count, sizeof(uint64_t));
    if (!pass.bins)
        return error_no_memory();
    pass.add_tile = add_digits;
    Error *error = pass_run(&pass);
    if (!error && cuts->unknown_bits == KEY_BITS && pass.mix->merge->rule.sieve == SIEVE_VARIANCE)
        cut_among_differing(cuts, &pass, pass.bins[pass.bin_count - 1]);
    take_digits(cuts, pass.bins);
    free(pass.bins);
    return error;
}

static void count_equal(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
    (void)bins;
    const Cuts *cuts = pass->context;
    for (size_t i = 0; i < cuts->count; i++) {
        const Cut *cut = &cuts->cuts[i];
        if (!cut->is_sought)
            continue;
        tiler_make_keys(tiler, cut->source);
        sums[i][0] += (double)tiler->kernel->select(tiler->keys, tiler->padded, cut->key, cut->key, tiler->selected);
    }
}

static bool pass_equal(const Pass *pass, uint64_t block, const double *counts) {
    Cuts *cuts = pass->context;
    bool goes_on = false;
    for (size_t i = 0; i < cuts->count; i++) {
        Cut *cut = &cuts->cuts[i];
        if (!cut->is_sought)
            continue;
        cut->index = block * SUM_BLOCK;
        cut->is_sought = (uint64_t)counts[i] < cut->passed;
        cut->passed -= cut->is_sought ? (uint64_t)counts[i] : 0;
        goes_on |= cut->is_sought;
    }
    return goes_on;
}

static Error *find_index(Tiler *tiler, void *context) {
    Cut *cut = context;
    if (cut->passed)
        tiler_make_keys(tiler, cut->source);
    for (size_t j = 0; cut->passed && j < tiler->count; j++) {
        cut->passed -= tiler->keys[j] == cut->key;
        cut->index = tiler->first + j + 1;
    }
    return NULL;
}

static Error *find_indexes(Cuts *cuts, Pass pass) {
    bool is_any_sought = false;
    for (Cut *cut = cuts->cuts; cut < cuts->cuts + cuts->count; cut++) {
        cut->passed = cut->kind == KEEP_FIRST_ABOVE ? cut->equal - cut->below : cut->below;
        if (cut->passed == cut->equal) {
            cut->passed = 0;
            cut->index = UINT64_MAX;
        }
        cut->is_sought = cut->passed && mix_element_count(pass.mix) > SUM_BLOCK;
        is_any_sought |= cut->is_sought;
    }
    pass.sum_count = cuts->count;
    pass.add_tile = count_equal;
    pass.add_block = pass_equal;
    if (is_any_sought)
        TRY(pass_run(&pass));
    for (Cut *cut = cuts->cuts; cut < cuts->cuts + cuts->count; cut++) {
        if (cut->passed)
            TRY(pass_visit_block(&pass, cut->index / SUM_BLOCK, find_index, cut));
    }
    return NULL;
}

static void set_bound(Figures *figures, const Cut *cut) {
    if (cut->kind == KEEP_FIRST_ABOVE)
        figures->lows[cut->source] = (Bound){cut->key, cut->key + 1, cut->index};
    else if (cut->kind == KEEP_LAST_ABOVE)
        figures->lows[cut->source] = (Bound){cut->key + 1, cut->key, cut->index};
    else
        figures->highs[cut->source] = (Bound){cut->key, cut->key - 1, cut->index};
}

Error *find_bounds(Pass pass) {
    const Merge *merge = pass.mix->merge;
    Sieve sieve = merge->rule.sieve;
    if (sieve != SIEVE_TOP && sieve != SIEVE_BAND && sieve != SIEVE_VARIANCE)
        return NULL;
    Cuts cuts = {.unknown_bits = KEY_BITS};
    pass.context = &cuts;
    for (size_t source = 0; source < (sieve == SIEVE_VARIANCE ? 1 : merge->count); source++) {
        pass.figures->lows[source] = (Bound){0};
        pass.figures->highs[source] = (Bound){INT32_MAX, INT32_MAX, 0};
        if (term_is_sifted(merge, source))
            list_cuts(&cuts, &pass, source);
    }
    while (cuts.count && cuts.unknown_bits)
        TRY(find_digits(&cuts, pass));
    TRY(find_indexes(&cuts, pass));
    for (size_t i = 0; i < cuts.count; i++)
        set_bound(pass.figures, &cuts.cuts[i]);
    return NULL;
}

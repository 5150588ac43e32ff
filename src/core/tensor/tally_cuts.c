/* Where to cut a tensor's elements, sorted by key, without sorting them. Histograms find the key at the cut, some bits
 * at a time. Counting the elements that have this key then finds the index at which they part. */
#include "core/tensor/merge_private.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Wide digits save a pass, but their bins are dear for a small tensor or many cuts. */
enum { KEY_BITS = 31, WIDE_DIGIT = 16, NARROW_DIGIT = 11, MOST_WIDE_CUTS = 8, MOST_NARROW_BLOCKS = 4 };
enum { BIN_GAP = 8, ZONES = 256 };

/* Which of the elements with a cut's key are kept, and on which side of it the other kept ones lie. */
typedef enum { KEEP_FIRST_ABOVE, KEEP_LAST_ABOVE, KEEP_FIRST_BELOW } CutKind;

typedef struct {
    size_t source;
    CutKind kind;
    int32_t key;           /* as far as it is known */
    uint64_t equal, below; /* how many keys start as this one does, and how many of those lie below the cut */
    /* How many elements have its key in each equal part of the tensor. The last histogram gives these for a key that
     * ends in zeros, as those of bfloat16 sources do. */
    uint64_t zones[ZONES];
    bool has_zones;
    uint64_t index, unpassed; /* where the search for it stands, and how many with its key are still to come */
} Cut;

typedef struct {
    size_t count;
    unsigned unknown_bits, digit_bits;
    Cut cuts[];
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

/* The gap keeps the busy bins of one cut out of the cache sets of another's. */
static uint64_t *bins_of(const Cuts *cuts, uint64_t *bins, size_t cut) {
    return bins + cut * ((1U << cuts->digit_bits) + BIN_GAP);
}

/* The last bin counts the elements at which the sources differ. Each cut's sum counts the digits that are 0. */
static void add_digits(const Pass *pass, Tiler *tiler, Lanes *sums, uint64_t *bins) {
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
        uint64_t *own = bins_of(cuts, bins, i), zeros = own[0];
#pragma GCC unroll 4
        for (size_t j = 0; j < count; j++)
            own[(uint32_t)(keys[j] & unknown) >> shift]++;
        sums[i][0] += (double)(own[0] - zeros);
    }
}

static uint64_t block_count(const Pass *pass) {
    return divide_up(mix_element_count(pass->mix), SUM_BLOCK);
}

static void add_to_zones(const Pass *pass, uint64_t block, const double *zeros) {
    Cuts *cuts = pass->context;
    for (size_t i = 0; i < cuts->count; i++)
        cuts->cuts[i].zones[block / divide_up(block_count(pass), ZONES)] += (uint64_t)zeros[i];
}

static void take_digits(Cuts *cuts, uint64_t *bins) {
    cuts->unknown_bits -= cuts->digit_bits;
    for (size_t i = 0; i < cuts->count; i++) {
        Cut *cut = &cuts->cuts[i];
        const uint64_t *own = bins_of(cuts, bins, i);
        int32_t digit = 0;
        for (; digit + 1 < 1 << cuts->digit_bits && cut->below >= own[digit]; digit++)
            cut->below -= own[digit];
        cut->key |= digit << cuts->unknown_bits;
        cut->equal = own[digit];
        cut->has_zones = digit == 0;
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

/* Once the keys are known, this only fills in the zones. */
static Error *find_digits(Cuts *cuts, Pass pass) {
    bool is_wide = cuts->count <= MOST_WIDE_CUTS && block_count(&pass) > MOST_NARROW_BLOCKS;
    cuts->digit_bits = min_u64(is_wide ? WIDE_DIGIT : NARROW_DIGIT, cuts->unknown_bits);
    pass.bin_count = cuts->count * ((1U << cuts->digit_bits) + BIN_GAP) + 1;
    pass.bins = calloc(pass.bin_count, sizeof(uint64_t));
    if (!pass.bins)
        return error_no_memory();
    for (size_t i = 0; i < cuts->count; i++)
        memset(cuts->cuts[i].zones, 0, sizeof cuts->cuts[i].zones);
    pass.sum_count = cuts->count;
    pass.add_tile = add_digits;
    pass.add_block = add_to_zones;
    Error *error = pass_run(&pass);
    if (!error && cuts->unknown_bits == KEY_BITS && pass.mix->merge->rule.sieve == SIEVE_VARIANCE)
        cut_among_differing(cuts, &pass, pass.bins[pass.bin_count - 1]);
    take_digits(cuts, pass.bins);
    free(pass.bins);
    return error;
}

/* How many of the elements with its key come before its index. */
static uint64_t count_earlier(const Cut *cut) {
    return cut->kind == KEEP_FIRST_ABOVE ? cut->equal - cut->below : cut->below;
}

static bool parts_equal_keys(const Cut *cut) {
    return count_earlier(cut) > 0 && count_earlier(cut) < cut->equal;
}

static Error *pass_equal_keys(Tiler *tiler, void *context) {
    Cut *cut = context;
    if (cut->unpassed)
        tiler_make_keys(tiler, cut->source);
    for (size_t j = 0; cut->unpassed && j < tiler->count; j++) {
        cut->unpassed -= tiler->keys[j] == cut->key;
        cut->index = tiler->first + j + 1;
    }
    return NULL;
}

static Error *find_index(Cut *cut, const Pass *pass) {
    cut->index = count_earlier(cut) ? UINT64_MAX : 0;
    cut->unpassed = parts_equal_keys(cut) ? count_earlier(cut) : 0;
    uint64_t blocks = block_count(pass), zone = 0;
    for (; cut->has_zones && zone + 1 < ZONES && cut->zones[zone] < cut->unpassed; zone++)
        cut->unpassed -= cut->zones[zone];
    for (uint64_t block = zone * divide_up(blocks, ZONES); cut->unpassed && block < blocks; block++)
        TRY(pass_visit_block(pass, block, pass_equal_keys, cut));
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

static Error *find_cuts(Cuts *cuts, Pass pass) {
    const Merge *merge = pass.mix->merge;
    pass.context = cuts;
    for (size_t source = 0; source < (merge->rule.sieve == SIEVE_VARIANCE ? 1 : merge->count); source++) {
        pass.figures->lows[source] = (Bound){0};
        pass.figures->highs[source] = (Bound){INT32_MAX, INT32_MAX, 0};
        if (term_is_sifted(merge, source))
            list_cuts(cuts, &pass, source);
    }
    while (cuts->count && cuts->unknown_bits)
        TRY(find_digits(cuts, pass));
    bool lacks_zones = false;
    for (size_t i = 0; i < cuts->count; i++)
        lacks_zones |= parts_equal_keys(&cuts->cuts[i]) && !cuts->cuts[i].has_zones;
    if (lacks_zones && block_count(&pass) > 1)
        TRY(find_digits(cuts, pass));
    for (size_t i = 0; i < cuts->count; i++) {
        TRY(find_index(&cuts->cuts[i], &pass));
        set_bound(pass.figures, &cuts->cuts[i]);
    }
    return NULL;
}

Error *find_bounds(Pass pass) {
    Sieve sieve = pass.mix->merge->rule.sieve;
    if (sieve != SIEVE_TOP && sieve != SIEVE_BAND && sieve != SIEVE_VARIANCE)
        return NULL;
    Cuts *cuts = malloc(sizeof *cuts + 2 * pass.mix->merge->count * sizeof(Cut));
    if (!cuts)
        return error_no_memory();
    *cuts = (Cuts){.unknown_bits = KEY_BITS};
    Error *error = find_cuts(cuts, pass);
    free(cuts);
    return error;
}

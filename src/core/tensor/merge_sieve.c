/* Which elements of a tile are kept. */
#include "core/tensor/merge_private.h"

#include <math.h>
#include <string.h>

enum { DRAW_RANGE = 65536, SHORT_LINE = 32, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

bool term_is_sifted(const Merge *merge, size_t source) {
    return merge->rule.sieve != SIEVE_NONE && merge->terms[source].density < 1;
}

size_t tiler_make_keys(Tiler *tiler, size_t source) {
    const Merge *merge = tiler->mix->merge;
    bool is_shared = merge->rule.sieve == SIEVE_VARIANCE;
    size_t differing = is_shared ? tiler->kernel->variances(tiler->rows, merge->count, tiler->padded, tiler->spare) : 0;
    tiler->kernel->keys(is_shared ? tiler->spare : tiler->rows[source], tiler->padded, tiler->keys);
    for (size_t j = tiler->count; j < tiler->padded; j++)
        tiler->keys[j] = -1;
    return differing;
}

static int32_t bound_at(const Bound *bound, uint64_t index) {
    return index < bound->index ? bound->before : bound->after;
}

static void keep_within(Tiler *tiler, double *row, const Bound *low, const Bound *high) {
    uint64_t first = tiler->first, last = first + tiler->count - 1;
    if (bound_at(low, first) == bound_at(low, last) && bound_at(high, first) == bound_at(high, last)) {
        tiler->kernel->keep(row, tiler->keys, tiler->padded, bound_at(low, first), bound_at(high, first));
        return;
    }
    for (size_t j = 0; j < tiler->count; j++) {
        if (tiler->keys[j] < bound_at(low, first + j) || tiler->keys[j] > bound_at(high, first + j))
            row[j] = 0;
    }
}

static int32_t draw_limit(double chance) {
    return (int32_t)ceil(chance * DRAW_RANGE);
}

static void keep_at_random(Tiler *tiler, size_t source) {
    const Merge *merge = tiler->mix->merge;
    const MergeTerm *term = &merge->terms[source];
    int32_t *draws = tiler->keys + tiler->first % 4, limit = draw_limit(term->density);
    size_t count = tiler->padded + (tiler->first % 4 ? ROW_LANES : 0);
    tiler->kernel->draws(term->stream, tiler->first / 4, count, tiler->keys);
    if (merge->rule.sieve == SIEVE_RANKED && term->density > 0) {
        const int32_t *limits = tiler->limits + source * tiler->ranked_count + (tiler->first - tiler->ranked_first);
        for (size_t j = 0; j < tiler->count; j++)
            draws[j] -= limits[j];
        limit = 0;
    }
    tiler->kernel->keep(tiler->rows[source], draws, tiler->padded, INT32_MIN, limit - 1);
}

void tiler_sift(Tiler *tiler, const Figures *figures) {
    const Merge *merge = tiler->mix->merge;
    Sieve sieve = merge->rule.sieve;
    for (size_t i = 0; i < merge->count; i++) {
        if (!term_is_sifted(merge, i))
            continue;
        if (sieve == SIEVE_RANDOM || sieve == SIEVE_RANKED) {
            keep_at_random(tiler, i);
            continue;
        }
        size_t owner = sieve == SIEVE_VARIANCE ? 0 : i;
        if (owner == i)
            tiler_make_keys(tiler, i);
        keep_within(tiler, tiler->rows[i], &figures->lows[owner], &figures->highs[owner]);
    }
}

uint64_t merge_slab_size(const Tensor *tensor) {
    unsigned outer = tensor->rank > 1;
    return extent_volume(tensor->shape + outer, tensor->rank - outer);
}

static void sort_short(uint64_t *items, size_t count) {
    for (size_t i = 1; i < count; i++) {
        uint64_t item = items[i];
        size_t j = i;
        for (; j > 0 && items[j - 1] > item; j--)
            items[j] = items[j - 1];
        items[j] = item;
    }
}

static void sort_by_digit(const uint64_t *items, uint64_t *sorted, size_t count, unsigned shift) {
    uint32_t starts[DIGITS] = {0};
    for (size_t i = 0; i < count; i++)
        starts[(items[i] >> shift) % DIGITS]++;
    for (uint32_t digit = 0, start = 0; digit < DIGITS; digit++) {
        uint32_t size = starts[digit];
        starts[digit] = start;
        start += size;
    }
    for (size_t i = 0; i < count; i++)
        sorted[starts[(items[i] >> shift) % DIGITS]++] = items[i];
}

/* By their upper halves, keeping the order of equal ones. Gives whichever array holds the result. */
static const uint64_t *sort_by_key(uint64_t *items, uint64_t *spare, size_t count) {
    if (count <= SHORT_LINE) {
        sort_short(items, count);
        return items;
    }
    uint64_t differences = 0;
    for (size_t i = 0; i < count; i++)
        differences |= items[i] ^ items[0];
    /* The keys of 16-bit sources end in many zeros. */
    for (unsigned shift = 32; shift < 64 && differences >> shift; shift += DIGIT_BITS) {
        shift += (unsigned)__builtin_ctzll(differences >> shift);
        sort_by_digit(items, spare, count, shift);
        uint64_t *sorted = spare;
        spare = items;
        items = sorted;
    }
    return items;
}

static void fill_place_limits(int32_t *limits, const MergeTerm *term, size_t length) {
    limits[0] = draw_limit(term->density);
    for (size_t place = 0; length > 1 && place < length; place++)
        limits[place] =
            draw_limit(term->density - term->epsilon + 2 * term->epsilon * (double)place / (double)(length - 1));
}

/* Turns the keys along one line of the second axis into limits. */
static void rank_line(Tiler *tiler, int32_t *line, size_t length, size_t stride) {
    for (size_t i = 0; i < length; i++)
        tiler->sorting[i] = (uint64_t)line[i * stride] << 32 | i;
    const uint64_t *sorted = sort_by_key(tiler->sorting, tiler->sorting + length, length);
    for (size_t place = 0; place < length; place++)
        line[(uint32_t)sorted[place] * stride] = tiler->place_limits[place];
}

static Error *collect_keys(Tiler *tiler, void *context) {
    (void)context;
    for (size_t i = 0; i < tiler->mix->merge->count; i++) {
        tiler_make_keys(tiler, i);
        memcpy(tiler->limits + i * tiler->ranked_count + (tiler->first - tiler->ranked_first), tiler->keys,
               tiler->count * sizeof(int32_t));
    }
    return NULL;
}

Error *tiler_rank(Tiler *tiler, uint64_t first, uint64_t count) {
    if (first >= tiler->ranked_first && first + count <= tiler->ranked_first + tiler->ranked_count)
        return NULL;
    const Mix *mix = tiler->mix;
    uint64_t slab = merge_slab_size(mix->terms[0]), length = mix_rank(mix) > 1 ? mix_shape(mix)[1] : slab;
    tiler->ranked_first = first - first % slab;
    tiler->ranked_count = divide_up(first + count, slab) * slab - tiler->ranked_first;
    TRY(tiler_walk_span(tiler, tiler->ranked_first, tiler->ranked_count, false, collect_keys, NULL));
    for (size_t i = 0; i < mix->merge->count; i++) {
        int32_t *keys = tiler->limits + i * tiler->ranked_count;
        fill_place_limits(tiler->place_limits, &mix->merge->terms[i], length);
        for (uint64_t start = 0; term_is_sifted(mix->merge, i) && start < tiler->ranked_count; start += slab)
            for (uint64_t line = 0; line < slab / length; line++)
                rank_line(tiler, keys + start + line, length, slab / length);
    }
    return NULL;
}

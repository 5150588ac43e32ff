/* Averages of one 16-bit dtype, summed in float32. An element is accepted only with one of two proofs that it has the
 * bits of the binary64 formula; a vector with any other element is redone in binary64. Below, u = 2^-24, M is the
 * element's largest input magnitude, and W = sum |w / divisor|.
 *
 * By an interval. The float32 estimate q passes each product through at most D roundings: those of its group, one for
 * each further group, and one for the weight or the division. So it is within D*u*W*M of the real value, to first
 * order. The radius is (D + 2)*u*W*M: one more u for rounding q - radius and q + radius, and one that exceeds all the
 * rest together (second order terms, binary64's own error, raised weights and underflow, given the limits on M, W and
 * the term count). The formula's value lies strictly between the two ends, so if they round alike, it does too. Where M
 * is 0, the sum of signed zeros is the formula's, since every weight keeps its sign and the divisor is positive.
 *
 * By exactness, for the ties that no interval settles and that small whole weights make common. Inputs of p bits whose
 * exponents differ by at most e are whole multiples of one unit, and under 2^(p + e) of them. With sum |w| <= 2^b and
 * p + e + b <= 24, the sum s is exact in float32 as in binary64. Rounding s / divisor to either format can then mislead
 * the rounding to 16 bits only by landing on a midpoint m that it did not equal. But m has at most 12 bits and so has
 * the divisor, so m * divisor is a float32; any other float32 s is more than u above it, relatively, or at least u
 * below it, which is farther than rounding moves a value towards m. */
#pragma once

#include "core/kernel/x86_wide.h"

#define STEP (LINE_BYTES / 2)
#define TILE 2048
#define MAX_TERMS 4096
#define WHOLE_BITS 12
#define LEAST_WEIGHT 0x1p-60

typedef struct {
    Bits spread;       /* the largest e, shifted to the exponent's place; if is_whole */
    Singles divisor;   /* if is_whole */
    Singles tolerance; /* the radius is this times M */
    bool is_whole;     /* the weights are whole multiples of a power of two; otherwise they include the divisor */
    bool divides;      /* if is_whole; a divisor that is a power of two goes into the weights, exactly */
    bool may_overflow; /* from proven elements, which are finite and, for bfloat16, far from its limit */
    float weights[MAX_TERMS];
} Plan;

/* LANES elements: for float16 the low and the high half, for bfloat16 the even and the odd ones. */
typedef struct {
    Singles a, b;
} Floats;

typedef struct {
    Floats sum;
    Bits largest;  /* magnitude, as bits */
    Bits smallest; /* magnitude less one, so that zeros wrap round and do not count */
} Partial;

/* The largest power of two that divides a normal value. */
static double lowest_bit(double value) {
    int exponent;
    uint64_t significand = (uint64_t)(fabs(frexp(value, &exponent)) * 0x1p53);
    return ldexp(1, exponent - 53 + __builtin_ctzll(significand));
}

VECTOR static bool plan_whole_weights(const KernelJob *job, double total, Plan *plan) {
    double unit = INFINITY;
    for (size_t term = 0; term < job->term_count; term++) {
        if (!isnormal(job->weights[term]))
            return false;
        unit = fmin(unit, lowest_bit(job->weights[term]));
        if (total > unit * (1 << WHOLE_BITS))
            return false;
    }
    if (job->divisor >= lowest_bit(job->divisor) * (1 << WHOLE_BITS))
        return false;
    plan->divides = job->divisor != lowest_bit(job->divisor);
    for (size_t term = 0; term < job->term_count; term++)
        plan->weights[term] = (float)(job->weights[term] / (plan->divides ? unit : job->divisor));
    int precision = job->out_dtype == DTYPE_F16 ? 11 : 8, weight_bits = 0;
    while (total > unit * (1 << weight_bits))
        weight_bits++;
    plan->spread = splat_16((24 - precision - weight_bits) << (precision - 1));
    plan->divisor = OP(set1_ps)((float)(job->divisor / unit));
    return true;
}

VECTOR static bool plan_make(const KernelJob *job, Plan *plan) {
    double total = 0;
    for (size_t term = 0; term < job->term_count; term++)
        total += fabs(job->weights[term]);
    double gain = total / job->divisor;
    if (job->term_count > MAX_TERMS || !(job->divisor >= 0x1p-100 && job->divisor <= 0x1p100) ||
        !(gain >= 0x1p-16 && gain <= 0x1p16))
        return false;
    size_t depth = min_u64(job->term_count, GROUP_TERMS) + divide_up(job->term_count, GROUP_TERMS);
    plan->tolerance = OP(set1_ps)((float)((double)(depth + 2) * 0x1p-24 * gain));
    /* 65504 rounds to infinity only once it has grown by 2^-12. */
    plan->may_overflow = job->out_dtype == DTYPE_F16 && gain > 1 + 0x1p-13;
    plan->spread = (Bits){0};
    plan->divisor = OP(set1_ps)(1);
    plan->is_whole = plan_whole_weights(job, total, plan);
    for (size_t term = 0; !plan->is_whole && term < job->term_count; term++) {
        double weight = job->weights[term] / job->divisor;
        plan->weights[term] = (float)(fabs(weight) < LEAST_WEIGHT ? copysign(LEAST_WEIGHT, weight) : weight);
    }
    return true;
}

VECTOR INLINE Floats widen(DType dtype, Bits bits) {
    if (dtype == DTYPE_F16)
        return (Floats){OP(cvtph_ps)(low_half(bits)), OP(cvtph_ps)(high_half(bits))};
    return (Floats){(Singles)(OP(slli_epi32)(bits, 16)), (Singles)(bits & splat_32(~0xFFFF))};
}

VECTOR INLINE Bits narrow(DType dtype, Floats value) {
    if (dtype == DTYPE_F16)
        return floats_to_f16(value.a, value.b);
    return interleave_high_halves(bf16_in_high_halves(value.a), bf16_in_high_halves(value.b));
}

/* Either way on a tie, which is enough for an end of an open interval. */
VECTOR INLINE Bits narrow_end(DType dtype, Singles a, Singles b) {
    if (dtype == DTYPE_F16)
        return floats_to_f16(a, b);
    Bits half = splat_32(0x8000);
    return interleave_high_halves(OP(add_epi32)((Bits)a, half), OP(add_epi32)((Bits)b, half));
}

VECTOR INLINE void partial_add(DType dtype, bool is_whole, bool is_first, Partial *partial, const uint8_t *at,
                               Singles weight) {
    Bits bits = load_bits(at), magnitude = bits & splat_16(0x7FFF);
    /* Converting from memory saves a shuffle. */
    Floats x = dtype == DTYPE_F16 ? (Floats){OP(cvtph_ps)(load_half(at)), OP(cvtph_ps)(load_half(at + sizeof(Half)))}
                                  : widen(dtype, bits);
    partial->sum.a = OP(fmadd_ps)(weight, x.a, partial->sum.a);
    partial->sum.b = OP(fmadd_ps)(weight, x.b, partial->sum.b);
    Bits less_one = OP(add_epi16)(magnitude, OP(set1_epi16)(-1));
    partial->largest = is_first ? magnitude : OP(max_epu16)(partial->largest, magnitude);
    if (is_whole)
        partial->smallest = is_first ? less_one : OP(min_epu16)(partial->smallest, less_one);
}

VECTOR INLINE void partial_merge(bool is_whole, Partial *partial, const Partial *other) {
    partial->sum.a += other->sum.a;
    partial->sum.b += other->sum.b;
    partial->largest = OP(max_epu16)(partial->largest, other->largest);
    if (is_whole)
        partial->smallest = OP(min_epu16)(partial->smallest, other->smallest);
}

/* The tests below give 0 in the lanes that pass. */
VECTOR INLINE Bits excess(Bits value, Bits limit) {
    return OP(subs_epu16)(value, limit);
}

/* Passes what is finite and, for bfloat16, within 2^-60 to 2^60: far from float32's underflow and overflow. */
VECTOR INLINE Bits extremeness(DType dtype, Bits smallest, Bits largest) {
    if (dtype == DTYPE_F16)
        return excess(largest, splat_16(0x7BFF));
    return excess(largest, splat_16((127 + 60) << 7)) | excess(splat_16((127 - 60) << 7), smallest);
}

/* Magnitudes whose bits differ by at most e << (p - 1) have exponents that differ by at most e. */
VECTOR INLINE Bits inexactness(DType dtype, const Plan *plan, const Partial *partial) {
    return excess(excess(partial->largest, partial->smallest), plan->spread) |
           extremeness(dtype, partial->smallest, partial->largest);
}

/* Stores LANES elements, and says whether all are proven. */
VECTOR INLINE bool partial_finish(DType dtype, bool is_whole, const Plan *plan, const Partial *partial, uint8_t *out) {
    Floats q = partial->sum;
    Bits inexact = is_whole ? inexactness(dtype, plan, partial) : partial->largest;
    if (is_whole) {
        if (plan->divides)
            q = (Floats){q.a / plan->divisor, q.b / plan->divisor};
        store_bits(out, narrow(dtype, q));
        if (is_all_zero(inexact))
            return true;
    }
    Floats m = widen(dtype, partial->largest);
    Singles tolerance = plan->tolerance;
    Bits below = narrow_end(dtype, OP(fnmadd_ps)(tolerance, m.a, q.a), OP(fnmadd_ps)(tolerance, m.b, q.b));
    Bits above = narrow_end(dtype, OP(fmadd_ps)(tolerance, m.a, q.a), OP(fmadd_ps)(tolerance, m.b, q.b));
    if (!is_whole)
        store_bits(out, below);
    return is_all_zero(
        OP(min_epu16)(inexact, (below ^ above) | extremeness(dtype, partial->largest, partial->largest)));
}

typedef struct {
    size_t start, end;
    Partial carried[TILE / LANES];
    size_t unproven[TILE / LANES], unproven_count;
} Tile;

/* Adds a group of terms to what earlier groups carried, a cache line of each at a time. The last writes the output. */
VECTOR INLINE void add_group(DType dtype, bool is_whole, const KernelJob *job, const Plan *plan, size_t first,
                             size_t count, Tile *tile) {
    const uint8_t *inputs[GROUP_TERMS];
    Singles weights[GROUP_TERMS];
    for (size_t term = 0; term < count; term++) {
        inputs[term] = job->inputs[first + term];
        weights[term] = OP(set1_ps)(plan->weights[first + term]);
    }
    uint8_t *out = first + count == job->term_count ? job->out : NULL;
    Partial *carried = tile->carried;
    Singles zero = OP(set1_ps)(-0.0F);
    for (size_t line = tile->start, end = tile->end; line < end; line += STEP) {
#pragma GCC unroll 2
        for (size_t part = 0; part < STEP / LANES; part++, carried++) {
            size_t index = line + part * LANES;
            Partial partial = {{zero, zero}, (Bits){0}, OP(set1_epi16)(-1)};
#pragma GCC unroll 4
            for (size_t term = 0; term < count; term++) {
                if (part == 0)
                    prefetch_ahead(inputs[term] + 2 * index);
                partial_add(dtype, is_whole, term == 0, &partial, inputs[term] + 2 * index, weights[term]);
            }
            if (first > 0)
                partial_merge(is_whole, &partial, carried);
            if (!out)
                *carried = partial;
            else if (!partial_finish(dtype, is_whole, plan, &partial, out + 2 * index))
                tile->unproven[tile->unproven_count++] = index;
        }
    }
}

/* Stops early, for binary64 to go on, once most of a tile had to be redone: weights such as tenths make near ties. */
VECTOR INLINE size_t mix_tiles(DType dtype, bool is_whole, const KernelJob *job, const Plan *plan) {
    size_t end = job->count - job->count % STEP;
    Tile tile;
    tile.end = tile.unproven_count = 0;
    while (tile.end < end && tile.unproven_count <= TILE / LANES / 2) {
        tile.start = tile.end;
        tile.end = min_u64(tile.start + TILE, end);
        tile.unproven_count = 0;
        for (size_t first = 0; first < job->term_count; first += GROUP_TERMS) {
            /* With a constant count the loop over terms is unrolled, and pointers and weights stay in registers. */
            if (first + GROUP_TERMS <= job->term_count)
                add_group(dtype, is_whole, job, plan, first, GROUP_TERMS, &tile);
            else
                add_group(dtype, is_whole, job, plan, first, job->term_count - first, &tile);
        }
        for (size_t i = 0; i < tile.unproven_count; i++)
            mix_wide(job, tile.unproven[i], tile.unproven[i] + LANES);
        if (plan->may_overflow)
            watch_output(job, tile.start, tile.end);
    }
    return tile.end;
}

/* Returns how many leading elements it did. */
VECTOR static size_t mix_narrow(const KernelJob *job) {
    Plan plan;
    if (job->count < STEP || !plan_make(job, &plan))
        return 0;
    if (job->out_dtype == DTYPE_F16)
        return plan.is_whole ? mix_tiles(DTYPE_F16, true, job, &plan) : mix_tiles(DTYPE_F16, false, job, &plan);
    return plan.is_whole ? mix_tiles(DTYPE_BF16, true, job, &plan) : mix_tiles(DTYPE_BF16, false, job, &plan);
}

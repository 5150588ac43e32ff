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
#include "core/kernel/kernel_private.h"

#if defined(__x86_64__)
#include "core/kernel/avx2.h"
#include "core/kernel/finite.h"

#include <math.h>

#define LANES 16
#define STEP (2 * LANES)
#define TILE 2048
#define MAX_TERMS 4096
#define WHOLE_BITS 12
#define LEAST_WEIGHT 0x1p-60

typedef struct {
    __m256i spread;    /* the largest e, shifted to the exponent's place; if is_whole */
    __m256 divisor;    /* if is_whole */
    __m256 tolerance;  /* the radius is this times M */
    bool is_whole;     /* the weights are whole multiples of a power of two; otherwise they include the divisor */
    bool divides;      /* if is_whole; a divisor that is a power of two goes into the weights, exactly */
    bool may_overflow; /* from proven elements, which are finite and, for bfloat16, far from its limit */
    float weights[MAX_TERMS];
} Plan;

/* Sixteen elements: for float16 the low and the high eight, for bfloat16 the even and the odd ones. */
typedef struct {
    __m256 a, b;
} Floats;

typedef struct {
    Floats sum;
    __m256i largest;  /* magnitude, as bits */
    __m256i smallest; /* magnitude less one, so that zeros wrap round and do not count */
} Partial;

/* The largest power of two that divides a normal value. */
static double lowest_bit(double value) {
    int exponent;
    uint64_t significand = (uint64_t)(fabs(frexp(value, &exponent)) * 0x1p53);
    return ldexp(1, exponent - 53 + __builtin_ctzll(significand));
}

AVX2 static bool plan_whole_weights(const KernelJob *job, double total, Plan *plan) {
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
    plan->divisor = _mm256_set1_ps((float)(job->divisor / unit));
    return true;
}

AVX2 static bool plan_make(const KernelJob *job, Plan *plan) {
    double total = 0;
    for (size_t term = 0; term < job->term_count; term++)
        total += fabs(job->weights[term]);
    double gain = total / job->divisor;
    if (job->term_count > MAX_TERMS || !(job->divisor >= 0x1p-100 && job->divisor <= 0x1p100) ||
        !(gain >= 0x1p-16 && gain <= 0x1p16))
        return false;
    size_t depth = min_u64(job->term_count, GROUP_TERMS) + divide_up(job->term_count, GROUP_TERMS);
    plan->tolerance = _mm256_set1_ps((float)((double)(depth + 2) * 0x1p-24 * gain));
    /* 65504 rounds to infinity only once it has grown by 2^-12. */
    plan->may_overflow = job->out_dtype == DTYPE_F16 && gain > 1 + 0x1p-13;
    plan->spread = _mm256_setzero_si256();
    plan->divisor = _mm256_set1_ps(1);
    plan->is_whole = plan_whole_weights(job, total, plan);
    for (size_t term = 0; !plan->is_whole && term < job->term_count; term++) {
        double weight = job->weights[term] / job->divisor;
        plan->weights[term] = (float)(fabs(weight) < LEAST_WEIGHT ? copysign(LEAST_WEIGHT, weight) : weight);
    }
    return true;
}

AVX2 INLINE Floats widen(DType dtype, __m256i bits) {
    if (dtype == DTYPE_F16)
        return (Floats){_mm256_cvtph_ps(_mm256_castsi256_si128(bits)),
                        _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
    return (Floats){_mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)), _mm256_castsi256_ps(bits & splat_32(~0xFFFF))};
}

AVX2 INLINE __m256i interleave_high_halves(__m256i even, __m256i odd) {
    return _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xAA);
}

AVX2 INLINE __m256i narrow(DType dtype, Floats value) {
    if (dtype == DTYPE_F16)
        return floats_to_f16(value.a, value.b);
    return interleave_high_halves(bf16_in_high_halves(value.a), bf16_in_high_halves(value.b));
}

/* Either way on a tie, which is enough for an end of an open interval. */
AVX2 INLINE __m256i narrow_end(DType dtype, __m256 a, __m256 b) {
    if (dtype == DTYPE_F16)
        return floats_to_f16(a, b);
    __m256i half = splat_32(0x8000);
    return interleave_high_halves(_mm256_add_epi32(_mm256_castps_si256(a), half),
                                  _mm256_add_epi32(_mm256_castps_si256(b), half));
}

AVX2 INLINE void partial_add(DType dtype, bool is_whole, bool is_first, Partial *partial, const uint8_t *at,
                             __m256 weight) {
    __m256i bits = load_256(at), magnitude = bits & splat_16(0x7FFF);
    /* Converting from memory saves a shuffle. */
    Floats x = dtype == DTYPE_F16 ? (Floats){_mm256_cvtph_ps(load_128(at)), _mm256_cvtph_ps(load_128(at + 16))}
                                  : widen(dtype, bits);
    partial->sum.a = _mm256_fmadd_ps(weight, x.a, partial->sum.a);
    partial->sum.b = _mm256_fmadd_ps(weight, x.b, partial->sum.b);
    __m256i less_one = _mm256_add_epi16(magnitude, _mm256_set1_epi16(-1));
    partial->largest = is_first ? magnitude : _mm256_max_epu16(partial->largest, magnitude);
    if (is_whole)
        partial->smallest = is_first ? less_one : _mm256_min_epu16(partial->smallest, less_one);
}

AVX2 INLINE void partial_merge(bool is_whole, Partial *partial, const Partial *other) {
    partial->sum.a += other->sum.a;
    partial->sum.b += other->sum.b;
    partial->largest = _mm256_max_epu16(partial->largest, other->largest);
    if (is_whole)
        partial->smallest = _mm256_min_epu16(partial->smallest, other->smallest);
}

AVX2 INLINE bool all_lanes(__m256i mask) {
    return _mm256_movemask_epi8(mask) == -1;
}

/* The tests below give 0 in the lanes that pass. */
AVX2 INLINE __m256i excess(__m256i value, __m256i limit) {
    return _mm256_subs_epu16(value, limit);
}

AVX2 INLINE __m256i is_zero(__m256i value) {
    return _mm256_cmpeq_epi16(value, _mm256_setzero_si256());
}

/* Passes what is finite and, for bfloat16, within 2^-60 to 2^60: far from float32's underflow and overflow. */
AVX2 INLINE __m256i extremeness(DType dtype, __m256i smallest, __m256i largest) {
    if (dtype == DTYPE_F16)
        return excess(largest, splat_16(0x7BFF));
    return excess(largest, splat_16((127 + 60) << 7)) | excess(splat_16((127 - 60) << 7), smallest);
}

/* Magnitudes whose bits differ by at most e << (p - 1) have exponents that differ by at most e. */
AVX2 INLINE __m256i inexactness(DType dtype, const Plan *plan, const Partial *partial) {
    return excess(excess(partial->largest, partial->smallest), plan->spread) |
           extremeness(dtype, partial->smallest, partial->largest);
}

/* Stores sixteen elements, and says whether all are proven. */
AVX2 INLINE bool partial_finish(DType dtype, bool is_whole, const Plan *plan, const Partial *partial, uint8_t *out) {
    Floats q = partial->sum;
    __m256i exact = is_zero(is_whole ? inexactness(dtype, plan, partial) : partial->largest);
    if (is_whole) {
        if (plan->divides)
            q = (Floats){q.a / plan->divisor, q.b / plan->divisor};
        store_256(out, narrow(dtype, q));
        if (all_lanes(exact))
            return true;
    }
    Floats m = widen(dtype, partial->largest);
    __m256 tolerance = plan->tolerance;
    __m256i below = narrow_end(dtype, _mm256_fnmadd_ps(tolerance, m.a, q.a), _mm256_fnmadd_ps(tolerance, m.b, q.b));
    __m256i above = narrow_end(dtype, _mm256_fmadd_ps(tolerance, m.a, q.a), _mm256_fmadd_ps(tolerance, m.b, q.b));
    if (!is_whole)
        store_256(out, below);
    return all_lanes(exact | is_zero((below ^ above) | extremeness(dtype, partial->largest, partial->largest)));
}

typedef struct {
    size_t start, end;
    Partial carried[TILE / LANES];
    size_t unproven[TILE / LANES], unproven_count;
} Tile;

/* Adds a group of terms to what earlier groups carried, a cache line of each at a time. The last writes the output. */
AVX2 INLINE void add_group(DType dtype, bool is_whole, const KernelJob *job, const Plan *plan, size_t first,
                           size_t count, Tile *tile) {
    const uint8_t *inputs[GROUP_TERMS];
    __m256 weights[GROUP_TERMS];
    for (size_t term = 0; term < count; term++) {
        inputs[term] = job->inputs[first + term];
        weights[term] = _mm256_set1_ps(plan->weights[first + term]);
    }
    uint8_t *out = first + count == job->term_count ? job->out : NULL;
    Partial *carried = tile->carried;
    __m256 zero = _mm256_set1_ps(-0.0F);
    for (size_t line = tile->start, end = tile->end; line < end; line += STEP) {
#pragma GCC unroll 2
        for (size_t half = 0; half < 2; half++, carried++) {
            size_t index = line + half * LANES;
            Partial partial = {{zero, zero}, _mm256_setzero_si256(), _mm256_set1_epi16(-1)};
#pragma GCC unroll 4
            for (size_t term = 0; term < count; term++) {
                if (half == 0)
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
AVX2 INLINE size_t mix_tiles(DType dtype, bool is_whole, const KernelJob *job, const Plan *plan) {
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
            avx2_mix_wide(job, tile.unproven[i], tile.unproven[i] + LANES);
        if (plan->may_overflow)
            watch_output(job, tile.start, tile.end);
    }
    return tile.end;
}

AVX2 size_t avx2_mix_narrow(const KernelJob *job) {
    Plan plan;
    if (job->count < STEP || !plan_make(job, &plan))
        return 0;
    if (job->out_dtype == DTYPE_F16)
        return plan.is_whole ? mix_tiles(DTYPE_F16, true, job, &plan) : mix_tiles(DTYPE_F16, false, job, &plan);
    return plan.is_whole ? mix_tiles(DTYPE_BF16, true, job, &plan) : mix_tiles(DTYPE_BF16, false, job, &plan);
}
#endif

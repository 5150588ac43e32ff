/* A merge's weights, from the dot products of its sources. No data is read here. */
#include "core/kernel/trigonometry.h"
#include "core/tensor/merge_private.h"

#include <math.h>
#include <string.h>

enum { KARCHER_STEPS = 10 };
#define KARCHER_TOLERANCE 1e-5

typedef double Vector[MAX_MERGED_SOURCES];

typedef struct {
    size_t count;
    const double *products;
    Vector norms, shares;
} Geometry;

static double clamp_cosine(double value) {
    return value > 1 ? 1 : value < -1 ? -1 : value;
}

static double at_least(double value, double least) {
    return value < least ? least : value;
}

/* Of source i with a weighted sum of the sources. */
static double dot_with(const Geometry *geometry, size_t i, const double *weights) {
    double sum = 0;
    for (size_t j = 0; j < geometry->count; j++)
        sum += geometry->products[i * geometry->count + j] * weights[j];
    return sum;
}

static double norm_of(const Geometry *geometry, const double *weights) {
    double square = 0;
    for (size_t i = 0; i < geometry->count; i++)
        square += weights[i] * dot_with(geometry, i, weights);
    return sqrt(at_least(square, 0));
}

static void weigh_slerp(const Geometry *geometry, bool is_nuslerp, double *weights) {
    double norms = 1, t = geometry->shares[1];
    for (size_t i = 0; i < 2; i++)
        norms *= is_nuslerp ? at_least(geometry->norms[i], 1e-7) : geometry->norms[i] <= 1e-8 ? 1 : geometry->norms[i];
    double likeness = clamp_cosine(geometry->products[1] / norms), angle = arc_cosine(likeness), spread = sine(angle);
    bool is_linear = is_nuslerp ? spread * spread <= 1e-12 : fabs(likeness) > 0.9995;
    weights[0] = is_linear ? 1 - t : sine((1 - t) * angle) / spread;
    weights[1] = is_linear ? t : sine(t * angle) / spread;
}

static void weigh_multislerp(const Geometry *geometry, double *weights) {
    double length = 0;
    for (size_t i = 0; i < geometry->count; i++) {
        weights[i] = geometry->shares[i] / (geometry->norms[i] + 1e-8);
        length += geometry->shares[i] * geometry->norms[i];
    }
    double norm = norm_of(geometry, weights);
    for (size_t i = 0; i < geometry->count; i++)
        weights[i] = norm < 1e-6 ? geometry->shares[i] : weights[i] / norm * length;
}

static void scale_vector(double *weights, size_t count, double divisor) {
    for (size_t i = 0; i < count; i++)
        weights[i] /= divisor;
}

/* units makes each source a unit vector, and is 0 for one that is too short. False once the mean has settled. */
static bool step_karcher(const Geometry *geometry, const double *units, double unit_count, double *mean) {
    Vector tangent = {0};
    double backwards = 0;
    for (size_t i = 0; i < geometry->count; i++) {
        double likeness = clamp_cosine(units[i] * dot_with(geometry, i, mean)), angle = arc_cosine(likeness);
        /* No direction leads to the point itself, nor to the one opposite. */
        if (units[i] == 0 || angle < KARCHER_TOLERANCE || angle > M_PI - KARCHER_TOLERANCE)
            continue;
        double pull = angle / sine(angle) / unit_count;
        tangent[i] = pull * units[i];
        backwards += pull * likeness;
    }
    for (size_t i = 0; i < geometry->count; i++)
        tangent[i] -= backwards * mean[i];
    double length = norm_of(geometry, tangent);
    if (length < KARCHER_TOLERANCE)
        return false;
    for (size_t i = 0; i < geometry->count; i++)
        mean[i] = mean[i] * cosine(length) + tangent[i] * sine(length) / length;
    scale_vector(mean, geometry->count, norm_of(geometry, mean));
    return true;
}

static void weigh_karcher(const Geometry *geometry, double *mean) {
    Vector units = {0};
    double unit_count = 0, length = 0;
    size_t first = 0;
    for (size_t i = 0; i < geometry->count; i++) {
        bool is_short = geometry->norms[i] <= KARCHER_TOLERANCE;
        mean[i] = units[i] = is_short ? 0 : 1 / geometry->norms[i];
        first += is_short && unit_count == 0;
        unit_count += !is_short;
        length += geometry->norms[i];
    }
    if (unit_count == 0)
        return;
    scale_vector(mean, geometry->count, unit_count);
    double norm = norm_of(geometry, mean);
    for (size_t i = 0; i < geometry->count; i++)
        mean[i] = norm < KARCHER_TOLERANCE ? (i == first) * units[i] : mean[i] / norm;
    for (int step = 0; step < KARCHER_STEPS && step_karcher(geometry, units, unit_count, mean); step++)
        continue;
    for (size_t i = 0; i < geometry->count; i++)
        mean[i] *= length / (double)geometry->count;
}

static void weigh_model_stock(const Geometry *geometry, double *weights) {
    size_t count = geometry->count;
    double sum = 0, pairs = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t j = i + 1; j < count; j++) {
            double norms = at_least(geometry->norms[i] * geometry->norms[j], 1e-6);
            sum += clamp_cosine(geometry->products[i * count + j] / norms);
            pairs++;
        }
    }
    double likeness = sum / pairs, divisor = 1 + (double)(count - 1) * likeness;
    for (size_t i = 0; i < count; i++)
        weights[i] = fabs(divisor) < 1e-6 ? 0 : likeness / divisor;
}

static void weigh_by_energy(const Mix *mix, const double *squares, double *weights) {
    size_t count = mix->merge->count;
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        weights[i] = squares[i] / (double)mix_element_count(mix);
        sum += weights[i];
    }
    for (size_t i = 0; i < count; i++)
        weights[i] = sum < 1e-6 ? 1 / (double)count : weights[i] / sum;
}

bool merge_needs_angles(const Merge *merge) {
    return merge->count > 1 && merge->rule.weighing != WEIGH_AS_GIVEN && merge->rule.weighing != WEIGH_BY_ENERGY;
}

static void weigh_by_angles(const Merge *merge, const double *products, double *weights) {
    Geometry geometry = {.count = merge->count, .products = products};
    double sum = 0;
    for (size_t i = 0; i < merge->count; i++) {
        geometry.norms[i] = sqrt(products[i * merge->count + i]);
        geometry.shares[i] = merge->terms[i].weight;
        sum += merge->terms[i].weight;
    }
    scale_vector(geometry.shares, merge->count, sum);
    Weighing weighing = merge->rule.weighing;
    if (weighing == WEIGH_MULTISLERP)
        weigh_multislerp(&geometry, weights);
    else if (weighing == WEIGH_KARCHER)
        weigh_karcher(&geometry, weights);
    else if (weighing == WEIGH_MODEL_STOCK)
        weigh_model_stock(&geometry, weights);
    else
        weigh_slerp(&geometry, weighing == WEIGH_NUSLERP, weights);
}

void merge_weigh(const Mix *mix, const Figures *figures, double *weights) {
    const Merge *merge = mix->merge;
    if (merge_needs_angles(merge))
        weigh_by_angles(merge, figures->products, weights);
    else if (merge->rule.weighing == WEIGH_BY_ENERGY)
        weigh_by_energy(mix, figures->products, weights);
    else
        for (size_t i = 0; i < merge->count; i++)
            weights[i] = merge->rule.weighing == WEIGH_AS_GIVEN ? merge->terms[i].weight : 1;
}

#include "flow/recipe/power_ema.h"
#include "checkpoint/naming/steps.h"
#include "core/kernel/power.h"

#include <inttypes.h>
#include <math.h>

/* Solving for them takes the cube of their number. */
enum { MOST_SNAPSHOTS = 1024 };
/* A snapshot that others explain but for this share of its squared norm would get a weight that is mostly rounding. */
#define LEAST_PIVOT 1e-10

/* An average up to a step, as a density over the steps. */
typedef struct {
    double step, exponent;
} Profile;

/* The g at which the profile's standard deviation is that share of its length. The share falls as g grows, and is
 * always below 1/g. */
static double exponent_for(double width) {
    double low = 0, high = 1 / width;
    for (double g = high / 2; g > low && g < high; g = low + (high - low) / 2)
        *((g + 1) / ((g + 2) * (g + 2) * (g + 3)) > width * width ? &low : &high) = g;
    return low;
}

/* The integral of the product of two densities. */
static double overlap(Profile a, Profile b) {
    Profile early = a.step <= b.step ? a : b, late = a.step <= b.step ? b : a;
    return (early.exponent + 1) * (late.exponent + 1) * power_of_fraction(early.step / late.step, late.exponent) /
           ((early.exponent + late.exponent + 1) * late.step);
}

/* Each plain checkpoint stands for the steps since the one before it. */
static Error *weigh_checkpoints(const Candidates *chosen, Profile target, double *weights) {
    FOR_EACH (own, *chosen) {
        int64_t before = 0;
        FOR_EACH (other, *chosen) {
            if (other != own && other->step == own->step)
                return error_hint(
                    error_new("%s and %s have the same step, so power-ema cannot weigh them", own->label, other->label),
                    "If they are EMA snapshots of different widths, give those with --source-ema.");
            before = other->step < own->step && other->step > before ? other->step : before;
        }
        *weights++ = power_of_fraction((double)own->step / target.step, target.exponent + 1) -
                     (before ? power_of_fraction((double)before / target.step, target.exponent + 1) : 0);
    }
    return NULL;
}

/* A width belongs to its source, whichever are selected. So the list follows the arguments as they were typed, or else
 * all the checkpoints that the one argument holds. */
static Error *find_width(const SourceSet *set, const Numbers *widths, const Candidate *candidate, double *width) {
    const Candidates *all = &set->candidates;
    size_t arguments = set->search->wanted.count, position = 0;
    bool is_by_checkpoint = arguments == 1 && widths->count == all->count;
    if (widths->count != 1 && widths->count != arguments && !is_by_checkpoint)
        return error_usage("the option source-ema has %zu values for %zu sources; give one for all, or one for each as "
                           "you typed them, selected or not",
                           widths->count, arguments == 1 ? all->count : arguments);
    while (is_by_checkpoint && position + 1 < all->count && all->items[position].save != candidate->save)
        position++;
    *width = widths->items[is_by_checkpoint || widths->count == 1 ? position : candidate->typed_at];
    return NULL;
}

/* The least-squares fit of the snapshots' profiles to the target, by Cholesky's method. */
static Error *fit(Arena *arena, const Candidates *chosen, const Profile *profiles, Profile target, double *weights) {
    size_t count = chosen->count;
    double *lower = NEW_ARRAY(arena, double, count *count);
    for (size_t i = 0; i < count; i++) {
        double *row = lower + i * count;
        for (size_t j = 0; j <= i; j++) {
            double whole = overlap(profiles[i], profiles[j]), rest = whole;
            for (size_t k = 0; k < j; k++)
                rest -= row[k] * lower[j * count + k];
            if (j == i && !(rest > whole * LEAST_PIVOT))
                return error_hint(
                    error_new("%s adds nothing to the snapshots before it: their steps and source-ema "
                              "are the same, or nearly",
                              chosen->items[i].label),
                    "Give each source its own width with --source-ema, or leave this one out with --skip.");
            row[j] = j == i ? sqrt(rest) : rest / lower[j * count + j];
        }
        weights[i] = overlap(profiles[i], target);
        for (size_t k = 0; k < i; k++)
            weights[i] -= row[k] * weights[k];
        weights[i] /= row[i];
    }
    for (size_t i = count; i-- > 0;) {
        for (size_t k = i + 1; k < count; k++)
            weights[i] -= lower[k * count + i] * weights[k];
        weights[i] /= lower[i * count + i];
    }
    return NULL;
}

static Error *weigh_snapshots(const Selection *selection, const Numbers *widths, Profile target, double *weights) {
    const Candidates *chosen = &selection->chosen;
    if (chosen->count > MOST_SNAPSHOTS)
        return error_hint(error_new("more than the limit of 1,024 sources for source-ema"), "Thin them with --every.");
    AUTO(arena) Arena *scratch = arena_new();
    Profile *profiles = NEW_ARRAY(scratch, Profile, chosen->count);
    for (size_t i = 0; i < chosen->count; i++) {
        double width = 0;
        TRY(find_width(selection->set, widths, &chosen->items[i], &width));
        profiles[i] = (Profile){(double)chosen->items[i].step, exponent_for(width)};
    }
    return fit(scratch, chosen, profiles, target, weights);
}

Error *power_ema_weights(const Selection *selection, const Options *options, double *weights) {
    Profile target = {.exponent = exponent_for(options->weighting.width)};
    FOR_EACH (candidate, selection->chosen) {
        if (candidate->step == NO_STEP)
            return error_hint(error_new("%s has no step, which power-ema needs", candidate->label),
                              "Put the step in its name, or give it a \"step\" in a recipe.");
        if (candidate->step == 0)
            return error_hint(
                error_new("%s has step 0, but power-ema counts from the start of training", candidate->label),
                "To leave it out: --min-step 1");
        target.step = fmax(target.step, (double)candidate->step);
    }
    if (options_has(options, OPTION_SOURCE_EMA))
        return weigh_snapshots(selection, &options->source_ema, target, weights);
    return weigh_checkpoints(&selection->chosen, target, weights);
}

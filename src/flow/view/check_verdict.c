/* From a check's figures to what they mean. */
#include "flow/view/check_private.h"
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Weights that are this many times the size of the others' have blown up. */
#define EXPLODED 10
enum { NAMED_LAYERS = 3 };

const char *verdict_name(Verdict verdict) {
    static const char *const names[] = {"sound", "diverged", "duplicate", "far"};
    return names[verdict];
}

static int compare_nan_last(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return isnan(a) || isnan(b) ? !isnan(b) - !isnan(a) : (a > b) - (a < b);
}

double median_of(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_nan_last);
    while (count && isnan(values[count - 1]))
        count--;
    return count ? values[(count - 1) / 2] : NAN;
}

const char *check_describe_non_finite(Arena *arena, const CheckedSource *source) {
    const NonFiniteCount *count = &source->non_finite;
    Text text = {.arena = arena};
    text_format(&text, "%" PRIu64 " %s value%s in \"%s\"", count->unshared,
                !count->nans         ? "infinite"
                : !count->infinities ? "NaN"
                                     : "NaN or infinite",
                count->unshared == 1 ? "" : "s", source->first_flawed);
    if (source->flawed_tensors > 1)
        text_format(&text, " and %zu more tensor%s", source->flawed_tensors - 1, source->flawed_tensors > 2 ? "s" : "");
    return text.data;
}

static void find_diverged(Arena *arena, Check *check) {
    double *norms = NEW_ARRAY(arena, double, check->sources.count);
    for (size_t i = 0; i < check->sources.count; i++)
        norms[i] = check->sources.items[i].norm;
    double usual = median_of(norms, check->sources.count);
    FOR_EACH (source, check->sources) {
        if (source->non_finite.unshared)
            FIND(arena, check, source->verdict = VERDICT_DIVERGED, "%s diverged: it holds %s", source->label,
                 check_describe_non_finite(arena, source));
        else if (usual > 0 && source->norm > EXPLODED * usual)
            FIND(arena, check, source->verdict = VERDICT_DIVERGED,
                 "%s diverged: its weights are %.3g times the size of the median source's", source->label,
                 source->norm / usual);
    }
    if (check->shared_nan)
        FIND(arena, check, VERDICT_SOUND, "every source holds NaN in \"%s\", and so will the average",
             check->shared_nan);
}

/* Beyond the reach of the pairs, equal sources still have sums that are equal to the last bit. */
static bool are_equal(const Check *check, size_t earlier, size_t later) {
    const CheckedSource *a = &check->sources.items[earlier], *b = &check->sources.items[later];
    if (!a->value_count || a->value_count != b->value_count || a->norm != b->norm)
        return false;
    return later - earlier <= check->reach ? check_distance(check, earlier, later) == 0
                                           : a->from_average == b->from_average;
}

static void find_duplicates(Arena *arena, Check *check) {
    for (size_t later = 0; later < check->sources.count; later++) {
        CheckedSource *source = &check->sources.items[later];
        for (size_t earlier = 0; earlier < later && source->verdict == VERDICT_SOUND; earlier++) {
            if (!are_equal(check, earlier, later))
                continue;
            source->other = earlier;
            FIND(arena, check, source->verdict = VERDICT_DUPLICATE, "%s duplicates %s, so those weights count twice",
                 source->label, check->sources.items[earlier].label);
        }
    }
}

/* A step to or from a source at fault says nothing about training. */
static void measure_movement(Arena *arena, Check *check) {
    const CheckedSource *sources = check->sources.items;
    double *steps = NEW_ARRAY(arena, double, check->sources.count);
    FOR_EACH (layer, check->layers) {
        size_t count = 0;
        for (size_t i = 1; i < check->sources.count; i++)
            if (sources[i - 1].verdict == VERDICT_SOUND && sources[i].verdict == VERDICT_SOUND)
                steps[count++] = layer->from_previous[i];
        layer->movement = share_of(median_of(steps, count), layer->norm);
    }
}

static void describe_movement(Arena *arena, Check *check) {
    Text most = {.arena = arena};
    size_t still = 0;
    bool *is_named = NEW_ARRAY(arena, bool, check->layers.count);
    for (size_t named = 0; named < NAMED_LAYERS; named++) {
        const CheckedLayer *best = NULL;
        FOR_EACH (layer, check->layers)
            if (!is_named[layer - check->layers.items] && layer->movement > (best ? best->movement : 0))
                best = layer;
        if (!best)
            break;
        is_named[best - check->layers.items] = true;
        text_format(&most, "%s%s (%s)", named ? ", " : "", best->name, check_percent(arena, best->movement));
    }
    FOR_EACH (layer, check->layers) {
        bool is_still = true;
        for (size_t i = 1; i < check->sources.count; i++)
            is_still &= layer->from_previous[i] == 0;
        still += is_still;
    }
    if (most.length && still)
        text_format(&most, "; %zu of %zu layers never change", still, check->layers.count);
    if (most.length)
        FIND(arena, check, VERDICT_SOUND, "moving most from one source to the next: %s", most.data);
}

static void advise(Arena *arena, Check *check) {
    Text skips = {.arena = arena};
    size_t sound = 0;
    FOR_EACH (source, check->sources) {
        if (source->verdict == VERDICT_SOUND)
            sound++;
        else
            skip_add_option(&skips, source->label);
    }
    check->advice = sound ? skips.data : NULL;
    if (sound == check->sources.count && !check->findings.count)
        FIND(arena, check, VERDICT_SOUND, "no source has diverged, duplicates another or lies far from the rest");
}

void check_judge(Arena *arena, Check *check) {
    find_diverged(arena, check);
    find_duplicates(arena, check);
    check_find_strangers(arena, check);
    advise(arena, check);
    measure_movement(arena, check);
    describe_movement(arena, check);
    if (!isnan(check->factors_error))
        FIND(arena, check, VERDICT_SOUND, "--lora factors would be off by %s of the update",
             check_percent(arena, check->factors_error));
    if (check->unread_sources)
        FIND(arena, check, VERDICT_SOUND, "not read: %zu source%s of weight 0", check->unread_sources,
             check->unread_sources == 1 ? "" : "s");
}

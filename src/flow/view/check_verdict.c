/* From a check's figures to what they mean. */
#include "flow/view/check_private.h"
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Weights that are this many times the size of the others' have blown up. */
#define EXPLODED 10
/* A source is far if its gap to the rest is this many times their width, and also this share of their size: the last
 * saves of a decaying schedule lie very close together, and that does not make the one before them a stranger. */
#define FAR_WIDTHS 4
#define FAR_SHARE 0.01
/* Models from one start keep a cosine near 1, and from different starts one near 0. */
#define RELATED_COSINE 0.5
enum { NAMED_LAYERS = 3 };

#define FIND(arena, check, verdict, ...) \
    VEC_PUSH(arena, &(check)->findings, (Finding){verdict, arena_format(arena, __VA_ARGS__)})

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
            FIND(arena, check, source->verdict = VERDICT_DUPLICATE, "%s duplicates %s, which so counts twice",
                 source->label, check->sources.items[earlier].label);
        }
    }
}

static double cosine(const Check *check, size_t a, size_t b) {
    double x = check->sources.items[a].norm, y = check->sources.items[b].norm, gap = check_distance(check, a, b);
    return x && y ? (x * x + y * y - gap * gap) / (2 * x * y) : 1;
}

/* The sound sources that belong together, gathered nearest first. */
typedef struct {
    Check *check;
    bool *is_member;
    double *gaps; /* from each source to its nearest member, which is its "other" */
    size_t count;
    double width, least_cosine;
} Group;

static bool is_outside(const Group *group, size_t source) {
    return group->check->sources.items[source].verdict == VERDICT_SOUND && !group->is_member[source];
}

static void join(Group *group, size_t source) {
    Check *check = group->check;
    if (group->count++)
        group->least_cosine = fmin(group->least_cosine, cosine(check, source, check->sources.items[source].other));
    group->is_member[source] = true;
    for (size_t i = 0; i < check->sources.count; i++) {
        double distance = check_distance(check, source, i);
        if (group->is_member[i]) {
            group->width = fmax(group->width, distance);
        } else if (is_outside(group, i) && distance < group->gaps[i]) {
            group->gaps[i] = distance;
            check->sources.items[i].other = source;
        }
    }
}

/* The source outside the group with the least finite value, or SIZE_MAX. */
static size_t least_outside(const Group *group, const double *values) {
    size_t best = SIZE_MAX;
    for (size_t i = 0; i < group->check->sources.count; i++)
        if (is_outside(group, i) && values[i] < (best == SIZE_MAX ? INFINITY : values[best]))
            best = i;
    return best;
}

/* The one with the least median distance to the others, which lies in the majority if there is one. */
static size_t most_central(Arena *arena, const Group *group) {
    const Check *check = group->check;
    size_t count = check->sources.count;
    double *medians = NEW_ARRAY(arena, double, count), *row = NEW_ARRAY(arena, double, count);
    for (size_t a = 0; a < count; a++) {
        size_t known = 0;
        for (size_t b = a - min_u64(a, check->reach); b < min_u64(count, a + check->reach + 1); b++)
            if (is_outside(group, b))
                row[known++] = b == a ? NAN : check_distance(check, a, b);
        medians[a] = median_of(row, known);
    }
    return least_outside(group, medians);
}

static bool is_far(const Group *group, size_t source) {
    const Check *check = group->check;
    size_t nearest = check->sources.items[source].other;
    double gap = group->gaps[source];
    if (gap > FAR_WIDTHS * group->width && gap > FAR_SHARE * check->sources.items[nearest].norm)
        return true;
    return !check->has_adapters && group->least_cosine >= RELATED_COSINE &&
           cosine(check, source, nearest) < RELATED_COSINE;
}

static void find_far(Arena *arena, Check *check) {
    size_t count = check->sources.count, sound = 0;
    Group group = {check, NEW_ARRAY(arena, bool, count), NEW_ARRAY(arena, double, count), .least_cosine = 1};
    for (size_t i = 0; i < count; i++) {
        sound += is_outside(&group, i);
        group.gaps[i] = INFINITY;
    }
    for (size_t next = most_central(arena, &group); next != SIZE_MAX; next = least_outside(&group, group.gaps)) {
        CheckedSource *source = &check->sources.items[next];
        if (group.count <= sound / 2 || !is_far(&group, next)) {
            join(&group, next);
            continue;
        }
        FIND(arena, check, source->verdict = VERDICT_FAR,
             "%s does not belong: it lies %s from the nearest of the rest, which lie within %s of each other",
             source->label, check_percent(arena, share_of(group.gaps[next], check->norm)),
             check_percent(arena, share_of(group.width, check->norm)));
    }
    if (!check->has_adapters && group.least_cosine < RELATED_COSINE)
        FIND(arena, check, VERDICT_SOUND,
             "some sources have little in common (cosine %.2f), as if trained from different starts; such weights "
             "seldom average well",
             group.least_cosine);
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
            command_add_skip(&skips, source->label);
    }
    check->advice = sound ? skips.data : NULL;
    if (sound == check->sources.count && !check->findings.count)
        FIND(arena, check, VERDICT_SOUND, "no source has diverged, duplicates another or lies far from the rest");
}

void check_judge(Arena *arena, Check *check) {
    find_diverged(arena, check);
    find_duplicates(arena, check);
    find_far(arena, check);
    advise(arena, check);
    describe_movement(arena, check);
    if (!isnan(check->factors_error))
        FIND(arena, check, VERDICT_SOUND, "--lora factors would be off by %s of the update",
             check_percent(arena, check->factors_error));
    if (check->unread_sources)
        FIND(arena, check, VERDICT_SOUND, "not read: %zu source%s of weight 0", check->unread_sources,
             check->unread_sources == 1 ? "" : "s");
}

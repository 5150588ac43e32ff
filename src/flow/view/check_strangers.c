/* Finding the sources that do not belong. The others are gathered into a group, nearest first, each by a link to its
 * nearest member. Once the group is a majority, a source that would need a far longer link than any so far stays out.
 */
#include "checkpoint/naming/steps.h"
#include "flow/view/check_private.h"

#include <math.h>

/* How many times the longest link is far: for a gap that is a fair share of the weights' norm, and for any gap. The
 * last saves of a cosine schedule move 7 times less than those before them. */
#define FAR_LINKS 3
#define FAIR_SHARE 0.05
#define VERY_FAR_LINKS 10
/* Weights that lie this share of their norm apart have little in common. */
#define UNRELATED_SHARE 0.5

typedef struct {
    Check *check;
    bool *is_member;
    double *gaps; /* from each source to its nearest member, which is its "other" */
    size_t count;
    double width, longest_link, longest_share;
    double most_steps; /* that a link spans */
} Group;

static bool is_outside(const Group *group, size_t source) {
    return group->check->sources.items[source].verdict == VERDICT_SOUND && !group->is_member[source];
}

/* To the nearest member; 0 if unknown. */
static double steps_of_gap(const Group *group, size_t index) {
    const CheckedSource *source = &group->check->sources.items[index];
    int64_t other = group->check->sources.items[source->other].step;
    return source->step == NO_STEP || other == NO_STEP ? 0 : fabs((double)source->step - (double)other);
}

static double share_of_gap(const Group *group, size_t index) {
    const CheckedSource *sources = group->check->sources.items;
    return share_of(group->gaps[index], fmax(sources[index].norm, sources[sources[index].other].norm));
}

static void join(Group *group, size_t source) {
    Check *check = group->check;
    if (group->count++) {
        group->longest_link = fmax(group->longest_link, group->gaps[source]);
        group->longest_share = fmax(group->longest_share, share_of_gap(group, source));
        group->most_steps = fmax(group->most_steps, steps_of_gap(group, source));
    }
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
            if (b != a && is_outside(group, b))
                row[known++] = check_distance(check, a, b);
        medians[a] = median_of(row, known);
    }
    return least_outside(group, medians);
}

static bool is_far(const Group *group, size_t source) {
    double gap = group->gaps[source], share = share_of_gap(group, source), usual = group->longest_link;
    /* More steps explain a longer way, as where a run's final save follows the one before it closely. */
    if (share < UNRELATED_SHARE && group->most_steps > 0)
        usual *= fmax(1, steps_of_gap(group, source) / group->most_steps);
    return gap > group->width && gap > usual * (share > FAIR_SHARE ? FAR_LINKS : VERY_FAR_LINKS);
}

void check_find_strangers(Arena *arena, Check *check) {
    size_t count = check->sources.count, sound = 0;
    Group group = {.check = check, .is_member = NEW_ARRAY(arena, bool, count), .gaps = NEW_ARRAY(arena, double, count)};
    for (size_t i = 0; i < count; i++) {
        sound += is_outside(&group, i);
        group.gaps[i] = INFINITY;
    }
    for (size_t next = most_central(arena, &group); next != SIZE_MAX; next = least_outside(&group, group.gaps)) {
        CheckedSource *source = &check->sources.items[next];
        if (group.count <= sound / 2 || !is_far(&group, next))
            join(&group, next);
        else
            FIND(arena, check, source->verdict = VERDICT_FAR,
                 "%s does not belong: it lies %s from the rest, each of which has a neighbour within %s", source->label,
                 check_percent(arena, share_of(group.gaps[next], check->norm)),
                 check_percent(arena, share_of(group.longest_link, check->norm)));
    }
    /* Adapters combine exactly, whatever their factors started from. */
    if (!check->has_adapters && group.longest_share > UNRELATED_SHARE)
        FIND(arena, check, VERDICT_SOUND,
             "some sources have little in common, as if trained from different starts; such weights seldom average "
             "well");
}

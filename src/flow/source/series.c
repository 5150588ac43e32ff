/* Splitting a folder's checkpoints into series, and finding the order in which each was saved. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static SeriesList split(Arena *arena, const Members *members, NameMask mask) {
    SeriesList all = {0};
    Map by_key = {0};
    FOR_EACH (each, *members) {
        Member *member = *each;
        const char *key = arena_format(arena, "%d%s", member->place.unit, name_masked(arena, member->name, mask));
        Series *series = map_get(&by_key, key);
        if (!series) {
            map_put(arena, &by_key, key, series = NEW(arena, Series));
            VEC_PUSH(arena, &all, series);
        }
        VEC_PUSH(arena, &series->members, member);
    }
    return all;
}

/* How many steps more than one member has. */
static size_t count_repeats(Arena *arena, const Members *members) {
    Map once = {0}, twice = {0};
    FOR_EACH (member, *members) {
        const int64_t *step = &(*member)->place.step;
        if (*step != NO_STEP && map_put_bytes(arena, &once, step, sizeof *step, step))
            map_put_bytes(arena, &twice, step, sizeof *step, step);
    }
    return twice.count;
}

/* "lr1_step100" and "lr2_step100" look alike, but where steps repeat, the numbers before them tell two runs apart. So
 * does the decay in "ema_0.999_100", though other names with a bare number may well be a soup. */
static SeriesList split_by_lead(Arena *arena, Series *series) {
    const Member *first = series->members.items[0];
    NameMask mask = first->place.unit == UNIT_NONE ? MASK_WHOLE_NUMBERS : MASK_COUNTERS;
    SeriesList parts = {0};
    if ((first->place.unit != UNIT_NONE || name_has_word(first->name, "ema")) &&
        count_repeats(arena, &series->members) >= 2)
        parts = split(arena, &series->members, mask);
    size_t long_ones = 0;
    FOR_EACH (part, parts)
        long_ones += (*part)->members.count > 1;
    if (long_ones < 2)
        return (SeriesList){arena_copy(arena, (Series *[]){series}, sizeof(Series *)), 1, 1};
    FOR_EACH (member, series->members)
        (*member)->series = name_masked(arena, (*member)->name, mask);
    return parts;
}

/* Beside "step_1000_512", "step_500_512" is step 500. */
static void settle_groups(const Members *members) {
    bool is_ungrouped = false;
    FOR_EACH (member, *members)
        is_ungrouped |= (*member)->place.is_ungrouped;
    FOR_EACH (member, *members) {
        if (is_ungrouped)
            (*member)->candidate.step = (*member)->place.step = (*member)->place.first_group;
    }
}

SeriesList series_split(Arena *arena, const Members *members) {
    SeriesList alike = split(arena, members, MASK_SERIES), all = {0};
    FOR_EACH (series, alike) {
        settle_groups(&(*series)->members);
        SeriesList parts = split_by_lead(arena, *series);
        FOR_EACH (part, parts)
            VEC_PUSH(arena, &all, *part);
    }
    return all;
}

static int compare_numbers(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int compare_steps(const void *left, const void *right) {
    const Member *a = *(Member *const *)left, *b = *(Member *const *)right;
    int order = compare_numbers(a->candidate.step, b->candidate.step);
    return order ? order : compare_numbers((int64_t)a->position, (int64_t)b->position);
}

void members_sort_by_step(Members *members) {
    if (members->count)
        qsort(members->items, members->count, sizeof(Member *), compare_steps);
}

/* "epoch_2_batch_100": the later number counts within the step. */
static bool counts_within(const Member *member) {
    return member->place.has_later_number && member->place.unit != UNIT_UPDATES && member->place.unit != UNIT_NONE;
}

static int compare_places(const void *left, const void *right) {
    const Member *a = *(Member *const *)left, *b = *(Member *const *)right;
    int order = compare_numbers(a->place.epoch, b->place.epoch);
    order = order ? order : compare_numbers(a->candidate.step, b->candidate.step);
    order = order || !counts_within(a) ? order : string_compare_natural(a->name, b->name);
    return order ? order : compare_steps(left, right);
}

bool series_sort(Members *members) {
    qsort(members->items, members->count, sizeof(Member *), compare_places);
    for (size_t i = 1; i < members->count; i++) {
        if (members->items[i]->candidate.step < members->items[i - 1]->candidate.step)
            return false;
    }
    return true;
}

const char *member_lead(Arena *arena, const Member *member) {
    return arena_substring(arena, member->series, strcspn(member->series, (const char[]){ANY_NUMBER, '\0'}));
}

int64_t member_modified_ns(const Member *member) {
    struct stat status;
    if (stat(save_path(member->candidate.save), &status) != 0)
        return 0;
    return status.st_mtim.tv_sec * 1000000000LL + status.st_mtim.tv_nsec;
}

/* A checkpoint that does not open states no step, so only its time can show that it is the save in progress. */
static bool is_being_written(const Member *broken, const Members *members) {
    bool has_sibling = false;
    int64_t time = member_modified_ns(broken);
    FOR_EACH (each, *members) {
        const Member *other = *each;
        if (!member_is_whole(other))
            continue;
        bool is_sibling = string_equal(other->series, broken->series);
        if (member_modified_ns(other) > time || (is_sibling && other->place.step > broken->place.step))
            return false;
        has_sibling |= is_sibling;
    }
    return has_sibling;
}

static int64_t stated(const Member *member, bool is_progress) {
    return is_progress ? member->facts.progress : member->facts.step;
}

Error *series_take_stated(Group *group, Members *members, bool is_progress, bool *is_stated) {
    Finder *finder = group->finder;
    Member *newest;
    TRY(finder_probe_newest(finder, members, &newest));
    *is_stated = newest && stated(newest, is_progress) != NO_STEP;
    if (!*is_stated)
        return NULL;
    TRY(finder_probe(finder, members->items, members->count));
    FOR_EACH (member, *members)
        *is_stated &= !member_is_whole(*member) || stated(*member, is_progress) != NO_STEP;
    for (size_t i = 0; *is_stated && i < members->count; i++) {
        Member *member = members->items[i];
        if (member_is_whole(member))
            member->candidate.step = stated(member, is_progress);
        else if (member->failure && is_being_written(member, members))
            finder_leave_out(finder, member, error_message(member->failure));
        else
            return finder_refuse_damaged(finder, member);
    }
    members_drop_out(members);
    return NULL;
}

/* The first that has the step of the one before it, or NULL. */
static Member *const *find_repeat(const Members *members) {
    for (size_t i = 1; i < members->count; i++) {
        if (members->items[i]->candidate.step == members->items[i - 1]->candidate.step)
            return &members->items[i];
    }
    return NULL;
}

static void forget_steps(const Members *members) {
    FOR_EACH (member, *members)
        (*member)->candidate.step = NO_STEP;
}

/* Names such as dates give an order but no step. */
static Error *order_without_steps(Group *group, Series *series) {
    Members *members = &series->members;
    bool is_stated;
    forget_steps(members);
    TRY(series_take_stated(group, members, true, &is_stated));
    /* "epoch_0.25" may be a fraction, or batch 25 and so later than "epoch_0.5". */
    for (size_t i = 1; !is_stated && i < members->count; i++) {
        if (members->items[i]->place.counter < members->items[i - 1]->place.counter)
            finder_doubt(group->finder, members->items[i - 1], members->items[i]);
    }
    Members sorted = {arena_copy(group->finder->arena, members->items, members->count * sizeof(Member *)),
                      members->count, members->count};
    members_sort_by_step(&sorted);
    series->is_soup = is_stated && find_repeat(&sorted);
    if (!series->is_soup)
        *members = sorted;
    return NULL;
}

/* A counter that starts again each epoch is no step. One that the files call global does not start again. */
static Error *order_by_epochs(Group *group, Series *series, bool *is_several_runs) {
    bool is_stated;
    forget_steps(&series->members);
    TRY(series_take_stated(group, &series->members, true, &is_stated));
    for (size_t i = 1; is_stated && i < series->members.count; i++)
        *is_several_runs |= series->members.items[i]->candidate.step < series->members.items[i - 1]->candidate.step;
    return NULL;
}

static Error *order_repeats(Group *group, Series *series, bool *is_several_runs) {
    Members *members = &series->members;
    const Member *first = members->items[0];
    bool is_stated = false, is_one_step = first->candidate.step == members->items[members->count - 1]->candidate.step;
    if (counts_within(first))
        return NULL;
    if (first->place.unit == UNIT_EPOCHS) {
        TRY(series_take_stated(group, members, true, &is_stated));
        members_sort_by_step(members);
    }
    Member *const *repeat = find_repeat(members);
    series->is_soup = repeat != NULL;
    if (repeat && !is_one_step) {
        *is_several_runs = first->place.unit != UNIT_NONE && first->place.unit != UNIT_EPOCHS &&
                           count_repeats(group->finder->arena, members) >= 2;
        finder_doubt(group->finder, repeat[-1], *repeat);
    }
    return NULL;
}

Error *series_order(Group *group, Series *series, bool *is_several_runs) {
    Members *members = &series->members;
    *is_several_runs = false;
    FOR_EACH (member, *members) {
        if ((*member)->candidate.step == NO_STEP)
            return order_without_steps(group, series);
    }
    if (!series_sort(members))
        return order_by_epochs(group, series, is_several_runs);
    if (find_repeat(members))
        return order_repeats(group, series, is_several_runs);
    /* In "model_2_100" beside "model_1_900", either number may be the one that counts. */
    for (size_t i = 1; i < members->count; i++) {
        const Member *older = members->items[i - 1], *newer = members->items[i];
        if (newer->place.unit == UNIT_NONE && newer->place.bare_count > 1 && newer->position < older->position)
            finder_doubt(group->finder, older, newer);
    }
    return order_slots(group, members);
}

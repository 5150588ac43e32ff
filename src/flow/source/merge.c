/* Several series in one folder: one run, where names or files show how they fit together, and else a refusal. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"

#include <fnmatch.h>

enum { ADVISED_SERIES = 6 };

static const Member *oldest(const Series *series) {
    return series->members.items[0];
}

static const Member *newest(const Series *series) {
    return series->members.items[series->members.count - 1];
}

static size_t count_matches(const char *pattern, const Series *series) {
    size_t count = 0;
    FOR_EACH (member, series->members)
        count += !fnmatch(pattern, (*member)->name, 0);
    return count;
}

static const char *pattern_with(Arena *arena, const Series *series, const char *number) {
    Text pattern = {.arena = arena};
    for (const char *at = pattern_of_literal(arena, oldest(series)->series); *at; at++) {
        if (*at == ANY_NUMBER)
            text_add(&pattern, number);
        else
            text_append(&pattern, at, 1);
    }
    return pattern.data;
}

static const char *pattern_of(Arena *arena, const Series *series) {
    const char *pattern = pattern_with(arena, series, "[0-9]*");
    return count_matches(pattern, series) == series->members.count ? pattern : pattern_with(arena, series, "*");
}

/* "step=[0-9]*.ckpt" matches "step=5-v1.ckpt" too, which then has to be skipped. */
static Error *advise(const Group *group, const SeriesList *all, const Series *own, Error *error) {
    Arena *arena = group->finder->arena;
    const char *pattern = pattern_of(arena, own);
    Text options = {.arena = arena};
    FOR_EACH (each, *all) {
        const Series *other = *each;
        size_t matched = other == own ? 0 : count_matches(pattern, other);
        bool has_pattern = matched && !*group->suffix && !count_matches(pattern_of(arena, other), own);
        if (has_pattern)
            skip_add_pattern(&options, pattern_of(arena, other));
        FOR_EACH (member, other->members) {
            if (matched && !has_pattern && !fnmatch(pattern, (*member)->name, 0))
                skip_add_option(&options, (*member)->candidate.label);
        }
    }
    const char *glob = arena_format(arena, "%s%s", path_join(arena, pattern_of_literal(arena, group->folder), pattern),
                                    pattern_of_literal(arena, group->suffix));
    return finder_advise(group->finder, error, &(Strings){&glob, 1, 1}, text_string(&options));
}

Error *merge_refuse(const Group *group, const SeriesList *all, const char *why) {
    Error *error = error_new(
        "%s: holds two series of checkpoints, %s\nName the one to average:", *group->folder ? group->folder : ".", why);
    for (size_t i = 0; i < all->count && i < ADVISED_SERIES; i++)
        error = advise(group, all, all->items[i], error);
    return error;
}

static bool is_long(const Series *series) {
    return series->members.count > 1 && !series->is_soup;
}

static bool counts_alike(const Series *a, const Series *b) {
    const Member *left = oldest(a), *right = oldest(b);
    return left->place.unit == right->place.unit && left->candidate.step != NO_STEP &&
           right->candidate.step != NO_STEP && newest(a)->candidate.step == newest(a)->place.step &&
           newest(b)->candidate.step == newest(b)->place.step;
}

static Member *find_step(const Series *series, int64_t step) {
    FOR_EACH (member, series->members) {
        if ((*member)->candidate.step == step)
            return *member;
    }
    return NULL;
}

typedef enum { FIT_BY_NAMES, FIT_BY_FILES, FIT_NEVER } Fit;

/* A lone name with a step of the series, such as "epoch_12-5f3a9c1e.pth", may be a copy of that checkpoint. */
static Error *fit_lone(Group *group, const Series *series, Member *lone, Fit *fit) {
    const Member *same = find_step(series, lone->candidate.step);
    bool is_twin = false;
    if (same)
        TRY(saves_are_twins(lone->candidate.save, same->candidate.save, &is_twin));
    if (is_twin)
        finder_leave_out(group->finder, lone, "a duplicate of another checkpoint");
    *fit = !same || is_twin ? FIT_BY_NAMES : FIT_NEVER;
    return NULL;
}

static bool is_versioned(Arena *arena, const Series *series) {
    return name_without_version(arena, oldest(series)->name);
}

/* a is long. Names suffice where they start alike and count alike, and one series ends before the other begins. */
static Error *fit_pair(Group *group, const Series *a, const Series *b, Fit *fit) {
    Arena *arena = group->finder->arena;
    bool is_lone = b->members.count == 1,
         starts_alike =
             oldest(a)->is_alias || string_equal(member_lead(arena, oldest(a)), member_lead(arena, oldest(b)));
    bool is_apart =
        newest(a)->candidate.step < oldest(b)->candidate.step || newest(b)->candidate.step < oldest(a)->candidate.step;
    if (name_has_word(oldest(a)->name, "ema") != name_has_word(oldest(b)->name, "ema") ||
        is_versioned(arena, a) != is_versioned(arena, b))
        *fit = FIT_NEVER;
    else if (!counts_alike(a, b))
        *fit = FIT_BY_FILES;
    else if (!starts_alike)
        *fit = is_apart || is_lone ? FIT_BY_FILES : FIT_NEVER;
    else if (is_lone)
        return fit_lone(group, a, b->members.items[0], fit);
    else
        *fit = is_apart ? FIT_BY_NAMES : FIT_BY_FILES;
    return NULL;
}

static Error *fit_all(Group *group, const SeriesList *all, Fit *worst) {
    *worst = FIT_BY_NAMES;
    FOR_EACH (a, *all) {
        for (size_t i = 0; is_long(*a) && i < all->count && *worst != FIT_NEVER; i++) {
            const Series *b = all->items[i];
            Fit fit = FIT_BY_NAMES;
            if (b != *a && !oldest(b)->is_out)
                TRY(fit_pair(group, *a, b, &fit));
            *worst = fit > *worst ? fit : *worst;
        }
    }
    return NULL;
}

/* fairseq saves the end of an epoch under both of its names. */
static Error *merge_by_files(Group *group, Members *members, bool *is_merged) {
    TRY(series_take_stated(group, members, true, is_merged));
    members_sort_by_step(members);
    for (size_t i = 1; *is_merged && i < members->count; i++) {
        Member *older = members->items[i - 1], *newer = members->items[i];
        if (older->candidate.step != newer->candidate.step)
            continue;
        TRY(saves_are_twins(newer->candidate.save, older->candidate.save, is_merged));
        if (*is_merged)
            finder_leave_out(group->finder, newer, "a duplicate of another checkpoint");
    }
    members_drop_out(members);
    return NULL;
}

/* Lone checkpoints, whose names may count in different units. */
static Error *order_lone_ones(Group *group, Series *run) {
    Members *members = &run->members;
    const Member *other = NULL;
    FOR_EACH (member, *members) {
        if (((*member)->place.unit == UNIT_EPOCHS) != (members->items[0]->place.unit == UNIT_EPOCHS))
            other = *member;
    }
    bool is_stated = true;
    if (other)
        TRY(series_take_stated(group, members, true, &is_stated));
    if (!is_stated)
        finder_doubt(group->finder, members->items[0], other);
    return NULL;
}

Error *merge_series(Group *group, const SeriesList *all, Series *run) {
    Finder *finder = group->finder;
    if (all->count == 1) {
        *run = *all->items[0];
        return NULL;
    }
    Fit fit;
    TRY(fit_all(group, all, &fit));
    if (fit == FIT_NEVER)
        return merge_refuse(group, all, "which are not one run");
    *run = (Series){.is_soup = true};
    FOR_EACH (series, *all) {
        run->is_soup &= !is_long(*series);
        FOR_EACH (member, (*series)->members)
            VEC_PUSH(finder->arena, &run->members, *member);
    }
    members_drop_out(&run->members);
    if (run->is_soup)
        return order_lone_ones(group, run);
    bool is_merged = true;
    if (fit == FIT_BY_FILES)
        TRY(merge_by_files(group, &run->members, &is_merged));
    members_sort_by_step(&run->members);
    return is_merged ? NULL : merge_refuse(group, all, "and their files state no step that puts them in one order");
}

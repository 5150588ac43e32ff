/* Which of the names that a run folder or a glob gives in one folder are sources, and in what order. */
#include "flow/source/find_private.h"
#include "flow/source/run_private.h"

#include <limits.h>
#include <stdlib.h>

Group *group_new(Finder *finder, const char *folder, const char *suffix, const Listing *listing) {
    Group *group = NEW(finder->arena, Group);
    *group = (Group){finder, folder, suffix, listing, .last_step = INT64_MAX, .skipped_step = NO_STEP};
    return group;
}

void group_add(Group *group, const char *real_folder, const StoreItem *item) {
    Finder *finder = group->finder;
    Arena *arena = finder->arena;
    const char *inside = arena_format(arena, "%s%s", item->name, group->suffix);
    const char *path = path_join(arena, real_folder, inside);
    char resolved[PATH_MAX];
    const char *real = item->is_link && realpath(path, resolved) ? resolved : path;
    /* A link such as "latest" may have moved on by the time that the checkpoint is opened. */
    Member *member = finder_new_member(finder, path_join(arena, group->folder, inside), item->name,
                                       path_within(real, real_folder) ? real : path, real);
    member->is_link = item->is_link;
    member->position = group->members.count;
    member->candidate.is_discovered = true;
    member->candidate.step = member->is_alias && member->place.unit == UNIT_NONE ? NO_STEP : member->place.step;
    VEC_PUSH(arena, &group->members, member);
}

static bool is_numbered(const Member *member) {
    return member->place.unit != UNIT_NONE || member->place.bare_count;
}

/* Optimiser state and folders of samples are numbered too. */
static Error *drop_if_foreign(Group *group, const Series *series) {
    Member *whole;
    TRY(finder_probe_newest(group->finder, &series->members, &whole));
    const Member *newest = series->members.items[series->members.count - 1];
    bool is_foreign = !whole;
    FOR_EACH (member, series->members)
        is_foreign = is_foreign && !((*member)->is_probed && extras_is_damaged(group->finder, *member));
    FOR_EACH (member, series->members) {
        if (is_foreign)
            finder_leave_out(group->finder, *member, newest->failure ? "not a checkpoint" : "it holds no weights");
    }
    return NULL;
}

/* A series needs a second member, or a word such as "step". "best" makes one only where nothing else does. */
static Error *find_series(Group *group, bool of_aliases, SeriesList *all) {
    Arena *arena = group->finder->arena;
    Members numbered = {0}, newest = {0};
    FOR_EACH (member, group->members) {
        if (is_numbered(*member) && (*member)->is_alias == of_aliases && !(*member)->is_out)
            VEC_PUSH(arena, &numbered, *member);
    }
    SeriesList alike = series_split(arena, &numbered), likely = {0};
    FOR_EACH (series, alike) {
        const Members *members = &(*series)->members;
        if (members->count > 1 || members->items[0]->place.is_sure) {
            VEC_PUSH(arena, &likely, *series);
            VEC_PUSH(arena, &newest, members->items[members->count - 1]);
        }
    }
    if (likely.count > 1)
        TRY(finder_probe(group->finder, newest.items, newest.count));
    FOR_EACH (series, likely) {
        if (likely.count > 1)
            TRY(drop_if_foreign(group, *series));
        if (!(*series)->members.items[0]->is_out)
            VEC_PUSH(arena, all, *series);
    }
    return NULL;
}

static Error *check_versions(Group *group, const SeriesList *all) {
    Finder *finder = group->finder;
    const Member *original, *version = sift_find_version(finder->arena, &group->members, &original);
    if (!version)
        return NULL;
    if (!version->is_alias && all->count > 1)
        return merge_refuse(group, all, "and \"-v1\" shows that two runs wrote them");
    Text options = {.arena = finder->arena};
    skip_add_pattern(&options, "*last*");
    Error *error = error_new("%s and %s show that two runs wrote to one folder\nName the checkpoints of one run, or "
                             "leave these out if the second run only went on with the first.",
                             original->candidate.label, version->candidate.label);
    return command_hint(error, finder->search->command, options.data);
}

static Error *order_each(Group *group, const SeriesList *all) {
    FOR_EACH (series, *all) {
        bool is_several_runs;
        TRY(series_order(group, *series, &is_several_runs));
        const Members *members = &(*series)->members;
        if (is_several_runs)
            return error_new("%s to %s: their steps repeat or run backwards, so they are not one run\n"
                             "Name the checkpoints of one run, or leave the others out with --skip.",
                             members->items[0]->candidate.label, members->items[members->count - 1]->candidate.label);
    }
    return NULL;
}

static Members list_extras(const Group *group, const SeriesList *all) {
    Arena *arena = group->finder->arena;
    Map in_series = {0};
    FOR_EACH (series, *all) {
        FOR_EACH (member, (*series)->members)
            map_put(arena, &in_series, (*member)->name, *member);
    }
    Members extras = {0};
    FOR_EACH (member, group->members) {
        if (!(*member)->is_out && !map_get(&in_series, (*member)->name))
            VEC_PUSH(arena, &extras, *member);
    }
    return extras;
}

/* As in "epoch_3/model.pt", where the file's own step comes before its folder's. */
static Error *prefer_stated(Group *group, Series *run) {
    Member *newest = NULL;
    bool is_stated;
    if (*group->suffix && run->members.items[0]->place.unit == UNIT_EPOCHS)
        TRY(finder_probe_newest(group->finder, &run->members, &newest));
    if (newest && newest->facts.step != newest->candidate.step)
        TRY(series_take_stated(group, &run->members, false, &is_stated));
    return NULL;
}

static void add_members(Group *group, const Members *members, size_t run) {
    FOR_EACH (each, *members) {
        Candidate *candidate = &(*each)->candidate;
        candidate->run = run;
        candidate->has_successor = (*each)->place.is_sure && (*each)->place.step < group->skipped_step;
        if (!(*each)->is_out)
            VEC_PUSH(group->finder->arena, &group->finder->members, *each);
    }
}

Error *group_settle(Group *group) {
    Finder *finder = group->finder;
    if (group->members.count > 2 * (size_t)MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    sift_by_names(group);
    TRY(sift_check_ranks(group));
    SeriesList all = {0};
    TRY(find_series(group, false, &all));
    if (!all.count)
        TRY(find_series(group, true, &all));
    members_drop_out(&group->members);
    TRY(check_versions(group, &all));
    if (!all.count) {
        TRY(extras_settle_soup(group, &group->members));
        add_members(group, &group->members, 0);
        return NULL;
    }
    Members extras = list_extras(group, &all);
    Series run;
    TRY(order_each(group, &all));
    TRY(merge_series(group, &all, &run));
    TRY(prefer_stated(group, &run));
    TRY(extras_join_run(group, &extras, &run));
    add_members(group, run.is_soup ? &group->members : &run.members, run.is_soup ? 0 : ++finder->run_count);
    return NULL;
}

/* NULL unless its name counts updates or saves; the folder of an epoch may well hold that epoch's steps. */
static const char *series_of_folder(Arena *arena, const char *label) {
    NamePlace place = name_place(path_base(label));
    if (!place.is_sure || place.unit == UNIT_EPOCHS)
        return NULL;
    return arena_format(arena, "%s/%s", path_folder(arena, label), name_masked(arena, path_base(label), MASK_SERIES));
}

static Error *inspect(Finder *finder, const char *label, bool stands_alone, RunFolder *run) {
    const char *series = series_of_folder(finder->arena, label);
    if (series && map_get(&finder->inspected, series))
        return NULL;
    const Search *search = finder->search;
    TRY(run_inspect(finder->arena, finder_absolute(finder, label), search->rules, stands_alone || search->follow, run));
    if (series && !run->is_run && !run->has_final_model)
        map_put(finder->arena, &finder->inspected, series, series);
    return NULL;
}

Error *group_note_checkpoint(Finder *finder, const char *label) {
    return series_of_folder(finder->arena, label) ? inspect(finder, label, false, &(RunFolder){0}) : NULL;
}

Error *group_add_run(Finder *finder, const char *label, bool stands_alone, bool *is_run, bool *has_final_model) {
    Arena *arena = finder->arena;
    RunFolder *run = NEW(arena, RunFolder);
    TRY(inspect(finder, label, stands_alone, run));
    *is_run = run->is_run;
    *has_final_model = run->has_final_model;
    if (!run->is_run)
        return NULL;
    if (run->has_final_model)
        VEC_PUSH(arena, &finder->set->notes,
                 arena_format(arena, "%s is taken as a run: its final model is left out", label));
    Group *group = group_new(finder, path_join(arena, label, run->inside), "", &run->listing);
    group->is_run_folder = true;
    group->last_step = run->last_step;
    char real[PATH_MAX];
    if (!realpath(finder_absolute(finder, group->folder), real))
        return error_system("%s", group->folder);
    FOR_EACH (item, run->members)
        group_add(group, real, item);
    return group_settle(group);
}

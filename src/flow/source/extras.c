/* The checkpoints in a folder that belong to no series: last.ckpt, a file to resume from, or the members of a soup. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"
#include "flow/source/run_private.h"

#define DUPLICATE "a duplicate of another checkpoint"
#define STEPLESS "it has no step, and the others do"

bool extras_is_damaged(const Finder *finder, const Member *member) {
    return member->facts.state == SAVE_BROKEN &&
           run_looks_like_checkpoint(save_path(member->candidate.save), finder->search->rules);
}

static const char *why_not_whole(const Member *member) {
    return member->failure ? error_message(member->failure) : "it holds no weights";
}

static void join(Group *group, Series *run, Member *extra, int64_t step) {
    FOR_EACH (member, run->members) {
        if (step != NO_STEP && (*member)->candidate.step == step) {
            finder_leave_out(group->finder, extra, DUPLICATE);
            return;
        }
    }
    extra->candidate.step = step;
    VEC_PUSH(group->finder->arena, &run->members, extra);
    if (step != NO_STEP && run->members.items[0]->candidate.step != NO_STEP)
        members_sort_by_step(&run->members);
}

/* The steps that files state rise along a run, so a few of them tell whether one is there. */
static Error *has_progress(Finder *finder, const Members *members, int64_t progress, bool *is_found) {
    *is_found = false;
    for (size_t low = 0, high = members->count, middle = high - 1; low < high && !*is_found;
         middle = low + (high - low) / 2) {
        const Member *member = members->items[middle];
        TRY(finder_probe(finder, &members->items[middle], 1));
        *is_found = member->facts.progress == progress;
        if (member_is_whole(member) && member->facts.progress < progress)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

/* Names may count epochs while "last.ckpt" knows only its step; then the files' own steps are the one scale. */
static Error *join_on_another_scale(Group *group, Series *run, Member *extra, const Member *newest) {
    bool is_duplicate, is_stated = false;
    TRY(has_progress(group->finder, &run->members, extra->facts.progress, &is_duplicate));
    if (!is_duplicate && extra->facts.step != NO_STEP)
        TRY(series_take_stated(group, &run->members, false, &is_stated));
    if (is_stated)
        join(group, run, extra, extra->facts.step);
    else if (!is_duplicate && !newest->place.is_sure && extra->facts.progress > newest->facts.progress)
        join(group, run, extra, NO_STEP); /* kohya's final file, which takes the place of the last epoch's */
    else
        finder_leave_out(group->finder, extra, is_duplicate ? DUPLICATE : STEPLESS);
    return NULL;
}

/* A checkpoint that was skipped must not come back as "last.ckpt". */
static Error *leave_out_if_skipped(Group *group, Member *extra) {
    bool is_twin = false;
    for (size_t i = group->skipped.count; i-- > 0 && !is_twin;) {
        const Member *skipped = group->skipped.items[i];
        if (!skipped->is_alias && skipped->place.step != NO_STEP)
            TRY(saves_are_twins(skipped->candidate.save, extra->candidate.save, &is_twin));
    }
    if (is_twin)
        finder_leave_out(group->finder, extra, "a duplicate of a checkpoint that was skipped");
    return NULL;
}

/* It is of this run, by its name; whether it is a further checkpoint, only the steps in the files can tell. */
static Error *place_relative(Group *group, Series *run, Member *extra) {
    Finder *finder = group->finder;
    const Member *first = run->members.items[0];
    TRY(leave_out_if_skipped(group, extra));
    if (extra->is_out)
        return NULL;
    if (extra->place.is_sure && extra->place.unit == first->place.unit && first->candidate.step == first->place.step) {
        join(group, run, extra, extra->place.step);
        return NULL;
    }
    Member *newest;
    TRY(finder_probe_newest(finder, &run->members, &newest));
    if (!newest || newest->facts.progress == NO_STEP) {
        finder_leave_out(finder, extra, STEPLESS);
        return NULL;
    }
    TRY(finder_probe(finder, &extra, 1));
    if (!member_is_whole(extra))
        finder_leave_out(finder, extra, why_not_whole(extra));
    else if (extra->facts.progress == NO_STEP)
        finder_leave_out(finder, extra, STEPLESS);
    else if (newest->facts.progress == newest->candidate.step)
        join(group, run, extra, extra->facts.progress);
    else if (newest->facts.step == newest->candidate.step && extra->facts.step != NO_STEP)
        join(group, run, extra, extra->facts.step);
    else
        return join_on_another_scale(group, run, extra, newest);
    return NULL;
}

static Error *refuse_stranger(const Group *group, const Series *run, const Member *stranger) {
    Finder *finder = group->finder;
    Error *error = error_new("%s is not named like %s, so it may or may not belong with it\nTo average them all:",
                             stranger->candidate.label, run->members.items[0]->candidate.label);
    Strings all = {0};
    FOR_EACH (member, group->members) {
        if (!(*member)->is_out && (!(*member)->is_probed || member_is_whole(*member)))
            VEC_PUSH(finder->arena, &all, (*member)->candidate.label);
    }
    Text options = {.arena = finder->arena};
    skip_add_option(&options, stranger->candidate.label);
    error = error_hint(finder_advise(finder, error, &all, ""), "Or leave it out.");
    return command_hint(error, finder->search->command, options.data);
}

/* Beside a series that counts steps it is something else. Beside one checkpoint, or bare numbers, this may be a soup.
 */
static Error *place_stranger(Group *group, Series *run, Member *extra, bool is_long) {
    Finder *finder = group->finder;
    bool is_counted = run->members.items[0]->place.unit != UNIT_NONE;
    if ((is_long && is_counted) || finder->search->follow) {
        finder_leave_out(finder, extra, "it is not named like the run's checkpoints");
        return NULL;
    }
    TRY(finder_probe(finder, &extra, 1));
    if (!member_is_whole(extra) && !extras_is_damaged(finder, extra)) {
        finder_leave_out(finder, extra, why_not_whole(extra));
        return NULL;
    }
    if (extra->candidate.step == NO_STEP)
        extra->candidate.step = extra->facts.step;
    if (is_counted ? extra->facts.step == NO_STEP : group->is_run_folder)
        return refuse_stranger(group, run, extra);
    if (is_long)
        finder_doubt(finder, run->members.items[0], extra);
    run->is_soup = true;
    VEC_PUSH(finder->arena, &run->members, extra);
    return NULL;
}

static bool is_relative(Arena *arena, const Member *extra, const Member *member) {
    const char *lead = member_lead(arena, member), *stem = name_without_extension(arena, extra->name);
    return extra->is_alias || name_is(stem, NAME_ROLLING) || string_starts(lead, stem) ||
           (*lead && string_starts(extra->name, lead));
}

Error *extras_join_run(Group *group, const Members *extras, Series *run) {
    Finder *finder = group->finder;
    const Member *first = run->members.items[0];
    bool is_long = run->members.count > 1 && !run->is_soup;
    Members strangers = {0};
    FOR_EACH (extra, *extras) {
        if (name_is(name_without_extension(finder->arena, (*extra)->name), NAME_START))
            finder_leave_out(finder, *extra, "it is not named like the run's checkpoints");
        else if (is_relative(finder->arena, *extra, first))
            TRY(place_relative(group, run, *extra));
        else
            VEC_PUSH(finder->arena, &strangers, *extra);
    }
    FOR_EACH (stranger, strangers)
        TRY(place_stranger(group, run, *stranger, is_long));
    return NULL;
}

static Error *has_twin(const Members *members, const Member *alias, bool *is_found) {
    *is_found = false;
    FOR_EACH (each, *members) {
        const Member *other = *each;
        bool may_be = other != alias && !other->is_out && (!other->is_alias || other->position < alias->position) &&
                      (!other->is_probed || other->facts.progress == alias->facts.progress);
        if (may_be && !*is_found)
            TRY(saves_are_twins(alias->candidate.save, other->candidate.save, is_found));
    }
    return NULL;
}

static Error *sift_soup(Group *group, const Members *members, bool has_steps) {
    Finder *finder = group->finder;
    FOR_EACH (each, *members) {
        Member *member = *each;
        bool is_twin = false;
        if (member->is_alias && member_is_whole(member))
            TRY(has_twin(members, member, &is_twin));
        if (is_twin)
            finder_leave_out(finder, member, DUPLICATE);
        else if (member->is_alias && has_steps && member->candidate.step == NO_STEP)
            finder_leave_out(finder, member, STEPLESS);
        else if (has_steps && member->candidate.step == NO_STEP && member->failure)
            return finder_refuse_damaged(finder, member);
        else if (members->count > 2 && name_is(name_without_extension(finder->arena, member->name), NAME_BARE_AVERAGE))
            finder_leave_out(finder, member, "an earlier average");
    }
    return NULL;
}

Error *extras_settle_soup(Group *group, Members *members) {
    Finder *finder = group->finder;
    TRY(finder_probe(finder, members->items, members->count));
    bool has_steps = false;
    FOR_EACH (each, *members) {
        Member *member = *each;
        if (!member_is_whole(member) && !extras_is_damaged(finder, member)) {
            finder_leave_out(finder, member, why_not_whole(member));
            continue;
        }
        if (member->candidate.step == NO_STEP)
            member->candidate.step = member->facts.step;
        /* As in checkpoint-500/model.safetensors. */
        if (member->candidate.step == NO_STEP)
            member->candidate.step =
                name_step(path_base(path_folder(finder->arena, save_path(member->candidate.save))));
        has_steps |= member->candidate.step != NO_STEP;
    }
    members_drop_out(members);
    TRY(sift_soup(group, members, has_steps));
    members_drop_out(members);
    return NULL;
}

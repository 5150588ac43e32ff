/* Names whose order is not the order in time. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"

#include <string.h>

static bool lie_side_by_side(Arena *arena, const Member *a, const Member *b) {
    return string_equal(a->series, b->series) &&
           string_equal(path_folder(arena, a->candidate.label), path_folder(arena, b->candidate.label));
}

void order_doubt_names(Finder *finder) {
    const Member *early = NULL, *late = NULL;
    for (size_t i = 1; i < finder->members.count; i++) {
        const Member *a = finder->members.items[i - 1], *b = finder->members.items[i];
        bool steps_tell =
            a->candidate.step != NO_STEP && b->candidate.step != NO_STEP && a->candidate.step != b->candidate.step;
        if (steps_tell || !lie_side_by_side(finder->arena, a, b))
            continue;
        /* No shell gives this order, so the user chose it. */
        if (!b->candidate.is_discovered && strcmp(a->name, b->name) > 0)
            return;
        if (name_hides_order(a->name, b->name))
            early = a, late = b;
    }
    if (early)
        finder_doubt(finder, early, late);
}

/* "ckpt_0.pt" to "ckpt_4.pt", in a format that can state a step. */
static bool may_be_slots(const Members *members) {
    const Member *last = members->items[members->count - 1];
    return members->count > 1 && (last->place.unit == UNIT_NONE || last->place.unit == UNIT_SAVES) &&
           last->candidate.step == last->place.step && last->place.step != NO_STEP &&
           last->place.step <= (int64_t)members->count && name_checkpoint_extension(last->name) &&
           !string_ends(last->name, ".safetensors");
}

static bool states_progress(const Member *member) {
    return member_is_whole(member) && member->facts.progress != NO_STEP;
}

Error *order_slots(Group *group, Members *members) {
    Finder *finder = group->finder;
    if (!may_be_slots(members))
        return NULL;
    Member *first = members->items[0], *last;
    TRY(finder_probe_newest(finder, members, &last));
    if (!last || !states_progress(last) || last->facts.progress == last->candidate.step)
        return NULL;
    TRY(finder_probe(finder, &first, 1));
    if (!member_is_whole(first))
        TRY(finder_probe(finder, &(Member *){first = members->items[1]}, 1));
    if (!states_progress(first) || first->facts.progress <= last->facts.progress)
        return NULL;

    /* A step that starts again each epoch falls too, so the times of the files must bear it out. */
    TRY(finder_probe(finder, members->items, members->count));
    bool times_agree = true;
    size_t falls = 0;
    const Member *before = NULL;
    int64_t time_before = 0;
    FOR_EACH (each, *members) {
        const Member *member = *each;
        if (!states_progress(member))
            continue;
        int64_t time = member_modified_ns(member);
        if (before && before->facts.progress == member->facts.progress)
            return NULL;
        bool has_fallen = before && member->facts.progress < before->facts.progress;
        times_agree &= !before || (has_fallen ? time <= time_before : time >= time_before);
        falls += has_fallen;
        before = member;
        time_before = time;
    }
    bool is_stated = false;
    if (times_agree)
        TRY(series_take_stated(group, members, true, &is_stated));
    if (is_stated)
        members_sort_by_step(members);
    else if (times_agree || falls == 1 || falls + 1 == members->count)
        finder_doubt(finder, first, last);
    return NULL;
}

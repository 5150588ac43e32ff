/* Checkpoints that were named one by one. Each counts, but a shell names a whole folder in its own order, with all that
 * lies beside the run. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"
#include "flow/source/fingerprint.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

static bool takes_folders_name(Arena *arena, const char *label) {
    return name_step(path_base(label)) == NO_STEP && name_step(path_base(folder_of_step(arena, label))) != NO_STEP;
}

void typed_add(Finder *finder, const Wanted *wanted, const char *label, const char *path, const char *note) {
    Arena *arena = finder->arena;
    char resolved[PATH_MAX];
    const char *real = realpath(path, resolved) ? resolved : path;
    bool is_beside = string_equal(path_folder(arena, real), path_folder(arena, path));
    const char *name = path_base(takes_folders_name(arena, label) ? folder_of_step(arena, label) : label);
    Member *member = finder_new_member(finder, label, name, is_beside ? real : path, real);
    Candidate *candidate = &member->candidate;
    member->position = finder->members.count;
    candidate->note = note;
    candidate->step = wanted->step != NO_STEP ? wanted->step : name_step(path_base(label));
    if (candidate->step == NO_STEP)
        candidate->step = name_step(path_base(path));
    if (!finder_skips(finder, member))
        VEC_PUSH(arena, &finder->members, member);
}

static Error *take_stated_steps(Finder *finder, const Members *typed) {
    Members stepless = {0};
    FOR_EACH (member, *typed) {
        if ((*member)->candidate.step == NO_STEP)
            VEC_PUSH(finder->arena, &stepless, *member);
    }
    TRY(finder_probe(finder, stepless.items, stepless.count));
    FOR_EACH (each, stepless) {
        Candidate *candidate = &(*each)->candidate;
        if ((*each)->failure)
            return error_copy((*each)->failure);
        candidate->step = (*each)->facts.step;
        /* As in checkpoint-500/model.safetensors. */
        if (candidate->step == NO_STEP)
            candidate->step = name_step(path_base(folder_of_step(finder->arena, save_path(candidate->save))));
    }
    return NULL;
}

typedef struct {
    Group *group;
    SeriesList series; /* those that count something, with two members or more */
    size_t counted;    /* their members */
} Siblings;

static bool is_in_series(const Siblings *siblings, const Member *member) {
    FOR_EACH (series, siblings->series) {
        if (string_equal((*series)->members.items[0]->series, member->series))
            return true;
    }
    return false;
}

/* Whether the first number in which they differ falls as it does in a shell's order: 10 before 2, and in most locales
 * before 1 too. */
static bool is_shell_order(const char *a, const char *b) {
    while (*a && *b) {
        size_t left = strspn(a, DIGITS), right = strspn(b, DIGITS);
        if (left != right || memcmp(a, b, left ? left : 1) != 0)
            return right && left > right && *a != '0' && memcmp(a, b, right) <= 0;
        a += left ? left : 1;
        b += left ? left : 1;
    }
    return false;
}

/* Nothing says that the bare numbers of "model_1 model_10 model_2" are steps, but that order is a shell's. */
static void doubt_bare_numbers(Finder *finder, const Members *members) {
    const Member *early = NULL, *late = NULL;
    for (size_t i = 1; i < members->count; i++) {
        const Member *a = members->items[i - 1], *b = members->items[i];
        if (a->candidate.step != NO_STEP || !a->place.bare_count)
            return;
        if (is_shell_order(a->name, b->name))
            early = a, late = b;
    }
    if (early)
        finder_doubt(finder, early, late);
}

/* The same, where the numbers are in any folder above the checkpoints, as in "100/model.pt 50/model.pt". */
static void doubt_numbered_folders(Finder *finder) {
    Arena *arena = finder->arena;
    for (size_t i = 1; i < finder->members.count && !finder->search->is_final; i++) {
        const Member *early = finder->members.items[i - 1], *late = finder->members.items[i];
        const Candidate *a = &early->candidate, *b = &late->candidate;
        if (a->is_discovered || b->is_discovered || a->step != b->step)
            continue;
        const char *left = path_folder(arena, a->label), *right = path_folder(arena, b->label);
        if (is_shell_order(left, right) &&
            string_equal(name_masked(arena, left, MASK_SERIES), name_masked(arena, right, MASK_SERIES)))
            finder_doubt(finder, early, late);
    }
}

static void find_series(Siblings *siblings) {
    Finder *finder = siblings->group->finder;
    SeriesList all = series_split(finder->arena, &siblings->group->members);
    FOR_EACH (series, all) {
        const Members *members = &(*series)->members;
        if (members->count < 2 || members->items[0]->place.unit == UNIT_NONE)
            continue;
        VEC_PUSH(finder->arena, &siblings->series, *series);
        siblings->counted += members->count;
        FOR_EACH (member, *members) {
            if (!(*member)->place.is_sure && !finder->search->is_counted)
                (*member)->candidate.step = (*member)->place.step;
        }
    }
}

static bool differ_only_in_numbers(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "0123456789.");
        b += strspn(b, "0123456789.");
        if (*a != *b || !*a)
            return *a == *b;
    }
}

/* "G_1 G_2 D_1 D_2" may be a soup, and the seeds of "seed1-step5" are one. Raw weights beside their EMA are not. */
static bool are_side_by_side(const Series *a, const Series *b) {
    const Member *left = a->members.items[0], *right = b->members.items[0];
    if (a->members.count < 2 || b->members.count < 2 || !(left->place.bare_count || left->place.unit != UNIT_NONE))
        return false;
    if (name_has_word(left->name, "ema") != name_has_word(right->name, "ema"))
        return true;
    size_t common = 0;
    FOR_EACH (one, a->members) {
        FOR_EACH (other, b->members)
            common += (*one)->place.is_sure && (*one)->place.step == (*other)->place.step;
    }
    return common >= 2 && left->place.unit == right->place.unit && !differ_only_in_numbers(left->series, right->series);
}

static Error *check_one_run(const Group *group) {
    SeriesList all = series_split(group->finder->arena, &group->members);
    for (size_t i = 0; i < all.count; i++) {
        for (size_t j = 0; j < i; j++) {
            if (are_side_by_side(all.items[j], all.items[i]))
                return error_new("%s and %s are of two series of checkpoints, which are not one run\nName the "
                                 "checkpoints of one. To average them all, give a weight for each in --weights.",
                                 all.items[j]->members.items[0]->candidate.label,
                                 all.items[i]->members.items[0]->candidate.label);
        }
    }
    return NULL;
}

static Error *check_belonging(const Siblings *siblings) {
    Group *group = siblings->group;
    Finder *finder = group->finder;
    Arena *arena = finder->arena;
    TRY(sift_check_ranks(group));
    const Member *original, *version = sift_find_version(arena, &group->members, &original);
    if (version && siblings->counted)
        return error_new(
            "%s and %s show that two runs wrote to one folder\nName the checkpoints of one run. To average "
            "them all, give a weight for each in --weights.",
            original->candidate.label, version->candidate.label);
    Text options = {.arena = arena};
    Error *error = NULL;
    FOR_EACH (member, group->members) {
        const char *reason = siblings->counted ? sift_reason(arena, *member, &group->members) : NULL;
        bool has_plain_series = false;
        FOR_EACH (series, siblings->series)
            has_plain_series |= reason && !sift_reason(arena, (*series)->members.items[0], &group->members);
        if (!has_plain_series)
            continue;
        error = error_hint(error ? error : error_new("not all of these are checkpoints of the run:"), "  %s is %s",
                           (*member)->candidate.label, reason);
        skip_add_option(&options, (*member)->candidate.label);
    }
    if (!error)
        return check_one_run(group);
    error = error_hint(error, "To average them too, give a weight for each source in --weights. Else leave them out.");
    return command_hint(error, finder->search->command, options.data);
}

/* "last.ckpt" beside the numbered file that it is a copy of, or a link to, counts once. */
static Error *leave_out_twin(const Siblings *siblings, Member *alias) {
    Finder *finder = siblings->group->finder;
    const Members *members = &siblings->group->members;
    bool is_twin = false;
    TRY(finder_probe(finder, &alias, 1));
    for (size_t i = members->count; i-- > 0 && !is_twin;) {
        Member *other = members->items[i];
        if (other->is_out || string_equal(other->name, alias->name))
            continue;
        TRY(finder_probe(finder, &other, 1));
        int64_t own = alias->facts.progress, others = other->facts.progress;
        if (own == others || own == NO_STEP || others == NO_STEP)
            TRY(saves_are_twins(alias->candidate.save, other->candidate.save, &is_twin));
    }
    if (is_twin)
        finder_leave_out(finder, alias, "a duplicate of another checkpoint");
    return NULL;
}

static Error *leave_out_twins(const Siblings *siblings) {
    Group *group = siblings->group;
    FOR_EACH (member, group->members) {
        bool is_rolling = name_is(name_without_extension(group->finder->arena, (*member)->name), NAME_ROLLING);
        if (((*member)->is_alias || is_rolling) && !is_in_series(siblings, *member))
            TRY(leave_out_twin(siblings, *member));
    }
    members_drop_out(&group->members);
    return NULL;
}

/* Even where the sources as a whole cannot be sorted, each series takes the places of its members in its own order. */
static void sort_in_place(Finder *finder, Members *members) {
    size_t *positions = NEW_ARRAY(finder->arena, size_t, members->count);
    bool is_one_step = true;
    for (size_t i = 0; i < members->count; i++) {
        positions[i] = members->items[i]->position;
        is_one_step &= members->items[i]->candidate.step == members->items[0]->candidate.step &&
                       members->items[i]->place.epoch == members->items[0]->place.epoch;
        if (members->items[i]->candidate.step == NO_STEP)
            return;
    }
    if (is_one_step)
        return;
    bool steps_rise = series_sort(members);
    for (size_t i = 0; i < members->count; i++) {
        finder->members.items[positions[i]] = members->items[i];
        if (!steps_rise)
            members->items[i]->candidate.step = NO_STEP;
    }
}

/* fairseq saves the end of an epoch under both of its names. */
static Error *leave_out_copies(Group *group) {
    Map by_step = {0};
    FOR_EACH (each, group->members) {
        const Candidate *own = &(*each)->candidate;
        const Candidate *other = map_put_bytes(group->finder->arena, &by_step, &own->step, sizeof own->step, own);
        bool is_twin = false;
        if (other && other->save != own->save)
            TRY(saves_are_twins(own->save, other->save, &is_twin));
        if (is_twin)
            finder_leave_out(group->finder, *each, "a duplicate of another checkpoint");
    }
    return NULL;
}

/* Epochs and updates are not one scale, and a name with no number has no place among those with one. */
static Error *settle_scale(const Siblings *siblings) {
    Group *group = siblings->group;
    const Member *counted = siblings->series.items[0]->members.items[0], *odd = NULL;
    bool is_stated = false;
    FOR_EACH (each, group->members) {
        const Member *member = *each;
        bool is_last = each == group->members.items + group->members.count - 1;
        bool is_other_unit = member->place.unit != counted->place.unit &&
                             (member->place.unit != UNIT_NONE || counted->place.unit == UNIT_EPOCHS);
        if (member->candidate.step != NO_STEP ? is_other_unit
            : member->is_alias                ? !is_last || name_has_word(member->name, "best")
                                              : member->position > counted->position)
            odd = is_in_series(siblings, member) && !is_other_unit ? odd : member;
    }
    if (odd && odd->candidate.step != NO_STEP) {
        TRY(finder_probe(group->finder, group->members.items, group->members.count));
        FOR_EACH (member, group->members) {
            if ((*member)->failure)
                return error_copy((*member)->failure);
        }
        TRY(series_take_stated(group, &group->members, true, &is_stated));
    }
    if (odd && !is_stated)
        finder_doubt(group->finder, counted, odd);
    return is_stated ? leave_out_copies(group) : NULL;
}

static Error *settle_siblings(const Siblings *siblings) {
    Finder *finder = siblings->group->finder;
    if (!finder->search->is_counted) {
        TRY(check_belonging(siblings));
        TRY(leave_out_twins(siblings));
        if (siblings->counted)
            TRY(settle_scale(siblings));
    }
    FOR_EACH (series, siblings->series) {
        Members *members = &(*series)->members;
        Members sorted = {arena_copy(finder->arena, members->items, members->count * sizeof(Member *)), members->count,
                          members->count};
        members_sort_by_step(&sorted);
        if (!finder->search->is_counted)
            TRY(order_slots(siblings->group, &sorted));
        sort_in_place(finder, members);
    }
    SeriesList all = series_split(finder->arena, &siblings->group->members);
    FOR_EACH (series, all)
        doubt_bare_numbers(finder, &(*series)->members);
    return NULL;
}

static Error *check_fingerprints(Finder *finder, const Members *typed) {
    Members saved = {0};
    VEC(Opened) items = {0};
    FOR_EACH (member, *typed) {
        if (!finder->search->wanted.items[(*member)->candidate.typed_at].fingerprint)
            continue;
        VEC_PUSH(finder->arena, &saved, *member);
        VEC_PUSH(finder->arena, &items, (Opened){.save = (*member)->candidate.save});
    }
    TRY(saves_open(finder->set->probes, items.items, items.count, NEED_SOURCE));
    for (size_t i = 0; i < items.count; i++) {
        if (items.items[i].failure)
            return error_copy(items.items[i].failure);
        const Wanted *wanted = &finder->search->wanted.items[saved.items[i]->candidate.typed_at];
        TRY(fingerprint_check(finder->arena, wanted, items.items[i].source, finder->search->cache,
                              &finder->set->warnings));
    }
    return NULL;
}

Error *typed_settle(Finder *finder) {
    Arena *arena = finder->arena;
    Members typed = {0};
    Map by_folder = {0};
    VEC(Siblings *) all = {0};
    FOR_EACH (each, finder->members) {
        Member *member = *each;
        if (member->candidate.is_discovered)
            continue;
        VEC_PUSH(arena, &typed, member);
        const char *label = member->candidate.label, *folder = path_folder(arena, label);
        if (takes_folders_name(arena, label)) {
            const char *stepped = folder_of_step(arena, label);
            folder = arena_format(arena, "%s/%s", path_folder(arena, stepped), label + strlen(stepped));
        }
        Siblings *siblings = map_get(&by_folder, folder);
        if (!siblings && !finder->search->is_final) {
            map_put(arena, &by_folder, folder, siblings = NEW(arena, Siblings));
            siblings->group = group_new(finder, folder, "", NULL);
            VEC_PUSH(arena, &all, siblings);
        }
        if (siblings)
            VEC_PUSH(arena, &siblings->group->members, member);
    }
    TRY(check_fingerprints(finder, &typed));
    FOR_EACH (siblings, all)
        find_series(*siblings);
    TRY(take_stated_steps(finder, &typed));
    FOR_EACH (siblings, all) {
        if ((*siblings)->group->members.count > 1)
            TRY(settle_siblings(*siblings));
    }
    members_drop_out(&finder->members);
    doubt_numbered_folders(finder);
    return NULL;
}

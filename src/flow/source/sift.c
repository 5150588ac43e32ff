/* What the names in a folder show to be no checkpoint of its run. */
#include "checkpoint/naming/files.h"
#include "core/base/disk.h"
#include "flow/source/find_private.h"
#include "flow/source/run_private.h"

#include <string.h>
#include <unistd.h>

static bool is_numbered(const Member *member) {
    return member->place.unit != UNIT_NONE || member->place.bare_count;
}

static bool is_resume_file(const Member *member) {
    return name_is(member->name, NAME_RESUME);
}

static bool says_average(const Member *member) {
    return name_says_average(member->name);
}

/* Such a word may also be in the name of a whole run, which then has nothing numbered beside it. */
static bool is_beside_run(const Member *member, const Members *others, bool (*is_of_kind)(const Member *)) {
    if (!is_of_kind(member))
        return false;
    size_t plain = 0, alike = 0;
    FOR_EACH (other, *others) {
        plain += is_numbered(*other) && !is_of_kind(*other);
        alike += string_equal((*other)->series, member->series);
        if (plain >= 2)
            return true;
    }
    return plain >= alike;
}

const char *sift_reason(Arena *arena, const Member *member, const Members *others) {
    const char *stem = name_without_extension(arena, member->name);
    if (name_is(member->name, NAME_UNFINISHED))
        return "an unfinished save";
    if (name_is(stem, NAME_EMA_SIBLING))
        return "the EMA sibling of a checkpoint";
    if (name_is(stem, NAME_AVERAGE) || is_beside_run(member, others, says_average))
        return "an earlier average";
    return is_beside_run(member, others, is_resume_file) ? "a copy to resume from" : NULL;
}

static bool has_sibling(const Group *group, const char *name, const char *ending) {
    return listing_find(group->listing, arena_format(group->finder->arena, "%s%s", name, ending));
}

/* A metric such as "val/acc" in Lightning's pattern makes "epoch=3-val" a folder, which stays when its file is deleted.
 */
static bool is_emptied_folder(Arena *arena, const Member *member) {
    const char *path = save_path(member->candidate.save);
    return string_matches(member->name, "*=*[a-zA-Z]") && !name_checkpoint_extension(member->name) &&
           access(arena_format(arena, "%s/", path), R_OK | X_OK) == 0 && !disk_list(arena, path).count;
}

static void sift(Group *group, Member *member) {
    Finder *finder = group->finder;
    if (finder_skips(finder, member)) {
        VEC_PUSH(finder->arena, &group->skipped, member);
        if (!member->is_alias && member->place.is_sure && member->place.step > group->skipped_step &&
            !sift_reason(finder->arena, member, &group->members))
            group->skipped_step = member->place.step;
        return;
    }
    const char *reason = sift_reason(finder->arena, member, &group->members);
    if (!reason && has_sibling(group, member->name, ".recipe.json"))
        reason = "an earlier average";
    if (!reason && is_emptied_folder(finder->arena, member))
        reason = "an empty folder";
    if (!reason && member->place.is_sure && member->place.step > group->last_step)
        reason = "unfinished: the run's tracker file has not reached it";
    if (reason)
        finder_leave_out(finder, member, reason);
    else if (has_sibling(group, name_without_extension(finder->arena, member->name), "-unfinished"))
        member->candidate.defect = "it is marked as unfinished";
}

void sift_arrays(Finder *finder, Members *members, size_t first) {
    bool has_arrays = false, has_others = false;
    for (size_t i = first; i < members->count; i++)
        has_arrays |= name_is(members->items[i]->name, NAME_ARRAYS);
    for (size_t i = first; has_arrays && !has_others && i < members->count; i++) {
        const char *path = save_path(members->items[i]->candidate.save);
        has_others = !name_is(path, NAME_ARRAYS) && run_looks_like_checkpoint(path, finder->search->rules);
    }
    for (size_t i = first; has_others && i < members->count; i++) {
        if (name_is(members->items[i]->name, NAME_ARRAYS))
            finder_leave_out(finder, members->items[i], "NumPy arrays beside other checkpoints");
    }
    members_drop_out(members);
}

void sift_by_names(Group *group) {
    Finder *finder = group->finder;
    FOR_EACH (member, group->members)
        sift(group, *member);
    members_drop_out(&group->members);
    sift_arrays(finder, &group->members, 0);
    /* Of two names for one checkpoint, the real one stays, and else the numbered one. */
    Map seen = {0};
    for (int turn = 0; turn < 3; turn++) {
        FOR_EACH (each, group->members) {
            Member *member = *each;
            if (turn == (member->is_alias ? 2 : member->is_link) &&
                map_put(finder->arena, &seen, save_path(member->candidate.save), member))
                finder_leave_out(finder, member, "a duplicate of another checkpoint");
        }
    }
    members_drop_out(&group->members);
}

Error *sift_check_ranks(Group *group) {
    Finder *finder = group->finder;
    Map first_ranks = {0};
    FOR_EACH (member, group->members) {
        /* Ranks count from 0, which those of "lora_rank8" and "lora_rank16" do not. */
        if ((*member)->place.rank == 0 || (*member)->place.is_shard)
            map_put(finder->arena, &first_ranks, name_masked(finder->arena, (*member)->name, MASK_RANKS), *member);
    }
    FOR_EACH (each, group->members) {
        const Member *member = *each;
        Member *first =
            member->place.rank > 0 ? map_get(&first_ranks, name_masked(finder->arena, member->name, MASK_RANKS)) : NULL;
        if (!first || first->candidate.save == member->candidate.save)
            continue;
        TRY(finder_probe(finder, &first, 1));
        if (first->facts.state == SAVE_WEIGHTLESS)
            continue;
        return error_hint(error_new("%s and %s are ranks of one save, not two checkpoints", first->candidate.label,
                                    member->candidate.label),
                          "Name a folder for each save, or the files of one rank.\n"
                          "If each is a whole model, name them one by one, with a weight for each in --weights.");
    }
    return NULL;
}

const Member *sift_find_version(Arena *arena, const Members *members, const Member **original) {
    Map by_name = {0};
    FOR_EACH (member, *members) {
        const char *plain = name_without_version(arena, (*member)->name);
        /* With a fixed name, one run's best checkpoints are "model.ckpt", "model-v1.ckpt" and so on. */
        if (!(*member)->place.is_sure && !name_has_word((*member)->name, "last"))
            continue;
        *original = map_put(arena, &by_name, plain ? plain : (*member)->name, *member);
        if (*original && (*original)->candidate.save != (*member)->candidate.save)
            return *member;
    }
    return NULL;
}

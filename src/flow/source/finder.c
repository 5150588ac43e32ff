/* The small jobs that all stages of a search need. */
#include "checkpoint/naming/files.h"
#include "flow/source/find_private.h"

#include <string.h>

/* From a step's folder to its weights, as in "step_5/policy/hf/model.safetensors". */
enum { MOST_FOLDERS_BETWEEN = 2 };
enum { PROBED_FROM_THE_END = 3 };

const char *finder_absolute(const Finder *finder, const char *label) {
    return path_absolute(finder->arena,
                         path_join(finder->arena, *label == '/' ? "" : finder->search->working_folder, label));
}

const char *folder_of_step(Arena *arena, const char *label) {
    const char *parent = path_folder(arena, label), *folder = parent;
    /* Numbers of its own may be its series, and a bare one far above it may be anything. */
    bool looks_up = !strpbrk(path_stem(arena, path_base(label)), "0123456789");
    for (int up = 0; looks_up && up < MOST_FOLDERS_BETWEEN && name_step(path_base(folder)) == NO_STEP; up++)
        folder = path_folder(arena, folder);
    int64_t bare;
    return name_step(path_base(folder)) == NO_STEP || string_to_count(path_base(folder), &bare) ? parent : folder;
}

static Save *find_save(Finder *finder, const char *path, const char *real) {
    SourceSet *set = finder->set;
    Save *save = map_get(&set->saves, real);
    if (save)
        return save;
    save = finder->previous ? map_get(&finder->previous->saves, real) : NULL;
    const Search *search = finder->search;
    if (save && !map_get(&finder->stale, save_path(save)))
        save_hold(finder->arena, save);
    else
        save = save_new(finder->arena, path, (SaveRules){search->rules, search->cache, search->follow}, set->look);
    map_put(finder->arena, &set->saves, arena_string(finder->arena, real), save);
    VEC_PUSH(finder->arena, &set->watched, save);
    return save;
}

Member *finder_new_member(Finder *finder, const char *label, const char *name, const char *path, const char *real) {
    Member *member = NEW(finder->arena, Member);
    *member =
        (Member){.candidate = {.save = find_save(finder, path, real), .label = label, .typed_at = finder->typed_at},
                 .name = name,
                 .series = name_masked(finder->arena, name, MASK_SERIES),
                 .place = name_place(name),
                 .is_alias = name_is_alias(name)};
    return member;
}

bool finder_skips(Finder *finder, Member *member) {
    const Strings *patterns = &finder->search->skip;
    bool is_skipped = false;
    for (size_t i = 0; i < patterns->count; i++) {
        const Candidate *candidate = &member->candidate;
        if (skip_matches(finder->arena, patterns->items[i], candidate->label, save_path(candidate->save)))
            is_skipped = finder->is_skip_used[i] = true;
    }
    finder->skip_count += is_skipped;
    if (is_skipped)
        finder_leave_out(finder, member, "by the option skip");
    return is_skipped;
}

void finder_leave_out(Finder *finder, Member *member, const char *reason) {
    member->is_out = true;
    VEC_PUSH(finder->arena, &finder->set->notes, skip_note(finder->arena, member->candidate.label, reason));
}

void finder_doubt(Finder *finder, const Member *a, const Member *b) {
    finder->set->doubt = arena_format(finder->arena, "neither names nor files show which of %s and %s is the newer",
                                      a->candidate.label, b->candidate.label);
}

Error *finder_probe(Finder *finder, Member *const *members, size_t count) {
    Opened *items = NEW_ARRAY(finder->arena, Opened, count);
    size_t needed = 0;
    for (size_t i = 0; i < count; i++) {
        if (!members[i]->is_probed)
            items[needed++].save = members[i]->candidate.save;
    }
    TRY(saves_open(finder->set->probes, items, needed, NEED_FACTS_FIRST));
    for (size_t i = 0; i < count; i++) {
        if (members[i]->is_probed)
            continue;
        members[i]->is_probed = true;
        members[i]->facts = items->facts;
        members[i]->failure = items++->failure;
    }
    return NULL;
}

Error *finder_probe_newest(Finder *finder, const Members *members, Member **newest) {
    *newest = NULL;
    for (size_t i = members->count; i-- > 0 && !*newest && members->count - i <= PROBED_FROM_THE_END;) {
        TRY(finder_probe(finder, &members->items[i], 1));
        *newest = member_is_whole(members->items[i]) ? members->items[i] : NULL;
    }
    return NULL;
}

Error *finder_refuse_damaged(const Finder *finder, const Member *member) {
    Text options = {.arena = finder->arena};
    skip_add_option(&options, member->candidate.label);
    Error *error = member->failure ? error_with_cause(error_copy(member->failure), CAUSE_BAD_DATA)
                                   : error_new("%s: holds no weights", member->candidate.label);
    return skip_hint(error, finder->search->command, options.data);
}

Error *finder_advise(const Finder *finder, Error *error, const Strings *sources, const char *options) {
    Arena *arena = finder->arena;
    const Command *typed = finder->search->command;
    Command command = {.head = "", .tail = "", .sources = *sources};
    if (typed && typed->head && !typed->is_recipe) {
        command = *typed;
        command.sources = (Strings){0};
        for (size_t i = 0; i < typed->sources.count; i++) {
            for (size_t j = 0; i == finder->typed_at && j < sources->count; j++)
                VEC_PUSH(arena, &command.sources, sources->items[j]);
            if (i != finder->typed_at)
                VEC_PUSH(arena, &command.sources, typed->sources.items[i]);
        }
    }
    const char *line = command_line(arena, &command, options);
    return line ? error_hint(error, "  %s", line) : error;
}

void members_drop_out(Members *members) {
    size_t kept = 0;
    FOR_EACH (member, *members) {
        if (!(*member)->is_out)
            members->items[kept++] = *member;
    }
    members->count = kept;
}

bool member_is_whole(const Member *member) {
    return member->is_probed && member->facts.state == SAVE_WHOLE;
}

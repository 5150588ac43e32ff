/* Going through the arguments, and putting what they lead to in recipe order. */
#include "checkpoint/format/foreign.h"
#include "checkpoint/naming/gguf_names.h"
#include "flow/source/find_private.h"
#include "flow/source/hub.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Under follow, how many checkpoints each look asks whether they were written again. */
enum { WATCHED_EACH_LOOK = 16, LISTED_NOTES = 20 };

static Error *add_absent(Finder *finder, const Wanted *wanted, const char *label, int number) {
    const Search *search = finder->search;
    if (!search->is_final && strpbrk(label, "*?[{"))
        return glob_add_matches(finder, wanted->path);
    if (search->follow && number == ENOENT) {
        VEC_PUSH(finder->arena, &finder->set->warnings, arena_format(finder->arena, "%s does not exist yet", label));
        return NULL;
    }
    TRY(foreign_refuse_path(finder_absolute(finder, label), search->rules));
    const char *name = wanted->as_written ? wanted->as_written : label, *path = NULL;
    size_t folder_length = string_ends(wanted->path, name) ? strlen(wanted->path) - strlen(name) : 0;
    const char *folder = folder_length ? arena_substring(finder->arena, wanted->path, folder_length) : "";
    TRY(hub_locate(finder->arena, *folder == '/' ? folder : search->working_folder, *folder == '/' ? name : label,
                   &path));
    typed_add(finder, wanted, name, path, NULL);
    return NULL;
}

/* A shell names every part of a model, and the first stands for them all. */
static bool is_later_part(const Finder *finder, const Wanted *wanted) {
    const char *first = finder->search->is_final ? NULL : name_of_first_part(finder->arena, wanted->path);
    for (size_t i = 0; first && i < finder->search->wanted.count; i++) {
        if (string_equal(finder->search->wanted.items[i].path, first))
            return true;
    }
    return false;
}

static Error *add_wanted(Finder *finder, const Wanted *wanted) {
    const Search *search = finder->search;
    if (is_later_part(finder, wanted))
        return NULL;
    char *label = arena_string(finder->arena, wanted->path);
    for (size_t length = strlen(label); length > 1 && label[length - 1] == '/';)
        label[--length] = '\0';
    const char *path = finder_absolute(finder, label);
    struct stat status;
    if (stat(path, &status) != 0)
        return add_absent(finder, wanted, label, errno);
    bool is_run = false, has_final_model = false;
    size_t found = finder->members.count, skipped = finder->skip_count;
    if (S_ISDIR(status.st_mode) && !search->is_final)
        TRY(group_add_run(finder, label, search->wanted.count == 1, &is_run, &has_final_model));
    if (is_run && finder->members.count == found && finder->skip_count == skipped && !search->follow) {
        TRY(foreign_refuse_path(path, search->rules));
        return deeper_advise(
            finder, label,
            error_because(CAUSE_TOO_FEW_SOURCES, "%s: holds no finished checkpoint that avgfs reads", label));
    }
    if (!is_run && search->follow)
        return glob_add_matches(finder, pattern_of_literal(finder->arena, label));
    if (!is_run)
        typed_add(finder, wanted, label, path, has_final_model ? "its final model" : NULL);
    return NULL;
}

static int compare_steps(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->step != b->step)
        return a->step < b->step ? -1 : 1;
    return (a->typed_at > b->typed_at) - (a->typed_at < b->typed_at);
}

/* Steps that repeat or lack are normal in a soup, whose order then stands. */
static void put_in_order(Arena *arena, Candidates *candidates) {
    if (!candidates->count)
        return;
    Candidate *sorted = arena_copy(arena, candidates->items, candidates->count * sizeof *sorted);
    qsort(sorted, candidates->count, sizeof *sorted, compare_steps);
    if (sorted[0].step == NO_STEP)
        return;
    for (const Candidate *a = sorted, *b = a + 1; b < sorted + candidates->count; a++, b++) {
        if (a->step == b->step && a->save != b->save)
            return;
    }
    memcpy(candidates->items, sorted, candidates->count * sizeof *sorted);
}

static Error *list_candidates(Finder *finder) {
    const Search *search = finder->search;
    Candidates *candidates = &finder->set->candidates;
    FOR_EACH (member, finder->members) {
        if (search->follow && (*member)->candidate.step == NO_STEP && !(*member)->candidate.run)
            finder_leave_out(finder, *member, "follow needs a step, in the name or the checkpoint");
        else
            VEC_PUSH(finder->arena, candidates, (*member)->candidate);
    }
    if (candidates->count > MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    for (size_t i = 0; i < search->skip.count && !search->follow; i++) {
        if (!finder->is_skip_used[i])
            return skip_refuse_unused(search->skip.items[i]);
    }
    if (!candidates->count && !search->follow)
        return error_because(CAUSE_TOO_FEW_SOURCES, "no checkpoint was found");
    if (!search->is_final)
        put_in_order(finder->arena, candidates);
    return NULL;
}

/* A few at each look and in turn, so that following costs the same however long the run and its window are. */
static void find_stale(Finder *finder) {
    const SourceSet *previous = finder->previous;
    size_t count = previous->watched.count, next = previous->next_watched;
    for (size_t asked = 0; next < previous->next_watched + count && asked < WATCHED_EACH_LOOK; next++) {
        Save *save = previous->watched.items[next % count];
        bool was_asked;
        if (save_has_changed(save, &was_asked))
            map_put(finder->arena, &finder->stale, save_path(save), save);
        asked += was_asked;
    }
    finder->set->next_watched = count ? next % count : 0;
}

static void release_base(void *set) {
    source_set_release(set);
}

/* It is one checkpoint, whatever the sources are, and is not followed. */
static Error *find_base(Finder *finder) {
    const Search *search = finder->search;
    SourceSet **base = &finder->set->base;
    if (finder->previous) {
        *base = source_set_retain(finder->previous->base);
    } else {
        Search alone = {.wanted = {(Wanted *)&search->base, 1, 1},
                        .is_final = true,
                        .rules = search->rules,
                        .cache = search->cache,
                        .working_folder = search->working_folder};
        TRY_IN(sources_find(&alone, NULL, base), "the base");
        (*base)->search = arena_copy((*base)->arena, &alone, sizeof alone);
    }
    arena_defer(finder->arena, release_base, *base);
    return NULL;
}

static Error *find_all(void *context) {
    Finder *finder = context;
    const Search *search = finder->search;
    if (search->wanted.count > MAX_SOURCES)
        return error_new("more than the limit of 4,096 sources");
    FOR_EACH (warning, search->warnings)
        VEC_PUSH(finder->arena, &finder->set->warnings, *warning);
    finder->set->probes = arena_new();
    finder->is_skip_used = NEW_ARRAY(finder->arena, bool, search->skip.count);
    if (search->base.path)
        TRY(find_base(finder));
    if (finder->previous)
        find_stale(finder);
    for (; finder->typed_at < search->wanted.count; finder->typed_at++)
        TRY(add_wanted(finder, &search->wanted.items[finder->typed_at]));
    TRY(typed_settle(finder));
    if (!search->is_final)
        order_doubt_names(finder);
    return list_candidates(finder);
}

Error *sources_find(const Search *search, const SourceSet *previous, SourceSet **found) {
    Arena *arena = arena_new();
    AUTO(source_set) SourceSet *set = NEW(arena, SourceSet);
    *set = (SourceSet){.references = 1, .arena = arena, .search = search, .look = previous ? previous->look + 1 : 0};
    Finder finder = {.search = search, .previous = previous, .set = set, .arena = arena};
    Error *error = arena_guard(find_all, &finder);
    bool lists_notes = error && error_cause(error) == CAUSE_TOO_FEW_SOURCES;
    for (size_t i = 0; lists_notes && i < set->notes.count && i < LISTED_NOTES; i++)
        error = error_hint(error, "  %s", set->notes.items[i]);
    if (!error)
        *found = STEAL(set);
    return error;
}

void source_set_let_go(SourceSet *set) {
    arena_free(STEAL(set->probes));
    if (set->base)
        arena_free(STEAL(set->base->probes));
}

SourceSet *source_set_retain(SourceSet *set) {
    atomic_fetch_add(&set->references, 1);
    return set;
}

void source_set_release(SourceSet *set) {
    if (set && atomic_fetch_sub(&set->references, 1) == 1) {
        source_set_let_go(set);
        arena_free(set->arena);
    }
}

void source_set_cleanup(SourceSet **set) {
    source_set_release(*set);
}

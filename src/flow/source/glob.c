/* A quoted glob: its matches, folder by folder. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/gguf_names.h"
#include "flow/source/find_private.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static int compare_labels(const void *a, const void *b) {
    return string_compare_natural(*(const char *const *)a, *(const char *const *)b);
}

/* A folder that cannot be listed for want of memory or descriptors must not pass for an empty one. */
static int stops_glob(const char *path, int number) {
    (void)path;
    return number != ENOENT && number != ENOTDIR && number != EACCES;
}

static void free_matches(void *matches) {
    globfree(matches);
}

static Error *expand(Finder *finder, const char *pattern, Strings *labels) {
    Arena *arena = finder->arena;
    const char *folder = *pattern == '/' ? "" : finder->search->working_folder;
    size_t prefix = *folder ? strlen(folder) + !string_ends(folder, "/") : 0;
    glob_t *matches = NEW(arena, glob_t);
    arena_defer(arena, free_matches, matches);
    int result = glob(path_join(arena, pattern_of_literal(arena, folder), pattern), GLOB_NOSORT | GLOB_BRACE,
                      stops_glob, matches);
    if (result != 0)
        return result == GLOB_NOMATCH ? NULL : error_system("%s: cannot expand", pattern);
    const char *avoid = finder->search->rules.avoid;
    for (size_t i = 0; i < matches->gl_pathc; i++) {
        char *label = matches->gl_pathv[i] + prefix;
        if (string_ends(label, "/") && label[1])
            label[strlen(label) - 1] = '\0';
        if (!avoid || !string_equal(path_base(label), path_base(avoid)) ||
            !string_equal(finder_absolute(finder, label), avoid))
            VEC_PUSH(arena, labels, label);
    }
    if (labels->count)
        qsort(labels->items, labels->count, sizeof(char *), compare_labels);
    return NULL;
}

/* The first part of a model stands for them all. */
static void drop_later_parts(Arena *arena, Strings *labels) {
    Map seen = {0};
    size_t kept = 0;
    FOR_EACH (label, *labels) {
        const char *first = name_of_first_part(arena, *label);
        if (name_part(*label).number == 1)
            map_put(arena, &seen, *label, *label);
        if (!first || !map_get(&seen, first))
            labels->items[kept++] = *label;
    }
    labels->count = kept;
}

/* In "checkpoint-5/model.safetensors" and its like, the folders are the series. "" for any other matches. */
static const char *common_suffix(Arena *arena, const Strings *labels) {
    const char *first = labels->items[0], *suffix = first + strlen(folder_of_step(arena, first));
    bool has_step = false;
    FOR_EACH (label, *labels) {
        const char *stepped = folder_of_step(arena, *label), *folder = path_base(stepped);
        int64_t number;
        has_step |= name_step(folder) != NO_STEP || string_to_count(folder, &number);
        if (!*folder || !string_equal(*label + strlen(stepped), suffix))
            return "";
    }
    return has_step && name_step(path_base(first)) == NO_STEP ? suffix : "";
}

typedef struct {
    const char *real;
    Listing listing; /* empty if it cannot be read */
    Group *group;
} Parent;

static Error *find_parent(Finder *finder, const char *label, Parent **found) {
    Arena *arena = finder->arena;
    *found = map_get(&finder->listings, label);
    if (*found)
        return NULL;
    char real[PATH_MAX];
    if (!realpath(path_join(arena, *label == '/' ? "" : finder->search->working_folder, label), real))
        return error_system("%s", label);
    Parent *parent = *found = NEW(arena, Parent);
    parent->real = arena_string(arena, real);
    map_put(arena, &finder->listings, label, parent);
    AUTO(arena) Arena *scratch = arena_new();
    Store *store;
    TRY(store_on_disk(scratch, real, (StoreRules){.avoid = finder->search->rules.avoid}, &store));
    AUTO(error) Error *error = store_list(store, arena, "", &parent->listing);
    return error && error_number(error) != EACCES ? STEAL(error) : NULL;
}

static StoreItem item_in(Arena *arena, const Parent *parent, const char *name) {
    const StoreItem *listed = listing_find(&parent->listing, name);
    if (listed)
        return *listed;
    struct stat status;
    bool is_folder = stat(path_join(arena, parent->real, name), &status) == 0 && S_ISDIR(status.st_mode);
    return (StoreItem){.name = name, .is_folder = is_folder, .is_link = true};
}

typedef struct {
    const char *label;
    Parent *parent;
    StoreItem item;
} Match;

/* Going back from the newest, so that the one folder of a series that is looked into is likely to be selected. */
static Error *mark_checkpoints(Finder *finder, const Match *matches, size_t count) {
    for (size_t i = count; i-- > 0;) {
        if (matches[i].item.is_folder)
            TRY(group_note_checkpoint(finder, matches[i].label));
    }
    return NULL;
}

Error *glob_add_matches(Finder *finder, const char *pattern) {
    Arena *arena = finder->arena;
    Strings labels = {0};
    TRY(expand(finder, pattern, &labels));
    if (!labels.count && !finder->search->follow)
        return error_new("%s matches nothing", pattern);
    if (!labels.count)
        return NULL;
    drop_later_parts(arena, &labels);
    const char *suffix = common_suffix(arena, &labels);
    Match *matches = NEW_ARRAY(arena, Match, labels.count);
    finder->listings = (Map){0};
    for (size_t i = 0; i < labels.count; i++) {
        const char *label = matches[i].label = labels.items[i], *named = *suffix ? folder_of_step(arena, label) : label;
        TRY(find_parent(finder, path_folder(arena, named), &matches[i].parent));
        matches[i].item = item_in(arena, matches[i].parent, path_base(named));
        matches[i].item.is_folder &= !*suffix || !name_extension(suffix);
    }
    TRY(mark_checkpoints(finder, matches, labels.count));
    VEC(Group *) groups = {0};
    size_t found = finder->members.count, skipped = finder->skip_count;
    for (const Match *match = matches; match < matches + labels.count; match++) {
        bool is_run = false, has_final_model;
        size_t before = finder->members.count + finder->skip_count;
        if (match->item.is_folder)
            TRY(group_add_run(finder, match->label, labels.count == 1 && finder->search->wanted.count == 1, &is_run,
                              &has_final_model));
        if (is_run && finder->members.count + finder->skip_count > before)
            continue;
        Parent *parent = match->parent;
        if (!parent->group) {
            const char *named = *suffix ? folder_of_step(arena, match->label) : match->label;
            parent->group = group_new(finder, path_folder(arena, named), suffix, &parent->listing);
            VEC_PUSH(arena, &groups, parent->group);
        }
        group_add(parent->group, parent->real, &match->item);
    }
    FOR_EACH (group, groups)
        TRY(group_settle(*group));
    sift_arrays(finder, &finder->members, found);
    if (finder->members.count == found && finder->skip_count == skipped && !finder->search->follow)
        return error_because(CAUSE_TOO_FEW_SOURCES, "%s matches no checkpoint", pattern);
    return NULL;
}

/* Finding options by name, and reading them from a view's path. */
#include "core/base/text.h"
#include "flow/recipe/parameters.h"

#include <ctype.h>
#include <string.h>

enum { LONGEST_NAME = 32 };

static bool same_letter(char typed, char known) {
    return typed == known || (typed == '_' && known == '-');
}

/* Insertions, deletions and replacements that turn one into the other. */
static size_t edit_distance(const char *typed, const char *known) {
    size_t row[LONGEST_NAME + 1], length = strlen(known);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; typed[i] && i < 2 * (size_t)LONGEST_NAME; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + !same_letter(typed[i], known[j - 1]);
            diagonal = row[j];
            row[j] = min_u64(replaced, min_u64(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static size_t find_nearest(const char *name, OptionId *nearest) {
    size_t least = SIZE_MAX;
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        size_t distance = edit_distance(name, option_info(id)->name);
        if (distance < least) {
            least = distance;
            *nearest = id;
        }
    }
    return least;
}

/* The option that does what mergekit calls by this name; or NULL. */
static const char *find_counterpart(const char *name) {
    static const char *const pairs[][2] = {
        {"t", "alpha"},
        {"lambda", "scale"},
        {"select[-_]topk", "density"},
        {"merge[-_]method", "method"},
        {"base[-_]model", "base"},
        {"out[-_]dtype", "dtype"},
        {"random[-_]seed", "seed"},
        {"layer[-_]range", "slice"},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        if (string_matches(name, pairs[i][0]))
            return pairs[i][1];
    }
    return NULL;
}

Error *option_find(const char *name, OptionId *id) {
    *id = 0;
    if (find_nearest(name, id) == 0)
        return NULL;
    if (string_matches(name, "ema wsm ramp uniform"))
        return error_usage("unknown option \"%s\"; it is a value of \"weights\"", name);
    const char *meant = find_counterpart(name);
    return error_usage("unknown option \"%s\"; did you mean \"%s\"?", name, meant ? meant : option_info(*id)->name);
}

static Error *set_from_path(Arena *arena, char *item, Options *options) {
    const char *name = strsep(&item, ":");
    if (strchr(name, '='))
        return error_usage("in a path a value follows a colon, as in @last:2, not \"%s\"", name);
    OptionId id;
    TRY(option_find(name, &id));
    if (option_info(id)->flags & (OPTION_NAMES_FILE | OPTION_MOUNT_WIDE))
        return error_usage("the option %s is not accepted in a path; give it when mounting", name);
    if (item && !string_unescape_percents(item))
        return error_usage("the option %s has a bad %%XX escape", name);
    if (id == OPTION_BASE && !(item && string_to_count(item, &(int64_t){0})))
        return error_usage("in a path the base is a position among the sources, as in @base:0; give a checkpoint as "
                           "--base when mounting");
    return options_set(arena, options, id, id == OPTION_BASE ? arena_format(arena, "@%s", item) : item);
}

Error *options_from_path(Arena *arena, const char *name, Options *options) {
    if (*name != '@')
        return error_usage("a view's name starts with @");
    char *rest = arena_string(arena, name + 1);
    for (char *item; (item = strsep(&rest, "@"));)
        TRY(set_from_path(arena, item, options));
    options->weighting.is_from_path = true;
    options->has_lists_from_path = parameters_depend_on_order(options);
    return NULL;
}

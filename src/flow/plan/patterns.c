/* The patterns of keep and drop. One that matches nothing is a typo, and would leave averaged what was to be spared. */
#include "flow/plan/plan_private.h"

#include <fnmatch.h>
#include <string.h>

static bool *uses_of(Planner *planner, OptionId option) {
    bool **uses = option == OPTION_KEEP ? &planner->keep_used : &planner->drop_used;
    if (!*uses)
        *uses = NEW_ARRAY(planner->scratch, bool, planner->options->given[option].count);
    return *uses;
}

bool planner_matches(Planner *planner, OptionId option, const char *name) {
    const Strings *patterns = &planner->options->given[option];
    bool matches = false;
    for (size_t i = 0; i < patterns->count; i++) {
        if (!fnmatch(patterns->items[i], name, 0))
            matches = uses_of(planner, option)[i] = true;
    }
    return matches;
}

static bool is_path(const char *path, const char *folder, const char *name) {
    if (string_starts(path, "./"))
        path += strlen("./");
    size_t length = strlen(folder);
    if (length && (!string_starts(path, folder) || path[length] != '/'))
        return false;
    return string_equal(path + length + (length > 0), name);
}

/* Spelled out, since a pattern for tensors such as "*model*" would match a whole file by chance. */
bool planner_keeps_file(Planner *planner, const char *folder, const char *name) {
    const Strings *patterns = &planner->options->given[OPTION_KEEP];
    bool matches = false;
    for (size_t i = 0; i < patterns->count; i++) {
        if (is_path(patterns->items[i], folder, name))
            matches = uses_of(planner, OPTION_KEEP)[i] = true;
    }
    return matches;
}

static const char *explain_miss(Planner *planner, const char *pattern) {
    if (!fnmatch(pattern, "lm_head.weight", 0) &&
        read_model_config(planner, planner->recipe->template, "").ties_embeddings)
        return "This model ties its head to the embedding, and both go by the embedding's name. Leave out what names "
               "the head.";
    const char *anywhere = arena_format(planner->scratch, "*%s*", pattern), *example = NULL;
    FOR_EACH (slot, planner->slots) {
        const Exposed *exposed = &(*slot)->exposed;
        if (!fnmatch(anywhere, exposed->entry->name, FNM_CASEFOLD) || !fnmatch(anywhere, exposed->id, FNM_CASEFOLD))
            return arena_format(planner->scratch, "A pattern must match a whole name, such as \"%s\".", exposed->id);
        example = !example && exposed->role == ROLE_WEIGHT ? exposed->id : example;
    }
    return arena_format(planner->scratch, "Without it, \"avgfs plan\" lists the names, such as \"%s\".",
                        example ? example : "");
}

void refuse_unused_pattern(Planner *planner, OptionId option, const char *pattern) {
    const char *heading =
        arena_format(planner->scratch, "These patterns of the option %s match nothing", option_info(option)->name);
    planner_refuse(planner,
                   (Mismatch){.heading = heading, .subject = pattern, .advice = explain_miss(planner, pattern)});
}

static void check_used(Planner *planner, OptionId option) {
    const Strings *patterns = &planner->options->given[option];
    for (size_t i = 0; i < patterns->count; i++) {
        if (!uses_of(planner, option)[i])
            refuse_unused_pattern(planner, option, patterns->items[i]);
    }
}

void check_patterns(Planner *planner) {
    if (planner->options->ignore_unmatched)
        return;
    for (size_t i = 0; options_has(planner->options, OPTION_KEEP) && i < planner->plan->template->side_files.count; i++)
        planner_keeps_file(planner, "", planner->plan->template->side_files.items[i].path);
    check_used(planner, OPTION_KEEP);
    check_used(planner, OPTION_DROP);
}

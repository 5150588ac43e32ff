/* One refusal for all that keeps the sources from being averaged, which ends with the command that settles it. */
#include "flow/plan/plan_private.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

enum { LISTED_LINES = 200, LISTED_NAMES = 3, LISTED_VALUES = 8, FEW_TENSORS = 4, TRIED_PATTERNS = 64 };

/* Subjects that differ only in their numbers, as the layers of a model do, and have the same fault. */
typedef struct {
    Strings subjects; /* the first few */
    size_t count;
    const char *values;
} Line;

typedef struct {
    const char *heading;
    Strings advice;
    VEC(Line *) lines;
} Group;

typedef struct {
    OptionId option;
    const char *value;
    const Slot *slot;
} Remedy;

struct Refusal {
    VEC(Group *) groups;
    Map groups_by_heading, lines, advice;
    VEC(Remedy) remedies;
    bool is_hopeless;
};

static const char *describe_values(const Planner *planner, const char *const *values) {
    Text text = {.arena = planner->scratch};
    Map seen = {0};
    for (size_t first = 0; values && first < planner->source_count; first++) {
        if (!values[first] || map_put(planner->scratch, &seen, values[first], values[first]))
            continue;
        if (seen.count > LISTED_VALUES) {
            text_add(&text, "; and others");
            break;
        }
        text_format(&text, "%s%s in ", text.length ? "; " : ": ", values[first]);
        size_t count = 0;
        for (size_t source = first; source < planner->source_count; source++) {
            if (string_equal(values[source], values[first]) && count++ < LISTED_NAMES)
                text_format(&text, "%s%s", count > 1 ? ", " : "", planner_label(planner, source));
        }
        if (count > LISTED_NAMES)
            text_format(&text, " and %zu more", count - LISTED_NAMES);
    }
    return text_string(&text);
}

static const char *with_any_numbers(Arena *arena, const char *name) {
    Text text = {.arena = arena};
    for (const char *at = name; *at; at++) {
        if (!isdigit((unsigned char)*at))
            text_append(&text, at, 1);
        else if (!isdigit((unsigned char)at[1]))
            text_add(&text, "*");
    }
    return text_string(&text);
}

static Group *group_for(Arena *arena, Refusal *refusal, const char *heading) {
    Group *group = map_get(&refusal->groups_by_heading, heading);
    if (!group) {
        group = NEW(arena, Group);
        group->heading = arena_string(arena, heading);
        map_put(arena, &refusal->groups_by_heading, group->heading, group);
        VEC_PUSH(arena, &refusal->groups, group);
    }
    return group;
}

static void add_line(Planner *planner, Group *group, const Mismatch *mismatch) {
    Arena *arena = planner->scratch;
    const char *subject = mismatch->subject ? mismatch->subject : mismatch->slot->exposed.id;
    const char *values = describe_values(planner, mismatch->values);
    const char *key = arena_format(arena, "%s\n%s\n%s", group->heading, with_any_numbers(arena, subject), values);
    Line *line = map_get(&planner->refusal->lines, key);
    if (!line) {
        line = NEW(arena, Line);
        line->values = values;
        map_put(arena, &planner->refusal->lines, key, line);
        VEC_PUSH(arena, &group->lines, line);
    }
    if (line->count++ < LISTED_NAMES)
        VEC_PUSH(arena, &line->subjects, arena_string(arena, subject));
}

static bool takes_patterns(OptionId option) {
    return option == OPTION_KEEP || option == OPTION_DROP;
}

void planner_refuse(Planner *planner, Mismatch mismatch) {
    Arena *arena = planner->scratch;
    Refusal *refusal = planner->refusal = planner->refusal ? planner->refusal : NEW(arena, Refusal);
    Group *group = group_for(arena, refusal, mismatch.heading);
    add_line(planner, group, &mismatch);
    if (mismatch.advice && !map_get(&refusal->advice, mismatch.advice)) {
        const char *advice = arena_string(arena, mismatch.advice);
        map_put(arena, &refusal->advice, advice, advice);
        VEC_PUSH(arena, &group->advice, advice);
    }
    if (mismatch.value)
        VEC_PUSH(arena, &refusal->remedies,
                 (Remedy){mismatch.option, arena_string(arena, mismatch.value), mismatch.slot});
    else if (mismatch.slot && takes_patterns(mismatch.option))
        VEC_PUSH(arena, &refusal->remedies, (Remedy){mismatch.option, NULL, mismatch.slot});
    else
        refusal->is_hopeless = true;
}

const char *pattern_of_name(Arena *arena, const char *name) {
    Text pattern = {.arena = arena};
    for (const char *at = name; *at; at++)
        text_format(&pattern, strchr("*?[\\", *at) ? "\\%c" : "%c", *at);
    return text_string(&pattern);
}

typedef struct {
    Planner *planner;
    Map ids;      /* that the option is to match */
    Map verdicts; /* a pattern that was tried, to whether it may stand for those that it matches */
} Shortener;

static bool matches_only_wanted(Shortener *shortener, const char *pattern) {
    static const bool answers[] = {false, true};
    const bool *known = map_get(&shortener->verdicts, pattern);
    if (known || shortener->verdicts.count >= TRIED_PATTERNS)
        return known && *known;
    size_t wanted = 0, others = 0;
    FOR_EACH (slot, shortener->planner->slots) {
        const char *id = (*slot)->exposed.id;
        if (!fnmatch(pattern, id, 0))
            ++*(map_get(&shortener->ids, id) ? &wanted : &others);
    }
    bool is_good = wanted > 2 && !others;
    map_put(shortener->planner->scratch, &shortener->verdicts, pattern, &answers[is_good]);
    return is_good;
}

/* The widest of "*.weight_u", "layers.*.weight_u" and the id itself that takes in no other tensor. */
static const char *shortest_pattern(Shortener *shortener, const char *id) {
    Arena *arena = shortener->planner->scratch;
    const char *exact = pattern_of_name(arena, id), *leaf = strrchr(exact, '.');
    const char *wider[] = {leaf ? arena_format(arena, "*%s", leaf) : exact, with_any_numbers(arena, exact)};
    for (size_t i = 0; i < COUNT_OF(wider); i++) {
        if (!string_equal(wider[i], exact) && matches_only_wanted(shortener, wider[i]))
            return wider[i];
    }
    return exact;
}

static void add_option(Text *options, Map *seen, OptionId option, const char *value) {
    if (map_put(options->arena, seen, value, value))
        return;
    text_format(options, "%s--%s ", options->length ? " " : "", option_info(option)->name);
    text_shell_word(options, value);
}

static void add_remedies(Planner *planner, OptionId option, Text *options) {
    Shortener shortener = {.planner = planner};
    const Command *command = planner->recipe->command;
    Map seen = {0};
    FOR_EACH (remedy, planner->refusal->remedies) {
        if (remedy->option == option && !remedy->value)
            map_put(planner->scratch, &shortener.ids, remedy->slot->exposed.id, remedy);
    }
    FOR_EACH (remedy, planner->refusal->remedies) {
        if (remedy->option != option)
            continue;
        /* A list that is given again replaces a recipe's or a mount's. */
        if (!seen.count && (option_info(option)->flags & OPTION_REPEATS) && (!command || command->is_recipe)) {
            FOR_EACH (value, planner->options->given[option])
                add_option(options, &seen, option, *value);
        }
        add_option(options, &seen, option,
                   remedy->value ? remedy->value : shortest_pattern(&shortener, remedy->slot->exposed.id));
    }
}

static bool spares_its_tensor(const Remedy *remedy) {
    return remedy->slot && (takes_patterns(remedy->option) || remedy->option == OPTION_MISSING);
}

/* A new head may come from one source. If most of the model would, the result is no average. */
static bool leaves_most_unaveraged(const Planner *planner) {
    Map spared = {0};
    FOR_EACH (remedy, planner->refusal->remedies) {
        if (spares_its_tensor(remedy))
            map_put(planner->scratch, &spared, remedy->slot->exposed.id, remedy);
    }
    size_t counts[2] = {0};
    double sizes[2] = {0};
    FOR_EACH (slot, planner->slots) {
        const Exposed *exposed = &(*slot)->exposed;
        if (exposed->role != ROLE_WEIGHT)
            continue;
        bool is_spared = map_get(&spared, exposed->id);
        counts[is_spared]++;
        sizes[is_spared] += exposed->entry->tensor ? (double)exposed->entry->tensor->size : 0;
    }
    return counts[true] > counts[false] || (counts[true] > FEW_TENSORS && sizes[true] > sizes[false]);
}

static Error *add_group(Arena *arena, Error *error, const Group *group, bool with_advice) {
    error = error_hint(error, "%s:", group->heading);
    for (size_t i = 0; i < min_u64(group->lines.count, LISTED_LINES); i++) {
        const Line *line = group->lines.items[i];
        Text names = {.arena = arena};
        FOR_EACH (subject, line->subjects)
            text_format(&names, "%s\"%s\"", names.length ? ", " : "", *subject);
        if (line->count > line->subjects.count)
            text_format(&names, " and %zu more like them", line->count - line->subjects.count);
        error = error_hint(error, "    %s%s", names.data, line->values);
    }
    if (group->lines.count > LISTED_LINES)
        error = error_hint(error, "    and %zu more", group->lines.count - LISTED_LINES);
    for (size_t i = 0; with_advice && i < group->advice.count; i++)
        error = error_hint(error, "  %s", group->advice.items[i]);
    return error;
}

Error *planner_refusal(Planner *planner) {
    const Refusal *refusal = planner->refusal;
    if (!refusal)
        return NULL;
    bool are_unrelated = planner->is_blend && leaves_most_unaveraged(planner);
    Error *error = error_new(planner->is_blend ? "cannot average these sources" : "cannot show this source");
    FOR_EACH (group, refusal->groups)
        error = add_group(planner->scratch, error, *group, !are_unrelated);
    if (are_unrelated)
        return error_hint(error, "That is most of the model, so no option would make an average of these sources.");
    if (refusal->is_hopeless)
        return error;
    Text options = {.arena = planner->scratch};
    for (OptionId option = 0; option < OPTION_COUNT; option++)
        add_remedies(planner, option, &options);
    return command_hint(error, planner->recipe->command, options.data);
}

/* The command that made a view, changed so that it gives a sound one. */
#include "flow/recipe/parameters.h"
#include "flow/view/view_private.h"

#include <math.h>
#include <string.h>

/* errors.log cuts an entry a little beyond this, and half a command must not be pasted. */
enum { LONGEST_SOURCE_LIST = 6000 };

static void add_word(Text *text, const char *word) {
    text_add(text, " ");
    text_shell_word(text, word);
}

static void add_options(Text *text, const Options *options) {
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        const OptionInfo *info = option_info(id);
        if (info->flags & (OPTION_SELECTS | OPTION_MOUNT_WIDE) || id == OPTION_TEMPLATE)
            continue;
        FOR_EACH (value, options->given[id]) {
            if (info->argument || string_equal(*value, "true"))
                text_format(text, " --%s", info->name);
            if (info->argument)
                add_word(text, *value);
        }
    }
}

/* The sources that stay take over the share of those that go, so that the result keeps its scale. */
static void add_weights(Text *text, const Recipe *recipe, const char *const *left_out) {
    double all = 0, staying = 0, magnitude = 0, count = 0;
    for (size_t i = 0; i < recipe->ingredients.count; i++) {
        double weight = recipe->ingredients.items[i].weight;
        all += weight;
        staying += left_out[i] ? 0 : weight;
        magnitude += left_out[i] ? 0 : fabs(weight);
        count += !left_out[i];
    }
    bool cancels = fabs(staying) <= magnitude * 0x1p-50 && all != staying, is_uniform = true;
    Text list = {.arena = text->arena};
    for (size_t i = 0; i < recipe->ingredients.count; i++) {
        double weight = recipe->ingredients.items[i].weight;
        if (left_out[i])
            continue;
        weight = cancels ? weight != 0 : weight;
        if (recipe->has_fixed_divisor)
            weight *= (all == staying ? 1 : all / (cancels ? count : staying)) / recipe->divisor;
        is_uniform &= weight == 1;
        text_add(&list, list.length ? "," : "");
        text_double(&list, weight);
    }
    text_format(text, "--weights=%s", is_uniform ? "uniform" : text_string(&list));
    if (recipe->has_fixed_divisor)
        text_add(text, " --no-normalize");
}

/* NULL for a mount, which cannot just be made again in its place. */
static const Command *repeatable(const Recipe *recipe) {
    return recipe->command && recipe->command->verb ? recipe->command : NULL;
}

/* With each source named, and nothing left to select; or, where they are too many, only the options in_short. */
static Error *hint_spelled_out(Arena *arena, Error *error, const Recipe *recipe, const char *const *left_out,
                               const char *more_options, const char *in_short) {
    const Command *typed = repeatable(recipe);
    Command command = {.head = typed ? typed->verb : "avgfs export", .tail = typed ? typed->tail : "sound-average"};
    size_t template = SIZE_MAX, length = 0;
    for (size_t i = 0; i < recipe->ingredients.count; i++) {
        const Candidate *candidate = &recipe->ingredients.items[i].candidate;
        if (left_out[i])
            continue;
        template = i == recipe->template ? command.sources.count : template;
        VEC_PUSH(arena, &command.sources, typed ? candidate->label : candidate->source->catalog->path);
        length += strlen(command.sources.items[command.sources.count - 1]) + sizeof "'' ,0.12345678901234567";
    }
    if (length > LONGEST_SOURCE_LIST)
        return command_hint(error, NULL, in_short);
    Text options = {.arena = arena};
    add_weights(&options, recipe, left_out);
    add_options(&options, &recipe->options);
    if (options_has(&recipe->options, OPTION_TEMPLATE))
        text_format(&options, " --template %zu", min_u64(template, command.sources.count - 1));
    text_format(&options, "%s%s", *more_options ? " " : "", more_options);
    return command_hint(error, &command, options.data);
}

/* Under other options, skipping a source would move a window or a position, or leave a weight over. */
static bool can_skip(const Recipe *recipe) {
    const Options *options = &recipe->options;
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        bool is_harmless = id == OPTION_SKIP || id == OPTION_MIN_STEP || id == OPTION_MAX_STEP ||
                           id == OPTION_SOURCE_EMA || (id == OPTION_WEIGHTS && options->weighting.kind != WEIGHTS_LIST);
        if (options_has(options, id) && !is_harmless &&
            (option_info(id)->flags & OPTION_SELECTS || id == OPTION_TEMPLATE))
            return false;
    }
    Weighing weighing = recipe->rule.weighing;
    return repeatable(recipe) && !parameters_depend_on_order(options) && weighing != WEIGH_SLERP &&
           weighing != WEIGH_NUSLERP;
}

Error *hint_command_with(Arena *arena, Error *error, const Recipe *recipe, const char *options) {
    if (repeatable(recipe) || !recipe->is_plain)
        return command_hint(error, repeatable(recipe), options);
    return hint_spelled_out(arena, error, recipe, NEW_ARRAY(arena, const char *, recipe->ingredients.count), options,
                            options);
}

Error *hint_command_without(Arena *arena, Error *error, const Recipe *recipe, const char *const *left_out) {
    if (recipe->has_base && left_out[recipe_source_count(recipe)])
        return error_hint(error, "The base is at fault, so give another as --base.");
    Text skips = {.arena = arena};
    for (size_t i = 0; i < recipe->ingredients.count; i++)
        if (left_out[i])
            skip_add_option(&skips, recipe->ingredients.items[i].candidate.label);
    if (can_skip(recipe))
        return command_hint(error, recipe->command, text_string(&skips));
    if (!recipe->is_plain)
        return error_hint(error, "Give other sources, and a value for each of those in any list.");
    return hint_spelled_out(arena, error, recipe, left_out, "", text_string(&skips));
}

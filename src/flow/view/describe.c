/* A view in words and tables. */
#include "flow/recipe/parameters.h"
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <stdio.h>

enum { LISTED_SOURCES = 40, LISTED_NAMES = 8, LISTED_NOTES = 20 };

static const char *const fate_names[] = {"averaged", "copied", "dropped"};

const char *describe_weight(Arena *arena, const Recipe *recipe, size_t position) {
    const Ingredient *ingredient = &recipe->ingredients.items[position];
    if (recipe->is_plain)
        return arena_format(arena, "%.4g", ingredient->weight / recipe->divisor);
    if (position == recipe_source_count(recipe))
        return "base";
    if (recipe_has_alpha_gradient(recipe))
        return position ? "alpha" : "1-alpha";
    if (!method_uses(recipe->method, OPTION_WEIGHTS))
        return "-";
    Text text = {.arena = arena};
    FOR_EACH (point, ingredient->stated)
        text_format(&text, "%s%.4g", text.length ? "~" : "", *point);
    return text_string(&text);
}

void describe_method(const Recipe *recipe, Text *text) {
    text_format(text, "method: %s", recipe->method->name);
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        const OptionInfo *info = option_info(id);
        Strings values = id == OPTION_METHOD ? (Strings){0} : recipe_method_option(text->arena, recipe, id);
        FOR_EACH (value, values) {
            text_format(text, ", %s%s%s", !info->argument && string_equal(*value, "false") ? "no-" : "", info->name,
                        info->argument ? " " : "");
            text_escaped(text, info->argument ? *value : "");
        }
    }
    text_add(text, "\n");
}

static void describe_source(const View *view, size_t position, Text *text) {
    const Recipe *recipe = &view->recipe;
    const Ingredient *ingredient = &recipe->ingredients.items[position];
    const Candidate *candidate = &ingredient->candidate;
    const char *step = candidate->step == NO_STEP ? "-" : arena_format(text->arena, "%" PRId64, candidate->step);
    text_format(text, "%10s  %8s  ", step, describe_weight(text->arena, recipe, position));
    text_escaped(text, candidate->label);
    if (candidate->note)
        text_format(text, "  (%s)", candidate->note);
    if (view->plan.source_notes[position])
        text_format(text, "  (%s)", view->plan.source_notes[position]);
    if (ingredient->times > 1)
        text_format(text, "  (given %zu times; its weights add)", ingredient->times);
    text_add(text, position == recipe->template && recipe->ingredients.count > 1 ? "  (template)\n" : "\n");
}

typedef struct {
    const char *heading;
    Strings names; /* the first few */
    size_t count;
} Group;

typedef struct {
    Arena *arena;
    Map by_heading;
    VEC(Group *) groups;
} Groups;

static void add_to_group(Groups *groups, const char *what, const char *reason, const char *name) {
    char heading[256];
    snprintf(heading, sizeof heading, "%s (%s)", what, reason);
    Group *group = map_get(&groups->by_heading, heading);
    if (!group) {
        group = NEW(groups->arena, Group);
        group->heading = arena_string(groups->arena, heading);
        map_put(groups->arena, &groups->by_heading, group->heading, group);
        VEC_PUSH(groups->arena, &groups->groups, group);
    }
    if (group->count++ < LISTED_NAMES)
        VEC_PUSH(groups->arena, &group->names, name);
}

static void describe_groups(const Groups *groups, Text *text) {
    FOR_EACH (each, groups->groups) {
        const Group *group = *each;
        text_format(text, "%s: ", group->heading);
        FOR_EACH (name, group->names) {
            text_add(text, name == group->names.items ? "" : ", ");
            text_escaped(text, *name);
        }
        if (group->count > group->names.count)
            text_format(text, " and %zu more", group->count - group->names.count);
        text_add(text, "\n");
    }
}

static void describe_tensors(const View *view, Text *text) {
    Groups groups = {.arena = text->arena};
    Strings roots = {0};
    Map seen_roots = {0};
    size_t averaged = 0;
    uint64_t size = 0;
    FOR_EACH (each, view->plan.outputs) {
        const Output *output = *each;
        if (output->fate != FATE_AVERAGED) {
            add_to_group(&groups, fate_names[output->fate], output->reason, output->id);
            continue;
        }
        averaged++;
        size += output_stored_size(output);
        if (*output->root && !map_put(text->arena, &seen_roots, output->root, output))
            VEC_PUSH(text->arena, &roots, output->root);
    }
    text_format(text, "averaged: %zu tensor%s, %s", averaged, averaged == 1 ? "" : "s",
                size_to_string(text->arena, size));
    FOR_EACH (root, roots) {
        text_add(text, root == roots.items ? ", under " : " and ");
        text_escaped(text, *root);
    }
    text_add(text, "\n");
    FOR_EACH (file, view->hidden)
        add_to_group(&groups, "hidden", file->reason, file->path);
    describe_groups(&groups, text);
}

void view_describe(const View *view, Text *text) {
    size_t count = view->recipe.ingredients.count;
    if (count)
        text_format(text, "%10s  %8s  %s\n", "step", "weight", "source");
    for (size_t i = 0; i < count; i++) {
        if (count <= LISTED_SOURCES || i < LISTED_SOURCES / 2 || i >= count - LISTED_SOURCES / 2)
            describe_source(view, i, text);
        else if (i == LISTED_SOURCES / 2)
            text_format(text, "%10s  %8s  and %zu more\n", "...", "...", count - LISTED_SOURCES);
    }
    if (count && !view->recipe.is_plain)
        describe_method(&view->recipe, text);
    if (count)
        describe_tensors(view, text);
    else
        text_add(text, "following: the file \"latest\" names a view of the newest checkpoints\n");
    for (size_t i = 0; i < view->notes.count && i < LISTED_NOTES; i++) {
        text_escaped(text, view->notes.items[i]);
        text_add(text, "\n");
    }
    if (view->notes.count > LISTED_NOTES)
        text_format(text, "skipped %zu more\n", view->notes.count - LISTED_NOTES);
}

void view_describe_warnings(const View *view, Text *text) {
    Map seen = {0};
    FOR_EACH (warning, view->warnings) {
        if (map_put(text->arena, &seen, *warning, *warning))
            continue;
        text_add(text, "avgfs: warning: ");
        text_escaped(text, *warning);
        text_add(text, "\n");
    }
}

Error *view_recipe_json(const View *view, Text *text) {
    return recipe_file_write(&view->recipe, view->given_assets, engine_cache(view->setting.engine), text);
}

const char *view_format(const View *view) {
    return view->plan.archive ? view->plan.archive->name : view->plan.models.items[0].format->name;
}

void view_tensor_table(const View *view, Text *text) {
    text_add(text, "name\tdtype\tshape\tfile\tfate\treason\n");
    FOR_EACH (each, view->plan.outputs) {
        const Output *output = *each;
        const Tensor *tensor = output->entry->tensor;
        text_escaped(text, output->id);
        text_format(text, "\t%s\t",
                    output->encoding ? output->encoding
                    : !tensor        ? output->entry->opaque
                                     : dtype_info(output->mix ? output->mix->dtype : tensor->dtype)->name);
        if (tensor)
            json_add_shape(text, tensor->shape, tensor->rank);
        text_add(text, "\t");
        text_escaped(text, output->file ? output->file : "");
        text_format(text, "\t%s\t%s\n", fate_names[output->fate], output->reason ? output->reason : "");
    }
}

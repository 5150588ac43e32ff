/* What export --card adds to a folder: a recipe that travels, and a section of README.md that says how it was made. */
#include "checkpoint/naming/steps.h"
#include "flow/recipe/portable.h"
#include "flow/view/front_matter.h"
#include "flow/view/view_private.h"

#include <inttypes.h>
#include <string.h>

#define README "README.md"
#define SECTION_START "<!-- avgfs: start -->\n"
#define SECTION_END "<!-- avgfs: end -->\n"
#define USUAL_ROOTS \
    "home* Users root tmp mnt media data* scratch* work* fsx* lustre* gpfs* nfs* raid* content kaggle opt"
enum { DEEPEST_SETTING = 8 };

/* Inside backticks all is text, but for a backtick and a table's bar. */
static void add_code(Text *text, const char *untrusted) {
    Text safe = {.arena = text->arena};
    text_escaped(&safe, untrusted);
    text_add(text, "`");
    for (const char *at = text_string(&safe); *at; at++) {
        if (*at == '|' || *at == '`')
            text_add(text, *at == '|' ? "\\|" : "'");
        else
            text_append(text, at, 1);
    }
    text_add(text, "`");
}

static const char *name_of(const PortablePaths *paths, const char *path) {
    FOR_EACH (each, *paths) {
        if (string_equal(each->path, path))
            return each->name;
    }
    return path;
}

static void add_method(Text *text, const Recipe *recipe) {
    Text line = {.arena = text->arena};
    describe_method(recipe, &line);
    text_add(text, "These checkpoints were merged with avgfs, by ");
    add_code(text, arena_substring(text->arena, line.data, line.length - 1));
    text_add(text, recipe->is_plain ? ", a weighted average.\n\n" : ".\n\n");
}

static void add_sources(Text *text, const Recipe *recipe, const PortablePaths *paths) {
    text_add(text, "| Source | Step | Weight |\n|---|---:|---:|\n");
    FOR_EACH (ingredient, recipe->ingredients) {
        const Candidate *candidate = &ingredient->candidate;
        text_add(text, "| ");
        add_code(text, name_of(paths, candidate->source->catalog->path));
        text_format(text, " | %s | %s |\n",
                    candidate->step == NO_STEP ? "" : arena_format(text->arena, "%" PRId64, candidate->step),
                    describe_weight(text->arena, recipe, (size_t)(ingredient - recipe->ingredients.items)));
    }
}

static void add_section(Text *text, const View *view, const PortablePaths *paths) {
    text_add(text, SECTION_START "## How this model was made\n\n");
    add_method(text, &view->recipe);
    add_sources(text, &view->recipe, paths);
    text_add(text, view->setting.card->scores.count ? "\n| Metric | Score |\n|---|---:|\n" : "");
    FOR_EACH (score, view->setting.card->scores) {
        text_add(text, "| ");
        add_code(text, score->name);
        text_format(text, " | %.8g |\n", score->value);
    }
    bool has_local = false;
    FOR_EACH (path, *paths)
        has_local |= !path->hub_id;
    text_format(text, "\nTo make it again%s:\n\n    avgfs export %s" PORTABLE_RECIPE " again\n" SECTION_END,
                has_local ? ", from a FOLDER that holds the sources" : "", has_local ? "--sources-in FOLDER " : "");
}

/* In free text, "/v1/chat" is no file. So a path must start where the template's does, or where models often lie. */
static bool is_local_path(const View *view, Arena *arena, const char *path) {
    size_t length = 1 + strcspn(path + 1, "/");
    return path[length] && (!strncmp(path, view->plan.template->path, length + 1) ||
                            string_matches(arena_substring(arena, path + 1, length - 1), USUAL_ROOTS));
}

const char *card_shorten_text(const View *view, Arena *arena, const char *original) {
    Text text = {.arena = arena};
    const char *copied = original;
    for (const char *at = original; (at = strchr(at, '/'));) {
        /* A generated card links to its base by putting the hub's address before the path. */
        at += at[1] == '/' && at - original >= 3 && string_starts(at - 3, ".co");
        if (at > original && !strchr(" \t\r\n\"'`([<=,*|/", at[-1])) {
            at += strspn(at, "/");
            continue;
        }
        size_t whole = strcspn(at, " \t\r\n\"'`()[]<>{},;:*|$"), length = whole;
        while (length > 1 && strchr("/.", at[length - 1]))
            length--;
        const char *found = arena_substring(arena, at, length);
        if (is_local_path(view, arena, found)) {
            PortablePath path = portable_path(arena, path_absolute(arena, found));
            text_append(&text, copied, (size_t)(at - copied));
            text_add(&text, path.hub_id ? path.hub_id : path.name);
            copied = at + length;
        }
        at += whole;
    }
    text_add(&text, copied);
    return text_string(&text);
}

static Error *read_own_readme(const View *view, Reading *reading, Arena *arena, const char **readme) {
    const Catalog *catalogs[] = {view->plan.template, view->setting.assets};
    *readme = "";
    for (size_t i = 0; i < COUNT_OF(catalogs); i++) {
        FOR_EACH (file, catalogs[i]->side_files) {
            char *text;
            if (!string_equal(file->path, README))
                continue;
            TRY(bytes_load(arena, file->bytes, reading, MAX_JSON_BYTES, &text));
            if (strlen(text) != file->bytes->size)
                return error_new("%s: is not in UTF-8", file->bytes->name);
            *readme = text;
        }
    }
    return NULL;
}

/* The section of a source that was itself exported with a card tells of that source, and goes. */
static void add_body(Text *text, const char *body) {
    const char *start = strstr(body, SECTION_START), *end = start ? strstr(start, SECTION_END) : NULL;
    text_append(text, body, end ? (size_t)(start - body) : strlen(body));
    text_add(text, end ? end + strlen(SECTION_END) : "");
    while (!string_ends(text->data, "\n\n"))
        text_add(text, "\n");
}

Error *card_add_files(View *view, Reading *reading) {
    Arena *arena = view->arena;
    Text recipe = {.arena = arena}, text = {.arena = arena};
    const char *portable, *readme, *body, *tag = "merge";
    PortablePaths paths;
    TRY(view_recipe_json(view, &recipe));
    TRY(portable_recipe(arena, recipe.data, &portable, &paths));
    TRY(tree_add_text(view->files.tree, PORTABLE_RECIPE, portable, strlen(portable)));

    Strings hub_ids = {0};
    FOR_EACH (path, paths) {
        bool is_asset = false;
        FOR_EACH (asset, view->recipe.options.given[OPTION_ASSETS])
            is_asset |= string_equal(*asset, path->path);
        if (path->hub_id && !is_asset)
            VEC_PUSH(arena, &hub_ids, path->hub_id);
    }
    TRY(read_own_readme(view, reading, arena, &readme));
    TRY_IN(front_matter_extend(&text, readme, hub_ids, (Strings){&tag, 1, 1}, &body), "the template's " README);
    add_body(&text, card_shorten_text(view, arena, body));
    add_section(&text, view, &paths);
    return tree_add_text(view->files.tree, README, text.data, text.length);
}

typedef struct {
    JsonEdit *json;
    unsigned depth;
} Shortening;

static Error *shorten_member(void *context, const char *key, Span value) {
    Shortening *shortening = context;
    Arena *arena = shortening->json->text.arena;
    if (*value.start == '{' && shortening->depth < DEEPEST_SETTING) {
        Shortening inner = {shortening->json, shortening->depth + 1};
        return json_each_member(arena, value, shorten_member, &inner);
    }
    if (!string_starts(value.start, "\"/") || !string_matches(key, "*_path *_file *_dir *_checkpoint"))
        return NULL;
    const cJSON *string;
    TRY(json_parse(arena, value, &string));
    PortablePath path = portable_path(arena, path_absolute(arena, string->valuestring));
    json_quote(json_edit_replace(shortening->json, value), path.hub_id ? path.hub_id : path.name);
    return NULL;
}

Error *card_shorten_paths(Arena *arena, Span *settings) {
    JsonEdit json = {{.arena = arena}, *settings};
    if (!strstr(settings->start, "\"/"))
        return NULL;
    TRY(json_each_member(arena, *settings, shorten_member, &(Shortening){&json, 0}));
    *settings = json_edit_finish(&json);
    return NULL;
}

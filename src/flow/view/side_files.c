/* The files around the weights: the assets', then the template's, with config.json kept true. */
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"
#include "flow/recipe/portable.h"
#include "flow/view/view_private.h"

#include <string.h>

enum { DEEPEST_CONFIG = 4 };

typedef struct {
    Arena *arena;
    const char *dtype; /* as JSON */
    unsigned depth;
    JsonEdit *json;
    bool has_dtype;
} DTypeEdit;

/* Multimodal models repeat the dtype in the config of each tower. */
static Error *edit_member(void *context, const char *key, Span value) {
    DTypeEdit *edit = context;
    if (string_matches(key, "dtype torch_dtype")) {
        text_add(json_edit_replace(edit->json, value), edit->dtype);
        edit->has_dtype = true;
    } else if (*value.start == '{' && edit->depth < DEEPEST_CONFIG && !string_equal(key, "quantization_config") &&
               string_matches(key, "*_config encoder decoder")) {
        DTypeEdit inner = *edit;
        inner.depth++;
        return json_each_member(edit->arena, value, edit_member, &inner);
    }
    return NULL;
}

static Error *set_dtype(Arena *arena, const char *path, DType dtype, Span *config) {
    JsonEdit json = {{.arena = arena}, *config};
    DTypeEdit edit = {arena, arena_format(arena, "\"%s\"", dtype_info(dtype)->name), 0, &json, false};
    TRY(json_each_member(arena, *config, edit_member, &edit));
    *config = json_edit_finish(&json);
    /* Other libraries pass a config's keys to a constructor, where a new one would fail. */
    Span model_type, class_name;
    TRY(json_find_member(arena, *config, "model_type", &model_type));
    TRY(json_find_member(arena, *config, "_class_name", &class_name));
    bool is_transformers = model_type.start || (!strchr(path, '/') && !class_name.start);
    return edit.has_dtype || !is_transformers ? NULL
                                              : json_set_member(arena, *config, "torch_dtype", edit.dtype, config);
}

/* transformers opens only the file that this key names, and goes by its usual names if that is null. */
static Error *forget_absent_weights(Arena *arena, const Tree *tree, const char *path, Span *config) {
    const cJSON *root;
    if (!strstr(config->start, WEIGHT_FILE_SETTING))
        return NULL;
    TRY(json_parse(arena, *config, &root));
    const char *name = json_get_string(root, WEIGHT_FILE_SETTING);
    if (!name || tree_has(tree, path_join(arena, path_folder(arena, path), name)))
        return NULL;
    return json_set_member(arena, *config, WEIGHT_FILE_SETTING, "null", config);
}

static bool is_config_to_untie(const View *view, const char *path) {
    FOR_EACH (model, view->plan.models) {
        if (model->unties_embeddings && string_equal(path, path_join(view->arena, model->model->folder, "config.json")))
            return true;
    }
    return false;
}

/* A multimodal model says it again for its language model. */
static Error *untie(Arena *arena, Span *config) {
    Span inner, setting = {0};
    TRY(json_find_member(arena, *config, "text_config", &inner));
    if (inner.start && *inner.start == '{')
        TRY(json_find_member(arena, inner, TIES_SETTING, &setting));
    if (setting.start) {
        TRY(json_set_member(arena, inner, TIES_SETTING, "false", &inner));
        TRY(json_set_member(arena, *config, "text_config", arena_substring(arena, inner.start, inner.length), config));
    }
    return json_set_member(arena, *config, TIES_SETTING, "false", config);
}

static Error *add_file(View *view, Reading *reading, Tree *tree, const char *path, const Bytes *bytes) {
    DType dtype = view->recipe.options.dtype;
    bool unties = is_config_to_untie(view, path);
    const Options *options = &view->recipe.options;
    bool may_rename = options->format || options->shard_size || options_has(options, OPTION_ASSETS);
    bool is_edited = string_equal(path_base(path), "config.json") && (dtype || unties || may_rename);
    bool is_shortened = view->setting.card && string_matches(path_base(path), "*config.json model_index.json");
    bool is_yaml = view->setting.card && string_matches(path_base(path), "*.yaml *.yml");
    if (!is_edited && !is_shortened && !is_yaml)
        return tree_add_copy(tree, path, bytes);
    AUTO(arena) Arena *scratch = arena_new();
    char *text;
    TRY(bytes_load(scratch, bytes, reading, MAX_JSON_BYTES, &text));
    if (is_yaml) {
        if (strlen(text) != bytes->size)
            return tree_add_copy(tree, path, bytes);
        const char *shortened = card_shorten_text(view, scratch, text);
        return tree_add_text(tree, path, shortened, strlen(shortened));
    }
    Span config = {text, bytes->size};
    if (is_shortened)
        TRY_IN(card_shorten_paths(scratch, &config), "%s", bytes->name);
    if (!is_edited)
        return tree_add_text(tree, path, config.start, config.length);
    if (may_rename)
        TRY_IN(forget_absent_weights(scratch, tree, path, &config), "%s", bytes->name);
    if (dtype)
        TRY_IN(set_dtype(scratch, path, dtype, &config), "%s", bytes->name);
    if (unties)
        TRY_IN(untie(scratch, &config), "%s", bytes->name);
    return tree_add_text(tree, path, config.start, config.length);
}

static Error *add_assets(View *view, Reading *reading, Tree *tree) {
    FOR_EACH (file, view->setting.assets->side_files) {
        bool is_replaced = view->plan.uses_asset_config && string_equal(file->path, "config.json");
        if (!is_replaced && !tree_has(tree, file->path))
            TRY(add_file(view, reading, tree, file->path, file->bytes));
    }
    return NULL;
}

static const char *reason_to_hide(const View *view, const SideFile *file, bool has_new_tokenizer) {
    if (file->is_train_state && view->plan.hide_train_state)
        return "training state";
    if (string_equal(file->path, PORTABLE_RECIPE))
        return "the recipe of the template alone";
    /* A leftover tokenizer.json would win over the assets' vocab.txt. */
    if (has_new_tokenizer && name_is(path_base(file->path), NAME_TOKENIZER) && !strchr(file->path, '/') &&
        !string_matches(file->path, "tokenizer_config.json special_tokens_map.json"))
        return "replaced by the assets' tokenizer";
    FOR_EACH (model, view->plan.models) {
        if (model->model == file->owner && model->format != model->model->format)
            return "belongs to the template's format";
    }
    return NULL;
}

Error *view_add_side_files(View *view, Reading *reading, Tree *tree, bool with_template_files) {
    TRY(add_assets(view, reading, tree));
    const Catalog *template = view->plan.template;
    bool has_new_tokenizer = assets_supply_tokenizer(view->setting.assets);
    FOR_EACH (file, template->side_files) {
        if (tree_has(tree, file->path))
            continue;
        const char *reason =
            with_template_files ? reason_to_hide(view, file, has_new_tokenizer) : "not part of a single file";
        if (reason) {
            VEC_PUSH(view->arena, &view->hidden, (HiddenFile){file->path, reason});
            continue;
        }
        bytes_hold(file->bytes);
        TRY(add_file(view, reading, tree, file->path, file->bytes));
    }
    FOR_EACH (file, template->hidden)
        VEC_PUSH(view->arena, &view->hidden, *file);
    return NULL;
}

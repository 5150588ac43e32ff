/* The files of the assets option, as one catalog. They are opened once, and each view names them. */
#include "flow/view/assets.h"
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "flow/view/make.h"

/* The catalog's detail: for each side file, whether it was given on its own. */
typedef VEC(bool) LoneFiles;

Error *assets_open(Arena *arena, Options *options, StoreRules rules, Cache *cache, const Catalog **assets) {
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    Catalog *all = catalog_new(arena, "assets");
    LoneFiles *lone = all->detail = NEW(arena, LoneFiles);
    all->facts.is_public = true;
    FOR_EACH (path, options->given[OPTION_ASSETS]) {
        /* Saved recipes hold absolute paths. */
        *path = path_absolute(arena, *path);
        Catalog *one;
        TRY(catalog_read_assets(arena, *path, rules, reading, &one));
        all->facts.is_public &= one->facts.is_public;
        all->facts.file_readers = readers_of_both(all->facts.file_readers, one->facts.file_readers);
        FOR_EACH (file, one->side_files) {
            if (file->is_train_state)
                continue;
            VEC_PUSH(arena, &all->side_files, *file);
            VEC_PUSH(arena, lone, one->file_name && !one->archive);
        }
    }
    *assets = all;
    return NULL;
}

static bool has_own_role(const char *name) {
    return name_is(name, NAME_TOKENIZER) ||
           string_matches(name, "generation_config.json *processor_config.json adapter_config.json "
                                "chat_template.json modules.json model_index.json");
}

/* A layout's config may have any name, so it is known by its content. */
static Error *is_layout_config(Reading *reading, const SideFile *file, bool *is_config) {
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *root = NULL;
    Error *error = file->bytes->size <= MIB ? json_read(scratch, file->bytes, reading, &root, NULL) : NULL;
    if (error && error_cause(error) != CAUSE_BAD_DATA)
        return error;
    error_free(error);
    bool has_sizes = json_get(root, "n_head") || json_get(root, "num_attention_heads");
    *is_config = has_sizes || (!has_own_role(file->path) && (cJSON_IsObject(root) || string_ends(file->path, ".json")));
    return NULL;
}

/* A config that is given on its own takes the name that loaders look for. */
static Error *name_for_loaders(Reading *reading, const Options *options, SideFile *file) {
    bool is_config = string_matches(file->path, "*config*.json") && !has_own_role(file->path);
    if (options->layout)
        TRY(is_layout_config(reading, file, &is_config));
    if (is_config)
        file->path = "config.json";
    else if (string_matches(file->path, "*.yaml *.yml") && string_equal(options->format, "nemo"))
        file->path = "model_config.yaml";
    return NULL;
}

Error *assets_for_view(Arena *arena, Reading *reading, const Options *options, const Catalog **assets) {
    const Catalog *given = *assets;
    const LoneFiles *lone = given->detail;
    Catalog *named = catalog_new(arena, given->path);
    named->facts = given->facts;
    for (size_t i = 0; i < given->side_files.count; i++) {
        SideFile file = given->side_files.items[i];
        if (lone->items[i])
            TRY(name_for_loaders(reading, options, &file));
        SideFile *earlier = (SideFile *)catalog_side_file(named, file.path);
        if (earlier)
            *earlier = file;
        else
            VEC_PUSH(arena, &named->side_files, file);
    }
    *assets = named;
    return NULL;
}

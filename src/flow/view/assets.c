/* The files of the assets option, as one catalog. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "flow/view/make.h"

/* A config that is given on its own takes the name that loaders look for. */
static const char *name_for_loaders(const char *name, const Options *options) {
    if (string_matches(name, "*.yaml *.yml") && string_equal(options->format, "nemo"))
        return "model_config.yaml";
    bool has_own_role = name_is(name, NAME_TOKENIZER) ||
                        string_matches(name, "generation_config.json *processor_config.json adapter_config.json "
                                             "chat_template.json modules.json model_index.json params.json");
    bool is_config = string_matches(name, "*config*.json") || (options->layout && string_ends(name, ".json"));
    return is_config && !has_own_role ? "config.json" : name;
}

Error *assets_open(Arena *arena, Options *options, StoreRules rules, Cache *cache, const Catalog **assets) {
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    Catalog *all = catalog_new(arena, "assets");
    all->facts.is_public = true;
    FOR_EACH (path, options->given[OPTION_ASSETS]) {
        /* Saved recipes hold absolute paths. */
        *path = path_absolute(arena, *path);
        Catalog *one;
        TRY(catalog_read_assets(arena, *path, rules, reading, &one));
        all->facts.is_public &= one->facts.is_public;
        FOR_EACH (file, one->side_files) {
            if (one->file_name && !one->archive)
                file->path = name_for_loaders(file->path, options);
            SideFile *earlier = (SideFile *)catalog_side_file(all, file->path);
            if (earlier)
                *earlier = *file;
            else if (!file->is_train_state)
                VEC_PUSH(arena, &all->side_files, *file);
        }
    }
    *assets = all;
    return NULL;
}

/* Reading a checkpoint: which of its files are weights, which pass through, and which are hidden. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "core/base/map.h"
#include "core/io/json.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 32, MAX_SIDE_FILES = 200000 };
#define UNAVERAGED "another copy of the weights, not averaged"

typedef struct {
    Scan scan;
    bool wants_weights;
    bool is_nemo;
    Strings unusual; /* weight files under names that no stock loader looks for */
} Walk;

static Error *unknown_format(const Bytes *bytes) {
    return error_new("%s: %s", bytes->name,
                     bytes->size ? "not a checkpoint in a format that avgfs reads, or a damaged one" : "is empty");
}

Error *scan_into_model(Scan *scan, const char *path, const Bytes *bytes, Model *model) {
    const Format *format;
    TRY(format_of_file(scan, bytes, &format));
    if (!format || !format->read_file)
        return unknown_format(bytes);
    if (model->format && model->format != format)
        return error_new("%s: is a %s file, but the other shards are %s", bytes->name, format->name,
                         model->format->name);
    model->format = format;
    WeightFile *file = NEW(scan->arena, WeightFile);
    *file = (WeightFile){.name = arena_string(scan->arena, path), .bytes = bytes};
    VEC_PUSH(scan->arena, &model->files, file);
    TRY_IN(format->read_file(scan, model, file), "%s", bytes->name);
    return NULL;
}

Error *scan_weight_file(Scan *scan, const char *path, Model **model) {
    const Bytes *bytes;
    TRY(store_open(scan->store, path, &bytes));
    *model = catalog_add_model(scan->catalog, NULL, path_folder(scan->arena, path));
    return scan_into_model(scan, path_base(path), bytes, *model);
}

static Error *read_model(Scan *scan, const char *path) {
    Model *model;
    return name_is(path_base(path), NAME_INDEX) ? shards_read(scan, path, &model)
                                                : scan_weight_file(scan, path, &model);
}

/* *bytes is NULL for a dangling link, a pipe and the like, which are hidden. */
static Error *open_side_file(Scan *scan, const char *path, const Bytes **bytes) {
    if (scan->catalog->side_files.count >= MAX_SIDE_FILES)
        return error_new("%s: more than the limit of 200,000 side files", scan->catalog->path);
    Error *error = store_open(scan->store, path, bytes);
    int number = error ? error_number(error) : 0;
    if (!error ||
        (error_is_from_system(error) && number != ENOENT && number != EACCES && number != ENXIO && number != ELOOP))
        return error;
    error_free(error);
    *bytes = NULL;
    catalog_hide(scan->catalog, path, "cannot be read");
    return NULL;
}

static Error *check_depth(const Scan *scan, const char *folder) {
    size_t depth = 0;
    for (const char *at = folder; *at; at++)
        depth += *at == '/';
    if (depth >= MAX_DEPTH)
        return error_new("%s: folders nest deeper than the limit of %d", scan->catalog->path, MAX_DEPTH);
    return NULL;
}

Error *scan_side_files(Scan *scan, const char *path, bool is_folder, bool is_train_state, const Model *owner) {
    if (!is_folder) {
        SideFile file = {arena_string(scan->arena, path), NULL, is_train_state, owner};
        TRY(open_side_file(scan, path, &file.bytes));
        if (file.bytes)
            VEC_PUSH(scan->arena, &scan->catalog->side_files, file);
        return NULL;
    }
    Listing listing;
    TRY(check_depth(scan, path));
    TRY(store_list(scan->store, scan->arena, path, &listing));
    FOR_EACH (item, listing)
        TRY(scan_side_files(scan, path_join(scan->arena, path, item->name), item->is_folder, is_train_state, owner));
    return NULL;
}

static Error *sort_file(Walk *walk, const char *path) {
    Scan *scan = &walk->scan;
    const char *name = path_base(path);
    if (name_is(name, NAME_INDEX) || (name_checkpoint_extension(name) && !string_ends(name, ".bin"))) {
        VEC_PUSH(scan->arena, &walk->unusual, path);
        return NULL;
    }
    const Bytes *bytes;
    const Format *format;
    TRY(open_side_file(scan, path, &bytes));
    if (!bytes)
        return NULL;
    TRY(format_of_file(scan, bytes, &format));
    if (format && format->read_file)
        VEC_PUSH(scan->arena, &walk->unusual, path);
    else if (name_is(name, NAME_FOREIGN_WEIGHTS))
        catalog_hide(scan->catalog, path, UNAVERAGED);
    else
        VEC_PUSH(scan->arena, &scan->catalog->side_files, (SideFile){.path = path, .bytes = bytes});
    return NULL;
}

static const char *reason_to_hide(Scan *scan, const Listing *listing, const StoreItem *item, const char *path) {
    if (name_is(item->name, NAME_TOOL_FOLDER))
        return "not part of the model";
    if (listing_find(listing, arena_format(scan->arena, "%s.recipe.json", item->name)) ||
        string_ends(item->name, ".recipe.json") ||
        (item->is_folder && store_has_file(scan->store, path_join(scan->arena, path, ".avgfs/recipe.json"))))
        return "another average";
    if (item->is_folder && name_step(item->name) != NO_STEP)
        return "a nested checkpoint";
    bool is_foreign = name_is(item->name, NAME_FOREIGN_WEIGHTS) && !string_ends(item->name, ".bin");
    return is_foreign || (item->is_folder && name_is(item->name, NAME_FOREIGN_FOLDER)) ? UNAVERAGED : NULL;
}

static Error *read_weights(Scan *scan, const char *folder, Listing *listing) {
    const Format *format = format_of_folder(scan->store, folder, listing);
    if (format)
        return format->read_folder(scan, folder, listing);
    Strings names = names_of_models(scan->arena, listing);
    FOR_EACH (name, names) {
        TRY(read_model(scan, path_join(scan->arena, folder, *name)));
        listing_find(listing, *name)->claimed = true;
        FOR_EACH (file, scan->catalog->models.items[scan->catalog->models.count - 1]->files) {
            StoreItem *shard = listing_find(listing, (*file)->name);
            if (shard)
                shard->claimed = true;
        }
    }
    FOR_EACH (item, *listing) {
        if (name_is(item->name, NAME_SHARD) && !names.count)
            return error_new("%s: is a shard, but its index file is missing",
                             store_name(scan->store, scan->arena, path_join(scan->arena, folder, item->name)));
    }
    return NULL;
}

/* Most files of a folder are about to be opened, one after another. */
static void expect_files(Scan *scan, const char *folder, const Listing *listing) {
    AUTO(arena) Arena *scratch = arena_new();
    Strings read = {0}, only_found = {0};
    FOR_EACH (item, *listing) {
        Strings *paths = name_is(item->name, NAME_TRAIN_STATE) ? &only_found : &read;
        if (!item->is_folder)
            VEC_PUSH(scratch, paths, path_join(scratch, folder, item->name));
    }
    store_expect(scan->store, &read, true);
    store_expect(scan->store, &only_found, false);
}

static Error *walk_folder(Walk *walk, const char *folder) {
    Scan *scan = &walk->scan;
    Listing listing;
    TRY(check_depth(scan, folder));
    TRY(format_list_folder(scan->store, scan->arena, folder, &listing));
    walk->is_nemo |= listing_find(&listing, "model_config.yaml") != NULL;
    if (walk->wants_weights) {
        expect_files(scan, folder, &listing);
        TRY(read_weights(scan, folder, &listing));
    } else if (format_of_folder(scan->store, folder, &listing)) {
        return NULL;
    }
    FOR_EACH (item, listing) {
        if (item->claimed)
            continue;
        const char *path = path_join(scan->arena, folder, item->name);
        const char *reason = reason_to_hide(scan, &listing, item, path);
        if (reason)
            catalog_hide(scan->catalog, path, reason);
        else if (name_is(item->name, NAME_TRAIN_STATE))
            TRY(scan_side_files(scan, path, item->is_folder, true, NULL));
        else
            TRY(item->is_folder ? walk_folder(walk, path) : sort_file(walk, path));
        if (name_is(item->name, NAME_TRAINER_MARK))
            scan->catalog->hides_train_state = true;
    }
    return NULL;
}

/* "a.safetensors", "a.fp16.safetensors" and "a.pt" are one model. */
static const char *model_stem(Arena *arena, const char *path) {
    const char *index = strstr(path_base(path), ".index.");
    char *stem = arena_substring(arena, path, index ? (size_t)(index - path) : strlen(path));
    *(char *)path_extension(stem) = '\0';
    if (string_matches(path_extension(stem), ".fp16 .bf16 .fp32"))
        *(char *)path_extension(stem) = '\0';
    return stem;
}

static int preference(const char *path) {
    if (name_is(path_base(path), NAME_INDEX))
        return strstr(path, ".safetensors") ? 0 : 1;
    return (string_ends(path, ".safetensors") ? 2 : 4) + string_matches(path, "*.fp16.* *.bf16.* *.fp32.*");
}

static Error *read_unusual_weights(Scan *scan, const Strings *paths) {
    Map stems = {0}, shards = {0};
    for (int rank = 0; rank <= 5; rank++) {
        FOR_EACH (path, *paths) {
            if (preference(*path) != rank || map_get(&shards, *path))
                continue;
            if (map_put(scan->arena, &stems, model_stem(scan->arena, *path), *path) || string_ends(*path, ".nemo")) {
                catalog_hide(scan->catalog, *path, UNAVERAGED);
                continue;
            }
            TRY(read_model(scan, *path));
            const Model *model = scan->catalog->models.items[scan->catalog->models.count - 1];
            FOR_EACH (file, model->files)
                map_put(scan->arena, &shards, path_join(scan->arena, model->folder, (*file)->name), *file);
        }
    }
    return NULL;
}

static Error *walk_checkpoint(Walk *walk) {
    Scan *scan = &walk->scan;
    TRY(walk_folder(walk, ""));
    if (walk->wants_weights && !scan->catalog->models.count)
        return read_unusual_weights(scan, &walk->unusual);
    FOR_EACH (path, walk->unusual) {
        /* A .nemo does not load without its artifacts, whatever they hold. */
        if (walk->is_nemo && !string_matches(path_base(*path), "model_weights.* *.safetensors")) {
            TRY(scan_side_files(scan, *path, false, false, NULL));
            VEC_PUSH(scan->arena, &scan->catalog->warnings,
                     arena_format(scan->arena, "the artifact %s is copied, not averaged", *path));
        } else {
            catalog_hide(scan->catalog, *path, UNAVERAGED);
        }
    }
    return NULL;
}

static Error *walk_file(Walk *walk, const char *name) {
    Scan *scan = &walk->scan;
    const Bytes *bytes;
    const Format *format;
    scan->catalog->file_name = name;
    TRY(store_open(scan->store, name, &bytes));
    TRY(format_of_file(scan, bytes, &format));
    if (format && format->unpack) {
        scan->catalog->archive = format;
        TRY_IN(format->unpack(scan, bytes, &scan->store), "%s", bytes->name);
        return walk_checkpoint(walk);
    }
    if (walk->wants_weights)
        return scan_into_model(scan, name, bytes, catalog_add_model(scan->catalog, NULL, ""));
    if (format || name_is(name, NAME_FOREIGN_WEIGHTS))
        return error_new("%s: holds weights, so it cannot be an asset", bytes->name);
    return scan_side_files(scan, name, false, false, NULL);
}

static Error *read_trainer_step(Scan *scan) {
    const SideFile *state = catalog_side_file(scan->catalog, TRAINER_STATE_FILE);
    if (!state)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    char *text;
    Span value;
    TRY(bytes_load(scratch, state->bytes, scan->reading, MAX_JSON_BYTES, &text));
    TRY_IN(json_find_member(scratch, (Span){text, state->bytes->size}, "global_step", &value), "%s",
           state->bytes->name);
    int64_t step;
    if (value.start && string_to_count(arena_substring(scratch, value.start, value.length), &step))
        scan->catalog->step = step;
    return NULL;
}

static Error *read_path(Walk *walk, StoreRules rules) {
    Scan *scan = &walk->scan;
    const char *path = scan->catalog->path;
    struct stat status;
    if (stat(path, &status) != 0)
        return error_system("%s", path);
    bool is_folder = S_ISDIR(status.st_mode);
    TRY(store_on_disk(scan->arena, is_folder ? path : path_folder(scan->arena, path), rules, &scan->store));
    Store *disk = scan->store;
    TRY(is_folder ? walk_checkpoint(walk) : walk_file(walk, path_base(path)));
    store_drop_expected(disk);
    scan->catalog->facts = store_facts(disk);
    if (walk->wants_weights && !scan->catalog->models.count)
        return error_new("%s: holds no weights in a format that avgfs reads", path);
    return read_trainer_step(scan);
}

static Error *read_catalog(Walk *walk, StoreRules rules, Catalog **catalog) {
    *catalog = walk->scan.catalog;
    Error *error = reading_finish(walk->scan.reading, read_path(walk, rules));
    reading_drop_chunks(walk->scan.reading);
    return error;
}

Error *catalog_read(Arena *arena, const char *path, StoreRules rules, Reading *reading, Catalog **catalog) {
    Walk walk = {.scan = {catalog_new(arena, path), arena, NULL, reading}, .wants_weights = true};
    return read_catalog(&walk, rules, catalog);
}

Error *catalog_read_assets(Arena *arena, const char *path, StoreRules rules, Reading *reading, Catalog **catalog) {
    Walk walk = {.scan = {catalog_new(arena, path), arena, NULL, reading}};
    return read_catalog(&walk, rules, catalog);
}

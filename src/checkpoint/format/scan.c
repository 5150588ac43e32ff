/* Reading a checkpoint: which of its files are weights, which pass through, and which are hidden. */
#include "checkpoint/format/foreign.h"
#include "checkpoint/format/mcore.h"
#include "checkpoint/format/scan_private.h"
#include "checkpoint/naming/files.h"
#include "core/io/json.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 32, MAX_SIDE_FILES = 200000 };
#define ONLY_SHARD "model-00001-of-00001.safetensors"

/* A subfolder whose format is a last resort. */
typedef struct {
    const Format *format;
    const char *folder;
    Listing listing;
} Tag;

typedef struct {
    Scan scan;
    bool wants_weights;
    bool is_nemo;
    Strings unusual; /* weight files under names that no stock loader looks for */
    VEC(Tag) tags;
} Walk;

Error *scan_unknown_format(const Scan *scan, const Bytes *bytes) {
    TRY(foreign_refuse_file(bytes, scan->reading));
    return error_new("%s: %s", bytes->name,
                     bytes->size ? "not a checkpoint in a format that avgfs reads, or a damaged one" : "is empty");
}

Error *scan_into_model(Scan *scan, const char *path, const Bytes *bytes, Model *model) {
    const Format *format;
    TRY(format_of_file(scan, bytes, &format));
    if (!format || !format->read_file)
        return scan_unknown_format(scan, bytes);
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

Error *scan_model(Scan *scan, const char *path, Model **model) {
    return name_is(path_base(path), NAME_INDEX) ? shards_read(scan, path, model) : scan_weight_file(scan, path, model);
}

Scan scan_for_trial(const Scan *scan, Arena *scratch) {
    Scan trial = *scan;
    trial.arena = scratch;
    trial.catalog = catalog_new(scratch, scan->catalog->path);
    return trial;
}

/* Training state is large and mostly hidden, so it is held only once a view shows it. */
static Error *open_side_file(Scan *scan, const char *path, bool is_train_state, const Bytes **bytes) {
    if (scan->catalog->side_files.count >= MAX_SIDE_FILES)
        return error_new("%s: more than the limit of 200,000 side files", scan->catalog->path);
    Error *error = (is_train_state ? store_find : store_open)(scan->store, path, bytes);
    int number = error ? error_number(error) : 0;
    if (!error ||
        (error_is_from_system(error) && number != ENOENT && number != EACCES && number != ENXIO && number != ELOOP))
        return error;
    error_free(error);
    *bytes = NULL;
    catalog_hide(scan->catalog, path, "cannot be read");
    return NULL;
}

Error *scan_open_side_file(Scan *scan, const char *path, const Bytes **bytes) {
    return open_side_file(scan, path, false, bytes);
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
        SideFile file = {.path = arena_string(scan->arena, path), .is_train_state = is_train_state, .owner = owner};
        TRY(open_side_file(scan, path, is_train_state, &file.bytes));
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
    if (name_is(name, NAME_ARRAYS))
        return scan_side_files(scan, path, false, false, NULL);
    if (name_is(name, NAME_INDEX) || (name_checkpoint_extension(name) && !string_ends(name, ".bin"))) {
        VEC_PUSH(scan->arena, &walk->unusual, path);
        return NULL;
    }
    const Bytes *bytes;
    const Format *format;
    TRY(scan_open_side_file(scan, path, &bytes));
    if (!bytes)
        return NULL;
    TRY(format_of_file(scan, bytes, &format));
    bool is_converted = format && format->converter;
    if (format && format->read_file && !is_converted)
        VEC_PUSH(scan->arena, &walk->unusual, path);
    else if ((is_converted || name_is(name, NAME_FOREIGN_WEIGHTS)) && !walk->is_nemo)
        catalog_hide(scan->catalog, path, UNAVERAGED);
    else
        VEC_PUSH(scan->arena, &scan->catalog->side_files,
                 (SideFile){.path = path, .bytes = bytes, .holds_weights = name_is(name, NAME_FOREIGN_WEIGHTS)});
    return NULL;
}

static const char *reason_to_hide(Walk *walk, const Listing *listing, const StoreItem *item, const char *path) {
    Scan *scan = &walk->scan;
    if (name_is(item->name, NAME_TOOL_FOLDER))
        return "not part of the model";
    if (listing_find(listing, arena_format(scan->arena, "%s.recipe.json", item->name)) ||
        string_ends(item->name, ".recipe.json") ||
        (item->is_folder && store_has_file(scan->store, path_join(scan->arena, path, ".avgfs/recipe.json"))))
        return "another average";
    bool is_release = string_equal(item->name, MEGATRON_RELEASE_FOLDER) && scan->catalog->models.count &&
                      listing_find(listing, MEGATRON_TRACKER_FILE);
    if (item->is_folder && (name_step(item->name) != NO_STEP || is_release))
        return "a nested checkpoint";
    bool is_foreign = name_is(item->name, NAME_FOREIGN_WEIGHTS) && !string_ends(item->name, ".bin") && !walk->is_nemo;
    return is_foreign || (item->is_folder && name_is(item->name, NAME_FOREIGN_FOLDER)) ? UNAVERAGED : NULL;
}

static Error *check_no_stray_shard(Scan *scan, const char *folder, const Listing *listing) {
    FOR_EACH (item, *listing) {
        bool is_needless = name_is(item->name, NAME_RANK_PIECE) && scan->catalog->models.count;
        if (name_is(item->name, NAME_SHARD) && !is_needless)
            return error_new("%s: is a shard, but its index file is missing",
                             store_name(scan->store, scan->arena, path_join(scan->arena, folder, item->name)));
    }
    return NULL;
}

static Error *read_usual_model(Scan *scan, const char *folder, Listing *listing, const char *name) {
    Model *model = NULL;
    TRY(scan_model(scan, path_join(scan->arena, folder, name), &model));
    FOR_EACH (item, *listing)
        item->claimed |= string_equal(item->name, name);
    FOR_EACH (file, model->files) {
        StoreItem *shard = listing_find(listing, (*file)->name);
        if (shard)
            shard->claimed = true;
    }
    return NULL;
}

static Error *read_usual_models(Scan *scan, const char *folder, Listing *listing) {
    Strings names = names_of_models(scan->arena, listing);
    const char *named = NULL;
    TRY(scan_name_in_config(scan, folder, listing, &names, &named));
    if (named)
        TRY(read_usual_model(scan, folder, listing, named));
    FOR_EACH (name, names) {
        if (!named || (name_model_kind(*name) != 0 && !string_equal(*name, named)))
            TRY(read_usual_model(scan, folder, listing, *name));
    }
    if (named || names.count)
        return NULL;
    /* What torch.distributed.checkpoint consolidates into one file has no need of an index. */
    FOR_EACH (item, *listing) {
        if (string_equal(item->name, ONLY_SHARD))
            return read_usual_model(scan, folder, listing, item->name);
    }
    return listing_find_kind(listing, NAME_INDEX) && !scan->catalog->models.count
               ? NULL
               : check_no_stray_shard(scan, folder, listing);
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

static bool is_train_state(const Listing *listing, const StoreItem *item) {
    return name_is(item->name, NAME_TRAIN_STATE) ||
           (string_ends(item->name, ".pt") && !string_equal(item->name, UNIVERSAL_WEIGHT_FILE) &&
            listing_find(listing, UNIVERSAL_WEIGHT_FILE));
}

static Error *walk_folder(Walk *walk, const char *folder);

static Error *walk_items(Walk *walk, const char *folder, const Listing *listing) {
    Scan *scan = &walk->scan;
    FOR_EACH (item, *listing) {
        if (item->claimed)
            continue;
        const char *path = path_join(scan->arena, folder, item->name);
        const char *reason = reason_to_hide(walk, listing, item, path);
        if (reason)
            catalog_hide(scan->catalog, path, reason);
        else if (is_train_state(listing, item))
            TRY(scan_side_files(scan, path, item->is_folder, true, NULL));
        else
            TRY(item->is_folder ? walk_folder(walk, path) : sort_file(walk, path));
        if (name_is(item->name, NAME_TRAINER_MARK) || name_is(item->name, NAME_DEEPSPEED_MARK))
            scan->catalog->hides_train_state = true;
    }
    return NULL;
}

/* Where a trainer leaves no model file, its weights are in a tag that would otherwise pass for a nested checkpoint. */
static Error *find_numbered_tag(Walk *walk, const Listing *listing) {
    Scan *scan = &walk->scan;
    const char *name = NULL;
    TRY(scan_tracked_tag(scan, listing, &name));
    if (!name || name_step(name) == NO_STEP)
        return NULL;
    Tag tag = {.folder = name};
    TRY(format_list_folder(scan->store, scan->arena, name, &tag.listing));
    tag.format = format_of_folder(scan->store, name, &tag.listing);
    if (!tag.format || !tag.format->is_last_resort)
        return NULL;
    listing_find(listing, name)->claimed = true;
    VEC_PUSH(scan->arena, &walk->tags, tag);
    return NULL;
}

static Error *walk_folder(Walk *walk, const char *folder) {
    Scan *scan = &walk->scan;
    Listing listing;
    TRY(check_depth(scan, folder));
    TRY(format_list_folder(scan->store, scan->arena, folder, &listing));
    walk->is_nemo |= listing_find(&listing, "model_config.yaml") != NULL;
    const Format *format = format_of_folder(scan->store, folder, &listing);
    if (!walk->wants_weights)
        return format ? NULL : walk_items(walk, folder, &listing);
    if (format && format->is_last_resort && *folder) {
        VEC_PUSH(scan->arena, &walk->tags, (Tag){format, folder, listing});
        return NULL;
    }
    expect_files(scan, folder, &listing);
    TRY(format ? format->read_folder(scan, folder, &listing) : read_usual_models(scan, folder, &listing));
    if (!*folder && !scan->catalog->models.count)
        TRY(find_numbered_tag(walk, &listing));
    return walk_items(walk, folder, &listing);
}

static Error *read_tags(Walk *walk) {
    Scan *scan = &walk->scan;
    bool has_model = scan->catalog->models.count;
    FOR_EACH (tag, walk->tags) {
        scan->catalog->hides_train_state = true;
        if (has_model) {
            catalog_hide(scan->catalog, tag->folder, "training state");
        } else {
            expect_files(scan, tag->folder, &tag->listing);
            TRY(tag->format->read_folder(scan, tag->folder, &tag->listing));
        }
    }
    return NULL;
}

/* A .nemo does not load without its artifacts, whatever they hold. */
static Error *add_artifacts(Walk *walk) {
    FOR_EACH (path, walk->unusual) {
        if (walk->is_nemo && !string_matches(path_base(*path), "model_weights.* *.safetensors"))
            TRY(scan_side_files(&walk->scan, *path, false, false, NULL));
    }
    return NULL;
}

/* Beside a usual model, another runtime's file is a copy and NumPy's is a side file. Alone, either is the model. */
static Error *read_other_runtimes(Scan *scan) {
    Catalog *catalog = scan->catalog;
    Strings weights = {0}, indexes = {0};
    size_t kept = 0;
    FOR_EACH (file, catalog->hidden) {
        const char *name = path_base(file->path);
        bool is_foreign = name_is(name, NAME_FOREIGN_WEIGHTS) && !name_is(name, NAME_TRAIN_STATE) &&
                          !string_ends(name, ".bin") &&
                          !store_has_file(scan->store, arena_format(scan->arena, "%s.recipe.json", file->path));
        if (is_foreign && name_checkpoint_extension(name))
            VEC_PUSH(scan->arena, &weights, file->path);
        else if (is_foreign && name_is(name, NAME_MODEL_MARK))
            VEC_PUSH(scan->arena, &indexes, file->path);
        else
            catalog->hidden.items[kept++] = *file;
    }
    catalog->hidden.count = kept;
    kept = 0;
    FOR_EACH (file, catalog->side_files) {
        if (!file->is_train_state && name_is(path_base(file->path), NAME_ARRAY_WEIGHTS))
            VEC_PUSH(scan->arena, &weights, file->path);
        else
            catalog->side_files.items[kept++] = *file;
    }
    catalog->side_files.count = kept;
    TRY(scan_further_files(scan, &weights, false));
    for (size_t i = 0; catalog->models.count && i < indexes.count; i++)
        TRY(scan_side_files(scan, indexes.items[i], false, false, catalog->models.items[0]));
    return NULL;
}

static Error *walk_checkpoint(Walk *walk) {
    Scan *scan = &walk->scan;
    TRY(walk_folder(walk, ""));
    TRY(read_tags(walk));
    TRY(walk->wants_weights ? scan_further_files(scan, &walk->unusual, walk->is_nemo) : add_artifacts(walk));
    if (walk->wants_weights && !scan->catalog->models.count)
        TRY(read_other_runtimes(scan));
    mcore_add_iteration(scan->catalog);
    return scan_manifests(scan);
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
    if (walk->wants_weights) {
        TRY(scan_into_model(scan, name, bytes, catalog_add_model(scan->catalog, NULL, "")));
        return foreign_refuse_lone_rank(scan->catalog);
    }
    if ((format && !name_is(name, NAME_ARRAYS)) || name_is(name, NAME_FOREIGN_WEIGHTS))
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
    TRY(scan_master_weights(scan));
    store_end_scan(disk);
    scan->catalog->facts = store_facts(disk);
    if (walk->wants_weights && !scan->catalog->models.count)
        return error_prefer(foreign_refuse_path(path, rules),
                            error_new("%s: holds no weights in a format that avgfs reads", path));
    return read_trainer_step(scan);
}

/* Other copies of the weights and training state were opened to tell what they are. Were they held, deleting them would
 * free no space. A layout's reader may take its weights from either. */
static void let_go_of_unused(const Scan *scan) {
    const Catalog *catalog = scan->catalog;
    if (catalog->layout)
        return;
    FOR_EACH (file, catalog->hidden)
        store_let_go(scan->store, file->path);
    FOR_EACH (file, catalog->side_files) {
        if (file->is_train_state && !string_equal(file->path, TRAINER_STATE_FILE))
            bytes_let_go(file->bytes);
    }
}

static Error *read_catalog(Walk *walk, StoreRules rules, Catalog **catalog) {
    *catalog = walk->scan.catalog;
    Error *error = reading_finish(walk->scan.reading, read_path(walk, rules));
    reading_drop_chunks(walk->scan.reading);
    if (!error)
        let_go_of_unused(&walk->scan);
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

/* Finds the arrays and groups of a store. An array's folder is never listed. */
#include "checkpoint/format/mcore.h"
#include "checkpoint/format/zarr/zarr_private.h"
#include "checkpoint/naming/files.h"
#include "checkpoint/naming/keys.h"

#include <string.h>

#define MAX_GROUP_DEPTH 32
#define LONE_ARRAY_NAME "tensor"

typedef struct {
    Arena *arena;
    Span text;
} TextLoad;

static Error *load_visited(void *context, Reading *reading, const Bytes *bytes) {
    TextLoad *load = context;
    char *data = NULL;
    if (bytes) {
        TRY(bytes_load(load->arena, bytes, reading, MAX_JSON_BYTES, &data));
        load->text = (Span){data, bytes->size};
    }
    return NULL;
}

/* Metadata files are too many to hold open. start is NULL where the file is absent. */
static Error *load_text(Arena *arena, Store *store, Reading *reading, const char *path, Span *text) {
    TextLoad load = {.arena = arena};
    if (store_has_file(store, path))
        TRY(store_visit(store, reading, path, load_visited, &load));
    *text = load.text;
    return NULL;
}

static bool has_file(Store *store, const char *folder, const char *name) {
    AUTO(arena) Arena *scratch = arena_new();
    return store_has_file(store, path_join(scratch, folder, name));
}

static void release_cache(void *cache) {
    cache_free(cache);
}

/* For questions that are asked without a Reading. The cache serves a deflated zip member. */
static Error *peek_json(Arena *arena, Store *store, const char *path, const cJSON **root) {
    Cache *cache = cache_new(0);
    if (!cache)
        return error_no_memory();
    arena_defer(arena, release_cache, cache);
    AUTO(reading) Reading *reading = reading_new(cache);
    if (!reading)
        return error_no_memory();
    Span text = {0};
    TRY(load_text(arena, store, reading, path, &text));
    return text.start ? json_parse(arena, text, root) : NULL;
}

/* Whether a JSON file has a member with that string. A file that cannot be read has none. */
static bool file_says(Store *store, const char *folder, const char *name, const char *key, const char *value) {
    if (!has_file(store, folder, name))
        return false;
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *root = NULL;
    AUTO(error) Error *error = peek_json(scratch, store, path_join(scratch, folder, name), &root);
    return !error && string_equal(json_get_string(root, key), value);
}

static bool is_megatron(Store *store, const char *folder) {
    return file_says(store, folder, MCORE_MARKER, MCORE_BACKEND_KEY, "zarr");
}

static bool zarr_is_array(Store *store, const char *folder) {
    return has_file(store, folder, ".zarray") || file_says(store, folder, "zarr.json", "node_type", "array");
}

typedef struct {
    Scan *scan;
    const char *folder;
    Model *model;
    ZarrStore *zarr;
    Map names;
    size_t folder_count;
} Walk;

static Error *read_v2_attributes(Scan *scan, const char *folder, Span *attributes) {
    AUTO(arena) Arena *scratch = arena_new();
    const char *path = path_join(scratch, folder, ".zattrs");
    const cJSON *root = NULL;
    TRY(load_text(scan->arena, scan->store, scan->reading, path, attributes));
    if (!attributes->start)
        return NULL;
    TRY_IN(json_parse(scratch, *attributes, &root), "%s", store_name(scan->store, scratch, path));
    if (!cJSON_IsObject(root))
        return error_new("%s: it is not a JSON object", store_name(scan->store, scratch, path));
    /* A byte-order mark cannot stand inside other JSON. */
    const char *brace = strchr(attributes->start, '{');
    *attributes = (Span){brace, attributes->length - (size_t)(brace - attributes->start)};
    return NULL;
}

/* The file that makes a folder a node, or NULL. */
static const char *node_file(Store *store, const char *folder) {
    static const char *const names[] = {"zarr.json", ".zarray", ".zgroup"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (has_file(store, folder, names[i]))
            return names[i];
    return NULL;
}

static Error *read_metadata(Walk *walk, const char *folder, const char *file, ZarrMetadata *metadata) {
    Scan *scan = walk->scan;
    const char *path = path_join(scan->arena, folder, file);
    Span text = {0};
    TRY(load_text(scan->arena, scan->store, scan->reading, path, &text));
    if (!text.start)
        return error_new("%s: it has gone", store_name(scan->store, scan->arena, path));
    if (string_equal(file, "zarr.json")) {
        TRY_IN(zarr_parse_v3_node(scan->arena, text, metadata), "%s", store_name(scan->store, scan->arena, path));
        return NULL;
    }
    if (string_equal(file, ".zarray"))
        TRY_IN(zarr_parse_v2_array(scan->arena, text, walk->zarr->is_megatron, metadata), "%s",
               store_name(scan->store, scan->arena, path));
    else
        metadata->is_consolidated = has_file(scan->store, folder, ".zmetadata");
    return read_v2_attributes(scan, folder, &metadata->attributes);
}

static Error *add_array(Walk *walk, const char *folder, ZarrNode *node) {
    Arena *arena = walk->scan->arena;
    char *name = arena_string(arena, *node->path ? node->path : LONE_ARRAY_NAME);
    const char *slash = strchr(node->path, '/');
    for (char *at = name; (at = strchr(at, '/'));)
        *at = '.';
    const ZarrNode *twin = map_put(arena, &walk->names, name, node);
    if (twin)
        return error_new("%s: the arrays \"%s\" and \"%s\" would both be named \"%s\"\nRename one of them",
                         store_name(walk->scan->store, arena, walk->folder), twin->path, node->path, name);
    Entry entry = {.name = name,
                   .top = slash ? arena_substring(arena, node->path, (size_t)(slash - node->path)) : NULL,
                   .is_train_state = walk->zarr->is_megatron && key_is(name, KEY_FLAT_TRAIN_STATE),
                   .origin = node};
    TRY(zarr_tensor(walk->scan, folder, node->metadata.array, walk->zarr->is_megatron, &entry.tensor));
    return catalog_add_entry(walk->scan->catalog, walk->model, entry);
}

Error *zarr_read_array(Scan *scan, const char *folder, bool needs_every_chunk, Entry *entry) {
    const char *file = node_file(scan->store, folder);
    ZarrNode *node = entry->origin = NEW(scan->arena, ZarrNode);
    node->path = entry->name;
    if (file)
        TRY(read_metadata(&(Walk){.scan = scan, .zarr = &(ZarrStore){0}}, folder, file, &node->metadata));
    if (!node->metadata.array)
        return error_new("%s: this array is missing", store_name(scan->store, scan->arena, folder));
    return zarr_tensor(scan, folder, node->metadata.array, needs_every_chunk, &entry->tensor);
}

/* *node stays NULL if the folder is neither an array nor a group. */
static Error *read_node(Walk *walk, const char *path, ZarrNode **node) {
    Arena *arena = walk->scan->arena;
    const char *folder = path_join(arena, walk->folder, path);
    const char *file = node_file(walk->scan->store, folder);
    if (!file)
        return NULL;
    *node = NEW(arena, ZarrNode);
    (*node)->path = path;
    TRY(read_metadata(walk, folder, file, &(*node)->metadata));
    map_put(arena, &walk->zarr->nodes, path, *node);
    if ((*node)->metadata.array)
        return add_array(walk, folder, *node);
    VEC_PUSH(arena, &walk->zarr->groups, *node);
    return NULL;
}

static Error *read_subfolder(Walk *walk, const char *path, unsigned depth);

static void preload_children(const Walk *walk, const char *path, const Listing *listing) {
    static const char *const names[] = {"zarr.json", ".zarray", ".zgroup", ".zattrs"};
    AUTO(arena) Arena *scratch = arena_new();
    const char *folder = path_join(scratch, walk->folder, path);
    Strings paths = {0};
    FOR_EACH (item, *listing)
        for (size_t i = 0; item->is_folder && i < COUNT_OF(names); i++)
            VEC_PUSH(scratch, &paths, path_join(scratch, path_join(scratch, folder, item->name), names[i]));
    store_preload(walk->scan->store, &paths);
}

/* Claims the metadata files, and the folders that hold a node. */
static Error *read_children(Walk *walk, const char *path, Listing *listing, unsigned depth) {
    if (store_facts(walk->scan->store).is_remote)
        preload_children(walk, path, listing);
    FOR_EACH (item, *listing) {
        size_t known = walk->zarr->nodes.count;
        if (item->claimed)
            continue;
        if (item->is_folder && !string_matches(item->name, ".git .cache"))
            TRY(read_subfolder(walk, path_join(walk->scan->arena, path, item->name), depth + 1));
        item->claimed =
            walk->zarr->nodes.count > known || string_matches(item->name, "zarr.json .zgroup .zattrs .zmetadata");
    }
    return NULL;
}

static Error *read_subfolder(Walk *walk, const char *path, unsigned depth) {
    Scan *scan = walk->scan;
    AUTO(arena) Arena *scratch = arena_new();
    const char *folder = path_join(scratch, walk->folder, path);
    if (depth > MAX_GROUP_DEPTH || ++walk->folder_count > 2 * MAX_TENSORS)
        return error_new("%s: a zarr store may be at most %d folders deep, and hold %d of them",
                         store_name(scan->store, scratch, folder), MAX_GROUP_DEPTH, 2 * MAX_TENSORS);
    size_t known = walk->zarr->nodes.count;
    ZarrNode *node = NULL;
    TRY(read_node(walk, path, &node));
    if (node && node->metadata.array)
        return NULL;
    Listing listing = {0};
    TRY(store_list(scan->store, scratch, folder, &listing));
    TRY(read_children(walk, path, &listing, depth));
    FOR_EACH (item, listing)
        if (!item->claimed && walk->zarr->nodes.count > known)
            catalog_hide(scan->catalog, path_join(scan->arena, folder, item->name), "not part of the zarr store");
    return NULL;
}

/* Megatron saves each object that is not a tensor as <key>/shard_<offsets>_<shape>.pt. */
static Error *holds_objects(Store *store, const char *folder, bool *holds) {
    AUTO(arena) Arena *scratch = arena_new();
    Listing listing = {0};
    TRY(store_list(store, scratch, folder, &listing));
    FOR_EACH (item, listing)
        *holds = *holds || string_matches(item->name, "shard_*.pt");
    return NULL;
}

static Error *claim_megatron_companion(Walk *walk, StoreItem *item) {
    Scan *scan = walk->scan;
    const char *path = path_join(scan->arena, walk->folder, item->name);
    if (item->is_folder && string_ends(item->name, ".sync")) {
        item->claimed = true;
        catalog_hide(scan->catalog, path, "lock files");
        return NULL;
    }
    item->claimed = string_matches(item->name, MCORE_MARKER " common.pt *._extra_state");
    if (!item->claimed && item->is_folder)
        TRY(holds_objects(scan->store, path, &item->claimed));
    if (!item->claimed)
        return NULL;
    return scan_side_files(scan, path, item->is_folder, key_is(item->name, KEY_FLAT_TRAIN_STATE), walk->model);
}

/* Holding the top file gives the checkpoint a size and a time. */
static Error *hold_top_file(Scan *scan, const char *folder) {
    const char *file = node_file(scan->store, folder);
    const Bytes *bytes = NULL;
    return file ? store_open(scan->store, path_join(scan->arena, folder, file), &bytes) : NULL;
}

static Error *read_store(const Format *format, Scan *scan, const char *folder, Listing *listing) {
    Walk walk = {.scan = scan, .folder = arena_string(scan->arena, folder), .zarr = NEW(scan->arena, ZarrStore)};
    walk.model = catalog_add_model(scan->catalog, format, walk.folder);
    walk.model->detail = walk.zarr;
    walk.model->all_weights = walk.zarr->is_megatron = is_megatron(scan->store, folder);
    TRY(hold_top_file(scan, folder));
    ZarrNode *top = NULL;
    TRY(read_node(&walk, "", &top));
    if (top && top->metadata.array) {
        FOR_EACH (item, *listing)
            item->claimed = true;
        return NULL;
    }
    TRY(read_children(&walk, "", listing, 0));
    FOR_EACH (item, *listing)
        if (walk.zarr->is_megatron && !item->claimed)
            TRY(claim_megatron_companion(&walk, item));
    return NULL;
}

static bool is_named_like_checkpoint(const char *name) {
    return name_trailing_number(name) != NO_STEP || name_is(name, NAME_WHOLE_STORE);
}

/* tensorstore writes arrays with no group around them. Only names tell such a folder from a run of lone arrays. The
 * result is the metadata file of one of them, or NULL. */
static const char *loose_array_file(Store *store, const char *folder, const Listing *listing) {
    AUTO(arena) Arena *scratch = arena_new();
    const char *file = NULL;
    FOR_EACH (item, *listing) {
        bool is_weight_file = !item->is_folder && ((name_extension(item->name) && !name_is(item->name, NAME_ARRAYS)) ||
                                                   name_is(item->name, NAME_INDEX));
        if (is_weight_file || name_step(item->name) != NO_STEP)
            return NULL;
        if (file || !item->is_folder || is_named_like_checkpoint(item->name))
            continue;
        const char *path = path_join(scratch, folder, item->name);
        if (zarr_is_array(store, path))
            file = node_file(store, path);
    }
    return file;
}

/* 0 if the folder is not a store. */
static int store_version(Store *store, const char *folder, const Listing *listing) {
    if (is_megatron(store, folder))
        return 2;
    const char *file = node_file(store, folder);
    if (!file)
        file = loose_array_file(store, folder, listing);
    return !file ? 0 : string_equal(file, "zarr.json") ? 3 : 2;
}

static bool zarr2_is_folder(Store *store, const char *folder, const Listing *listing) {
    return store_version(store, folder, listing) == 2;
}

static bool zarr3_is_folder(Store *store, const char *folder, const Listing *listing) {
    return store_version(store, folder, listing) == 3;
}

static Error *zarr2_read_folder(Scan *scan, const char *folder, Listing *listing) {
    return read_store(&zarr2_format, scan, folder, listing);
}

static Error *zarr3_read_folder(Scan *scan, const char *folder, Listing *listing) {
    return read_store(&zarr3_format, scan, folder, listing);
}

const Format zarr2_format = {
    .name = "zarr2",
    .is_folder = zarr2_is_folder,
    .holds_chunks = zarr_is_array, /* of either version */
    .read_folder = zarr2_read_folder,
    .write_folder = zarr2_write_folder,
};

const Format zarr3_format = {
    .name = "zarr3",
    .is_folder = zarr3_is_folder,
    .read_folder = zarr3_read_folder,
    .write_folder = zarr3_write_folder,
};

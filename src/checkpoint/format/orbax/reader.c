/* A checkpoint is one item, or a folder of items. Together they are one model, so that it converts to one file. */
#include "checkpoint/container/ocdbt/ocdbt.h"
#include "checkpoint/format/orbax/orbax_private.h"
#include "checkpoint/format/pytree.h"
#include "checkpoint/format/zarr/zarr.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"

#include <string.h>

#define STEP_METADATA "_CHECKPOINT_METADATA"
#define COMPANIONS STEP_METADATA " _sharding _strings.json array_metadatas commit_success.txt orbax.checkpoint"
#define DATABASE_FILES OCDBT_MANIFEST " d ocdbt.process_*"

typedef struct {
    Scan *scan;
    Scan arrays; /* the same, but with the store that holds them */
    const char *arrays_folder;
    Model *model;
    OrbaxItem item;
    const char *prefix; /* of its entries' names */
    bool has_every_chunk;
    Map tops; /* the files and folders of the item that arrays lie in */
} ItemReader;

static bool is_item(Store *store, const char *folder, const StoreItem *item) {
    AUTO(arena) Arena *scratch = arena_new();
    return item->is_folder &&
           store_has_file(store, path_join(scratch, path_join(scratch, folder, item->name), ITEM_METADATA));
}

static bool orbax_is_folder(Store *store, const char *folder, const Listing *listing) {
    bool found = listing_find(listing, ITEM_METADATA) || listing_find(listing, OCDBT_MANIFEST);
    for (size_t i = 0; !found && listing_find(listing, STEP_METADATA) && i < listing->count; i++)
        found = is_item(store, folder, &listing->items[i]);
    return found;
}

static Error *older_layout(void) {
    return error_new("it is in a layout of early Orbax releases\nRestore it with Orbax, and save it again.");
}

/* An array's path is its keys, joined by dots. */
static Error *join_keys(Arena *arena, const cJSON *keys, const char **path) {
    Text text = {.arena = arena};
    const cJSON *each;
    cJSON_ArrayForEach (each, keys) {
        const char *key = json_get_string(each, "key");
        if (!key || text.length + strlen(key) > MAX_PYTREE_NAME)
            return error_new("a key is no string, or its name is over the limit of %d bytes", MAX_PYTREE_NAME);
        text_format(&text, "%s%s", each == keys->child ? "" : ".", key);
    }
    *path = text_string(&text);
    return *text_string(&text) ? path_check_inner(*path) : NULL;
}

static Error *add_array(ItemReader *reader, OrbaxLeaf *leaf, bool is_python_number) {
    Arena *arena = reader->scan->arena;
    leaf->name = arena_format(arena, "%s%s", reader->prefix, *leaf->path ? leaf->path : "tensor");
    Entry entry = {.name = leaf->name, .is_train_state = is_python_number};
    TRY(zarr_read_array(&reader->arrays, path_join(arena, reader->arrays_folder, leaf->path), reader->has_every_chunk,
                        &entry));
    map_put_bytes(arena, &reader->tops, leaf->path, strcspn(leaf->path, "/"), leaf->path);
    return catalog_add_entry(reader->scan->catalog, reader->model, entry);
}

static Error *read_leaf(void *context, const char *key, Span value) {
    ItemReader *reader = context;
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *root;
    TRY(json_parse(scratch, value, &root));
    const cJSON *about = json_get(root, "value_metadata");
    const char *type = json_get_string(about, "value_type");
    if (!type || reader->item.leaves.count >= MAX_TENSORS)
        return error_new("%s has no value_type, or is past the limit of 1,000,000 leaves", key);
    OrbaxLeaf leaf = {.key = key, .value = value};
    bool is_stored = !cJSON_IsTrue(json_get(about, "skip_deserialize"));
    if (!is_stored && string_matches(type, "jax.Array np.ndarray"))
        return older_layout();
    if (is_stored && !string_equal(type, "string")) {
        TRY_IN(join_keys(reader->scan->arena, json_get(root, "key_metadata"), &leaf.path), "%s", key);
        TRY(add_array(reader, &leaf, string_equal(type, "scalar")));
    }
    VEC_PUSH(reader->scan->arena, &reader->item.leaves, leaf);
    return NULL;
}

static Error *read_flag(Arena *arena, Span object, const char *key, bool *flag) {
    Span value;
    TRY(json_find_member(arena, object, key, &value));
    *flag = value.start ? *value.start == 't' : *flag;
    return NULL;
}

static Error *read_metadata(ItemReader *reader, const char *folder, const Listing *listing) {
    Scan *scan = reader->scan;
    Span text = reader->item.metadata, leaves;
    bool uses_ocdbt = listing_find(listing, OCDBT_MANIFEST), uses_zarr3 = false;
    TRY(read_flag(scan->arena, text, OCDBT_KEY, &uses_ocdbt));
    TRY(read_flag(scan->arena, text, "use_zarr3", &uses_zarr3));
    TRY(read_flag(scan->arena, text, "store_array_data_equal_to_fill_value", &reader->has_every_chunk));
    TRY(json_find_member(scan->arena, text, LEAVES_KEY, &leaves));
    if (!leaves.start)
        return error_new("it has no " LEAVES_KEY);
    reader->item.zarr_version = uses_zarr3 ? 3 : 2;
    reader->arrays = *scan;
    reader->arrays_folder = uses_ocdbt ? "" : folder;
    if (uses_ocdbt)
        TRY(ocdbt_read_store(scan->arena, scan->store, folder, scan->reading, &reader->arrays.store));
    return json_each_member(scan->arena, leaves, read_leaf, reader);
}

static Error *read_item(ItemReader reader, const char *folder, Listing *listing) {
    Scan *scan = reader.scan;
    const Bytes *bytes;
    char *text;
    if (!listing_find(listing, ITEM_METADATA))
        return error_new("%s: its " ITEM_METADATA " is missing, so it is an unfinished or very old Orbax checkpoint",
                         store_name(scan->store, scan->arena, folder));
    TRY(store_open(scan->store, path_join(scan->arena, folder, ITEM_METADATA), &bytes));
    TRY(bytes_load(scan->arena, bytes, scan->reading, MAX_JSON_BYTES, &text));
    reader.item.metadata = (Span){text, bytes->size};
    TRY_IN(read_metadata(&reader, folder, listing), "%s", bytes->name);
    VEC_PUSH(scan->arena, (OrbaxItems *)reader.model->detail, reader.item);
    bool is_one_array = map_get(&reader.tops, "");
    FOR_EACH (item, *listing) {
        bool is_companion = string_matches(item->name, COMPANIONS);
        item->claimed = is_companion || is_one_array || *reader.item.folder || map_get(&reader.tops, item->name) ||
                        string_matches(item->name, ITEM_METADATA " " DATABASE_FILES);
        if (is_companion)
            TRY(scan_side_files(scan, path_join(scan->arena, folder, item->name), item->is_folder, false,
                                reader.model));
    }
    return NULL;
}

static Error *pass_companion(Scan *scan, const Model *model, const char *path, StoreItem *item) {
    Listing inner = {0};
    if (item->is_folder)
        TRY(store_list(scan->store, scan->arena, path, &inner));
    bool is_random_key = listing_find(&inner, "jax_random_key") || listing_find(&inner, "numpy_random_key");
    item->claimed = is_random_key || string_matches(item->name, COMPANIONS);
    return item->claimed ? scan_side_files(scan, path, item->is_folder, is_random_key, model) : NULL;
}

static Error *read_items(Scan *scan, Model *model, Listing *listing) {
    size_t count = 0;
    FOR_EACH (item, *listing)
        count += item->claimed = is_item(scan->store, model->folder, item);
    FOR_EACH (item, *listing) {
        const char *path = path_join(scan->arena, model->folder, item->name);
        if (!item->claimed) {
            TRY(pass_companion(scan, model, path, item));
            continue;
        }
        Listing inner;
        TRY(store_list(scan->store, scan->arena, path, &inner));
        const char *prefix = count > 1 ? arena_format(scan->arena, "%s.", item->name) : "";
        const char *name = arena_string(scan->arena, item->name);
        TRY(read_item((ItemReader){scan, .model = model, .item.folder = name, .prefix = prefix}, path, &inner));
    }
    return NULL;
}

/* A CheckpointManager's folder for a step is that bare number, and its items lie in it. */
static int64_t step_of_folder(Arena *arena, const char *path, bool is_inside) {
    int64_t step;
    return string_to_count(path_base(is_inside ? path_folder(arena, path) : path), &step) ? step : NO_STEP;
}

static Error *orbax_read_folder(Scan *scan, const char *folder, Listing *listing) {
    Model *model = catalog_add_model(scan->catalog, &orbax_format, folder);
    model->detail = NEW(scan->arena, OrbaxItems);
    bool is_one_item = listing_find(listing, ITEM_METADATA) || listing_find(listing, OCDBT_MANIFEST);
    if (is_one_item)
        TRY(read_item((ItemReader){scan, .model = model, .item.folder = "", .prefix = ""}, model->folder, listing));
    else
        TRY(read_items(scan, model, listing));
    TRY_IN(pytree_finish_model(scan, model), "%s", store_name(scan->store, scan->arena, folder));
    /* A plain Checkpointer also writes STEP_METADATA, into a folder whose number may mean anything. */
    bool is_managed = is_one_item != (listing_find(listing, STEP_METADATA) != NULL);
    if (scan->catalog->step == NO_STEP && !*folder && is_managed)
        scan->catalog->step = step_of_folder(scan->arena, scan->catalog->path, is_one_item);
    /* Early releases left nothing beside the items to show that they belong together. */
    FOR_EACH (entry, model->entries)
        entry->is_train_state |= key_is(path_base(folder), KEY_TRAIN_STATE);
    return NULL;
}

const Format orbax_format = {
    .name = "orbax",
    .is_pytree = true,
    .is_folder = orbax_is_folder,
    .read_folder = orbax_read_folder,
    .write_folder = orbax_write_folder,
};

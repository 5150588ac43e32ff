#include "checkpoint/container/ocdbt/ocdbt.h"
#include "checkpoint/container/ocdbt/ocdbt_private.h"

#include <string.h>

enum { MANIFEST_MAGIC = 0x0cdb3a2a, NODE_MAGIC = 0x0cdb20de, UUID_BYTES = 16, ZSTD_LEVEL_BYTES = 4 };
enum { VALUE_INLINE, VALUE_IN_FILE };

typedef struct {
    Arena *arena;
    Store *files, *store;
    const char *folder;
    Reading *reading;
    uint64_t budget;
} Database;

/* The files that one frame points into. */
typedef struct {
    const char *base; /* gathered on the way to the frame */
    size_t count;
    const char **paths;
    uint64_t *base_lengths;
} FileTable;

typedef struct {
    uint64_t file, offset, length;
} Place;

static Error *damaged(void) {
    return error_new("its tables are damaged, or take more than the limit of 1 GiB");
}

static FileTable read_file_table(Body *body, const char *base) {
    FileTable table = {.base = base, .count = body_count(body)};
    table.paths = body_strings(body, table.count, &table.base_lengths);
    return table;
}

static Error *find_range(Database *database, const FileTable *table, Place place, const Bytes **range) {
    if (place.file >= table->count)
        return damaged();
    AUTO(arena) Arena *scratch = arena_new();
    const char *path = arena_format(scratch, "%s%s", table->base, table->paths[place.file]);
    const Bytes *file;
    TRY(path_check_inner(path));
    TRY(store_open(database->files, path_join(scratch, database->folder, path), &file));
    if (!range_within(place.offset, place.length, file->size))
        return error_new("%s: is cut short", file->name);
    return bytes_range(database->arena, file, place.offset, place.length, NULL, range);
}

static Error *read_leaf(Database *database, Body *body, const FileTable *table, const char *prefix) {
    size_t count = body_count(body), in_files = 0;
    const char **keys = body_strings(body, count, NULL);
    const uint64_t *lengths = body_column(body, count), *kinds = body_column(body, count);
    for (size_t i = 0; i < count; i++)
        in_files += kinds[i] == VALUE_IN_FILE;
    const uint64_t *files = body_column(body, in_files), *offsets = body_column(body, in_files);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *data = body_take(body, kinds[i] == VALUE_INLINE ? lengths[i] : 0);
        if (!data || kinds[i] > VALUE_IN_FILE || !body_spend(body, strlen(prefix)))
            return damaged();
        const char *key = arena_format(body->arena, "%s%s", prefix, keys[i]);
        const Bytes *value = NULL;
        if (kinds[i] == VALUE_IN_FILE)
            TRY(find_range(database, table, (Place){*files++, *offsets++, lengths[i]}, &value));
        else
            value = bytes_memory(database->arena, store_name(database->store, database->arena, key),
                                 arena_copy(database->arena, data, lengths[i]), lengths[i]);
        TRY(store_add_member(database->store, key, value));
    }
    return body->is_damaged ? damaged() : NULL;
}

static Error *read_node(Database *database, const FileTable *table, Place place, unsigned height, const char *prefix);

static Error *read_children(Database *database, Body *body, const FileTable *table, unsigned height,
                            const char *prefix) {
    size_t count = body_count(body);
    uint64_t *common = NULL;
    const char **keys = body_strings(body, count, &common);
    const uint64_t *files = body_column(body, count), *offsets = body_column(body, count);
    const uint64_t *lengths = body_column(body, count);
    for (size_t i = 0; i < count && body_spend(body, strlen(prefix) + strlen(table->base)); i++)
        TRY(read_node(database, table, (Place){files[i], offsets[i], lengths[i]}, height - 1,
                      arena_format(body->arena, "%s%.*s", prefix, (int)common[i], keys[i])));
    return body->is_damaged ? damaged() : NULL;
}

/* Heights fall by one at each level, so no tree holds itself. */
static Error *read_node(Database *database, const FileTable *table, Place place, unsigned height, const char *prefix) {
    AUTO(arena) Arena *scratch = arena_new();
    Body body = {.arena = scratch, .budget = &database->budget};
    const Bytes *frame = NULL;
    TRY(find_range(database, table, place, &frame));
    TRY_IN(body_open(&body, frame, database->reading, NODE_MAGIC), "%s", frame->name);
    body.is_damaged |= body_byte(&body) != height;
    FileTable own =
        read_file_table(&body, arena_format(scratch, "%s%.*s", table->base, (int)table->base_lengths[place.file],
                                            table->paths[place.file]));
    return height ? read_children(database, &body, &own, height, prefix) : read_leaf(database, &body, &own, prefix);
}

static Error *skip_configuration(Body *body) {
    body_take(body, UUID_BYTES);
    if (body_number(body))
        return error_new("it keeps its versions in numbered manifests, which avgfs does not read");
    body_column(body, 2); /* the limits on values and nodes */
    body_byte(body);      /* the arity of the tree of versions */
    body_take(body, body_number(body) ? ZSTD_LEVEL_BYTES : 0);
    return NULL;
}

static Error *read_manifest(Database *database, const Bytes *manifest) {
    AUTO(arena) Arena *scratch = arena_new();
    Body body = {.arena = scratch, .budget = &database->budget};
    TRY(body_open(&body, manifest, database->reading, MANIFEST_MAGIC));
    TRY(skip_configuration(&body));
    FileTable table = read_file_table(&body, "");
    size_t count = body_count(&body);
    body_column(&body, count); /* generations, the newest last */
    const uint8_t *heights = body_take(&body, count);
    const uint64_t *files = body_column(&body, count), *offsets = body_column(&body, count);
    const uint64_t *lengths = body_column(&body, count);
    if (body.is_damaged || !heights || !count)
        return damaged();
    Place root = {files[count - 1], offsets[count - 1], lengths[count - 1]};
    bool is_empty = root.offset == UINT64_MAX && root.length == UINT64_MAX;
    return is_empty ? NULL : read_node(database, &table, root, heights[count - 1], "");
}

Error *ocdbt_read_store(Arena *arena, Store *files, const char *folder, Reading *reading, Store **store) {
    const Bytes *manifest;
    TRY(store_open(files, path_join(arena, folder, OCDBT_MANIFEST), &manifest));
    *store = store_for_archive(arena, store_name(files, arena, folder));
    Database database = {arena, files, *store, folder, reading, GIB};
    TRY_IN(read_manifest(&database, manifest), "%s", manifest->name);
    return NULL;
}

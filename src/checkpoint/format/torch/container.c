/* The two containers.
 *
 *     zip      TOP/data.pkl, TOP/byteorder, TOP/data/KEY for each storage
 *     legacy   five pickles (magic, version, system, the object, keys), then for each key an i64 count and the data
 */
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/torch/torch_private.h"

#include <string.h>

enum { MAGIC_WITHIN = 32, LOCAL_NAME_LENGTH_AT = 26, LOCAL_NAME_AT = 30, LEGACY_VERSION = 1001 };

/* The magic number is pickled in binary from protocol 2, and as digits before. */
static bool is_legacy(const uint8_t *head) {
    static const char binary[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    static const char digits[] = "L119547037146038801333356";
    return (head[0] == 0x80 && memmem(head, MAGIC_WITHIN, binary, strlen(binary))) ||
           !memcmp(head, digits, strlen(digits));
}

/* The name below the top folder, or "". */
static const char *record_name(const char *member_name) {
    const char *slash = strchr(member_name, '/');
    return slash ? slash + 1 : "";
}

static const ZipMember *find_record(const ZipArchive *archive, const char *name) {
    const ZipMember *found = NULL;
    for (size_t i = 0; i < archive->members.count; i++)
        if (string_equal(record_name(archive->members.items[i].name), name))
            found = &archive->members.items[i];
    return found;
}

bool torch_recognise(Scan *scan, const Bytes *bytes, const uint8_t *head) {
    if (!zip_recognise(head))
        return is_legacy(head);
    AUTO(arena) Arena *scratch = arena_new();
    /* The first name is enough for what PyTorch wrote, even if the rest is missing. */
    size_t length = min_u64(load_little_endian(head + LOCAL_NAME_LENGTH_AT, 2), PROBE_BYTES - LOCAL_NAME_AT);
    if (string_equal(record_name(arena_substring(scratch, (const char *)head + LOCAL_NAME_AT, length)), "data.pkl"))
        return true;
    ZipArchive archive;
    AUTO(error) Error *error = zip_read_directory(scratch, bytes, scan->reading, &archive);
    /* If the system failed, opening the file will say so. */
    return error ? error_is_from_system(error) : find_record(&archive, "data.pkl") != NULL;
}

typedef struct {
    Arena *arena, *graph_arena, *scratch;
    const Bytes *bytes;
    Reading *reading;
    TorchFile *file;
} Opening;

static Error *read_byte_order(const Opening *opening, const ZipArchive *archive) {
    const ZipMember *member = find_record(archive, "byteorder");
    if (!member)
        return NULL;
    const Bytes *bytes;
    char *order;
    TRY(zip_member_bytes(opening->scratch, archive, member, opening->reading, &bytes));
    TRY(bytes_load(opening->scratch, bytes, opening->reading, KIB, &order));
    opening->file->is_big_endian = string_equal(order, "big");
    if (!opening->file->is_big_endian && !string_equal(order, "little"))
        return error_new("%s: \"%s\" is not a byte order", bytes->name, order);
    return NULL;
}

static Error *open_records(const Opening *opening, const ZipArchive *archive, const char *prefix) {
    size_t count = 0;
    for (size_t i = 0; i < archive->members.count; i++)
        count += string_starts(archive->members.items[i].name, prefix);
    if (count > MAX_TENSORS)
        return error_new("%s: it holds more than the limit of %d tensors", opening->bytes->name, MAX_TENSORS);
    for (size_t i = 0; i < archive->members.count; i++) {
        const ZipMember *member = &archive->members.items[i];
        if (!string_starts(member->name, prefix))
            continue;
        const Bytes *bytes;
        TRY(zip_member_bytes(opening->arena, archive, member, opening->reading, &bytes));
        const char *key = arena_string(opening->graph_arena, member->name + strlen(prefix));
        map_put(opening->graph_arena, &opening->file->records, key, bytes);
    }
    return NULL;
}

static Error *open_zip(const Opening *opening) {
    const char *name = opening->bytes->name;
    ZipArchive archive;
    TRY(zip_read_directory(opening->scratch, opening->bytes, opening->reading, &archive));
    if (find_record(&archive, "constants.pkl"))
        return error_new("%s: this is a TorchScript program, which cannot be averaged\n"
                         "Save its weights instead: torch.save(torch.jit.load(PATH).state_dict(), NEW_PATH)",
                         name);
    const ZipMember *member = find_record(&archive, "data.pkl");
    if (!member)
        return error_new("%s: this zip archive has no data.pkl, so it is not a PyTorch file", name);
    if (member->size > MAX_PICKLE_BYTES)
        return error_new("%s: the pickle is larger than the limit of %llu MiB", name, MAX_PICKLE_BYTES / MIB);
    const char *top = path_folder(opening->scratch, member->name);
    TRY(open_records(opening, &archive, arena_format(opening->scratch, "%s/data/", top)));
    TRY(read_byte_order(opening, &archive));
    const Bytes *pickle;
    uint64_t offset = 0;
    TRY(zip_member_bytes(opening->scratch, &archive, member, opening->reading, &pickle));
    TRY_IN(pickle_read(opening->graph_arena, pickle, opening->reading, &offset, &opening->file->root), "%s", name);
    return NULL;
}

/* Maps each key to the DTypeInfo of its elements. Only the object's pickle says how large those are. */
static Error *find_storages(Arena *scratch, const Pickle *node, unsigned depth, Map *seen, Map *types) {
    if (!pickle_has_items(node) || pickle_map_get(seen, node))
        return NULL;
    if (depth == PICKLE_MAX_DEPTH)
        return pickle_error_too_deep();
    if (!node->is_unshared)
        pickle_map_put(scratch, seen, node, node);
    if (torch_is_storage(node)) {
        StorageId id;
        TRY(torch_storage_id(node, &id));
        map_put(scratch, types, id.key, dtype_info(id.dtype));
        return NULL;
    }
    for (size_t i = 0; i < node->count; i++)
        TRY(find_storages(scratch, node->items[i], depth + 1, seen, types));
    return NULL;
}

static Error *open_legacy_records(const Opening *opening, const Pickle *keys, uint64_t offset) {
    const Bytes *bytes = opening->bytes;
    Map seen = {0}, types = {0};
    TRY(find_storages(opening->scratch, opening->file->root, 0, &seen, &types));
    if (pickle_length(keys) > MAX_TENSORS)
        return error_new("it holds more than the limit of %d tensors", MAX_TENSORS);
    for (size_t i = 0; i < pickle_length(keys); i++) {
        const char *key = pickle_string(pickle_at(keys, i));
        const DTypeInfo *type = key ? map_get(&types, key) : NULL;
        if (!type)
            return error_new("it lists a storage that nothing uses");
        uint8_t count[8];
        uint64_t size;
        if (!range_within(offset, sizeof count, bytes->size))
            return error_new("it is truncated, or still being written");
        TRY(bytes_read(bytes, opening->reading, offset, sizeof count, count));
        offset += sizeof count;
        if (!checked_multiply(load_little_endian(count, 8), type->bits / 8, &size) ||
            !range_within(offset, size, bytes->size))
            return error_new("it is truncated, or still being written");
        const Bytes *record;
        TRY(bytes_range(opening->arena, bytes, offset, size, NULL, &record));
        map_put(opening->graph_arena, &opening->file->records, key, record);
        offset += size;
    }
    return NULL;
}

/* Its data is little-endian whatever the system that wrote it. */
static Error *open_legacy(const Opening *opening) {
    enum { MAGIC, VERSION, SYSTEM, OBJECT, KEYS, PICKLE_COUNT };
    const Pickle *pickles[PICKLE_COUNT];
    uint64_t offset = 0;
    for (int i = 0; i < OBJECT; i++) {
        const Bytes *head; /* so that only two pickles can be large */
        TRY(bytes_range(opening->scratch, opening->bytes, 0, min_u64(opening->bytes->size, 4 * KIB), NULL, &head));
        TRY(pickle_read(opening->scratch, head, opening->reading, &offset, &pickles[i]));
    }
    int64_t version;
    if (!pickle_to_int(pickles[VERSION], &version) || version != LEGACY_VERSION)
        return error_new("its version of PyTorch's legacy format is not %d", LEGACY_VERSION);
    for (int i = OBJECT; i < PICKLE_COUNT; i++)
        TRY(pickle_read(opening->graph_arena, opening->bytes, opening->reading, &offset, &pickles[i]));
    opening->file->root = pickles[OBJECT];
    return open_legacy_records(opening, pickles[KEYS], offset);
}

Error *torch_open(Arena *arena, Arena *graph_arena, const Bytes *bytes, Reading *reading, TorchFile *file) {
    AUTO(arena) Arena *scratch = arena_new();
    Opening opening = {arena, graph_arena, scratch, bytes, reading, file};
    uint8_t head[MAGIC_WITHIN] = {0};
    TRY(bytes_read(bytes, reading, 0, min_u64(sizeof head, bytes->size), head));
    if (zip_recognise(head))
        return open_zip(&opening);
    if (!is_legacy(head))
        return error_new("%s: this is not a PyTorch file", bytes->name);
    TRY_IN(open_legacy(&opening), "%s", bytes->name);
    return NULL;
}

/*     Metadata
 *       state_dict_metadata  {name: TensorStorageMetadata(properties, size, chunks) or BytesStorageMetadata}
 *       storage_data         {MetadataIndex(fqn, offset): _StorageInfo(relative_path, offset, length)}
 *       planner_data         {name: (key, key, ...)}, or None
 */
#include "checkpoint/format/dcp/dcp_private.h"

#include <string.h>

enum { MAX_NAME_BYTES = 4096, MAX_CHUNKS = 20000000 };

typedef struct {
    Arena *arena, *scratch;
    DcpMetadata *metadata;
    Map values;  /* by name */
    Map files;   /* one copy of each name */
    Map records; /* by RecordKey */
    size_t chunk_count;
} Parser;

typedef struct {
    const DcpValue *value;
    uint64_t start[MAX_RANK];
} RecordKey;

static size_t key_size(const RecordKey *key) {
    return offsetof(RecordKey, start) + key->value->rank * sizeof *key->start;
}

/* Bounded, because a pickle can refer to one long string a million times. */
static const char *short_string(const Pickle *node) {
    return node && node->count <= MAX_NAME_BYTES ? pickle_string(node) : NULL;
}

static bool to_count(const Pickle *node, uint64_t *count) {
    int64_t value;
    if (!pickle_to_int(node, &value) || value < 0)
        return false;
    *count = (uint64_t)value;
    return true;
}

static bool to_coordinates(const Pickle *node, unsigned rank, uint64_t *numbers) {
    unsigned found;
    return pickle_to_shape(node, numbers, &found) && found == rank;
}

static DcpValue *value_named(const Parser *parser, const Pickle *name) {
    const char *string = short_string(name);
    return string ? map_get(&parser->values, string) : NULL;
}

static Error *parse_description(Parser *parser, DcpValue *value) {
    if (pickle_is_object(value->description, NULL, "BytesStorageMetadata"))
        return NULL;
    uint64_t shape[MAX_RANK], size;
    const Pickle *state = pickle_part(pickle_get(value->description, "properties"), PART_STATE);
    const Pickle *dtype = pickle_is(state, PICKLE_TUPLE) ? pickle_at(state, 0) : NULL;
    if (!pickle_is(dtype, PICKLE_GLOBAL) ||
        !pickle_to_shape(pickle_get(value->description, "size"), shape, &value->rank))
        return error_new("it lacks a dtype, or a shape of at most %d dimensions", MAX_RANK);
    value->dtype = torch_dtype_of(dtype);
    if (dtype_size(value->dtype) == 0)
        return error_new("avgfs does not know its dtype, %s", pickle_global_name(dtype));
    value->shape = arena_copy(parser->arena, shape, value->rank * sizeof *shape);
    return shape_size(value->dtype, shape, value->rank, &size);
}

static Error *parse_values(Parser *parser, const Pickle *dict) {
    if (pickle_dict_length(dict) > MAX_TENSORS)
        return error_new("it lists more than the limit of 1,000,000 tensors");
    DcpMetadata *metadata = parser->metadata;
    metadata->values.count = pickle_dict_length(dict);
    metadata->values.items = NEW_ARRAY(parser->arena, DcpValue, metadata->values.count);
    for (size_t i = 0; i < metadata->values.count; i++) {
        DcpValue *value = &metadata->values.items[i];
        *value = (DcpValue){.key = pickle_key_at(dict, i), .description = pickle_value_at(dict, i)};
        if (!(value->name = short_string(value->key)))
            return error_new("a name is not a string of at most %d bytes", MAX_NAME_BYTES);
        if (map_put(parser->scratch, &parser->values, value->name, value))
            return error_new("it lists \"%s\" twice", value->name);
        TRY_IN(parse_description(parser, value), "\"%s\"", value->name);
    }
    return NULL;
}

static Error *parse_info(Parser *parser, DcpRecord *record) {
    const Pickle *info = record->info;
    TRY(pickle_unfold(parser->metadata->folds, NULL, &info));
    const char *file = short_string(pickle_get(info, "relative_path"));
    if (!file || !to_count(pickle_get(info, "offset"), &record->offset) ||
        !to_count(pickle_get(info, "length"), &record->length))
        return error_new("its storage lacks a file, an offset or a length");
    record->file = map_get(&parser->files, file);
    if (!record->file) {
        record->file = arena_string(parser->arena, file);
        map_put(parser->scratch, &parser->files, record->file, record->file);
    }
    TRY(path_check_inner(record->file));
    if (strchr(record->file, '/'))
        return error_new("its file, %s, is not in the checkpoint's own folder", record->file);
    const Pickle *transforms = pickle_get(info, "transform_descriptors");
    for (size_t i = 0; i < pickle_length(transforms); i++) {
        const char *name = short_string(pickle_at(transforms, i));
        if (i > 0 || !string_equal(name, "stream.zstd/1"))
            return error_new("it was saved through the extension \"%s\"; avgfs reads only a single stream.zstd/1",
                             name ? name : "");
        record->is_compressed = true;
    }
    return NULL;
}

static Error *parse_records(Parser *parser, const Pickle *dict) {
    DcpMetadata *metadata = parser->metadata;
    if (pickle_dict_length(dict) > MAX_CHUNKS)
        return error_new("it lists more than the limit of 20,000,000 chunks");
    metadata->records.items = NEW_ARRAY(parser->arena, DcpRecord, pickle_dict_length(dict));
    for (size_t i = 0; i < pickle_dict_length(dict); i++) {
        const Pickle *index = pickle_key_at(dict, i);
        TRY(pickle_unfold(metadata->folds, NULL, &index));
        RecordKey key = {.value = value_named(parser, pickle_get(index, "fqn"))};
        if (!key.value)
            continue;
        if (key.value->dtype && !to_coordinates(pickle_get(index, "offset"), key.value->rank, key.start))
            return error_new("\"%s\": its storage has an offset that does not fit its shape", key.value->name);
        DcpRecord *record = &metadata->records.items[metadata->records.count++];
        *record = (DcpRecord){.index = pickle_key_at(dict, i), .info = pickle_value_at(dict, i)};
        TRY_IN(parse_info(parser, record), "\"%s\"", key.value->name);
        map_put_bytes(parser->scratch, &parser->records, arena_copy(parser->scratch, &key, key_size(&key)),
                      key_size(&key), record);
    }
    return NULL;
}

static bool is_empty(const DcpValue *value, const uint64_t *extent) {
    bool has_zero = false;
    for (unsigned axis = 0; axis < value->rank; axis++)
        has_zero |= extent[axis] == 0;
    return has_zero;
}

/* Ranks that hold none of a tensor list empty chunks, whose offsets may repeat another's. */
static Error *link_chunk(Parser *parser, DcpValue *value, const Pickle *chunk) {
    RecordKey key = {.value = value};
    uint64_t extent[MAX_RANK];
    TRY(pickle_unfold(parser->metadata->folds, NULL, &chunk));
    if (!to_coordinates(pickle_get(chunk, "offsets"), value->rank, key.start) ||
        !to_coordinates(pickle_get(chunk, "sizes"), value->rank, extent))
        return error_new("a chunk does not have the tensor's %u dimensions", value->rank);
    DcpRecord *record = map_get_bytes(&parser->records, &key, key_size(&key));
    if (is_empty(value, extent) && (!record || record->value))
        return NULL;
    if (!record || (record->value && !is_empty(value, record->box.extent)))
        return error_new("its chunk at %s %s", shape_to_string(parser->scratch, key.start, value->rank),
                         record ? "is listed twice" : "is stored nowhere");
    record->value = value;
    record->box.start = arena_copy(parser->arena, key.start, value->rank * sizeof *extent);
    record->box.extent = arena_copy(parser->arena, extent, value->rank * sizeof *extent);
    if (!is_empty(value, extent))
        VEC_PUSH(parser->arena, &value->records, record);
    return NULL;
}

static Error *link_records(Parser *parser, DcpValue *value) {
    if (!value->dtype) {
        RecordKey key = {.value = value};
        DcpRecord *record = map_get_bytes(&parser->records, &key, key_size(&key));
        if (!record)
            return error_new("it is stored nowhere");
        record->value = value;
        VEC_PUSH(parser->arena, &value->records, record);
        return NULL;
    }
    const Pickle *chunks = pickle_get(value->description, "chunks");
    if ((parser->chunk_count += pickle_length(chunks)) > MAX_CHUNKS)
        return error_new("the checkpoint has more than the limit of 20,000,000 chunks");
    for (size_t i = 0; i < pickle_length(chunks); i++)
        TRY(link_chunk(parser, value, pickle_at(chunks, i)));
    return NULL;
}

/* There is one of each for every chunk. */
static bool is_folded(const Pickle *class) {
    return pickle_is_global(class, NULL, "ChunkStorageMetadata") || pickle_is_global(class, NULL, "MetadataIndex") ||
           pickle_is_global(class, NULL, "_StorageInfo");
}

Error *dcp_parse(Arena *arena, const Bytes *bytes, Reading *reading, DcpMetadata *metadata) {
    AUTO(arena) Arena *scratch = arena_new();
    Parser parser = {.arena = arena, .scratch = scratch, .metadata = metadata};
    *metadata = (DcpMetadata){0};
    TRY(pickle_read_folded(arena, bytes, reading, is_folded, &metadata->root, &metadata->folds));
    const Pickle *state = pickle_part(metadata->root, PART_STATE);
    const Pickle *values = pickle_get(state, "state_dict_metadata"), *records = pickle_get(state, "storage_data");
    if (!pickle_is(state, PICKLE_DICT) || !pickle_dict(values) || !pickle_dict(records))
        return error_new("it is not the metadata of a distributed checkpoint");
    TRY(parse_values(&parser, values));
    TRY(parse_records(&parser, records));
    const Pickle *paths = pickle_get(state, "planner_data");
    for (size_t i = 0; i < pickle_dict_length(paths); i++) {
        DcpValue *value = value_named(&parser, pickle_key_at(paths, i));
        if (value)
            value->path = pickle_value_at(paths, i);
    }
    FOR_EACH (value, metadata->values)
        TRY_IN(link_records(&parser, value), "\"%s\"", value->name);
    dcp_mark_train_state(metadata);
    return NULL;
}

#include "checkpoint/format/zarr/metadata.h"
#include "core/tensor/tensor.h"

#include <string.h>

/* An array being parsed. Stored axis i is the array's axis order[i]. */
typedef struct {
    Arena *arena;
    ZarrArray *array;
    unsigned order[MAX_RANK];
} Parser;

static Error *unknown_codec(const char *what, const char *name) {
    return error_new("its %s \"%s\" is not supported\n"
                     "avgfs reads raw, lz4, blosc, zstd, gzip, zlib, bz2 and lzma chunks, transpose, sharding_indexed, "
                     "crc32c, crc32, adler32 and fletcher32",
                     what, name ? name : "?");
}

static bool find_compressor(const char *name, Codec *codec) {
    for (*codec = 0; *codec < CODEC_COUNT; (*codec)++)
        if (string_equal(name, codec_name(*codec)))
            return true;
    return false;
}

static bool find_checksum(const char *name, Checksum *checksum) {
    for (*checksum = 0; *checksum < CHECKSUM_COUNT; (*checksum)++)
        if (string_equal(name, checksum_name(*checksum)))
            return true;
    return false;
}

static Error *parse_location(const cJSON *settings, ZarrStep *step) {
    const char *location = json_get_string(settings, "location");
    if (location && !string_matches(location, "start end"))
        return error_new("the location of its checksum is neither \"start\" nor \"end\"");
    step->is_at_start = location ? string_equal(location, "start")
                                 : step->checksum == CHECKSUM_CRC32 || step->checksum == CHECKSUM_ADLER32;
    return NULL;
}

/* what is the codec's role, for messages. */
static Error *add_step(ZarrPipeline *pipeline, const char *what, const char *name, const cJSON *settings) {
    enum { LZMA_RAW_FORMAT = 3 };
    static const char prefix[] = "numcodecs.";
    if (pipeline->count == ZARR_MAX_STEPS)
        return error_new("it has more than %d byte codecs", ZARR_MAX_STEPS);
    const char *plain = name && string_starts(name, prefix) ? name + strlen(prefix) : name;
    ZarrStep *step = &pipeline->steps[pipeline->count++];
    step->is_checksum = find_checksum(plain, &step->checksum);
    if (step->is_checksum)
        return parse_location(settings, step);
    if (!find_compressor(plain, &step->codec))
        return unknown_codec(what, name);
    uint64_t format = 0;
    if (step->codec == CODEC_LZMA && json_to_count(json_get(settings, "format"), &format) && format >= LZMA_RAW_FORMAT)
        return error_new(
            "its lzma chunks are raw streams, which are not supported\nSave it with format 1, which is xz");
    return NULL;
}

static Error *expect_version(const cJSON *root, int version) {
    uint64_t found = 0;
    if (!json_to_count(json_get(root, "zarr_format"), &found) || found != (uint64_t)version)
        return error_new("its zarr_format is not %d", version);
    return NULL;
}

static Error *parse_shape(Parser *parser, const cJSON *root) {
    ZarrArray *array = parser->array;
    uint64_t shape[MAX_RANK], size = 0;
    TRY_IN(json_to_shape(json_get(root, "shape"), shape, &array->rank), "shape");
    array->shape = arena_copy(parser->arena, shape, array->rank * sizeof *shape);
    for (unsigned axis = 0; axis < array->rank; axis++)
        parser->order[axis] = axis;
    return shape_size(array->dtype, shape, array->rank, &size);
}

static Error *parse_chunk_shape(Parser *parser, const cJSON *item) {
    ZarrArray *array = parser->array;
    uint64_t stored[MAX_RANK];
    unsigned rank = 0;
    TRY_IN(json_to_shape(item, stored, &rank), "chunk shape");
    if (rank != array->rank)
        return error_new("its chunks have rank %u, but its shape has rank %u", rank, array->rank);
    uint64_t *shape = NEW_ARRAY(parser->arena, uint64_t, rank);
    for (unsigned i = 0; i < rank; i++) {
        if (stored[i] == 0 && array->shape[parser->order[i]] != 0)
            return error_new("its chunks have an extent of 0");
        shape[parser->order[i]] = max_u64(stored[i], 1);
    }
    array->chunk_shape = shape;
    return shape_size(array->dtype, shape, rank, &array->chunk_size);
}

/* The product of extents is known to fit. */
static const uint64_t *stored_strides(const Parser *parser, const uint64_t *extents, uint64_t unit) {
    uint64_t *stride = NEW_ARRAY(parser->arena, uint64_t, parser->array->rank);
    for (unsigned i = parser->array->rank; i-- > 0;) {
        stride[parser->order[i]] = unit;
        unit *= extents[parser->order[i]];
    }
    return stride;
}

static Error *finish_array(Parser *parser, Span text, const cJSON *root) {
    ZarrArray *array = parser->array;
    if (array->pipeline.count && array->chunk_size > MAX_CHUNK_BYTES)
        return error_new("its chunks decode to %s, over the limit of 2 GiB\nSave it with smaller chunks",
                         size_to_string(parser->arena, array->chunk_size));
    array->stride = stored_strides(parser, array->chunk_shape, dtype_size(array->dtype));
    array->is_big_endian = array->is_big_endian && dtype_size(array->dtype) > 1;
    TRY(json_find_member(parser->arena, text, "fill_value", &array->fill_text));
    return zarr_parse_fill(json_get(root, "fill_value"), array);
}

static bool is_given(const cJSON *item) {
    return item && !cJSON_IsNull(item);
}

static Error *parse_separator(const cJSON *item, ZarrKeys *keys) {
    if (!is_given(item))
        return NULL;
    const char *separator = cJSON_GetStringValue(item);
    if (!string_equal(separator, ".") && !string_equal(separator, "/"))
        return error_new("its chunk separator is neither \".\" nor \"/\"");
    keys->separator = separator[0];
    return NULL;
}

static Error *refuse_any(const cJSON *list, const char *what, const char *name_key) {
    if (!is_given(list) || (cJSON_IsArray(list) && !list->child))
        return NULL;
    return unknown_codec(what, json_get_string(list->child, name_key));
}

static Error *parse_v2_codecs(Parser *parser, const cJSON *root) {
    ZarrArray *array = parser->array;
    const cJSON *filters = json_get(root, "filters");
    if (is_given(filters) && !cJSON_IsArray(filters))
        return unknown_codec("filter", NULL);
    for (const cJSON *filter = is_given(filters) ? filters->child : NULL; filter; filter = filter->next)
        TRY(add_step(&array->pipeline, "filter", json_get_string(filter, "id"), filter));
    const cJSON *compressor = json_get(root, "compressor");
    if (!compressor)
        return error_new("it does not say what its compressor is");
    if (is_given(compressor))
        TRY(add_step(&array->pipeline, "compressor", json_get_string(compressor, "id"), compressor));
    const char *order = json_get_string(root, "order");
    if (!string_equal(order, "C") && !string_equal(order, "F"))
        return error_new("its order is neither \"C\" nor \"F\"");
    for (unsigned i = 0; order[0] == 'F' && i < array->rank; i++)
        parser->order[i] = array->rank - 1 - i;
    return NULL;
}

Error *zarr_parse_v2_array(Arena *arena, Span text, bool void_is_bfloat16, ZarrMetadata *metadata) {
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *root = NULL;
    TRY(json_parse(scratch, text, &root));
    TRY(expect_version(root, 2));
    ZarrArray *array = NEW(arena, ZarrArray);
    *array = (ZarrArray){.version = 2, .keys.separator = '.'};
    *metadata = (ZarrMetadata){.array = array};
    Parser parser = {.arena = arena, .array = array};
    TRY(zarr_parse_dtype(json_get(root, "dtype"), void_is_bfloat16, array));
    TRY(parse_shape(&parser, root));
    TRY(parse_chunk_shape(&parser, json_get(root, "chunks")));
    TRY(parse_separator(json_get(root, "dimension_separator"), &array->keys));
    TRY(parse_v2_codecs(&parser, root));
    return finish_array(&parser, text, root);
}

/* Version 3 gives a codec, a grid or a key encoding as {"name", "configuration"}, or by its name alone. */
static const char *name_of(const cJSON *item) {
    return cJSON_IsString(item) ? item->valuestring : json_get_string(item, "name");
}

static const cJSON *setting_of(const cJSON *item, const char *key) {
    return json_get(json_get(item, "configuration"), key);
}

static Error *parse_transpose(Parser *parser, const cJSON *codec) {
    uint64_t order[MAX_RANK], seen = 0;
    unsigned rank = 0, before[MAX_RANK];
    TRY_IN(json_to_shape(setting_of(codec, "order"), order, &rank), "transpose");
    memcpy(before, parser->order, sizeof before);
    for (unsigned i = 0; i < rank && order[i] < rank; i++) {
        seen |= 1ULL << order[i];
        parser->order[i] = before[order[i]];
    }
    if (rank != parser->array->rank || seen != (1ULL << rank) - 1)
        return error_new("its transpose order is not a permutation of its axes");
    return NULL;
}

static Error *parse_endian(const cJSON *codec, bool *is_big) {
    const cJSON *item = setting_of(codec, "endian");
    *is_big = string_equal(cJSON_GetStringValue(item), "big");
    if (is_given(item) && !*is_big && !string_equal(cJSON_GetStringValue(item), "little"))
        return error_new("its endian is neither \"little\" nor \"big\"");
    return NULL;
}

static Error *parse_pipeline(const cJSON *codec, ZarrPipeline *pipeline) {
    for (; codec; codec = codec->next)
        TRY(add_step(pipeline, "codec", name_of(codec), json_get(codec, "configuration")));
    return NULL;
}

static const cJSON *first_of(const cJSON *list) {
    return cJSON_IsArray(list) ? list->child : NULL;
}

static Error *parse_index_layout(const cJSON *sharding, ZarrShard *shard) {
    const cJSON *location = setting_of(sharding, "index_location");
    shard->index_at_start = string_equal(cJSON_GetStringValue(location), "start");
    if (location && !shard->index_at_start && !string_equal(cJSON_GetStringValue(location), "end"))
        return error_new("its index_location is neither \"start\" nor \"end\"");
    const cJSON *codec = first_of(setting_of(sharding, "index_codecs"));
    if (!codec || !string_equal(name_of(codec), "bytes"))
        return unknown_codec("shard index codec", name_of(codec));
    TRY(parse_endian(codec, &shard->index_is_big_endian));
    codec = codec->next;
    shard->index_has_checksum = codec && string_equal(name_of(codec), "crc32c");
    if (shard->index_has_checksum)
        codec = codec->next;
    return codec ? unknown_codec("shard index codec", name_of(codec)) : NULL;
}

static Error *parse_sharding(Parser *parser, const cJSON *codec) {
    ZarrArray *array = parser->array;
    if (codec->next)
        return error_new("its codec \"%s\" is applied to whole shards, which is not supported\n"
                         "Save it with that codec inside sharding_indexed",
                         name_of(codec->next) ? name_of(codec->next) : "?");
    if (array->shard_levels == ZARR_MAX_SHARD_LEVELS)
        return error_new("its shards are nested more than %d deep", ZARR_MAX_SHARD_LEVELS);
    if (!array->shards)
        array->shards = NEW_ARRAY(parser->arena, ZarrShard, ZARR_MAX_SHARD_LEVELS);
    ZarrShard *shard = &array->shards[array->shard_levels++];
    shard->shape = array->chunk_shape;
    TRY(parse_chunk_shape(parser, setting_of(codec, "chunk_shape")));
    shard->inner_shape = array->chunk_shape;
    uint64_t counts[MAX_RANK];
    shard->entry_count = 1;
    for (unsigned axis = 0; axis < array->rank; axis++) {
        if (shard->shape[axis] % shard->inner_shape[axis])
            return error_new("its inner chunks do not divide its shards");
        counts[axis] = shard->shape[axis] / shard->inner_shape[axis];
        shard->entry_count *= counts[axis];
    }
    if (shard->entry_count >= MAX_CHUNK_BYTES / ZARR_INDEX_ENTRY_BYTES)
        return error_new("its shard index is over the limit of 2 GiB");
    shard->index_stride = stored_strides(parser, counts, 1);
    return parse_index_layout(codec, shard);
}

/* transpose*, then either bytes and the byte codecs, or sharding_indexed around another such list. */
static Error *parse_v3_codecs(Parser *parser, const cJSON *list) {
    const cJSON *codec = first_of(list);
    while (codec) {
        const char *name = name_of(codec);
        if (string_equal(name, "transpose")) {
            TRY(parse_transpose(parser, codec));
            codec = codec->next;
        } else if (string_equal(name, "sharding_indexed")) {
            TRY(parse_sharding(parser, codec));
            codec = first_of(setting_of(codec, "codecs"));
        } else if (string_equal(name, "bytes")) {
            TRY(parse_endian(codec, &parser->array->is_big_endian));
            return parse_pipeline(codec->next, &parser->array->pipeline);
        } else {
            return unknown_codec("codec", name);
        }
    }
    return error_new("its codecs lack \"bytes\"");
}

static Error *parse_v3_keys(const cJSON *encoding, ZarrKeys *keys) {
    const char *name = name_of(encoding);
    keys->has_prefix = string_equal(name, "default");
    if (!keys->has_prefix && !string_equal(name, "v2"))
        return error_new("its chunk_key_encoding \"%s\" is not supported", name ? name : "?");
    keys->separator = keys->has_prefix ? '/' : '.';
    return parse_separator(setting_of(encoding, "separator"), keys);
}

/* An extension may change what the chunks mean, unless it says that it can be ignored. */
static Error *refuse_extensions(const cJSON *root) {
    static const char known[] = "zarr_format node_type shape data_type chunk_grid chunk_key_encoding fill_value codecs "
                                "attributes dimension_names storage_transformers consolidated_metadata";
    for (const cJSON *item = root->child; item; item = item->next)
        if (!string_matches(item->string, known) && !cJSON_IsFalse(json_get(item, "must_understand")))
            return error_new("its extension \"%s\" is not supported", item->string);
    return refuse_any(json_get(root, "storage_transformers"), "storage transformer", "name");
}

static Error *parse_v3_array(Parser *parser, Span text, const cJSON *root) {
    ZarrArray *array = parser->array;
    array->version = 3;
    TRY(zarr_parse_dtype(json_get(root, "data_type"), false, array));
    TRY(parse_shape(parser, root));
    const cJSON *grid = json_get(root, "chunk_grid");
    if (!string_equal(name_of(grid), "regular"))
        return error_new("its chunk_grid \"%s\" is not supported", name_of(grid) ? name_of(grid) : "?");
    TRY(parse_chunk_shape(parser, setting_of(grid, "chunk_shape")));
    TRY(parse_v3_keys(json_get(root, "chunk_key_encoding"), &array->keys));
    TRY(parse_v3_codecs(parser, json_get(root, "codecs")));
    if (cJSON_IsArray(json_get(root, "dimension_names")))
        TRY(json_find_member(parser->arena, text, "dimension_names", &array->dimension_names));
    return finish_array(parser, text, root);
}

Error *zarr_parse_v3_node(Arena *arena, Span text, ZarrMetadata *metadata) {
    AUTO(arena) Arena *scratch = arena_new();
    const cJSON *root = NULL;
    TRY(json_parse(scratch, text, &root));
    TRY(expect_version(root, 3));
    TRY(refuse_extensions(root));
    *metadata = (ZarrMetadata){0};
    if (cJSON_IsObject(json_get(root, "attributes")))
        TRY(json_find_member(scratch, text, "attributes", &metadata->attributes));
    const char *type = json_get_string(root, "node_type");
    if (string_equal(type, "group")) {
        metadata->is_consolidated = is_given(json_get(root, "consolidated_metadata"));
        return NULL;
    }
    if (!string_equal(type, "array"))
        return error_new("its node_type is neither \"array\" nor \"group\"");
    metadata->array = NEW(arena, ZarrArray);
    Parser parser = {.arena = arena, .array = metadata->array};
    return parse_v3_array(&parser, text, root);
}

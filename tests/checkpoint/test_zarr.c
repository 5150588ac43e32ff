#include "../support/unit.h"
#include "checkpoint/format/zarr/zarr_private.h"

#include <string.h>

#define BYTES "{\"name\": \"bytes\", \"configuration\": {\"endian\": \"little\"}}"
#define TRANSPOSE(order) "{\"name\": \"transpose\", \"configuration\": {\"order\": " order "}}"
#define SHARDING(shape, codecs)                                                                             \
    "{\"name\": \"sharding_indexed\", \"configuration\": {\"chunk_shape\": " shape ", \"codecs\": [" codecs \
    "], \"index_codecs\": [" BYTES ", \"crc32c\"]}}"

static const char v2_array[] = "{\"zarr_format\": 2, \"shape\": [5, 7], \"chunks\": [2, 3], \"dtype\": \"<f4\", "
                               "\"compressor\": {\"id\": \"zstd\"}, \"fill_value\": null, \"order\": \"C\"}";
static const char v3_array[] =
    "{\"zarr_format\": 3, \"node_type\": \"array\", \"shape\": [9, 9, 9], \"data_type\": \"float32\", "
    "\"chunk_grid\": {\"name\": \"regular\", \"configuration\": {\"chunk_shape\": [4, 6, 8]}}, \"fill_value\": 0, "
    "\"chunk_key_encoding\": {\"name\": \"default\"}, \"codecs\": [" BYTES "]}";

static Span edited(Arena *arena, const char *text, const char *key, const char *value) {
    Span result = {0};
    ck_assert_ptr_null(json_set_member(arena, (Span){text, strlen(text)}, key, value, &result));
    return (Span){arena_substring(arena, result.start, result.length), result.length};
}

static Error *parse(Arena *arena, int version, Span text, ZarrMetadata *metadata) {
    return version == 2 ? zarr_parse_v2_array(arena, text, false, metadata) : zarr_parse_v3_node(arena, text, metadata);
}

START_TEST(bad_metadata_is_refused_with_its_reason) {
    static const struct {
        int version;
        const char *key, *value, *says;
    } cases[] = {
        {2, "zarr_format", "3", "zarr_format"},
        {2, "shape", "[5, -7]", "shape"},
        {2, "chunks", "[2]", "rank"},
        {2, "chunks", "[2, 0]", "extent of 0"},
        {2, "chunks", "[65536, 65536]", "2 GiB"},
        {2, "dtype", "\"<U3\"", "<U3"},
        {2, "dtype", "\"<V2\"", "bfloat16"},
        {2, "dtype", "\"\"", "dtype"},
        {2, "dtype", "[[\"a\", \"<f4\"]]", "structured"},
        {2, "order", "\"K\"", "order"},
        {2, "dimension_separator", "\"..\"", "separator"},
        {2, "compressor", "{\"id\": \"zfpy\"}", "zfpy"},
        {2, "filters", "[{\"id\": \"delta\"}]", "delta"},
        {2, "filters", "7", "filter"},
        {2, "fill_value", "\"many\"", "many"},
        {3, "fill_value", "null", "fill_value"},
        {3, "fill_value", "\"0x7fc0\"", "0x7fc0"},
        {3, "node_type", "\"tree\"", "node_type"},
        {3, "chunk_grid", "{\"name\": \"rectilinear\"}", "rectilinear"},
        {3, "chunk_key_encoding", "{\"name\": \"hashed\"}", "hashed"},
        {3, "storage_transformers", "[{\"name\": \"manifest\"}]", "manifest"},
        {3, "novelty", "{}", "novelty"},
        {3, "codecs", "[]", "bytes"},
        {3, "codecs", "[" BYTES ", {\"name\": \"numcodecs.shuffle\"}]", "numcodecs.shuffle"},
        {3, "codecs", "[" TRANSPOSE("[0, 1, 1]") ", " BYTES "]", "permutation"},
        {3, "codecs", "[" TRANSPOSE("[0, 1, 99]") ", " BYTES "]", "permutation"},
        {3, "codecs", "[" SHARDING("[3, 3, 3]", BYTES) "]", "do not divide"},
        {3, "codecs", "[" SHARDING("[2, 2, 2]", BYTES) ", \"gzip\"]", "gzip"},
    };
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ZarrMetadata metadata;
        Span text = edited(arena, cases[i].version == 2 ? v2_array : v3_array, cases[i].key, cases[i].value);
        AUTO(error) Error *error = parse(arena, cases[i].version, text, &metadata);
        ck_assert_msg(error, "accepted %s", text.start);
        ck_assert_msg(strstr(error_message(error), cases[i].says), "%s", error_message(error));
    }
}
END_TEST

START_TEST(fill_values_keep_every_bit) {
    static const struct {
        const char *dtype, *fill;
        bool is_valid;
        uint64_t bits;
    } cases[] = {
        {"\"<i8\"", "-9223372036854775808", true, 1ULL << 63},
        {"\"<i8\"", "9223372036854775808", false, 0},
        {"\">u8\"", "18446744073709551615", true, UINT64_MAX},
        {"\"|u1\"", "-1", false, 0},
        {"\"|i1\"", "-2", true, 0xFE},
        {"\"<i4\"", "1.5", false, 0},
        {"\"|b1\"", "true", true, 1},
        {"\"<f4\"", "NaN", true, 0x7FC00000},
        {"\"<f4\"", "-0.0", true, 0x80000000},
        {"\"<f4\"", "\"0x3fc00000\"", true, 0x3FC00000},
        {"\"<f2\"", "\"-Infinity\"", true, 0xFC00},
        {"\"<c8\"", "[1.0, \"Infinity\"]", true, 0x7F8000003F800000},
        {"\"bfloat16\"", "\"wD8=\"", true, 0x3FC0},
    };
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ZarrMetadata metadata;
        Span text = edited(arena, edited(arena, v2_array, "dtype", cases[i].dtype).start, "fill_value", cases[i].fill);
        AUTO(error) Error *error = parse(arena, 2, text, &metadata);
        ck_assert_msg(!error == cases[i].is_valid, "%s", text.start);
        if (!error)
            ck_assert_uint_eq(load_little_endian(metadata.array->fill, 8), cases[i].bits);
    }
}
END_TEST

START_TEST(a_shard_index_cannot_point_outside_the_data) {
    static const struct {
        bool at_start;
        uint64_t offset, length;
        bool is_valid;
    } cases[] = {
        {false, 0, 84, true},
        {false, 1, 84, false},
        {true, 16, 84, true},
        {true, 15, 84, false},
        {false, UINT64_MAX, 2, false},
        {false, 2, UINT64_MAX, false},
        {false, UINT64_MAX, UINT64_MAX, true},
    };
    AUTO(arena) Arena *arena = arena_new();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ZarrShard shard = {.entry_count = 1, .index_at_start = cases[i].at_start};
        Text index = {.arena = arena};
        text_little_endian(&index, cases[i].offset, 8);
        text_little_endian(&index, cases[i].length, 8);
        ZarrRange range;
        AUTO(error) Error *error = zarr_index_find(&shard, (const uint8_t *)index.data, 0, 100, &range);
        ck_assert_msg(!error == cases[i].is_valid, "case %zu", i);
        ck_assert(error || range.is_absent == (cases[i].offset == UINT64_MAX));
    }
}
END_TEST

UNIT_MAIN(bad_metadata_is_refused_with_its_reason, fill_values_keep_every_bit,
          a_shard_index_cannot_point_outside_the_data)

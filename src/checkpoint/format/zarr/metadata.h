/* The metadata of one array or group, in either version: parsing it, and writing it for a view. No I/O. */
#pragma once

#include "core/io/codec.h"
#include "core/io/json.h"
#include "core/kernel/dtype.h"

#define ZARR_MAX_STEPS 8
#define ZARR_MAX_SHARD_LEVELS 4
#define ZARR_MAX_ELEMENT_BYTES 16
#define ZARR_CRC_BYTES 4
#define ZARR_INDEX_ENTRY_BYTES 16

/* A codec from bytes to bytes. */
typedef struct {
    bool is_checksum;
    Codec codec;
    Checksum checksum;
    bool is_at_start; /* the checksum comes before the data */
} ZarrStep;

/* In the order of encoding. */
typedef struct {
    ZarrStep steps[ZARR_MAX_STEPS];
    unsigned count;
} ZarrPipeline;

/* One level of sharding. Here and below, numbers are given by the array's axes, whatever was transposed. */
typedef struct {
    const uint64_t *shape, *inner_shape;
    const uint64_t *index_stride; /* in entries */
    uint64_t entry_count;
    bool index_at_start, index_is_big_endian, index_has_checksum;
} ZarrShard;

/* How a chunk's position becomes a file name: "0.1", "0/1", "c/0/1" or "c.0.1". */
typedef struct {
    bool has_prefix;
    char separator;
} ZarrKeys;

typedef struct {
    int version;
    DType dtype;
    bool is_big_endian;
    bool is_spelled_void; /* bfloat16 as "<V2" */
    unsigned rank;
    const uint64_t *shape;
    const uint64_t *chunk_shape; /* the innermost */
    const uint64_t *stride;      /* in bytes, within a chunk */
    uint64_t chunk_size;
    ZarrKeys keys;
    ZarrPipeline pipeline;
    ZarrShard *shards; /* outermost first */
    unsigned shard_levels;
    uint8_t fill[ZARR_MAX_ELEMENT_BYTES]; /* little-endian */
    Span fill_text, dimension_names;
} ZarrArray;

/* A span that was not given has a NULL start. */
typedef struct {
    ZarrArray *array; /* NULL for a group */
    Span attributes;
    bool is_consolidated;
} ZarrMetadata;

/* The results point into text. void_is_bfloat16 accepts the dtype that zarr-python 2 writes for it. */
MUST_USE Error *zarr_parse_v2_array(Arena *arena, Span text, bool void_is_bfloat16, ZarrMetadata *metadata);
MUST_USE Error *zarr_parse_v3_node(Arena *arena, Span text, ZarrMetadata *metadata);

/* These set dtype, the byte order and fill. */
MUST_USE Error *zarr_parse_dtype(const cJSON *item, bool void_is_bfloat16, ZarrArray *array);
MUST_USE Error *zarr_parse_fill(const cJSON *item, ZarrArray *array);
bool zarr_has_dtype(DType dtype);
/* The fill value of like, which may be NULL, as JSON for array. */
void zarr_add_fill(Text *text, const ZarrArray *array, const ZarrArray *like);

uint64_t zarr_index_size(const ZarrShard *shard);
/* index holds zarr_index_size bytes. */
MUST_USE Error *zarr_index_check(const ZarrShard *shard, const uint8_t *index);

typedef struct {
    bool is_absent;
    uint64_t offset, length;
} ZarrRange;
/* Where an inner chunk lies in a shard of shard_size bytes. entry is below entry_count. */
MUST_USE Error *zarr_index_find(const ZarrShard *shard, const uint8_t *index, uint64_t entry, uint64_t shard_size,
                                ZarrRange *range);

/* Gives exactly size bytes, or fails. */
MUST_USE Error *zarr_pipeline_decode(const ZarrPipeline *pipeline, const Bytes *file, Reading *reading, ZarrRange range,
                                     uint8_t *out, size_t size);

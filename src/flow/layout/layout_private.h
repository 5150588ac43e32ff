/* What the layouts share: a request, and tensors as the tensor-parallel ranks hold them. */
#pragma once

#include "checkpoint/format/deepspeed/deepspeed.h"
#include "core/io/json.h"
#include "flow/layout/layout.h"

typedef struct {
    Arena *arena;
    Reading *reading;
    const Options *options;
    const Catalog *assets, *source;
    Transformer transformer;
    Catalog *result;
} Conversion;

typedef enum {
    CUT_UNKNOWN,
    CUT_REPLICA,
    CUT_ROWS,
    CUT_COLUMNS,
    CUT_GATED, /* by rows, but each rank holds its share of two stacked halves */
} Cut;

typedef struct {
    const char *key;
    const Layer *layer;
    Cut cut;
    const Tensor **ranks; /* one for each source rank, all of one shape and dtype */
    uint64_t rank_count;
} Sharded;

typedef struct {
    VEC(Sharded *) tensors; /* in the order of rank 0 */
    Map by_key;
} ShardedLayer;

/* A usage error unless each is GLOB:replica, GLOB:dim0 or GLOB:dim1. */
MUST_USE Error *sharded_check_rules(const Strings *rules);
/* Refuses ranks that differ in keys, shapes or dtypes. */
MUST_USE Error *sharded_gather(const Conversion *conversion, const Layer *layer, ShardedLayer *gathered);
/* The tensors that degree ranks would hold. A replica comes from the source rank at the same fraction of the whole. */
MUST_USE Error *sharded_recut(Arena *arena, const Sharded *sharded, uint64_t degree, const Tensor **ranks);

/* An item of a layer's file that is no tensor. */
typedef struct {
    const char *key;
    const Layer *layer;
    const Pickle **ranks; /* NULL where a rank lacks it */
} LayerValue;
typedef VEC(LayerValue) LayerValues;

MUST_USE Error *layer_values(const Conversion *conversion, const Layer *layer, LayerValues *values);
/* For a target that can hold none. */
MUST_USE Error *layer_refuse_values(const Conversion *conversion, const Layer *layer, const char *target);
/* As sharded_recut. At another degree, the ranks must agree. */
MUST_USE Error *value_recut(const LayerValue *value, uint64_t rank_count, uint64_t degree, const Pickle **ranks);

MUST_USE Error *layout_megatron(Conversion *conversion);
MUST_USE Error *layout_bloom(Conversion *conversion);

typedef struct {
    uint64_t vocabulary, hidden;
    DType dtype; /* the embedding's */
} BloomSizes;

/* Adds config.json: the one in the assets, checked and completed, or one derived from args. *dtype is what the options
 * or that file ask for, or DTYPE_NONE. */
MUST_USE Error *bloom_add_config(Conversion *conversion, BloomSizes sizes, DType *dtype);

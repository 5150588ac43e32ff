/* How PyTorch pickles one rank's part of a tensor.
 *
 *     value           _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, whole shape, ...), state)
 *     DTensor         state is (attributes, {_local_tensor, _spec: {mesh: {_coordinate_on_dim}, placements}})
 *     ShardedTensor   state is ([{tensor, metadata: {shard_offsets, shard_sizes}}, ...], ...)
 */
#include "checkpoint/format/fsdp/fsdp_private.h"

enum { VALUE_CLASS = 1, VALUE_ARGUMENTS, VALUE_STATE };
enum { WRAPPER_DTYPE = 1, WRAPPER_SHAPE };
enum { MOST_FIELDS = 64 };

typedef struct {
    Arena *arena;
    const TorchFile *file;
    const char *file_name;
    Spread *spread;
    Shards *shards;
} Value;

/* One object may be shared by every tensor, so a search of it must be short. */
static const Pickle *fields_of(const Pickle *object) {
    return pickle_dict_length(object) <= MOST_FIELDS ? pickle_dict(object) : NULL;
}

static const Pickle *field(const Pickle *object, const char *name) {
    return pickle_get(fields_of(object), name);
}

/* NULL unless it is a list of that many counts. */
static const uint64_t *read_counts(Arena *arena, const Pickle *node, unsigned wanted) {
    uint64_t counts[MAX_RANK];
    unsigned count;
    return pickle_to_shape(node, counts, &count) && count == wanted ? arena_copy(arena, counts, count * sizeof *counts)
                                                                    : NULL;
}

static Error *add_shard(const Value *value, const Pickle *node, const uint64_t *place) {
    Shard shard = {.place = place, .file_name = value->file_name};
    TRY(torch_tensor_at(value->arena, value->file, node, &shard.local));
    if (!shard.local)
        return error_new("its shard is not an ordinary tensor");
    if (shard.local->dtype != value->spread->dtype)
        return error_new("it is %s, but its shard is %s", dtype_info(value->spread->dtype)->name,
                         dtype_info(shard.local->dtype)->name);
    VEC_PUSH(value->arena, value->shards, shard);
    return NULL;
}

static Error *read_placement(const Pickle *node, unsigned rank, Placement *placement) {
    if (pickle_is_object(node, NULL, "Replicate"))
        return NULL;
    bool is_strided = pickle_is_object(node, NULL, "_StridedShard");
    if (!is_strided && !pickle_is_object(node, NULL, "Shard")) {
        const char *name = pickle_global_name(pickle_part(node, PART_CALLABLE));
        return error_new("its placement is %s, and only Shard, _StridedShard and Replicate can be joined",
                         name ? name : "unknown");
    }
    int64_t dimension;
    placement->split_factor = is_strided ? pickle_count(fields_of(node), "split_factor") : 1;
    if (!pickle_to_int(field(node, "dim"), &dimension) || dimension < -(int64_t)rank || dimension >= rank ||
        !placement->split_factor)
        return error_new("its placement is damaged");
    placement->dimension = (unsigned)(dimension < 0 ? dimension + rank : dimension);
    return NULL;
}

static Error *read_dtensor(const Value *value, const Pickle *state) {
    Spread *spread = value->spread;
    const Pickle *slots = pickle_is(state, PICKLE_TUPLE) ? pickle_at(state, 1) : state;
    const Pickle *spec = field(slots, "_spec"), *placements = field(spec, "placements");
    if (!pickle_length(placements) || pickle_length(placements) > MAX_MESH_AXES)
        return error_new("its mesh has %zu dimensions, and the limit is 1 to %d", pickle_length(placements),
                         MAX_MESH_AXES);
    spread->axis_count = (unsigned)pickle_length(placements);
    for (unsigned axis = 0; axis < spread->axis_count; axis++)
        TRY(read_placement(pickle_at(placements, axis), spread->rank, &spread->placements[axis]));
    const Pickle *coordinates = field(field(spec, "mesh"), "_coordinate_on_dim");
    if (pickle_is(coordinates, PICKLE_NONE)) /* this rank is outside the mesh */
        return NULL;
    const uint64_t *place = read_counts(value->arena, coordinates, spread->axis_count);
    if (!place)
        return error_new("its mesh does not say where this rank lies");
    return add_shard(value, field(slots, "_local_tensor"), place);
}

static Error *read_sharded_tensor(const Value *value, const Pickle *state) {
    const Pickle *list = pickle_at(state, 0);
    unsigned rank = value->spread->rank;
    if (pickle_length(list) > MAX_LOCAL_SHARDS)
        return error_new("one rank holds more than the limit of %d shards of it", MAX_LOCAL_SHARDS);
    for (size_t i = 0; i < pickle_length(list); i++) {
        const Pickle *metadata = field(pickle_at(list, i), "metadata");
        const uint64_t *start = read_counts(value->arena, field(metadata, "shard_offsets"), rank);
        const uint64_t *extent = read_counts(value->arena, field(metadata, "shard_sizes"), rank);
        if (!start || !extent)
            return error_new("the description of its shard is damaged");
        TRY(add_shard(value, field(pickle_at(list, i), "tensor"), start));
        const Tensor *local = value->shards->items[value->shards->count - 1].local;
        if (!tensor_same_shape(local, &(Tensor){.rank = rank, .shape = extent}))
            return error_new("its shard is %s, but is described as %s",
                             shape_to_string(value->arena, local->shape, local->rank),
                             shape_to_string(value->arena, extent, rank));
    }
    return NULL;
}

static Error *read_plain(const Value *value, const Pickle *node) {
    Shard shard = {.file_name = value->file_name};
    TRY(torch_tensor_at(value->arena, value->file, node, &shard.local));
    *value->spread = (Spread){.kind = SPREAD_OPAQUE};
    if (!shard.local)
        return NULL;
    *value->spread = (Spread){SPREAD_WHOLE, shard.local->dtype, shard.local->rank, .shape = shard.local->shape};
    VEC_PUSH(value->arena, value->shards, shard);
    return NULL;
}

Error *fsdp_read_value(Arena *arena, const TorchFile *file, const char *file_name, const Pickle *node, Spread *spread,
                       Shards *shards) {
    Value value = {arena, file, file_name, spread, shards};
    const Pickle *call =
        pickle_is_object(node, NULL, "_rebuild_from_type_v2") ? pickle_part(node, PART_ARGUMENTS) : NULL;
    bool is_dtensor = pickle_is_global(pickle_at(call, VALUE_CLASS), NULL, "DTensor");
    if (!is_dtensor && !pickle_is_global(pickle_at(call, VALUE_CLASS), NULL, "ShardedTensor"))
        return read_plain(&value, node);
    const Pickle *arguments = pickle_at(call, VALUE_ARGUMENTS), *state = pickle_at(call, VALUE_STATE);
    *spread = (Spread){.kind = is_dtensor ? SPREAD_MESH : SPREAD_BOXES,
                       .dtype = torch_dtype_of(pickle_at(arguments, WRAPPER_DTYPE)),
                       .rank = (unsigned)pickle_length(pickle_at(arguments, WRAPPER_SHAPE))};
    spread->shape = read_counts(arena, pickle_at(arguments, WRAPPER_SHAPE), spread->rank);
    if (!spread->dtype || !spread->shape)
        return error_new("its dtype or shape is damaged, or its rank is over the limit of %d", MAX_RANK);
    return is_dtensor ? read_dtensor(&value, state) : read_sharded_tensor(&value, state);
}

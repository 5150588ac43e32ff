/* The master weights lie in flat buffers, one for each parameter group and rank. With ranks 0 and 1:
 *
 *   stages 1, 2   0: [a a a b b]  1: [b b b b .]   a group's buffers end to end hold its parameters end to end
 *   stage 3       0: [a a b b b]  1: [a . b b b]   each rank holds an equal share of every parameter, padded */
#include "checkpoint/format/deepspeed/zero.h"

#include <inttypes.h>

/* Elements of one dtype, end to end. */
typedef struct {
    const Bytes *bytes;
    DType dtype;
} Flat;

/* An item of param_shapes. */
typedef struct {
    const char *name;
    uint64_t shape[MAX_RANK], count;
    unsigned rank;
} Parameter;

static uint64_t flat_count(Flat flat) {
    return flat.bytes->size / dtype_size(flat.dtype);
}

/* The elements that each rank would hold, with padding. */
static uint64_t rank_share(const Zero *zero, uint64_t count) {
    return divide_up(count, max_u64(zero->shards.count, 1));
}

static Error *flat_at(Arena *arena, const ZeroFile *file, const Pickle *node, Flat *flat) {
    const Tensor *tensor = NULL;
    TRY(torch_tensor_at(arena, file->file, node, &tensor));
    if (!tensor || tensor->rank != 1 || !dtype_size(tensor->dtype))
        return error_new("%s lacks a flat partition", file->name);
    flat->dtype = tensor->dtype;
    if (!tensor->size) {
        flat->bytes = bytes_memory(arena, file->name, "", 0);
        return NULL;
    }
    const Piece *piece = tensor->pieces;
    if (tensor->piece_count != 1 || piece->flags ||
        (piece->stride && tensor->shape[0] > 1 && piece->stride[0] != dtype_size(tensor->dtype)))
        return error_new("%s has a partition that is not contiguous and little-endian", file->name);
    return bytes_range(arena, piece->bytes, piece->offset, tensor->size, NULL, &flat->bytes);
}

static Error *flat_chain(Arena *arena, const Flat *parts, size_t count, Flat *chain) {
    const Bytes **bytes = NEW_ARRAY(arena, const Bytes *, count);
    for (size_t i = 0; i < count; i++) {
        if (parts[i].dtype != parts[0].dtype)
            return error_new("its partitions differ in dtype");
        bytes[i] = parts[i].bytes;
    }
    chain->dtype = parts[0].dtype;
    return bytes_chain(arena, bytes, count, &chain->bytes);
}

static Error *add_tensor(Zero *zero, const char *name, const Tensor *tensor) {
    if (map_put(zero->arena, &zero->tensors, name, tensor))
        return error_new("\"%s\" is listed twice", name);
    Entry entry = {.name = name, .tensor = tensor};
    if (tensor->dtype == DTYPE_F16 || tensor->dtype == DTYPE_BF16)
        entry.shown_dtype = DTYPE_F32;
    return catalog_add_entry(zero->catalog, zero->model, entry);
}

static Error *read_parameter(const Pickle *shapes, size_t index, Parameter *parameter) {
    parameter->name = pickle_string(pickle_key_at(shapes, index));
    if (!parameter->name || !pickle_to_shape(pickle_value_at(shapes, index), parameter->shape, &parameter->rank))
        return error_new("item %zu is not a name and a shape", index);
    TRY_IN(shape_size(DTYPE_U8, parameter->shape, parameter->rank, &parameter->count), "\"%s\"", parameter->name);
    return NULL;
}

static Error *add_parameter(Zero *zero, const Parameter *parameter, Flat flat, uint64_t first) {
    if (!range_within(first, parameter->count, flat_count(flat)))
        return error_new("\"%s\" passes the end of the partitions", parameter->name);
    const Tensor *tensor = NULL;
    TRY(tensor_contiguous(zero->arena, flat.dtype, parameter->shape, parameter->rank, flat.bytes,
                          first * dtype_size(flat.dtype), &tensor));
    return add_tensor(zero, parameter->name, tensor);
}

static Error *refuse_count(uint64_t used, uint64_t held) {
    return error_new("it accounts for %" PRIu64 " elements, but the partitions hold %" PRIu64, used, held);
}

static Error *add_chained_group(Zero *zero, size_t group, const Pickle *shapes) {
    size_t ranks = zero->shards.count;
    Flat *parts = NEW_ARRAY(zero->arena, Flat, ranks), whole;
    for (size_t rank = 0; rank < ranks; rank++) {
        const Pickle *groups = pickle_get(zero_optimizer(zero, rank), "single_partition_of_fp32_groups");
        TRY(flat_at(zero->arena, &zero->shards.items[rank], pickle_at(groups, group), &parts[rank]));
    }
    TRY(flat_chain(zero->arena, parts, ranks, &whole));

    const Pickle *paddings = pickle_at(pickle_get(zero_optimizer(zero, 0), "param_alignment_paddings"), group);
    uint64_t used = 0;
    for (size_t i = 0; i < pickle_dict_length(shapes); i++) {
        Parameter parameter;
        TRY(read_parameter(shapes, i, &parameter));
        TRY(add_parameter(zero, &parameter, whole, used));
        int64_t padding = 0;
        if (paddings && (!pickle_to_int(pickle_at(paddings, i), &padding) || padding < 0))
            return error_new("param_alignment_paddings has no count for \"%s\"", parameter.name);
        used += parameter.count + padding;
    }
    /* A group is padded to a multiple of twice the ranks, and the padding may or may not have been saved. */
    if (divide_up(rank_share(zero, used), 2) != divide_up(rank_share(zero, flat_count(whole)), 2))
        return refuse_count(used, flat_count(whole));
    return NULL;
}

static Error *add_chained(Zero *zero, const Pickle *groups) {
    size_t held = pickle_length(pickle_get(zero_optimizer(zero, 0), "single_partition_of_fp32_groups"));
    if (held != pickle_length(groups))
        return error_new("it has %zu groups, but %s has %zu", pickle_length(groups), zero->shards.items[0].name, held);
    for (size_t group = 0; group < held; group++)
        TRY(add_chained_group(zero, group, pickle_at(groups, group)));
    return NULL;
}

/* Joins the share that starts at first in each rank's buffer. */
static Error *add_shared_out(Zero *zero, const Parameter *parameter, const Flat *buffers, uint64_t first) {
    size_t ranks = zero->shards.count;
    uint64_t share = rank_share(zero, parameter->count);
    Flat *shares = NEW_ARRAY(zero->arena, Flat, ranks), whole;
    for (size_t rank = 0; rank < ranks; rank++) {
        if (!range_within(first, share, flat_count(buffers[rank])))
            return error_new("\"%s\" passes the end of rank %zu's partition", parameter->name, rank);
        size_t width = dtype_size(buffers[rank].dtype);
        shares[rank].dtype = buffers[rank].dtype;
        TRY(bytes_range(zero->arena, buffers[rank].bytes, first * width, share * width, NULL, &shares[rank].bytes));
    }
    TRY(flat_chain(zero->arena, shares, ranks, &whole));
    return add_parameter(zero, parameter, whole, 0);
}

static Error *read_rank_buffer(Zero *zero, size_t rank, Flat *buffer) {
    const Pickle *groups = pickle_get(zero_optimizer(zero, rank), "fp32_flat_groups");
    size_t count = pickle_length(groups);
    if (!count)
        return error_new("%s has no fp32_flat_groups", zero->shards.items[rank].name);
    Flat *parts = NEW_ARRAY(zero->arena, Flat, count);
    for (size_t i = 0; i < count; i++)
        TRY(flat_at(zero->arena, &zero->shards.items[rank], pickle_at(groups, i), &parts[i]));
    return flat_chain(zero->arena, parts, count, buffer);
}

static Error *add_stage_3(Zero *zero, const Pickle *groups) {
    size_t ranks = zero->shards.count;
    Flat *buffers = NEW_ARRAY(zero->arena, Flat, ranks);
    for (size_t rank = 0; rank < ranks; rank++)
        TRY(read_rank_buffer(zero, rank, &buffers[rank]));
    uint64_t used = 0;
    for (size_t group = 0; group < pickle_length(groups); group++) {
        const Pickle *shapes = pickle_at(groups, group);
        for (size_t i = 0; i < pickle_dict_length(shapes); i++) {
            Parameter parameter;
            TRY(read_parameter(shapes, i, &parameter));
            TRY(add_shared_out(zero, &parameter, buffers, used));
            used += rank_share(zero, parameter.count);
        }
    }
    for (size_t rank = 0; rank < ranks; rank++)
        if (used != flat_count(buffers[rank]))
            return refuse_count(used * ranks, flat_count(buffers[rank]) * ranks);
    return NULL;
}

/* Every rank lists its fragments in the order of the shapes. */
static Error *add_stage_3_frozen(Zero *zero, const Pickle *shapes) {
    Flat *fragments = NEW_ARRAY(zero->arena, Flat, zero->shards.count);
    for (size_t i = 0; i < pickle_dict_length(shapes); i++) {
        Parameter parameter;
        TRY(read_parameter(shapes, i, &parameter));
        for (size_t rank = 0; rank < zero->shards.count; rank++) {
            const ZeroFile *file = &zero->states.items[rank];
            const Pickle *held = pickle_get(torch_root(file->file), "frozen_param_fragments");
            if (!string_equal(pickle_string(pickle_key_at(held, i)), parameter.name))
                return error_new("%s lacks its fragment of \"%s\"", file->name, parameter.name);
            TRY(flat_at(zero->arena, file, pickle_value_at(held, i), &fragments[rank]));
        }
        TRY(add_shared_out(zero, &parameter, fragments, 0));
    }
    return NULL;
}

/* Adds the tensors of a dict in the model's state file whose names are, or are not, in a set. */
static Error *add_whole(Zero *zero, const Pickle *dict, const Map *names, bool are_wanted) {
    for (size_t i = 0; i < pickle_dict_length(dict); i++) {
        const char *name = pickle_string(pickle_key_at(dict, i));
        if (!name || (map_get(names, name) != NULL) != are_wanted || map_get(&zero->tensors, name))
            continue;
        const Tensor *tensor = NULL;
        TRY(torch_tensor_at(zero->arena, zero->states.items[0].file, pickle_value_at(dict, i), &tensor));
        if (tensor)
            TRY(add_tensor(zero, name, tensor));
    }
    return NULL;
}

static void note_name(Arena *arena, Map *names, const Pickle *node) {
    const char *name = pickle_string(node);
    if (name)
        map_put(arena, names, name, name);
}

static void note_keys(Arena *arena, Map *names, const Pickle *dict) {
    for (size_t i = 0; i < pickle_dict_length(dict); i++)
        note_name(arena, names, pickle_key_at(dict, i));
}

static Error *add_buffers(Zero *zero, const Pickle *state) {
    const Pickle *listed = pickle_get(state, "buffer_names");
    Map names = {0};
    for (size_t i = 0; i < pickle_length(listed); i++)
        note_name(zero->arena, &names, pickle_at(listed, i));
    return add_whole(zero, pickle_get(state, "module"), &names, true);
}

/* Stage 1 does not list its frozen parameters: they are what the module holds besides those that are accounted for. */
static Error *add_frozen(Zero *zero, const Pickle *state, const Pickle *groups) {
    if (zero->stage == 3)
        return add_stage_3_frozen(zero, pickle_get(state, "frozen_param_shapes"));
    Map others = {0};
    for (size_t group = 0; group < pickle_length(groups); group++)
        note_keys(zero->arena, &others, pickle_at(groups, group));
    note_keys(zero->arena, &others, pickle_get(state, "shared_params"));
    TRY(add_whole(zero, pickle_get(state, "frozen_param_fragments"), &others, false));
    return add_whole(zero, pickle_get(state, "module"), &others, false);
}

static Error *add_aliases(Zero *zero, const Pickle *aliases) {
    for (size_t i = 0; i < pickle_dict_length(aliases); i++) {
        const char *alias = pickle_string(pickle_key_at(aliases, i));
        const char *owner = pickle_string(pickle_value_at(aliases, i));
        const Tensor *tensor = owner ? map_get(&zero->tensors, owner) : NULL;
        if (alias && tensor && !map_get(&zero->tensors, alias))
            TRY(add_tensor(zero, alias, tensor));
    }
    return NULL;
}

/* Stage 3 leaves an empty placeholder for each parameter, also for a frozen one that an old release did not save. */
static Error *add_leftovers(Zero *zero, const Pickle *module) {
    for (size_t i = 0; i < pickle_dict_length(module); i++) {
        const char *name = pickle_string(pickle_key_at(module, i));
        if (!name || map_get(&zero->tensors, name))
            continue;
        const Pickle *value = pickle_value_at(module, i);
        const Tensor *tensor = NULL;
        TRY(torch_tensor_at(zero->arena, zero->states.items[0].file, value, &tensor));
        if (tensor) {
            TRY(add_tensor(zero, name, tensor));
            Entry *entry = &zero->model->entries.items[zero->model->entries.count - 1];
            entry->is_unsaved = !tensor->size && dtype_is_averaged(tensor->dtype);
        } else if (!pickle_is(value, PICKLE_NONE)) {
            VEC_PUSH(zero->arena, &zero->catalog->warnings,
                     arena_format(zero->arena, "\"%s\" is no tensor, so model.safetensors leaves it out", name));
        }
    }
    return NULL;
}

Error *zero_add_weights(Zero *zero) {
    const ZeroFile *file = &zero->states.items[0];
    const Pickle *state = torch_root(file->file), *groups = pickle_get(state, "param_shapes");
    if (!pickle_length(groups))
        return error_new("%s has no list of param_shapes", file->name);
    /* A small pickle can list one large group many times. */
    uint64_t listed = 0;
    for (size_t group = 0; group < pickle_length(groups); group++)
        listed += pickle_dict_length(pickle_at(groups, group));
    if (listed > MAX_TENSORS)
        return error_new("%s lists more than the limit of 1,000,000 tensors", file->name);
    TRY_IN(add_buffers(zero, state), "buffers in %s", file->name);
    TRY_IN(add_frozen(zero, state, groups), "frozen parameters in %s", file->name);
    TRY_IN(zero->stage == 3 ? add_stage_3(zero, groups) : add_chained(zero, groups), "param_shapes in %s", file->name);
    TRY(add_aliases(zero, pickle_get(state, "shared_params")));
    return add_leftovers(zero, pickle_get(state, "module"));
}

/* Gathers each tensor's shards from the ranks' files. There may be hundreds, so one pickle is in memory at a time. */
#include "checkpoint/format/fsdp/fsdp_private.h"

#include <string.h>

enum { COMPARED_BYTES = 4096 };

typedef struct {
    const char *name;
    Spread spread;
    Shards shards;
    size_t seen; /* in how many files */
} Gathered;

typedef struct {
    Scan *scan;
    Arena *scratch;
    const Strings *paths;
    VEC(Gathered *) tensors;
    Map by_name;
} Gathering;

static bool spreads_agree(const Spread *a, const Spread *b) {
    bool agree =
        a->kind == b->kind && a->dtype == b->dtype && a->axis_count == b->axis_count &&
        tensor_same_shape(&(Tensor){.rank = a->rank, .shape = a->shape}, &(Tensor){.rank = b->rank, .shape = b->shape});
    for (unsigned axis = 0; agree && axis < a->axis_count; axis++)
        agree = a->placements[axis].dimension == b->placements[axis].dimension &&
                a->placements[axis].split_factor == b->placements[axis].split_factor;
    return agree;
}

static Error *gather_value(Gathering *all, size_t rank, const TorchFile *file, const char *name, const Pickle *value) {
    const char *first_file = path_base(all->paths->items[0]);
    Gathered *tensor = map_get(&all->by_name, name);
    if (!tensor && rank)
        return error_new("%s lacks it, so the two are not of one save", first_file);
    if (!tensor) {
        tensor = NEW(all->scratch, Gathered);
        tensor->name = arena_string(all->scan->arena, name);
        map_put(all->scratch, &all->by_name, tensor->name, tensor);
        VEC_PUSH(all->scratch, &all->tensors, tensor);
    }
    if (tensor->seen++ != rank)
        return error_new("it is there twice");
    Spread spread;
    TRY(fsdp_read_value(all->scratch, file, path_base(all->paths->items[rank]), value, &spread, &tensor->shards));
    if (!rank)
        tensor->spread = spread;
    if (!spreads_agree(&spread, &tensor->spread))
        return error_new("%s gives it another dtype, shape or sharding, so the two are not of one save", first_file);
    return NULL;
}

static Error *gather_state_dict(Gathering *all, size_t rank, const TorchFile *file) {
    const Pickle *root = torch_root(file);
    size_t count = pickle_dict_length(root);
    if (count > MAX_TENSORS)
        return error_new("it holds more than the limit of %d tensors", MAX_TENSORS);
    if (!count)
        return error_new("it holds no state dict, or an empty one");
    for (size_t i = 0; i < count; i++) {
        const char *name = pickle_string(pickle_key_at(root, i));
        if (!name)
            return error_new("it holds a key that is no name, so it is not a model's state dict");
        /* As a module's _extra_state may be. */
        if (!pickle_is(pickle_value_at(root, i), PICKLE_NONE))
            TRY_IN(gather_value(all, rank, file, name, pickle_value_at(root, i)), "tensor \"%s\"", name);
    }
    FOR_EACH (tensor, all->tensors) {
        if ((*tensor)->seen == rank)
            return error_new("it lacks \"%s\", which %s holds, so the two are not of one save", (*tensor)->name,
                             path_base(all->paths->items[0]));
    }
    return NULL;
}

static Error *gather_rank(Gathering *all, size_t rank) {
    AUTO(arena) Arena *graph = arena_new();
    Scan *scan = all->scan;
    const Bytes *bytes;
    const TorchFile *file;
    TRY(store_open(scan->store, all->paths->items[rank], &bytes));
    TRY(torch_load_apart(scan->arena, graph, bytes, scan->reading, &file));
    TRY_IN(gather_state_dict(all, rank, file), "%s", bytes->name);
    return NULL;
}

static Error *add_tensor(Scan *scan, const Gathered *tensor, Model *model) {
    if (string_ends(tensor->name, "_flat_param"))
        return error_new("it is FSDP's flat buffer, which names no weights\nSave with SHARDED_STATE_DICT.");
    Entry entry = {.name = tensor->name};
    if (tensor->spread.kind == SPREAD_OPAQUE)
        entry.opaque = "custom";
    else
        TRY(fsdp_join(scan->arena, &tensor->spread, &tensor->shards, &entry.tensor));
    return catalog_add_entry(scan->catalog, model, entry);
}

/* NULL if any tensor says how it is sharded. */
static const Gathered *largest_if_all_are_plain(const Gathering *all) {
    const Gathered *largest = NULL;
    FOR_EACH (each, all->tensors) {
        const Gathered *tensor = *each;
        if (tensor->spread.kind == SPREAD_MESH || tensor->spread.kind == SPREAD_BOXES)
            return NULL;
        if (tensor->spread.kind == SPREAD_WHOLE && dtype_is_averaged(tensor->spread.dtype) &&
            (!largest || tensor->shards.items[0].local->size > largest->shards.items[0].local->size))
            largest = tensor;
    }
    return largest;
}

/* Where nothing is sharded, the first rank stands for all only if they are copies. Buffers may differ even then. */
static Error *check_replicas(const Gathering *all) {
    const Gathered *tensor = largest_if_all_are_plain(all);
    uint8_t first[COMPARED_BYTES], other[COMPARED_BYTES];
    for (size_t rank = 0; tensor && tensor->shards.count > 1 && rank < tensor->shards.count; rank++) {
        const Shard *shard = &tensor->shards.items[rank];
        size_t length = min_u64(shard->local->size, COMPARED_BYTES);
        TRY(tensor_read(shard->local, all->scan->reading, NULL, 0, length, rank ? other : first));
        if (rank && memcmp(first, other, length) != 0)
            return error_new("%s and %s hold different values of \"%s\", and do not say how the ranks' parts fit "
                             "together\nSave with SHARDED_STATE_DICT or FULL_STATE_DICT.",
                             store_name(all->scan->store, all->scratch, all->paths->items[0]), shard->file_name,
                             tensor->name);
    }
    return NULL;
}

Error *fsdp_read_ranks(Scan *scan, const Strings *paths, Model *model) {
    AUTO(arena) Arena *scratch = arena_new();
    Gathering all = {.scan = scan, .scratch = scratch, .paths = paths};
    store_expect(scan->store, paths, true);
    for (size_t rank = 0; rank < paths->count; rank++)
        TRY(gather_rank(&all, rank));
    FOR_EACH (tensor, all.tensors)
        TRY_IN(add_tensor(scan, *tensor, model), "%s: tensor \"%s\"",
               store_name(scan->store, scratch, path_folder(scratch, paths->items[0])), (*tensor)->name);
    return check_replicas(&all);
}

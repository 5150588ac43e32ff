/* A pipeline folder. Each layer's file is a model of its own; the layouts find them again through the Pipeline. */
#include "checkpoint/format/deepspeed/deepspeed_private.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    uint64_t position, rank;
    const char *name;
} LayerFile;
typedef VEC(LayerFile) LayerFiles;

const Pipeline *pipeline_of(const Catalog *catalog) {
    return catalog->layout == &deepspeed_format ? catalog->detail : NULL;
}

const char *layer_file(const Layer *layer, uint64_t rank) {
    return layer->ranks[rank]->files.items[0]->bytes->name;
}

static Error *read_part(Scan *scan, const char *name, Model **model) {
    TRY(scan_weight_file(scan, name, model));
    if ((*model)->format != &torch_format)
        return error_new("%s: %s is not a PyTorch file", scan->catalog->path, name);
    (*model)->qualifier = arena_format(scan->arena, "%s/", name);
    (*model)->all_weights = true;
    return NULL;
}

/* A model rather than a side file, so that an optimiser in it, with its own copy of the weights, can be hidden. */
static Error *read_state(Scan *scan, const char *name, Pipeline *pipeline) {
    Model *model = NULL;
    TRY(read_part(scan, name, &model));
    FOR_EACH (entry, model->entries)
        entry->is_train_state = true;
    if (!pipeline->state) {
        pipeline->state = model->files.items[0]->detail;
        const Pickle *args = pickle_get(torch_root(pipeline->state), "args");
        pipeline->args = pickle_dict(args) ? args : NULL;
    }
    return NULL;
}

static Error *sort_items(Scan *scan, Listing *listing, Pipeline *pipeline, LayerFiles *files) {
    FOR_EACH (item, *listing) {
        uint64_t numbers[2];
        if (item->is_folder)
            continue;
        if (is_layer_file(item->name, numbers))
            VEC_PUSH(scan->arena, files, (LayerFile){numbers[0], numbers[1], item->name});
        else if (name_has_numbers(item->name, STATE_FILE, NULL))
            TRY(read_state(scan, item->name, pipeline));
        else if (is_optimizer_file(item->name, numbers))
            TRY(scan_side_files(scan, item->name, false, true, NULL));
        else
            continue;
        item->claimed = true;
    }
    return NULL;
}

static int compare_files(const void *left, const void *right) {
    const LayerFile *a = left, *b = right;
    if (a->position != b->position)
        return a->position < b->position ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

/* The files are sorted, so they are whole exactly when file i is rank i mod T of the layer of file i - i mod T. */
static Error *check_ranks(const LayerFiles *files, uint64_t rank_count) {
    for (size_t i = 0; i < files->count || i % rank_count; i++) {
        const LayerFile *file = i < files->count ? &files->items[i] : NULL;
        if (file && i && !compare_files(file - 1, file))
            return error_new("%s and %s are the same rank of one layer", file[-1].name, file->name);
        uint64_t rank = i % rank_count, position = files->items[i - rank].position;
        if (!file || file->position != position || file->rank != rank)
            return error_new("layer_%02" PRIu64 "-model_%02" PRIu64 "-model_states.pt is missing: each layer needs "
                             "%" PRIu64 " tensor-parallel ranks",
                             position, rank, rank_count);
    }
    return NULL;
}

/* Only the saved degree can tell that the last rank is missing from every layer. */
static Error *check_degree(const Pipeline *pipeline, const Pickle *mapping, const char *key) {
    uint64_t saved = pickle_count(mapping, key);
    if (saved && saved != pipeline->rank_count)
        return error_new("it was saved with %s = %" PRIu64 ", but the last rank of its layer files is model_%02" PRIu64,
                         key, saved, pipeline->rank_count - 1);
    return NULL;
}

static Error *read_layers(Scan *scan, const LayerFiles *files, Pipeline *pipeline) {
    for (size_t first = 0; first < files->count; first += pipeline->rank_count) {
        Layer layer = {.position = files->items[first].position};
        layer.ranks = NEW_ARRAY(scan->arena, const Model *, pipeline->rank_count);
        for (uint64_t rank = 0; rank < pipeline->rank_count; rank++) {
            Model *model = NULL;
            TRY(read_part(scan, files->items[first + rank].name, &model));
            layer.ranks[rank] = model;
        }
        layer.role = layer_role(layer.ranks[0]);
        VEC_PUSH(scan->arena, &pipeline->layers, layer);
    }
    return NULL;
}

/* Any pipeline can be averaged file by file, but of a Megatron model it is known what would be missing. */
static Error *check_whole(Arena *arena, const Pipeline *pipeline) {
    FOR_EACH (layer, pipeline->layers) {
        if (layer->role == LAYER_UNKNOWN)
            return NULL;
    }
    Transformer model;
    return pickle_count(pipeline->args, "num_layers") ? pipeline_to_transformer(arena, pipeline, &model) : NULL;
}

Error *pipeline_read(Scan *scan, Listing *listing) {
    Catalog *catalog = scan->catalog;
    Pipeline *pipeline = NEW(scan->arena, Pipeline);
    LayerFiles files = {0};
    TRY(sort_items(scan, listing, pipeline, &files));
    if (!files.count)
        return error_new("%s: no layer files", catalog->path);
    qsort(files.items, files.count, sizeof(LayerFile), compare_files);
    pipeline->rank_count = 1;
    FOR_EACH (file, files)
        pipeline->rank_count = max_u64(pipeline->rank_count, file->rank + 1);

    const Pickle *state = pipeline->state ? torch_root(pipeline->state) : NULL;
    const Pickle *dimensions = pickle_get(state, "checkpoint_parallel_dimensions");
    TRY_IN(check_ranks(&files, pipeline->rank_count), "%s", catalog->path);
    TRY_IN(check_degree(pipeline, pipeline->args, "tensor_model_parallel_size"), "%s", catalog->path);
    TRY_IN(check_degree(pipeline, dimensions, "tp_degree"), "%s", catalog->path);
    TRY(read_layers(scan, &files, pipeline));
    TRY_IN(check_whole(scan->arena, pipeline), "%s", catalog->path);

    catalog->detail = pipeline;
    catalog->signature = arena_format(scan->arena, "tensor-parallel degree %" PRIu64, pipeline->rank_count);
    uint64_t step = pickle_count(state, "iteration");
    if (step || (step = pickle_count(state, "global_steps")))
        catalog->step = (int64_t)step;
    return NULL;
}

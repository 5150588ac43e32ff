#include "checkpoint/format/torch/torch_private.h"

#include <string.h>

Error *torch_load_apart(Arena *arena, Arena *graph_arena, const Bytes *bytes, Reading *reading,
                        const TorchFile **file) {
    TorchFile *opened = NEW(graph_arena, TorchFile);
    *file = opened;
    return torch_open(arena, graph_arena, bytes, reading, opened);
}

Error *torch_load(Arena *arena, const Bytes *bytes, Reading *reading, const TorchFile **file) {
    return torch_load_apart(arena, arena, bytes, reading, file);
}

Error *torch_load_tensor(Arena *arena, const Bytes *bytes, Reading *reading, const Tensor **tensor) {
    AUTO(arena) Arena *scratch = arena_new();
    TorchFile file = {0};
    TRY(torch_open(arena, scratch, bytes, reading, &file));
    TRY_IN(torch_tensor_at(arena, &file, file.root, tensor), "%s", bytes->name);
    return *tensor ? NULL : error_new("%s: it does not hold one ordinary tensor", bytes->name);
}

const Pickle *torch_root(const TorchFile *file) {
    return file->root;
}

int64_t torch_find_step(const Pickle *root) {
    /* fairseq counts updates in the last entry of a history. */
    const Pickle *history = pickle_get(root, "optimizer_history");
    const Pickle *holders[] = {root, pickle_at(history, pickle_length(history) - 1)};
    for (size_t i = 0; step_key_at(i); i++) {
        for (size_t j = 0; j < COUNT_OF(holders); j++) {
            int64_t step;
            if (pickle_to_int(pickle_get(holders[j], step_key_at(i)), &step) && step >= 0)
                return step;
        }
    }
    return NO_STEP;
}

static int64_t find_progress(Arena *arena, const Pickle *root) {
    const ProgressKey *key;
    for (size_t i = 0; (key = progress_key_at(i)); i++) {
        const Pickle *node = !key->needs || pickle_get(root, key->needs) ? root : NULL;
        char *path = arena_string(arena, key->path);
        for (const char *part; node && (part = strsep(&path, "."));)
            node = pickle_get(node, part);
        int64_t progress;
        if (pickle_to_int(node, &progress) && progress >= 0)
            return progress;
    }
    return NO_STEP;
}

static Error *read_file(Scan *scan, Model *model, WeightFile *weights) {
    TorchFile *file = weights->detail = NEW(scan->arena, TorchFile);
    TRY(torch_open(scan->arena, scan->arena, weights->bytes, scan->reading, file));
    TRY_IN(torch_list_tensors(scan->catalog, model, weights, file), "%s", weights->bytes->name);
    if (scan->catalog->step == NO_STEP)
        scan->catalog->step = torch_find_step(file->root);
    if (scan->catalog->progress == NO_STEP)
        scan->catalog->progress = find_progress(scan->arena, file->root);
    return NULL;
}

Error *torch_add_model(Catalog *catalog, const char *folder, const char *name, const Pickle *root,
                       const TorchFile *origin, Model **model) {
    Arena *arena = catalog->arena;
    TorchFile *file = NEW(arena, TorchFile);
    if (origin)
        *file = (TorchFile){.records = origin->records, .is_big_endian = origin->is_big_endian};
    file->root = root;
    WeightFile *weights = NEW(arena, WeightFile);
    *weights = (WeightFile){name, bytes_memory(arena, path_join(arena, folder, name), "", 0), file};
    *model = catalog_add_model(catalog, &torch_format, folder);
    VEC_PUSH(arena, &(*model)->files, weights);
    return torch_list_tensors(catalog, *model, weights, file);
}

static Error *write_file(const WriteJob *job, VFile *out) {
    AUTO(arena) Arena *scratch = arena_new();
    const WeightFile *template = job->template_file;
    TorchArchive archive = {.scratch = scratch, .out = out, .source = template ? template->detail : NULL};
    if (!template)
        return torch_write_flat(job, &archive);
    TRY_IN(job->is_native ? torch_write_native(job, &archive) : torch_write_flat(job, &archive), "%s",
           template->bytes->name);
    return NULL;
}

const Format torch_format = {
    .name = "torch",
    .recognise = torch_recognise,
    .folder_file = "pytorch_model.bin",
    .read_file = read_file,
    .write_file = write_file,
};

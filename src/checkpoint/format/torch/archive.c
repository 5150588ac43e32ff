/* Lays out a new zip. It has no .format_version record, which would let PyTorch predict offsets from its own padding
 * rules, and so load the wrong bytes. */
#include "checkpoint/container/zip/zip.h"
#include "checkpoint/format/torch/torch_private.h"

#include <stdio.h>
#include <string.h>

/* One node for each name, so that the pickle spells it once. */
static const Pickle *shared_name(TorchArchive *archive, const char *module, const char *name) {
    const Pickle *node = map_get(&archive->globals, name);
    if (!node) {
        node = module ? pickle_new_global(archive->scratch, module, name) : pickle_new_string(archive->scratch, name);
        map_put(archive->scratch, &archive->globals, name, node);
    }
    return node;
}

static const Pickle *unshared(Pickle *node) {
    node->is_unshared = true;
    return node;
}

static const Pickle *add_record(TorchArchive *archive, const Mix *mix, const Pickle *type, uint64_t count) {
    Arena *arena = archive->scratch;
    const Pickle *key = unshared(pickle_new_string(arena, arena_format(arena, "%zu", archive->records.count)));
    VEC_PUSH(arena, &archive->records, mix);
    const Pickle *id =
        unshared(PICKLE_TUPLE_OF(arena, shared_name(archive, NULL, "storage"), type, key,
                                 shared_name(archive, NULL, "cpu"), pickle_new_int(arena, (int64_t)count)));
    return unshared(pickle_new_items(arena, PICKLE_PERSISTENT, &id, 1));
}

static const Pickle *storage_for(TorchArchive *archive, const Mix *mix, const Box *box) {
    const Pickle *storage = map_get_bytes(&archive->storages_by_mix, &mix, sizeof mix);
    if (storage)
        return storage;
    const char *type = torch_storage_type(mix->dtype);
    uint64_t size = mix_size(mix, box);
    storage = type ? add_record(archive, mix, shared_name(archive, "torch", type), size / dtype_size(mix->dtype))
                   : add_record(archive, mix, shared_name(archive, "torch.storage", "UntypedStorage"), size);
    const void *key = arena_copy(archive->scratch, &mix, sizeof mix);
    map_put_bytes(archive->scratch, &archive->storages_by_mix, key, sizeof mix, storage);
    return storage;
}

/* PyTorch counts 4-bit floats in pairs. */
static Error *adapt_dtype(DType *dtype, uint64_t *shape, unsigned rank) {
    if (*dtype == DTYPE_F4 && rank && shape[rank - 1] % 2 == 0) {
        *dtype = DTYPE_F4_X2;
        shape[rank - 1] /= 2;
    }
    return dtype_size(*dtype) ? NULL : error_new("PyTorch cannot hold its dtype, %s", dtype_info(*dtype)->name);
}

Error *torch_archive_tensor(TorchArchive *archive, const Mix *mix, const Box *box, bool requires_grad,
                            const Pickle **node) {
    Arena *arena = archive->scratch;
    unsigned rank = mix_rank(mix);
    uint64_t shape[MAX_RANK], strides[MAX_RANK], stride = 1;
    for (unsigned axis = 0; axis < rank; axis++)
        shape[axis] = box ? box->extent[axis] : mix_shape(mix)[axis];
    DType dtype = mix->dtype;
    TRY(adapt_dtype(&dtype, shape, rank));
    for (unsigned axis = rank; axis--; stride *= max_u64(shape[axis], 1))
        strides[axis] = stride & INT64_MAX; /* only an empty tensor can overflow */

    bool is_typed = torch_storage_type(dtype) != NULL;
    const Pickle *hooks = shared_name(archive, "collections", "OrderedDict");
    const Pickle *items[] = {
        storage_for(archive, mix, box),
        pickle_new_int(arena, 0),
        unshared(pickle_new_shape(arena, shape, rank)),
        unshared(pickle_new_shape(arena, strides, rank)),
        pickle_new_bool(arena, requires_grad),
        unshared(pickle_new_object(arena, CALL_REDUCE, hooks, NULL)),
        is_typed ? NULL : shared_name(archive, "torch", dtype_info(dtype)->name),
    };
    const Pickle *function =
        shared_name(archive, "torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    const Pickle *arguments = unshared(pickle_new_items(arena, PICKLE_TUPLE, items, COUNT_OF(items) - is_typed));
    *node = pickle_new_object(arena, CALL_REDUCE, function, arguments);
    return NULL;
}

static Error *copy_storage(TorchArchive *archive, const Pickle **node) {
    Arena *arena = archive->out->arena;
    StorageId id;
    TRY(torch_storage_id(*node, &id));
    const char *key = arena_format(archive->scratch, "%llu %llu %s", (unsigned long long)id.first,
                                   (unsigned long long)id.count, id.key);
    *node = map_get(&archive->storages_by_key, key);
    if (*node)
        return NULL;
    const Tensor **term = NEW(arena, const Tensor *);
    TRY(torch_storage_tensor(arena, archive->source, &id, term));
    Mix *mix = NEW(arena, Mix);
    *mix = (Mix){.op = MIX_COPY, .dtype = id.dtype, .term_count = 1, .terms = term};
    *node = add_record(archive, mix, id.type, id.count);
    map_put(archive->scratch, &archive->storages_by_key, key, *node);
    return NULL;
}

Error *torch_archive_adopt(TorchArchive *archive, const Pickle **node) {
    if (!pickle_is(*node, PICKLE_PERSISTENT))
        return NULL;
    const Pickle *id = (*node)->items[0], *tag = pickle_at(id, 0);
    if (tag && tag == map_get(&archive->globals, "storage"))
        return NULL; /* made here */
    /* The legacy container gives a module's class with its source code: ("module", class, file, source). */
    if (string_equal(pickle_string(tag), "module") && pickle_is(pickle_at(id, 1), PICKLE_GLOBAL)) {
        *node = pickle_at(id, 1);
        return NULL;
    }
    if (!archive->source || !torch_is_storage(*node))
        return error_new("the pickle refers to something outside it that is not a storage");
    return copy_storage(archive, node);
}

Error *torch_archive_finish(TorchArchive *archive, const Pickle *root, PickleHook hook, void *context, const Box *box) {
    Text pickle = {.arena = archive->scratch};
    TRY(pickle_write(root, hook, context, &pickle));
    ZipWriter zip = {.out = archive->out, .directory = {.arena = archive->scratch}};
    zip_add_literal(&zip, "archive/data.pkl", pickle.data, pickle.length);
    zip_add_literal(&zip, "archive/byteorder", "little", strlen("little"));
    zip_add_literal(&zip, "archive/version", "3\n", strlen("3\n"));
    for (size_t i = 0; i < archive->records.count; i++) {
        char name[64];
        snprintf(name, sizeof name, "archive/data/%zu", i);
        zip_add_mix(&zip, name, archive->records.items[i], box);
    }
    zip_finish(&zip);
    return NULL;
}

Error *torch_write_tensor(const Mix *mix, const Box *box, VFile *out) {
    AUTO(arena) Arena *scratch = arena_new();
    TorchArchive archive = {.scratch = scratch, .out = out};
    const Pickle *root;
    TRY(torch_archive_tensor(&archive, mix, box, false, &root));
    return torch_archive_finish(&archive, root, NULL, NULL, box);
}

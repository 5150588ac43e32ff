/* What the files of the PyTorch format share. */
#pragma once

#include "checkpoint/format/torch/torch.h"

/* Where tensors lie in a graph: a tree of the paths that lead to them. A shared node has a place for each path. */
typedef struct Place Place;
struct Place {
    const Pickle *node;
    const Place *child, *next; /* a tensor has no child */
    uint32_t slot;             /* among the items of the node above */
    uint32_t first_tensor, tensor_count;
    uint32_t name_length; /* of the part of its tensors' names that leads here */
};

struct TorchFile {
    const Pickle *root;
    Map records; /* a storage's key to its Bytes */
    bool is_big_endian;
    /* Once it is listed in a model. The origin of an entry is its place. */
    const Place *places;
    Strings names;
};

/* container.c */
bool torch_recognise(Scan *scan, const Bytes *bytes, const uint8_t *head);
/* The graph is made in graph_arena, and the records' bytes in arena. */
MUST_USE Error *torch_open(Arena *arena, Arena *graph_arena, const Bytes *bytes, Reading *reading, TorchFile *file);

/* rebuild.c: how storages and tensors are pickled. */
typedef struct {
    const char *key;
    const Pickle *type;
    DType dtype; /* uint8 for an untyped storage, and the code's type for a quantised one */
    uint64_t first, count;
} StorageId;

bool torch_is_storage(const Pickle *node);
MUST_USE Error *torch_storage_id(const Pickle *node, StorageId *id);
/* All of a storage, as a vector. */
MUST_USE Error *torch_storage_tensor(Arena *arena, const TorchFile *file, const StorageId *id, const Tensor **tensor);
bool torch_is_tensor(const Pickle *node);
/* What a tensor is if it can only be kept, else NULL. */
const char *torch_opaque_kind(const Pickle *node);
bool torch_is_quantised(const Pickle *node);
bool torch_is_module(const Pickle *node);
/* An optimiser or its state dict, whatever key it was saved under. */
bool torch_is_optimiser(const Pickle *node);

/* NULL for a dtype that has only untyped storages. */
const char *torch_storage_type(DType dtype);
/* plain, a new call that rebuilds a tensor, in the wrappers of original: a parameter stays a parameter. */
const Pickle *torch_wrap_like(Arena *arena, const Pickle *original, const Pickle *plain);
bool torch_requires_grad(const Pickle *node);

/* objects.c. Fills in all but the entry. */
bool torch_float_array(Arena *arena, const Pickle *node, PickledObject *array);

/* walk.c */
MUST_USE Error *torch_list_tensors(Catalog *catalog, Model *model, WeightFile *weights, TorchFile *file);

/* archive.c: a zip being made. Start with the first three fields; source may be NULL. */
typedef struct {
    Arena *scratch;
    VFile *out;
    const TorchFile *source;
    VEC(const Mix *) records;
    Map storages_by_mix, storages_by_key, globals;
} TorchArchive;

/* A node that rebuilds the mix as a contiguous tensor. Nodes of one mix share a storage. */
MUST_USE Error *torch_archive_tensor(TorchArchive *archive, const Mix *mix, const Box *box, bool requires_grad,
                                     const Pickle **node);
/* For a hook: turns a persistent id of the source into one of the archive, whose record is a copy. */
MUST_USE Error *torch_archive_adopt(TorchArchive *archive, const Pickle **node);
/* box applies to every record. */
MUST_USE Error *torch_archive_finish(TorchArchive *archive, const Pickle *root, PickleHook hook, void *context,
                                     const Box *box);

/* native.c and flat.c */
MUST_USE Error *torch_write_native(const WriteJob *job, TorchArchive *archive);
MUST_USE Error *torch_write_flat(const WriteJob *job, TorchArchive *archive);

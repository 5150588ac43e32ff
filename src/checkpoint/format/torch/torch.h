/* What torch.save writes, zip or legacy, for the formats and transforms that are made of such files. */
#pragma once

#include "checkpoint/container/pickle/pickle.h"
#include "checkpoint/format/format.h"

extern const Format torch_format;
extern const Format nemo_format;

/* An object graph and its storages. Immutable. It is the detail of a WeightFile of this format. */
typedef struct TorchFile TorchFile;

/* Reads no tensor data. An error names the source. */
MUST_USE Error *torch_load(Arena *arena, const Bytes *bytes, Reading *reading, const TorchFile **file);
/* As torch_load, but the file lives in graph_arena. Only what its tensors read from is left in arena. */
MUST_USE Error *torch_load_apart(Arena *arena, Arena *graph_arena, const Bytes *bytes, Reading *reading,
                                 const TorchFile **file);
/* A file that holds one bare tensor. Only the tensor is left in arena, and it is one piece. */
MUST_USE Error *torch_load_tensor(Arena *arena, const Bytes *bytes, Reading *reading, const Tensor **tensor);

/* Whether a PyTorch file or a plain pickle holds floats that may be weights. What cannot be read may hold any. */
MUST_USE Error *torch_holds_weights(const Bytes *bytes, Reading *reading, bool *holds);

const Pickle *torch_root(const TorchFile *file);
/* The step that a checkpoint's top-level object records, or NO_STEP. */
int64_t torch_find_step(const Pickle *root);
/* The tensor or parameter at a node of the file's graph. *tensor is NULL where the node is NULL or anything else, a
 * sparse or quantised tensor included. */
MUST_USE Error *torch_tensor_at(Arena *arena, const TorchFile *file, const Pickle *node, const Tensor **tensor);
/* The dtype that a global such as torch.bfloat16 names, or DTYPE_NONE; and the reverse. */
DType torch_dtype_of(const Pickle *global);
const Pickle *torch_dtype_global(Arena *arena, DType dtype);

/* Adds a model of one file, folder/name, that holds a new graph, with an entry for each PICKLE_TENSOR as if it had been
 * read. The graph may take in nodes of origin, which is otherwise NULL. All of it must outlive the catalog. */
MUST_USE Error *torch_add_model(Catalog *catalog, const char *folder, const char *name, const Pickle *root,
                                const TorchFile *origin, Model **model);

/* A complete zip of one bare tensor, into an empty file. box is NULL for the whole tensor. */
MUST_USE Error *torch_write_tensor(const Mix *mix, const Box *box, VFile *out);

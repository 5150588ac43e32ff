/* One checkpoint, as a reader found it: named tensors, the files around them, and its step. A catalog does not depend
 * on any option, and is immutable once read, so all views share it. */
#pragma once

#include "checkpoint/naming/steps.h"
#include "core/io/store.h"
#include "core/tensor/tensor.h"

typedef struct Format Format;

/* One file of a file format: a whole model, or a shard of one. */
typedef struct {
    const char *name; /* in its folder */
    const Bytes *bytes;
    void *detail; /* the format's */
} WeightFile;

typedef struct {
    /* Dotted, from the top of the file or store: "state_dict.fc.weight". Unique in its model. */
    const char *name;
    /* The first key of the name where the tensor lies in a nested container, else NULL. Roots are chosen by it. */
    const char *top;
    const Tensor *tensor; /* NULL if opaque */
    const char *opaque;   /* what it is, if it can only be kept: "sparse", "quantised" */
    bool is_quantised;    /* if opaque */
    bool is_unsaved;      /* the tensor is an empty placeholder for a weight that the save left out */
    /* The values of a quantised tensor whose format knows how to decode it. The dequantize option puts them in its
     * place, shown as shown_dtype if that is set. */
    const Tensor *dequantized;
    /* Where the tensor is a base's plus an adapter's product: that product, which subtracting would round. */
    const Tensor *difference;
    /* Copies on further tensor-parallel ranks, averaged with it. */
    const Tensor *const *replicas;
    size_t replica_count;
    bool is_train_state; /* beyond what its top key says */
    bool is_transient;   /* of a pickled module, but not of its state dict */
    DType shown_dtype;   /* where it differs from the tensor's; the dtype option overrides it */
    WeightFile *file;    /* NULL in a folder format */
    void *origin;        /* the format's */
} Entry;

/* What may hold weights but is no tensor, and so can only be copied. */
typedef struct {
    Entry entry;        /* for its name; it has no tensor */
    const Bytes *bytes; /* equal for equal objects */
    bool is_array;      /* a NumPy array of floats; else bytes is what torch.save made of the object */
    unsigned rank;      /* of an array, as is the count */
    uint64_t count;
} PickledObject;

/* One model in a checkpoint: a file, a set of shards, or a store. */
typedef struct {
    const Format *format;
    const char *folder; /* in the view, and unless a reader moves it, in the checkpoint */
    /* Put before names to make ids, and so pairs models across sources. NULL gives "folder/", or "folder/file/" where
     * the folder has several models. */
    const char *qualifier;
    VEC(WeightFile *) files;
    const char *index_name; /* of a sharded model: "model.safetensors.index.json" */
    VEC(Entry) entries;
    VEC(PickledObject) objects;
    bool all_weights; /* no root is looked for: everything but training state is a weight, under its full name */
    /* A further weight file, such as a projector. Its loader knows it by name, so it keeps its name and format. */
    bool is_extra;
    void *detail; /* the format's */
} Model;

typedef struct {
    const char *path;
    const Bytes *bytes;
    bool is_train_state;
    const Model *owner; /* if set, shown only while that model keeps its format */
    bool holds_weights; /* in a form that cannot be averaged */
} SideFile;

typedef struct {
    const char *path, *reason;
} HiddenFile;

typedef struct Catalog {
    Arena *arena;
    const char *path;      /* absolute */
    const char *file_name; /* if the checkpoint is one file, an archive too; else NULL */
    const Format *archive; /* the format that unpacked it, or NULL */
    const Format *layout;  /* a format whose read_folder took the whole checkpoint may note itself here */
    void *detail;          /* layout's */
    VEC(Model *) models;
    VEC(SideFile) side_files;
    VEC(HiddenFile) hidden;
    Strings warnings;
    const char *signature;        /* if set, what else sources must agree in, for people: "checkpoint_version 3" */
    const char *load_path;        /* inside the view, if not the top or the one file */
    const char *iteration_folder; /* if set, Megatron looks for the view's files in this folder */
    int64_t step;                 /* from the checkpoint's own state, or NO_STEP */
    int64_t progress;             /* its count of updates where that says more than step; or NO_STEP */
    bool hides_train_state;       /* by default */
    size_t entry_count;
    StoreFacts facts;
} Catalog;

Catalog *catalog_new(Arena *arena, const char *path);
Model *catalog_add_model(Catalog *catalog, const Format *format, const char *folder);
/* Refuses more than MAX_TENSORS. The entry's strings are not copied. */
MUST_USE Error *catalog_add_entry(Catalog *catalog, Model *model, Entry entry);
void catalog_hide(Catalog *catalog, const char *path, const char *reason);
const SideFile *catalog_side_file(const Catalog *catalog, const char *path);

/* A format is a reader, to a catalog, and a writer, from mixes to virtual files. table.c lists them all. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "core/tree/tree.h"

/* A checkpoint being read. */
typedef struct {
    Catalog *catalog;
    Arena *arena; /* the catalog's */
    Store *store; /* the checkpoint's folder or archive */
    Reading *reading;
} Scan;

typedef enum { FATE_AVERAGED, FATE_COPIED, FATE_DROPPED } Fate;
typedef enum { ROLE_WEIGHT, ROLE_TRAIN_STATE, ROLE_OTHER } Role;

/* One tensor of the view. */
typedef struct Output {
    const char *id;
    const char *name;   /* for a flat or converted file: counted from its root, without the model's qualifier */
    const Entry *entry; /* the template's; another source's if is_added */
    const Mix *mix;     /* NULL if dropped or opaque. Tied tensors have the same pointer */
    const char *root;   /* the prefix of entry->name that is its root; "" for the whole object; NULL unless a weight */
    const char *reason;
    const char *file;                /* where it ended up; writers of folders may set it */
    const uint16_t *term_sources;    /* for each term of the mix, its place in the recipe */
    const struct Output *first_rows; /* goes with mix->first_rows; it has only the id, mix and term_sources */
    /* Where the format stores it as blocks of codes rather than in the mix's dtype: "q8_0", and their bytes. */
    const char *encoding;
    uint64_t encoded_size;
    Fate fate;
    Role role;
    bool is_kept;  /* a weight that the keep option takes from the template */
    bool is_added; /* the template lacks it. A native writer adds it under root, as name */
} Output;

static inline uint64_t output_stored_size(const Output *output) {
    return output->encoding ? output->encoded_size : output->mix ? mix_size(output->mix, NULL) : 0;
}

#define SHARD_BY_LAYER UINT64_MAX

/* A model, or one shard of it, being written. */
typedef struct {
    Arena *arena; /* the view's */
    Reading *reading;
    uint64_t shard_size; /* 0 for the template's shards, or SHARD_BY_LAYER */
    bool bare;
    const Catalog *template;
    const Model *model;
    /* The model keeps its format and structure: outputs has every entry (of template_file, in a file format) in order,
     * dropped ones too, then the added ones. Otherwise it is a flat list of tensors that all have a mix. */
    bool is_native;
    const WeightFile *template_file; /* where the model has this format, else NULL. For a flat job it is the first */
    Output *const *outputs;
    size_t output_count;
    bool hide_train_state; /* so leave out what else lies under keys of the kind KEY_TRAIN_STATE */
    Strings *warnings;     /* grows in arena */
    DType dtype;           /* the option, as is the next */
    bool quantises;
    const Kernel *kernel;
    /* For a format that has parts. shards_write counts them, from 0, and the tensors of all. */
    bool is_one_file;
    size_t part, part_count, tensor_total;
} WriteJob;

/* The full dotted name that the tensor has in what is written. */
const char *output_stored_name(const WriteJob *job, const Output *output);

#define PROBE_BYTES 512

/* A format fills in the groups that apply to it. */
struct Format {
    const char *name; /* as the format option spells it */

    /* Files and archives are recognised by content. head is the first PROBE_BYTES, padded with zeros. */
    bool (*recognise)(Scan *scan, const Bytes *bytes, const uint8_t *head);

    /* A file format. Sharding and index files are handled for it. */
    const char *folder_file; /* its name in a model folder: "model.safetensors" */
    bool is_flat;            /* it has no nesting, so a root implies bare */
    Error *(*read_file)(Scan *scan, Model *model, WeightFile *file);
    Error *(*write_file)(const WriteJob *job, VFile *out);
    /* Its shards need no index: the first names the model, and read_file reads the rest with it. */
    bool has_parts;
    /* It holds a JAX program's tree, so a key "optimizer" is not Megatron's. */
    bool is_pytree;
    /* If set, only this tool makes it from other formats. Beside other weights, such a file is a copy of them. */
    const char *converter;
    /* For a format that quantises: what the dtype option makes of a float weight, and then each output's encoding. */
    DType (*choose_dtype)(const char *name, const Tensor *tensor, DType own, DType wanted, bool quantises);
    void (*note_encoding)(Output *output, bool quantises);

    /* A folder format. is_folder looks at names alone, and is asked about each folder from the top down. read_folder
     * claims the items that it deals with; the rest are scanned as usual. */
    bool (*is_folder)(Store *store, const char *folder, const Listing *listing);
    /* Whether a folder may hold millions of chunk files. It is then never listed, and is_folder gets an empty listing.
     */
    bool (*holds_chunks)(Store *store, const char *folder);
    Error *(*read_folder)(Scan *scan, const char *folder, Listing *listing);
    /* In a subfolder it is training state, and is read only if the checkpoint has no other model. */
    bool is_last_resort;
    Error *(*write_folder)(const WriteJob *job, Tree *tree, const char *folder);

    /* An archive, scanned as a folder. Without pack, its view is that folder. */
    Error *(*unpack)(Scan *scan, const Bytes *bytes, Store **store);
    Error *(*pack)(Arena *arena, const Tree *contents, VFile *out);
    /* Converting to it: the format and name of the weights inside. */
    const Format *inner_format;
    const char *inner_file;
};

/* NULL past the end. Earlier formats win. */
const Format *format_at(size_t index);
/* As store_list, but a folder of chunk files, which may hold millions, comes back empty. */
MUST_USE Error *format_list_folder(Store *store, Arena *arena, const char *folder, Listing *listing);
/* These give NULL where no format fits. */
const Format *format_named(const char *name);
const Format *format_of_folder(Store *store, const char *folder, const Listing *listing);
MUST_USE Error *format_of_file(Scan *scan, const Bytes *bytes, const Format **format);

/* Reads one checkpoint, a file or a folder, into arena. path is absolute. */
MUST_USE Error *catalog_read(Arena *arena, const char *path, StoreRules rules, Reading *reading, Catalog **catalog);
/* The side files of a folder or archive, which need hold no weights; or one plain file. */
MUST_USE Error *catalog_read_assets(Arena *arena, const char *path, StoreRules rules, Reading *reading,
                                    Catalog **catalog);

/* Adds a file to a model, whose format it sets or must share. */
MUST_USE Error *scan_into_model(Scan *scan, const char *path, const Bytes *bytes, Model *model);
/* For folder formats: a file of any file format as a model of its own, and a file or whole folder passed through. */
MUST_USE Error *scan_weight_file(Scan *scan, const char *path, Model **model);
MUST_USE Error *scan_side_files(Scan *scan, const char *path, bool is_folder, bool is_train_state, const Model *owner);

/* The shards that an index file names, as one model. */
MUST_USE Error *shards_read(Scan *scan, const char *index_path, Model **model);
/* A model in a file format. Without a name it has its template's files; with one it is that file, or the shards that
 * shard-size asks for. */
MUST_USE Error *shards_write(const WriteJob *job, const Format *format, const char *name, Tree *tree,
                             const char *folder);

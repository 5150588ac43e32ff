/* A checkpoint may have millions of chunks. So .metadata is parsed for as long as it takes to make a catalog or a
 * layout, and is not kept. */
#pragma once

#include "checkpoint/format/dcp/dcp.h"
#include "checkpoint/format/torch/torch.h"

#include <pthread.h>

#define DCP_METADATA ".metadata"

typedef struct DcpValue DcpValue;

/* An item of storage_data. */
typedef struct {
    const Pickle *index, *info; /* its MetadataIndex and _StorageInfo, which may be folded */
    const char *file;
    uint64_t offset, length;
    bool is_compressed;
    const DcpValue *value; /* NULL if nothing refers to it */
    Box box;               /* of a tensor's chunk */
} DcpRecord;

/* An item of state_dict_metadata. */
struct DcpValue {
    const char *name;
    const Pickle *key, *description;
    const Pickle *path; /* its keys in the nested state dict, or NULL */
    DType dtype;        /* DTYPE_NONE unless it is a tensor */
    unsigned rank;
    const uint64_t *shape;
    VEC(DcpRecord *) records;
    bool is_train_state;
};

typedef struct {
    const Pickle *root;
    PickleFolds *folds;
    VEC(DcpValue) values;
    VEC(DcpRecord) records;
} DcpMetadata;

/* What stands before and after a chunk's elements in a view. All chunks of one dtype and shape share it. */
typedef struct {
    Text head, tail;
    uint64_t size;         /* with the elements */
    LateChecksum checksum; /* of length 0 if there are none */
} DcpEnvelope;

/* A record of a view. */
typedef struct {
    const DcpEnvelope *envelope; /* NULL for a copy of the template's record */
    union {
        struct {
            size_t output; /* its place in the job */
            Box box;       /* without an extent for the whole tensor */
        };
        struct {
            uint64_t offset, length;
        };
    };
} DcpRow;

typedef struct {
    const char *name;
    const Bytes *template_file; /* NULL if there is none of that name */
    uint64_t size;
    VEC(DcpRow) rows;
    VEC(LateChecksum) checksums;
} DcpFile;

/* All of a view's folder but its mixes. Views that show the same tensors in the same dtypes share one. */
typedef struct DcpLayout DcpLayout;
typedef struct DcpFolder DcpFolder;
struct DcpLayout {
    Arena *arena;
    Text metadata;
    VEC(DcpFile *) files;
    /* For sharing. */
    Text key;
    DcpFolder *folder;
    DcpLayout *next;
    size_t users;
};

/* A model's detail. An entry's origin points to its value's place in .metadata, a size_t. */
struct DcpFolder {
    const Bytes *metadata;
    Map files; /* Bytes by name */
    size_t value_count;
    pthread_mutex_t lock; /* of the layouts in use */
    DcpLayout *layouts;
};

/* metadata.c. Opens no other file. An error does not name the source. */
MUST_USE Error *dcp_parse(Arena *arena, const Bytes *bytes, Reading *reading, DcpMetadata *metadata);
/* train_state.c */
void dcp_mark_train_state(DcpMetadata *metadata);
/* record.c: the piece in a record of a tensor that is not empty. Its box and strides may lie in scratch, and its bytes
 * do not. A compressed record is not looked into until it is read. */
MUST_USE Error *dcp_record_piece(Arena *arena, Arena *scratch, Reading *reading, const Bytes *file,
                                 const DcpRecord *record, Piece *piece);
/* layout.c: fills in the metadata and the files, in the layout's arena. */
MUST_USE Error *dcp_lay_out(const WriteJob *job, DcpLayout *layout);
/* writer.c */
MUST_USE Error *dcp_write_folder(const WriteJob *job, Tree *tree, const char *folder);

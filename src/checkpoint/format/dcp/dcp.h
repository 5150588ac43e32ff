/* torch.distributed.checkpoint: a pickle, .metadata, that says where in the *.distcp files each record lies. A record
 * is what torch.save makes of one chunk of a tensor, or of some other object. */
#pragma once

#include "checkpoint/format/torch/torch.h"

#define DCP_METADATA ".metadata"

typedef struct DcpValue DcpValue;

/* An item of storage_data. */
typedef struct {
    const Pickle *index, *info; /* its MetadataIndex and _StorageInfo */
    const char *file;
    uint64_t offset, length;
    bool is_compressed;
    const DcpValue *value; /* NULL if nothing refers to it */
    Box box;               /* of a tensor's chunk */
    const Bytes *bytes;    /* once the file is open */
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

/* A model's detail. An entry's origin is its DcpValue. */
typedef struct {
    const Pickle *root;
    VEC(DcpValue) values;
    VEC(DcpRecord) records;
    bool is_megatron;
} DcpMetadata;

/* Opens no other file. An error does not name the source. */
MUST_USE Error *dcp_parse(Arena *arena, const Bytes *bytes, Reading *reading, DcpMetadata *metadata);
/* The piece in a record of a tensor that is not empty. A compressed one is not looked into until it is read. */
MUST_USE Error *dcp_record_piece(Arena *arena, Reading *reading, const DcpRecord *record, Piece *piece);
MUST_USE Error *dcp_write_folder(const WriteJob *job, Tree *tree, const char *folder);

extern const Format dcp_format;

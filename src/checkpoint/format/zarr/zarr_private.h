/* What the zarr reader and writer share. */
#pragma once

#include "checkpoint/format/zarr/metadata.h"
#include "checkpoint/format/zarr/zarr.h"
#include "core/base/map.h"

/* An array or a group. It is an entry's origin. */
typedef struct {
    const char *path; /* from the top of the store, which is "" */
    ZarrMetadata metadata;
} ZarrNode;

/* A model's detail. A folder may hold nodes without being a group, as in a Megatron checkpoint. */
typedef struct {
    bool is_megatron;
    VEC(const ZarrNode *) groups;
    Map nodes; /* by path */
} ZarrStore;

/* Room for "c", and a separator and 20 digits for each axis. */
#define ZARR_KEY_BYTES (2 + MAX_RANK * 21)
void zarr_chunk_key(ZarrKeys keys, const uint64_t *position, unsigned rank, char key[ZARR_KEY_BYTES]);

/* The array whose chunks lie in folder. With needs_every_chunk, a missing one is an error. */
MUST_USE Error *zarr_tensor(Scan *scan, const char *folder, const ZarrArray *array, bool needs_every_chunk,
                            const Tensor **tensor);
/* NULL if the entry is another format's. */
const ZarrNode *zarr_node_of(const Entry *entry);

/* Puts every chunk of the mix, raw, into the array's folder. */
MUST_USE Error *zarr_add_chunks(Arena *arena, Tree *tree, const char *folder, const ZarrArray *array, const Mix *mix);

/* A node of a view. */
typedef struct {
    ZarrNode node;
    const ZarrArray *like; /* the source's array, for its fill value; or NULL */
} ZarrOutput;

/* Writes the metadata files of raw arrays and their groups, consolidated ones too. Sorts the outputs. */
MUST_USE Error *zarr_add_metadata(Arena *arena, Tree *tree, const char *folder, int version, ZarrOutput *outputs,
                                  size_t count);

MUST_USE Error *zarr2_write_folder(const WriteJob *job, Tree *tree, const char *folder);
MUST_USE Error *zarr3_write_folder(const WriteJob *job, Tree *tree, const char *folder);

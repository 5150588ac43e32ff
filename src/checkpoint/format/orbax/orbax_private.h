/* What the Orbax reader and writer share. */
#pragma once

#include "checkpoint/format/orbax/orbax.h"
#include "core/io/json.h"

#define ITEM_METADATA "_METADATA"
#define LEAVES_KEY "tree_metadata"
#define OCDBT_KEY "use_ocdbt"

/* One member of an item's metadata. */
typedef struct {
    const char *key;
    Span value;
    const char *path, *name; /* of its array: in the item, and as an entry. NULL for a string or None */
} OrbaxLeaf;

typedef struct {
    const char *folder; /* from the model's */
    Span metadata;
    int zarr_version;
    VEC(OrbaxLeaf) leaves;
} OrbaxItem;

/* A model's detail. */
typedef VEC(OrbaxItem) OrbaxItems;

MUST_USE Error *orbax_write_folder(const WriteJob *job, Tree *tree, const char *folder);

/* TensorStore's OCDBT: a B+tree of keys and values, kept in a few large files. */
#pragma once

#include "core/io/store.h"

#define OCDBT_MANIFEST "manifest.ocdbt"

/* The newest version of the database in a folder of files, as a store whose paths are its keys. */
MUST_USE Error *ocdbt_read_store(Arena *arena, Store *files, const char *folder, Reading *reading, Store **store);

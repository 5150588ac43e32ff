/* A zarr store's chunks are opened only when they are read, so the facts of its store say nothing of them. */
#pragma once

#include "flow/source/source.h"

/* A hash of the path, size and time of every file in a source that is a folder. */
MUST_USE Error *chunk_versions(const Source *source, uint64_t *hash);

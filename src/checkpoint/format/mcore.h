/* What Megatron-core's checkpoints have in common, whether their backend is zarr or torch_dist. */
#pragma once

#include "checkpoint/format/catalog.h"

/* Its member MCORE_BACKEND_KEY names the backend. */
#define MCORE_MARKER "metadata.json"
#define MCORE_BACKEND_KEY "sharded_backend"

/* Adds the tracker file for an iteration, where 0 is a release, and returns the folder that it names. */
const char *megatron_add_tracker(Catalog *catalog, int64_t iteration, const Model *owner);
/* If the checkpoint is an iteration of Megatron-LM, gives it a tracker file and an iteration_folder. */
void mcore_add_iteration(Catalog *catalog);

/* What Megatron-core's checkpoints have in common, whether their backend is zarr or torch_dist. */
#pragma once

/* Its member MCORE_BACKEND_KEY names the backend. */
#define MCORE_MARKER "metadata.json"
#define MCORE_BACKEND_KEY "sharded_backend"
#define MCORE_MASTER_WEIGHTS_WARNING                                                                           \
    "the optimiser is the template's and holds unaveraged master weights, so resuming from it would undo the " \
    "average; --train-state hide leaves it out"

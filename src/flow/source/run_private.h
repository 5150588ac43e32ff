/* Telling a run folder from a checkpoint, by names alone. */
#pragma once

#include "core/io/store.h"

typedef struct {
    bool is_run;
    bool has_final_model; /* beside numbered checkpoints */
    const char *inside;   /* the subfolder that holds the checkpoints, or "" */
    Listing listing;      /* of that folder */
    Listing members;      /* those of its items that may be checkpoints */
    int64_t last_step;    /* from a tracker file, which is written last; else INT64_MAX */
} RunFolder;

/* A folder that could be either is a run when it stands alone. */
MUST_USE Error *run_inspect(Arena *arena, const char *path, StoreRules rules, bool stands_alone, RunFolder *run);
/* Whether a file or folder was meant to be a checkpoint, even if it does not open. */
bool run_looks_like_checkpoint(const char *path, StoreRules rules);

/* Telling a run folder from a checkpoint, and finished saves from the rest, by names and times alone. */
#pragma once

#include "core/io/store.h"

typedef struct {
    bool is_run;
    bool has_final_model; /* beside numbered checkpoints */
    Strings members;      /* of a run: what may be a checkpoint, relative to the folder */
    int64_t last_step;    /* from a tracker file, which is written last; else INT64_MAX */
} RunFolder;

/* A folder that could be either is a run when it stands alone. */
MUST_USE Error *run_inspect(Arena *arena, const char *path, StoreRules rules, bool stands_alone, RunFolder *run);
/* Refuses a run in which two kinds of file go side by side, such as a generator's and a discriminator's. */
MUST_USE Error *run_check_one_series(const char *label, const Strings *members);
/* Why discovery passes this path by, or NULL. */
const char *run_reason_to_skip(Arena *arena, const char *path);
bool run_has_trainer_state(Arena *arena, const char *path);

/* Changes whenever a save goes on. */
typedef struct {
    uint64_t hash;
    int64_t newest_seconds;
} Signature;
Signature run_signature(const char *path);

/* Models in the local Hugging Face cache, found by that library's rules. Nothing here uses the network. */
#pragma once

#include "core/base/arena.h"

/* Where a model lies that a user named: the path of that name, counted from folder, if there is one; else the cached
 * snapshot of "org/name" or "org/name@revision". The error for an id that is not cached ends with the command that
 * downloads it. */
MUST_USE Error *hub_locate(Arena *arena, const char *folder, const char *name, const char **path);

typedef struct {
    const char *id, *commit;
} HubModel;

/* Which model a path is a snapshot of; both are NULL for any other path. */
HubModel hub_model_at(Arena *arena, const char *path);
/* The snapshot that a revision names in one model's folder of the cache, relative to that folder; or NULL. */
const char *hub_snapshot(Arena *arena, const char *model_folder, const char *revision);

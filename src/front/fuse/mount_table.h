/* The system's mounts: finding one, removing it, and naming who keeps it busy. Paths are absolute and resolved. */
#pragma once

#include "core/base/text.h"

#include <sys/types.h>

#define MOUNT_SUBTYPE "avgfs"

typedef struct {
    const char *point;
    const char *type; /* NULL where nothing is mounted */
    dev_t device;
    bool is_avgfs;
} Mount;

/* The topmost mount on point. It asks the mount table, so a dead or stuck mount is found too. */
MUST_USE Error *mount_find(Arena *arena, const char *point, Mount *mount);
/* Whether path is on a FUSE mount whose daemon is gone. */
bool mount_is_dead(const char *path);
/* Through fusermount3 for an ordinary user. */
MUST_USE Error *mount_remove(const Mount *mount, bool lazily);
/* A line for each visible process that has a file of the mount open or mapped, or works in it. */
Strings mount_holders(Arena *arena, const Mount *mount);
/* Makes an error into "cannot mount", with the way that needs no mount. */
MAKES_ERROR Error *mount_refusal(Error *error, const char *point);

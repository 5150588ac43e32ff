/* A path to load where nothing can be mounted: the files that an export would write, in a private folder that is
 * removed after use. */
#pragma once

#include "flow/export/export.h"

typedef enum { VIA_AUTO, VIA_FUSE, VIA_MEMORY, VIA_DISK } Via;
#define VIA_NAMES "auto|fuse|memory|disk"

typedef struct {
    const char *folder;
    const char *load_path;
    uint64_t size;
    bool is_linked; /* each file is a link to a memfd of this process, since /dev/shm has no room */
    Manifest manifest;
    VEC(int) descriptors;
    bool was_made;
} Temporary;

MUST_USE Error *via_parse(const char *name, Via *via);
/* Resolved: $TMPDIR, or /tmp. */
const char *temporary_parent(Arena *arena);
/* A new path in that folder. Nothing is made. */
MUST_USE Error *temporary_name(Arena *arena, const char *parent, const char **path);

/* Chooses the folder, or refuses a view that does not fit. Nothing is made. via is memory or disk. */
MUST_USE Error *temporary_plan(Arena *arena, View *view, Via via, Temporary *copy);
/* Of the export, only the view, the threads and the callbacks count. After a failure nothing is left. */
MUST_USE Error *temporary_write(Arena *arena, const Export *export, Temporary *copy);
/* Files that are open or mapped stay readable. Allocates nothing, and may be called twice. */
void temporary_remove(Temporary *copy);

/* What depends on the filesystem under an open file or folder. */
#pragma once

#include <stdbool.h>

typedef enum {
    STORAGE_MAPPABLE,
    STORAGE_LOCAL,
    STORAGE_REMOTE, /* each call may be a round trip, as on any filesystem that is not known to be local */
} StorageKind;

StorageKind storage_kind(int descriptor);
/* Whether every user may reach and read it. In doubt, false. */
bool storage_is_public(int descriptor);

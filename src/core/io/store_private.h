/* What each kind of store implements. */
#pragma once

#include "core/base/map.h"
#include "core/io/store.h"

typedef struct {
    Error *(*list)(Store *store, Arena *arena, const char *folder, Listing *listing);
    bool (*has_file)(Store *store, const char *path);
    /* Only for a path that is not in files. */
    Error *(*open)(Store *store, const char *path, bool holds, const Bytes **bytes);
    Error *(*visit)(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context);
    /* Optional: */
    void (*expect)(Store *store, const Strings *paths, bool will_read);
    void (*preload)(Store *store, const Strings *paths);
    void (*end_scan)(Store *store);
} StoreOps;

struct Store {
    const StoreOps *ops;
    Arena *arena;
    const char *prefix; /* of full names */
    Map files;          /* path to Bytes */
    StoreFacts facts;
};

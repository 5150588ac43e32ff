/* A folder on disk as a store. */
#pragma once

#include "core/io/file_private.h"
#include "core/io/store_private.h"

typedef struct {
    Store store;
    Pooled top;
    StorageKind storage;
    int64_t opened_ns;
    StoreRules rules;
    bool is_scanned;
    atomic_bool visited_private;
    Map known_files, known_folders;
    Map expected; /* path to Opening */
    struct Opening *last_expected;
} Disk;

/* Opens a regular file in the store's top folder, which is open as top. On success the caller has a use of the
 * descriptor, which the file does not hold yet. The strings are not copied. Thread-safe. */
MUST_USE Error *disk_open_file(Disk *disk, int top, const char *path, const char *name, File *file, int *descriptor,
                               struct stat *status);
MUST_USE Error *disk_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context);

bool disk_has_file(Store *store, const char *path);
void disk_note_listing(Disk *disk, const char *folder, const Listing *listing);
void disk_preload(Store *store, const Strings *paths);
bool disk_find_preloaded(const Disk *disk, const char *path, const char *name, MemoryBytes *content);

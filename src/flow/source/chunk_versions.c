#include "flow/source/chunk_versions.h"
#include "core/base/disk.h"
#include "core/base/parallel.h"

#include <fcntl.h>
#include <isa-l/crc64.h>
#include <string.h>

/* Loops nest as folders do, so those over folders stay narrow. */
enum { FOLDER_LANES = 2, FILE_LANES = 8 };

typedef struct {
    const Source *source;
    const char *path;
    _Atomic uint64_t *hash;
    Listing items;
} Folder;

static Error *add_folder(Folder folder);

static Error *add_item(void *context, size_t index) {
    const Folder *folder = context;
    const StoreItem *item = &folder->items.items[index];
    AUTO(arena) Arena *scratch = arena_new();
    const char *path = path_join(scratch, folder->path, item->name);
    /* Such as an export that is being written there. */
    if (*item->name == '.')
        return NULL;
    if (item->is_folder)
        return add_folder((Folder){.source = folder->source, .path = path, .hash = folder->hash});
    struct stat status;
    if (disk_stat(AT_FDCWD, path, 0, &status))
        return NULL;
    const int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    uint64_t hash = crc64_ecma_refl(0, (const uint8_t *)facts, sizeof facts);
    *folder->hash += crc64_ecma_refl(hash, (const uint8_t *)path, strlen(path));
    return NULL;
}

static Error *add_folder(Folder folder) {
    AUTO(arena) Arena *scratch = arena_new();
    Store *store;
    TRY(store_on_disk(scratch, folder.path, (StoreRules){.avoid = folder.source->avoid}, &store));
    TRY(store_list(store, scratch, "", &folder.items));
    size_t lanes = FILE_LANES;
    FOR_EACH (item, folder.items)
        lanes = item->is_folder ? FOLDER_LANES : lanes;
    return parallel_for(folder.items.count, folder.source->catalog->facts.is_remote ? lanes : 1, add_item, &folder);
}

Error *chunk_versions(const Source *source, uint64_t *hash) {
    _Atomic uint64_t sum = 0;
    AUTO(error) Error *error = add_folder((Folder){.source = source, .path = source->catalog->path, .hash = &sum});
    *hash = sum;
    /* A source that has been moved or deleted still has a recipe. */
    return error && error_cause(error) == CAUSE_NO_RESOURCES ? STEAL(error) : NULL;
}

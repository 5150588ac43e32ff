#include "core/base/text.h"
#include "core/io/store_private.h"

#include <limits.h>
#include <string.h>

typedef struct {
    Store store;
    Map folders; /* path to Listing */
} Archive;

static Error *archive_list(Store *store, Arena *arena, const char *folder, Listing *listing) {
    const Listing *items = map_get(&((Archive *)store)->folders, folder);
    if (!items)
        return error_new("%s%s: no such folder", store->prefix, folder);
    FOR_EACH (item, *items)
        VEC_PUSH(arena, listing, *item);
    return NULL;
}

static bool archive_has_file(Store *store, const char *path) {
    (void)store, (void)path;
    return false;
}

static Error *archive_open(Store *store, const char *path, bool holds, const Bytes **bytes) {
    (void)holds, (void)bytes;
    return error_new("%s%s: not in the archive", store->prefix, path);
}

static Error *archive_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context) {
    return visitor(context, reading, map_get(&store->files, path));
}

Store *store_for_archive(Arena *arena, const char *name) {
    static const StoreOps ops = {archive_list, archive_has_file, archive_open, archive_visit, NULL, NULL, NULL};
    Archive *archive = NEW(arena, Archive);
    archive->store = (Store){.ops = &ops, .arena = arena, .prefix = arena_format(arena, "%s:", name)};
    /* Its members may lie anywhere. */
    archive->store.facts.is_remote = true;
    map_put(arena, &archive->folders, "", NEW(arena, Listing));
    return &archive->store;
}

static Error *both_error(const Store *store, const char *path, size_t length) {
    return error_new("%s%.*s: is both a file and a folder", store->prefix, (int)length, path);
}

Error *store_add_member(Store *store, const char *path, const Bytes *bytes) {
    Map *folders = &((Archive *)store)->folders;
    while (string_starts(path, "./"))
        path += 2;
    if (strlen(path) >= PATH_MAX)
        return error_new("%s%.60s...: the name is too long", store->prefix, path);
    TRY_IN(path_check_inner(path), "%s", store_name(store, store->arena, ""));
    if (map_get(folders, path))
        return both_error(store, path, strlen(path));
    path = arena_string(store->arena, path);
    if (map_put(store->arena, &store->files, path, bytes))
        return NULL;

    Listing *parent = map_get(folders, "");
    const char *name = path;
    for (const char *slash; (slash = strchr(name, '/')); name = slash + 1) {
        size_t length = (size_t)(slash - path);
        Listing *folder = map_get_bytes(folders, path, length);
        if (!folder) {
            if (map_get_bytes(&store->files, path, length))
                return both_error(store, path, length);
            if (folders->count > MAX_TENSORS)
                return error_new("%s more than the limit of 1,000,000 folders", store->prefix);
            folder = NEW(store->arena, Listing);
            map_put_bytes(store->arena, folders, path, length, folder);
            char *folder_name = arena_substring(store->arena, name, (size_t)(slash - name));
            VEC_PUSH(store->arena, parent, (StoreItem){.name = folder_name, .is_folder = true});
        }
        parent = folder;
    }
    VEC_PUSH(store->arena, parent, (StoreItem){.name = name});
    return NULL;
}

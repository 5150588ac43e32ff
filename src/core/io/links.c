#include "core/io/links.h"
#include "core/base/disk.h"
#include "core/base/map.h"
#include "core/io/store.h"

static Error *list_folder(Arena *arena, const char *folder, Listing *listing) {
    AUTO(arena) Arena *scratch = arena_new();
    Store *store;
    TRY(store_on_disk(scratch, folder, (StoreRules){0}, &store));
    return store_list(store, arena, "", listing);
}

bool links_lead_into(const char *folder, const char *target) {
    AUTO(arena) Arena *arena = arena_new();
    Strings folders = {0};
    Map seen = {0};
    VEC_PUSH(arena, &folders, disk_resolve(arena, folder));
    for (size_t i = 0; i < folders.count; i++) {
        AUTO(arena) Arena *scratch = arena_new();
        Listing listing = {0};
        AUTO(error) Error *error = list_folder(scratch, folders.items[i], &listing);
        if (error && error_cause(error) == CAUSE_NO_RESOURCES)
            return true;
        FOR_EACH (item, listing) {
            if (!item->is_link && !item->is_folder)
                continue;
            const char *path = path_join(scratch, folders.items[i], item->name);
            path = item->is_link ? disk_resolve(scratch, path) : path;
            if (item->is_link && path_within(path, target))
                return true;
            if (item->is_folder && !map_get(&seen, path)) {
                path = arena_string(arena, path);
                map_put(arena, &seen, path, path);
                VEC_PUSH(arena, &folders, path);
            }
        }
    }
    return false;
}

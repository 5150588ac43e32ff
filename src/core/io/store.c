#include "core/base/text.h"
#include "core/io/store_private.h"

#include <stdlib.h>

static int compare_items(const void *a, const void *b) {
    return string_compare_natural(((const StoreItem *)a)->name, ((const StoreItem *)b)->name);
}

Error *store_list(Store *store, Arena *arena, const char *folder, Listing *listing) {
    *listing = (Listing){0};
    TRY(store->ops->list(store, arena, folder, listing));
    if (listing->count)
        qsort(listing->items, listing->count, sizeof(StoreItem), compare_items);
    return NULL;
}

StoreItem *listing_find(const Listing *listing, const char *name) {
    StoreItem key = {.name = name};
    return listing->count ? bsearch(&key, listing->items, listing->count, sizeof key, compare_items) : NULL;
}

bool store_has_file(Store *store, const char *path) {
    return map_get(&store->files, path) || store->ops->has_file(store, path);
}

static Error *open_once(Store *store, const char *path, bool holds, const Bytes **bytes) {
    *bytes = map_get(&store->files, path);
    if (*bytes && holds)
        bytes_hold(*bytes);
    if (*bytes)
        return NULL;
    TRY_IN(path_check_inner(path), "%s", store_name(store, store->arena, ""));
    TRY(store->ops->open(store, path, holds, bytes));
    map_put(store->arena, &store->files, arena_string(store->arena, path), *bytes);
    return NULL;
}

Error *store_open(Store *store, const char *path, const Bytes **bytes) {
    return open_once(store, path, true, bytes);
}

void store_let_go(Store *store, const char *path) {
    const Bytes *bytes = map_get(&store->files, path);
    if (bytes)
        bytes_let_go(bytes);
}

Error *store_find(Store *store, const char *path, const Bytes **bytes) {
    return open_once(store, path, false, bytes);
}

void store_expect(Store *store, const Strings *paths, bool will_read) {
    if (store->ops->expect)
        store->ops->expect(store, paths, will_read);
}

void store_preload(Store *store, const Strings *paths) {
    if (store->ops->preload)
        store->ops->preload(store, paths);
}

void store_end_scan(Store *store) {
    if (store->ops->end_scan)
        store->ops->end_scan(store);
}

Error *store_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context) {
    return store->ops->visit(store, reading, path, visitor, context);
}

const char *store_name(const Store *store, Arena *arena, const char *path) {
    Text name = {.arena = arena};
    text_format(&name, "%s%s", store->prefix, path);
    if (!*path && name.length > 1)
        name.data[name.length - 1] = '\0';
    return name.data;
}

StoreFacts store_facts(const Store *store) {
    return store->facts;
}

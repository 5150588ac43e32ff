/* What a store on network storage remembers while it is scanned, to spare a round trip for each question. */
#include "core/base/disk.h"
#include "core/base/parallel.h"
#include "core/io/store_disk_private.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_PRELOADED (64 * KIB)

typedef enum { UNSURE, ABSENT, PRESENT } Presence;

typedef struct {
    Disk *disk;
    const char *path;
    Presence presence;
    char *content; /* or NULL */
    size_t size;
} Known;

typedef struct {
    bool is_listed;
} KnownFolder;

static KnownFolder *folder_of(const Disk *disk, const char *path) {
    const char *name = path_base(path);
    return map_get_bytes(&disk->known_folders, path, name == path ? 0 : (size_t)(name - path) - 1);
}

static void note_folder(Disk *disk, const char *folder, bool is_listed) {
    Arena *arena = disk->store.arena;
    map_put(arena, &disk->known_folders, arena_string(arena, folder),
            arena_copy(arena, &(KnownFolder){is_listed}, sizeof(KnownFolder)));
}

static Known *note_file(Disk *disk, const char *folder, const char *name, Presence presence) {
    Arena *arena = disk->store.arena;
    Known *known = NEW(arena, Known);
    *known = (Known){.disk = disk, .path = path_join(arena, folder, name), .presence = presence};
    map_put(arena, &disk->known_files, known->path, known);
    return known;
}

void disk_note_listing(Disk *disk, const char *folder, const Listing *listing) {
    if (disk->storage != STORAGE_REMOTE)
        return;
    FOR_EACH (item, *listing)
        if (!item->is_folder)
            note_file(disk, folder, item->name, item->is_link ? UNSURE : PRESENT);
    note_folder(disk, folder, true);
}

static Presence recall(const Disk *disk, const char *path) {
    const Known *known = map_get(&disk->known_files, path);
    const KnownFolder *folder = folder_of(disk, path);
    return known ? known->presence : folder && folder->is_listed ? ABSENT : UNSURE;
}

/* A client remembers absent names until it next asks about their folder. Thread-safe, and needs no descriptor. */
static Presence ask(const Disk *disk, const char *path) {
    int top = disk->top.held;
    char name[2 * PATH_MAX];
    snprintf(name, sizeof name, "%s%s", top < 0 ? disk->store.prefix : "", path);
    top = top < 0 ? AT_FDCWD : top;
    struct stat status;
    char *slash = strrchr(name, '/');
    if (disk->storage == STORAGE_REMOTE && slash && !folder_of(disk, path)) {
        *slash = '\0';
        disk_stat(top, name, 0, &status);
        *slash = '/';
    }
    if (fstatat(top, name, &status, 0) != 0)
        return errno == ENOENT || errno == ENOTDIR ? ABSENT : UNSURE;
    return S_ISDIR(status.st_mode) ? ABSENT : PRESENT;
}

bool disk_has_file(Store *store, const char *path) {
    Disk *disk = (Disk *)store;
    Presence presence = recall(disk, path);
    if (presence != UNSURE)
        return presence == PRESENT;
    presence = ask(disk, path);
    if (disk->storage == STORAGE_REMOTE) {
        note_file(disk, "", path, presence);
        if (!folder_of(disk, path))
            note_folder(disk, path_folder(store->arena, path), false);
    }
    return presence == PRESENT;
}

static Error *keep_content(void *context, Reading *reading, const Bytes *bytes) {
    Known *known = context;
    if (!bytes || bytes->size > LARGEST_PRELOADED)
        return NULL;
    known->size = bytes->size;
    known->content = malloc(bytes->size + 1);
    return known->content ? bytes_read(bytes, reading, 0, bytes->size, known->content) : NULL;
}

/* A failure is for the visit to meet again. */
static Error *preload_file(void *files, size_t index) {
    Known *known = ((Known **)files)[index];
    if (known->presence == UNSURE)
        known->presence = ask(known->disk, known->path);
    AUTO(reading) Reading *reading = known->presence == PRESENT ? reading_new(NULL) : NULL;
    AUTO(error)
    Error *error = reading ? disk_visit(&known->disk->store, reading, known->path, keep_content, known) : NULL;
    if (error)
        free(STEAL(known->content));
    return NULL;
}

static void release_content(void *known) {
    free(((Known *)known)->content);
}

void disk_preload(Store *store, const Strings *paths) {
    Disk *disk = (Disk *)store;
    if (disk->storage != STORAGE_REMOTE)
        return;
    VEC(Known *) files = {0};
    FOR_EACH (path, *paths) {
        Presence presence = recall(disk, *path);
        if (presence == ABSENT)
            continue;
        Known *known = note_file(disk, "", *path, presence);
        arena_defer(store->arena, release_content, known);
        VEC_PUSH(store->arena, &files, known);
    }
    error_free(parallel_for(files.count, PARALLEL_WAITS, preload_file, files.items));
}

bool disk_find_preloaded(const Disk *disk, const char *path, const char *name, MemoryBytes *content) {
    const Known *known = map_get(&disk->known_files, path);
    if (known && known->content)
        *content = bytes_of_memory(name, known->content, known->size);
    return known && known->content;
}

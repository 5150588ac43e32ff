#include "core/base/disk.h"
#include "core/base/parallel.h"
#include "core/io/store_disk_private.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <isa-l/crc64.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Holds the header of most shards. */
#define HEAD_BYTES (32 * KIB)

static int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return time_to_ns(now);
}

void store_wait_for_clock(void) {
    int64_t now = clock_ns(CLOCK_REALTIME);
    for (int tries = 0; tries < 100 && clock_ns(CLOCK_REALTIME_COARSE) <= now; tries++)
        usleep(250);
}

VisitTimes visit_times_start(void) {
    return (VisitTimes){.started_ns = clock_ns(CLOCK_REALTIME)};
}

static void close_folder(DIR **folder) {
    if (*folder)
        closedir(*folder);
}

/* A link to a folder that holds it would make the tree endless. */
static bool leads_back(Arena *arena, const char *folder, const char *name) {
    char here[PATH_MAX], there[PATH_MAX];
    return realpath(folder, here) && realpath(path_join(arena, folder, name), there) && path_within(here, there);
}

/* -1 with errno set. */
static int open_folder(int top, const char *folder, Readers *readers) {
    int descriptor = openat(top, *folder ? folder : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* A client keeps a listing for as long as it believes the folder unchanged. */
    struct stat status;
    if (descriptor >= 0 && !disk_stat(descriptor, "", 0, &status))
        *readers = readers_of_both(*readers, readers_of(&status));
    return descriptor;
}

static Error *open_stream(Disk *disk, const char *folder, const char *name, DIR **stream) {
    int top;
    TRY(pooled_take(&disk->top, &top));
    int descriptor = open_folder(top, folder, &disk->store.facts.folder_readers);
    *stream = descriptor < 0 ? NULL : fdopendir(descriptor);
    Error *error = *stream ? NULL : error_system("%s: cannot list", name);
    if (error && descriptor >= 0)
        close(descriptor);
    pooled_put(&disk->top, top);
    return error;
}

static StoreItem describe_entry(Arena *arena, DIR *stream, const struct dirent *entry) {
    struct stat status;
    unsigned type = entry->d_type;
    if (type == DT_UNKNOWN && fstatat(dirfd(stream), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0)
        type = IFTODT(status.st_mode);
    StoreItem item = {
        .name = arena_string(arena, entry->d_name), .is_folder = type == DT_DIR, .is_link = type == DT_LNK};
    if (item.is_link)
        item.is_folder = fstatat(dirfd(stream), item.name, &status, 0) == 0 && S_ISDIR(status.st_mode);
    return item;
}

static bool holds_mount(const Disk *disk, Arena *arena, const char *folder, const char *name) {
    char real[PATH_MAX];
    const char *avoid = disk->rules.avoid;
    return avoid && string_equal(name, path_base(avoid)) && realpath(folder, real) &&
           string_equal(real, path_folder(arena, avoid));
}

static Error *list_folder(Store *store, Arena *arena, const char *folder, Listing *listing) {
    Disk *disk = (Disk *)store;
    const char *full_name = store_name(store, arena, folder);
    __attribute__((cleanup(close_folder))) DIR *stream = NULL;
    TRY(open_stream(disk, folder, full_name, &stream));
    if (disk->rules.shared && !storage_is_public(dirfd(stream)))
        store->facts.is_public = false;
    for (const struct dirent *entry; errno = 0, (entry = readdir(stream));) {
        const char *name = entry->d_name;
        if (string_equal(name, ".") || string_equal(name, "..") || holds_mount(disk, arena, full_name, name))
            continue;
        StoreItem item = describe_entry(arena, stream, entry);
        if (!item.is_link || !item.is_folder || !leads_back(arena, full_name, name))
            VEC_PUSH(arena, listing, item);
    }
    if (errno)
        return error_system("%s: cannot list", full_name);
    disk_note_listing(disk, folder, listing);
    return NULL;
}

Error *disk_open_file(Disk *disk, int top, const char *path, const char *name, File *file, int *descriptor,
                      struct stat *status) {
    *descriptor = disk_open(top, path);
    if (*descriptor < 0)
        return source_failure(name, "open");
    Error *error = NULL;
    if (disk_stat(*descriptor, "", 0, status) != 0)
        error = source_failure(name, "open");
    else if (!S_ISREG(status->st_mode))
        error = error_new("%s: not a regular file", name);
    if (error) {
        close(*descriptor);
        return error;
    }
    StorageKind storage = status->st_dev == disk->top.device ? disk->storage : storage_kind(*descriptor);
    file_init(file, &disk->top, path, name, status, storage);
    return NULL;
}

typedef struct Opening {
    File file; /* its ops are NULL until it is open */
    Disk *disk;
    const char *path, *name;
    bool holds, is_public, is_taken;
    struct Opening *earlier; /* of those expected */
} Opening;

static void release_opening(void *context) {
    Opening *opening = context;
    if (opening->file.bytes.ops)
        file_close(&opening->file);
}

static Opening *opening_new(Disk *disk, const char *path, bool holds) {
    Arena *arena = disk->store.arena;
    Opening *opening = NEW(arena, Opening);
    *opening = (Opening){.disk = disk, .name = store_name(&disk->store, arena, path), .holds = holds};
    opening->path = opening->name + strlen(disk->store.prefix);
    arena_defer(arena, release_opening, opening);
    return opening;
}

/* Uses no arena, and changes nothing in the store. */
static Error *opening_run(Opening *opening) {
    Disk *disk = opening->disk;
    int top, descriptor;
    TRY(pooled_take(&disk->top, &top));
    Error *error =
        disk_open_file(disk, top, opening->path, opening->name, &opening->file, &descriptor, &(struct stat){0});
    pooled_put(&disk->top, top);
    if (error)
        return error;
    opening->is_public = !disk->rules.shared || storage_is_public(descriptor);
    if (opening->holds)
        pooled_offer(&opening->file.pooled, descriptor);
    pooled_put(&opening->file.pooled, descriptor);
    return NULL;
}

/* The same in every process, which hash_bytes is not. */
static uint64_t hash_version(const char *path, const File *file) {
    const uint64_t facts[] = {file->bytes.size, (uint64_t)file->modified_ns};
    uint64_t hash = crc64_ecma_refl(0, (const uint8_t *)facts, sizeof facts);
    return crc64_ecma_refl(hash, (const uint8_t *)path, strlen(path));
}

static Error *open_file(Store *store, const char *path, bool holds, const Bytes **bytes) {
    Disk *disk = (Disk *)store;
    Opening *opening = map_get(&disk->expected, path);
    if (!opening || !opening->file.bytes.ops) {
        opening = opening_new(disk, path, holds);
        TRY(opening_run(opening));
    }
    File *file = &opening->file;
    if (holds && !opening->holds)
        bytes_hold(&file->bytes);
    if (!holds)
        pooled_close(&file->pooled);
    opening->is_taken = true;
    store->facts.size += file->bytes.size;
    if (file->modified_ns > store->facts.newest_ns)
        store->facts.newest_ns = file->modified_ns;
    store->facts.versions += hash_version(path, file);
    store->facts.file_readers = readers_of_both(store->facts.file_readers, file->readers);
    store->facts.is_public &= opening->is_public;
    store->facts.is_remote |= file->storage == STORAGE_REMOTE;
    *bytes = &file->bytes;
    return NULL;
}

/* A failure is for store_open to meet again. */
static Error *open_expected(void *openings, size_t index) {
    Opening *opening = ((Opening **)openings)[index];
    AUTO(error) Error *error = opening_run(opening);
    if (!error)
        file_warm(&opening->file, 0, min_u64(opening->file.bytes.size, HEAD_BYTES));
    return NULL;
}

static void expect(Store *store, const Strings *paths, bool will_read) {
    Disk *disk = (Disk *)store;
    if (disk->storage != STORAGE_REMOTE)
        return;
    VEC(Opening *) openings = {0};
    FOR_EACH (path, *paths) {
        AUTO(error) Error *unsafe = path_check_inner(*path);
        if (unsafe || map_get(&store->files, *path) || map_get(&disk->expected, *path))
            continue;
        Opening *opening = opening_new(disk, *path, will_read);
        opening->earlier = disk->last_expected;
        disk->last_expected = opening;
        map_put(store->arena, &disk->expected, opening->path, opening);
        VEC_PUSH(store->arena, &openings, opening);
    }
    error_free(parallel_for(openings.count, PARALLEL_WAITS, open_expected, openings.items));
}

static void end_scan(Store *store) {
    Disk *disk = (Disk *)store;
    for (Opening *opening = STEAL(disk->last_expected); opening; opening = opening->earlier)
        if (!opening->is_taken)
            release_opening(opening);
    disk->expected = disk->known_files = disk->known_folders = (Map){0};
    store->facts.is_public &= !disk->visited_private;
    disk->is_scanned = true;
}

static void release_disk(void *disk) {
    pooled_close(&((Disk *)disk)->top);
}

Error *store_on_disk(Arena *arena, const char *folder, StoreRules rules, Store **store) {
    static const StoreOps ops = {list_folder, disk_has_file, open_file, disk_visit, expect, disk_preload, end_scan};
    Disk *disk = NEW(arena, Disk);
    const char *prefix = arena_format(arena, "%s%s", folder, string_ends(folder, "/") ? "" : "/");
    *disk = (Disk){.store = {.ops = &ops, .arena = arena, .prefix = prefix, .facts = {.is_public = true}},
                   .top = {.held = -1, .path = prefix, .name = arena_string(arena, folder)},
                   .opened_ns = clock_ns(CLOCK_REALTIME),
                   .rules = rules};
    arena_defer(arena, release_disk, disk);
    int top = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (top < 0 || disk_stat(top, "", 0, &status) != 0) {
        Error *error = error_system("%s: cannot open", folder);
        pooled_put(&disk->top, top);
        return error;
    }
    disk->top.device = status.st_dev;
    disk->top.inode = status.st_ino;
    disk->storage = storage_kind(top);
    disk->store.facts.is_remote = disk->storage == STORAGE_REMOTE;
    pooled_offer(&disk->top, top);
    pooled_put(&disk->top, top);
    *store = &disk->store;
    return NULL;
}

#include "core/base/text.h"
#include "core/io/file_private.h"
#include "core/io/store_private.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    Store store;
    int descriptor;
    int64_t opened_ns;
    StoreRules rules;
} Disk;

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

/* An access list may deny what the mode allows, so one counts against. */
static bool anyone_may(const char *path, mode_t bits) {
    struct stat status;
    return stat(path, &status) == 0 && (status.st_mode & bits) == bits &&
           getxattr(path, "system.posix_acl_access", NULL, 0) < 0;
}

static bool is_public(int descriptor) {
    char link[32], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (!anyone_may(link, S_IRUSR | S_IRGRP | S_IROTH) || !realpath(link, path))
        return false;
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        *slash = '\0';
        if (!anyone_may(path, S_IXUSR | S_IXGRP | S_IXOTH))
            return false;
    }
    return true;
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

static Error *disk_list(Store *store, Arena *arena, const char *folder, Listing *listing) {
    Disk *disk = (Disk *)store;
    const char *full_name = store_name(store, arena, folder);
    int descriptor = openat(disk->descriptor, *folder ? folder : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    __attribute__((cleanup(close_folder))) DIR *stream = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!stream) {
        Error *error = error_system("%s: cannot list", full_name);
        if (descriptor >= 0)
            close(descriptor);
        return error;
    }
    if (disk->rules.shared && !is_public(descriptor))
        store->facts.is_public = false;
    char real_name[PATH_MAX];
    const char *avoid = disk->rules.avoid;
    bool holds_mount = avoid && realpath(full_name, real_name) && string_equal(real_name, path_folder(arena, avoid));
    for (const struct dirent *item; errno = 0, (item = readdir(stream));) {
        const char *name = item->d_name;
        if (string_equal(name, ".") || string_equal(name, "..") ||
            (holds_mount && string_equal(name, path_base(avoid))))
            continue;
        bool is_folder = item->d_type == DT_DIR;
        if (item->d_type == DT_LNK || item->d_type == DT_UNKNOWN) {
            struct stat status;
            is_folder = fstatat(descriptor, name, &status, 0) == 0 && S_ISDIR(status.st_mode);
            if (is_folder && leads_back(arena, full_name, name))
                continue;
        }
        VEC_PUSH(arena, listing, (StoreItem){.name = arena_string(arena, name), .is_folder = is_folder});
    }
    return errno ? error_system("%s: cannot list", full_name) : NULL;
}

static bool disk_has_file(Store *store, const char *path) {
    struct stat status;
    return fstatat(((Disk *)store)->descriptor, path, &status, 0) == 0 && !S_ISDIR(status.st_mode);
}

static Error *open_file(const Disk *disk, const char *path, const char *name, int *descriptor, struct stat *status) {
    /* Without O_NONBLOCK, opening a named pipe would hang. */
    *descriptor = openat(disk->descriptor, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (*descriptor < 0 && errno == EMFILE)
        return error_hint(error_system("%s: cannot open", name),
                          "Raise the limit (ulimit -Hn), or name fewer sources.");
    if (*descriptor < 0)
        return error_system("%s: cannot open", name);
    Error *error = NULL;
    if (fstat(*descriptor, status) != 0)
        error = error_system("%s: cannot open", name);
    else if (!S_ISREG(status->st_mode))
        error = error_new("%s: not a regular file", name);
    if (error)
        close(*descriptor);
    return error;
}

static void release_file(void *file) {
    file_close(file);
}

static Error *disk_open(Store *store, const char *path, const Bytes **bytes) {
    const char *name = store_name(store, store->arena, path);
    File *file = NEW(store->arena, File);
    int descriptor;
    struct stat status = {0};
    TRY(open_file((Disk *)store, path, name, &descriptor, &status));
    file_init(file, name, descriptor, &status, true);
    arena_defer(store->arena, release_file, file);
    store->facts.size += file->bytes.size;
    if (file->modified_ns > store->facts.newest_ns)
        store->facts.newest_ns = file->modified_ns;
    if (((Disk *)store)->rules.shared && !is_public(descriptor))
        store->facts.is_public = false;
    *bytes = &file->bytes;
    return NULL;
}

static bool accept_change(const Disk *disk, int64_t changed_ns) {
    if (changed_ns > disk->opened_ns)
        return false;
    VisitTimes *times = disk->rules.times;
    for (int64_t newest = times ? times->newest_change_ns : changed_ns; newest < changed_ns;)
        if (atomic_compare_exchange_weak(&times->newest_change_ns, &newest, changed_ns))
            break;
    return true;
}

/* A folder on the way that was moved into place has a ctime that its mtime does not explain. For an absent file, any
 * change to the nearest folder may have been its deletion. */
static Error *check_folders(const Disk *disk, const char *path, const char *name, bool is_absent) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "./%s", path);
    for (char *slash; (slash = strrchr(folder, '/'));) {
        *slash = '\0';
        bool is_top = !folder[1];
        struct stat status;
        if (is_top && !is_absent)
            break;
        if (fstatat(disk->descriptor, is_top ? "" : folder, &status, AT_EMPTY_PATH) != 0) {
            if (is_absent && !is_top && (errno == ENOENT || errno == ENOTDIR))
                continue;
            return error_system("%s: cannot check its folder", name);
        }
        int64_t changed = time_to_ns(status.st_ctim), modified = time_to_ns(status.st_mtim);
        if (is_absent && !accept_change(disk, is_top ? modified : changed))
            return error_because(CAUSE_SOURCE_CHANGED,
                                 "%s: is absent, and its folder changed after mounting, so it may have been deleted",
                                 name);
        if (!is_top && changed != modified && !accept_change(disk, changed))
            return error_because(CAUSE_SOURCE_CHANGED,
                                 "%s: its folder changed after mounting; mount again to use the new version", name);
        is_absent = false;
    }
    return NULL;
}

static Error *check_trusted(const Disk *disk, const char *path, const File *file, const struct stat *status) {
    /* ctime, because a file that is moved into place keeps its mtime. */
    if (!accept_change(disk, time_to_ns(status->st_ctim)))
        return error_because(CAUSE_SOURCE_CHANGED, "%s: changed after mounting; mount again to use the new version",
                             file->bytes.name);
    if (disk->rules.shared && disk->store.facts.is_public && !is_public(file->descriptor))
        return error_new("%s: not everyone may read it, so it is not served with allow_other", file->bytes.name);
    return check_folders(disk, path, file->bytes.name, false);
}

static Error *disk_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context) {
    const Disk *disk = (Disk *)store;
    char name[2 * PATH_MAX];
    snprintf(name, sizeof name, "%s%s", store->prefix, path);
    int descriptor;
    struct stat status = {0};
    Error *error = open_file(disk, path, name, &descriptor, &status);
    /* A dangling link is a chunk that went missing, not one that was never written. */
    if (error && error_number(error) == ENOENT && fstatat(disk->descriptor, path, &status, AT_SYMLINK_NOFOLLOW) != 0) {
        error_free(error);
        TRY(check_folders(disk, path, name, true));
        return visitor(context, reading, NULL);
    }
    if (error)
        return error;
    File file;
    file_init(&file, name, descriptor, &status, false);
    error = check_trusted(disk, path, &file, &status);
    if (!error)
        error = visitor(context, reading, &file.bytes);
    error = error_prefer(reading_forget(reading, &file), error);
    file_close(&file);
    return error;
}

static void release_disk(void *disk) {
    close(((Disk *)disk)->descriptor);
}

Error *store_on_disk(Arena *arena, const char *folder, StoreRules rules, Store **store) {
    static const StoreOps ops = {disk_list, disk_has_file, disk_open, disk_visit};
    Disk *disk = NEW(arena, Disk);
    const char *prefix = arena_format(arena, "%s%s", folder, string_ends(folder, "/") ? "" : "/");
    *disk = (Disk){.store = {.ops = &ops, .arena = arena, .prefix = prefix, .facts = {.is_public = true}},
                   .descriptor = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC),
                   .opened_ns = clock_ns(CLOCK_REALTIME),
                   .rules = rules};
    if (disk->descriptor < 0)
        return error_system("%s: cannot open", folder);
    arena_defer(arena, release_disk, disk);
    *store = &disk->store;
    return NULL;
}

/* Files that are too many to hold open. Nothing was noted of them at the start, so their times must show that they are
 * as they were then. */
#include "core/base/disk.h"
#include "core/io/store_disk_private.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    Disk *disk;
    const char *path, *name;
    Reading *reading;
    StoreVisitor visitor;
    void *context;
} Visit;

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
static Error *check_folders(const Visit *visit, int top, bool is_absent) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "./%s", visit->path);
    for (char *slash; (slash = strrchr(folder, '/'));) {
        *slash = '\0';
        bool is_top = !folder[1];
        struct stat status;
        if (is_top && !is_absent)
            break;
        if (disk_stat(top, is_top ? "" : folder, 0, &status) != 0) {
            if (is_absent && !is_top && (errno == ENOENT || errno == ENOTDIR))
                continue;
            return source_failure(visit->name, "check its folder");
        }
        int64_t changed = time_to_ns(status.st_ctim), modified = time_to_ns(status.st_mtim);
        if (is_absent && !accept_change(visit->disk, is_top ? modified : changed))
            return error_because(CAUSE_SOURCE_CHANGED,
                                 "%s: is absent, and its folder changed after mounting, so it may have been deleted",
                                 visit->name);
        if (!is_top && changed != modified && !accept_change(visit->disk, changed))
            return error_because(CAUSE_SOURCE_CHANGED,
                                 "%s: its folder changed after mounting; mount again to use the new version",
                                 visit->name);
        is_absent = false;
    }
    return NULL;
}

static Error *check_trusted(const Visit *visit, int top, int descriptor, const struct stat *status) {
    Disk *disk = visit->disk;
    /* ctime, because a file that is moved into place keeps its mtime. */
    if (!accept_change(disk, time_to_ns(status->st_ctim)))
        return error_because(CAUSE_SOURCE_CHANGED, "%s: changed after mounting; mount again to use the new version",
                             visit->name);
    if (disk->rules.shared && disk->store.facts.is_public && !storage_is_public(descriptor)) {
        if (disk->is_scanned)
            return error_new("%s: not everyone may read it, so it is not served with allow_other", visit->name);
        disk->visited_private = true;
    }
    return check_folders(visit, top, false);
}

/* *descriptor is -1 where the file was never written. */
static Error *open_or_find_absent(const Visit *visit, int top, File *file, int *descriptor, struct stat *status) {
    Error *error = disk_open_file(visit->disk, top, visit->path, visit->name, file, descriptor, status);
    if (!error || error_number(error) != ENOENT)
        return error;
    error_free(error);
    TRY(check_folders(visit, top, true));
    /* That refreshed a client's memory of absent names, so it is asked again. And a dangling link is not absent. */
    if (disk_stat(top, visit->path, AT_SYMLINK_NOFOLLOW, status) != 0 && errno == ENOENT)
        return NULL;
    return disk_open_file(visit->disk, top, visit->path, visit->name, file, descriptor, status);
}

static Error *visit_from(const Visit *visit, int top) {
    File file;
    int descriptor;
    struct stat status = {0};
    TRY(open_or_find_absent(visit, top, &file, &descriptor, &status));
    Fetch *fetch = reading_fetch(visit->reading);
    if (descriptor < 0 && fetch_takes_advice(fetch))
        fetch_add(fetch, (Fetched){.owner = visit->disk, .path = visit->path, .is_absent = true});
    if (descriptor < 0)
        return visit->visitor(visit->context, visit->reading, NULL);
    file.pooled.held = descriptor;
    file.visitor = visit->disk;
    Error *error = check_trusted(visit, top, descriptor, &status);
    if (!error)
        error = visit->visitor(visit->context, visit->reading, &file.bytes);
    error = error_prefer(reading_forget(visit->reading, &file), error);
    file_close(&file);
    if (error && fetch_takes_advice(fetch))
        fetch_spoil(fetch);
    return error;
}

static Error *visit_on_disk(const Visit *visit) {
    int top;
    TRY(pooled_take(&visit->disk->top, &top));
    Error *error = visit_from(visit, top);
    pooled_put(&visit->disk->top, top);
    return error;
}

/* A file that a fetch has visited. What it did not read takes another visit. */
typedef struct {
    Bytes bytes;
    const Visit *visit;
} FetchedFile;

typedef struct {
    uint64_t offset;
    size_t length;
    void *out;
} Missed;

static Error *read_missed(void *context, Reading *reading, const Bytes *bytes) {
    const Missed *missed = context;
    return bytes ? bytes_read(bytes, reading, missed->offset, missed->length, missed->out)
                 : error_because(CAUSE_SOURCE_CHANGED, "it was deleted");
}

static Error *fetched_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    const Visit *visit = ((const FetchedFile *)bytes)->visit;
    *data = fetch_find(reading_fetch(reading), visit->disk, visit->path, offset, length);
    return NULL;
}

static Error *fetched_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    const Visit *visit = ((const FetchedFile *)bytes)->visit;
    const uint8_t *data = fetch_find(reading_fetch(reading), visit->disk, visit->path, offset, length);
    if (!data)
        return visit_on_disk(
            &(Visit){visit->disk, visit->path, visit->name, reading, read_missed, &(Missed){offset, length, out}});
    memcpy(out, data, length);
    return NULL;
}

Error *disk_visit(Store *store, Reading *reading, const char *path, StoreVisitor visitor, void *context) {
    static const BytesOps ops = {fetched_read, fetched_borrow, NULL};
    char name[2 * PATH_MAX];
    snprintf(name, sizeof name, "%s%s", store->prefix, path);
    Visit visit = {(Disk *)store, path, name, reading, visitor, context};
    MemoryBytes preloaded;
    if (disk_find_preloaded(visit.disk, path, name, &preloaded))
        return visitor(context, reading, &preloaded.bytes);
    const Fetched *fetched = fetch_find_file(reading_fetch(reading), store, path);
    if (!fetched)
        return visit_on_disk(&visit);
    FetchedFile file = {{&ops, fetched->file_size, name}, &visit};
    return visitor(context, reading, fetched->is_absent ? NULL : &file.bytes);
}

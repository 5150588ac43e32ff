#include "core/io/descriptors.h"
#include "core/base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

Error *source_failure(const char *name, const char *action) {
    if (errno == ESTALE)
        return error_because(CAUSE_SOURCE_CHANGED, "%s: was deleted or replaced on another machine", name);
    int number = errno;
    Error *error = error_system("%s: cannot %s", name, action);
    return number == EMFILE ? error_hint(error, "Raise the limit (ulimit -Hn).") : error;
}

void pooled_offer(Pooled *pooled, int descriptor) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)descriptor < limit.rlim_cur / 2)
        atomic_compare_exchange_strong(&pooled->held, &(int){-1}, descriptor);
}

void pooled_put(Pooled *pooled, int descriptor) {
    if (descriptor != pooled->held)
        close(descriptor);
}

void pooled_close(Pooled *pooled) {
    int descriptor = atomic_exchange(&pooled->held, -1);
    if (descriptor >= 0)
        close(descriptor);
}

static Error *gone_error(const Pooled *pooled) {
    return error_because(CAUSE_SOURCE_CHANGED,
                         "%s: was deleted, moved or replaced while it was not held open\n"
                         "A file in use is held while half of the descriptors (ulimit -Hn) stay free.",
                         pooled->name);
}

static Error *path_failure(const Pooled *pooled, const char *action) {
    return errno == ENOENT || errno == ENOTDIR ? gone_error(pooled) : source_failure(pooled->name, action);
}

static Error *stat_same(const Pooled *pooled, int folder, const char *path, struct stat *status) {
    if (disk_stat(folder, path, 0, status) != 0)
        return path_failure(pooled, "check that it is unchanged");
    return status->st_dev == pooled->device && status->st_ino == pooled->inode ? NULL : gone_error(pooled);
}

static Error *reopen(const Pooled *pooled, int *descriptor) {
    int folder = AT_FDCWD;
    if (pooled->folder)
        TRY(pooled_take(pooled->folder, &folder));
    *descriptor =
        pooled->folder ? disk_open(folder, pooled->path) : open(pooled->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    Error *error = *descriptor < 0 ? path_failure(pooled, "open") : NULL;
    if (pooled->folder)
        pooled_put(pooled->folder, folder);
    return error;
}

Error *pooled_take(Pooled *pooled, int *descriptor) {
    *descriptor = pooled->held;
    if (*descriptor >= 0)
        return NULL;
    TRY(reopen(pooled, descriptor));
    Error *error = stat_same(pooled, *descriptor, "", &(struct stat){0});
    if (error)
        close(*descriptor);
    else
        pooled_offer(pooled, *descriptor);
    return error;
}

Error *pooled_stat(Pooled *pooled, struct stat *status) {
    int held = pooled->held, folder = AT_FDCWD;
    if (held >= 0)
        return disk_stat(held, "", 0, status) == 0 ? NULL : source_failure(pooled->name, "check that it is unchanged");
    if (pooled->folder)
        TRY(pooled_take(pooled->folder, &folder));
    Error *error = stat_same(pooled, folder, pooled->path, status);
    if (pooled->folder)
        pooled_put(pooled->folder, folder);
    return error;
}

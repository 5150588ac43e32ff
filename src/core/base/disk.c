#include "core/base/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sysmacros.h>
#include <unistd.h>

void descriptor_cleanup(const int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
}

static struct timespec to_timespec(struct statx_timestamp time) {
    return (struct timespec){time.tv_sec, time.tv_nsec};
}

int disk_stat(int folder, const char *path, int flags, struct stat *status) {
    struct statx found;
    flags |= AT_STATX_FORCE_SYNC | (folder == AT_FDCWD ? 0 : AT_EMPTY_PATH);
    if (statx(folder, path, flags, STATX_BASIC_STATS, &found) != 0)
        return -1;
    *status = (struct stat){.st_dev = makedev(found.stx_dev_major, found.stx_dev_minor),
                            .st_ino = found.stx_ino,
                            .st_mode = found.stx_mode,
                            .st_nlink = found.stx_nlink,
                            .st_uid = found.stx_uid,
                            .st_gid = found.stx_gid,
                            .st_size = (off_t)found.stx_size,
                            .st_blocks = (blkcnt_t)found.stx_blocks,
                            .st_mtim = to_timespec(found.stx_mtime),
                            .st_ctim = to_timespec(found.stx_ctime)};
    return 0;
}

int disk_open(int folder, const char *path) {
    int flags = O_RDONLY | O_CLOEXEC | O_NOCTTY, file = openat(folder, path, flags | O_NONBLOCK);
    while (file < 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
        file = openat(folder, path, flags);
        if (errno != EINTR)
            break;
    }
    return file;
}

const char *disk_resolve(Arena *arena, const char *path) {
    char resolved[PATH_MAX];
    const char *missing = "";
    for (path = path_absolute(arena, path); *path && !realpath(path, resolved); path = path_folder(arena, path))
        missing = path_join(arena, path_base(path), missing);
    return path_join(arena, *path ? resolved : "", missing);
}

Strings disk_list(Arena *arena, const char *folder) {
    Strings names = {0};
    DIR *stream = opendir(folder);
    if (!stream)
        return names;
    for (const struct dirent *entry; (entry = readdir(stream));)
        if (!string_equal(entry->d_name, ".") && !string_equal(entry->d_name, ".."))
            VEC_PUSH(arena, &names, arena_string(arena, entry->d_name));
    closedir(stream);
    return names;
}

Error *disk_read(int folder, const char *name, Text *text) {
    AUTO(descriptor) int file = disk_open(folder, name);
    char buffer[16384];
    ssize_t length = -1;
    while (file >= 0 && (length = read(file, buffer, sizeof buffer)) > 0)
        text_append(text, buffer, (size_t)length);
    return length < 0 ? error_system("cannot read %s", name) : NULL;
}

bool disk_write_at(int file, const void *data, size_t length, uint64_t offset) {
    for (size_t done = 0; done < length;) {
        ssize_t written = pwrite(file, (const char *)data + done, length - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

Error *disk_write(int folder, const char *name, const void *data, size_t length) {
    AUTO(descriptor) int file = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (file < 0 || !disk_write_at(file, data, length, 0) || fsync(file))
        return error_system("cannot write %s", name);
    return NULL;
}

Error *disk_sync(int folder, const char *name) {
    AUTO(descriptor) int file = openat(folder, name, O_RDONLY | O_CLOEXEC);
    /* Some filesystems cannot sync a folder. */
    return file < 0 || (fsync(file) && errno != EINVAL) ? error_system("cannot write %s", name) : NULL;
}

Error *disk_make_folder(Arena *arena, const char *path) {
    if (!mkdir(path, 0777) || errno == EEXIST)
        return NULL;
    if (errno == ENOENT && *path) {
        TRY(disk_make_folder(arena, path_folder(arena, path)));
        if (!mkdir(path, 0777) || errno == EEXIST)
            return NULL;
    }
    return error_system("cannot create %s", path);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position) {
    (void)status, (void)kind, (void)position;
    remove(path);
    return 0;
}

void disk_remove(const char *path) {
    enum { OPEN_FOLDERS = 16 };
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

bool disk_link_within(const char *link, const char *folder) {
    char target[PATH_MAX] = "";
    return readlink(link, target, sizeof target - 1) > 0 && path_within(target, folder);
}

bool disk_has_open(const char *process, const char *path) {
    AUTO(arena) Arena *arena = arena_new();
    const char *folder = path_join(arena, process, "fd");
    Strings numbers = disk_list(arena, folder);
    FOR_EACH (number, numbers)
        if (disk_link_within(path_join(arena, folder, *number), path))
            return true;
    return false;
}

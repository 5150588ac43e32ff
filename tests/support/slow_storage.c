// Usage: slow_storage FOLDER MOUNTPOINT MICROSECONDS CACHE_SECONDS SWITCH [FUSE_OPTIONS]
// Shows FOLDER read-only, as network storage would: each operation takes MICROSECONDS, and hundreds may be under way.
// The kernel may trust attributes and absent names for CACHE_SECONDS.
//
// Each operation prints its name, its bytes, how many are under way, and its path. While the file SWITCH starts with a
// path, operations at or below that path wait.
#include "front/fuse/channel.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 256, LONGEST_HANG_SECONDS = 60 };

typedef struct {
    useconds_t delay;
    double cache_seconds;
    const char *hung_path;
    atomic_int under_way;
} Storage;

static int hangs(const Storage *storage, const char *path) {
    size_t length = strlen(storage->hung_path);
    return length && strncmp(path, storage->hung_path, length) == 0 && strchr("/", path[length]);
}

// Gives the path from the working folder, which is FOLDER.
static const char *travel(const char *operation, size_t size, const char *path) {
    Storage *storage = fuse_get_context()->private_data;
    dprintf(STDOUT_FILENO, "%s\t%zu\t%d\t%s\n", operation, size, ++storage->under_way, path);
    for (time_t end = time(NULL) + LONGEST_HANG_SECONDS; hangs(storage, path) && time(NULL) < end;)
        usleep(10000);
    if (storage->delay)
        usleep(storage->delay);
    storage->under_way--;
    return strcmp(path, "/") == 0 ? "." : path + 1;
}

static int answer(ssize_t result) {
    return result < 0 ? -errno : (int)result;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
    path = travel("stat", 0, path);
    return answer(file ? fstat((int)file->fh, status) : stat(path, status));
}

static int on_open(const char *path, struct fuse_file_info *file) {
    int descriptor = answer(open(travel("open", 0, path), O_RDONLY));
    file->fh = (uint64_t)descriptor;
    return descriptor < 0 ? descriptor : 0;
}

static int on_read(const char *path, char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    travel("read", size, path);
    return answer(pread((int)file->fh, data, size, offset));
}

static int on_release(const char *path, struct fuse_file_info *file) {
    (void)path;
    return answer(close((int)file->fh));
}

static int on_readdir(const char *path, void *listing, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *file,
                      enum fuse_readdir_flags flags) {
    (void)offset, (void)file, (void)flags;
    DIR *folder = opendir(travel("list", 0, path));
    if (!folder)
        return -errno;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct stat known = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        add(listing, entry->d_name, &known, 0, 0);
    }
    return answer(closedir(folder));
}

// A local disk cannot hold an NFSv4 access list, so a user attribute stands for it.
static int on_getxattr(const char *path, const char *name, char *value, size_t size) {
    if (strcmp(name, "system.nfs4_acl") != 0)
        return -ENODATA;
    return answer(getxattr(travel("xattr", 0, path), "user.nfs4_acl", value, size));
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    Storage *storage = fuse_get_context()->private_data;
    channel_configure(connection);
    connection->want &= ~(unsigned)FUSE_CAP_READDIRPLUS;
    config->use_ino = 1;
    config->entry_timeout = 3600;
    config->attr_timeout = config->negative_timeout = storage->cache_seconds;
    return storage;
}

int main(int count, char **words) {
    static const struct fuse_operations operations = {.getattr = on_getattr,
                                                      .open = on_open,
                                                      .read = on_read,
                                                      .release = on_release,
                                                      .getxattr = on_getxattr,
                                                      .readdir = on_readdir,
                                                      .init = on_init};
    if (count < 6)
        return 2;
    Storage storage = {.delay = (useconds_t)strtoul(words[3], NULL, 10),
                       .cache_seconds = strtod(words[4], NULL),
                       .hung_path = mmap(NULL, PATH_MAX, PROT_READ, MAP_SHARED, open(words[5], O_RDONLY), 0)};
    char *options[] = {words[0], "-o", "ro", "-o", words[6], NULL};
    struct fuse_args arguments = FUSE_ARGS_INIT(words[6] ? 5 : 3, options);
    struct fuse *fuse = fuse_new(&arguments, &operations, sizeof operations, &storage);
    if (storage.hung_path == MAP_FAILED || !fuse || chdir(words[1]) || fuse_mount(fuse, words[2]))
        return 1;
    return channel_serve(fuse_get_session(fuse), THREADS, THREADS, NULL, NULL) != 0;
}

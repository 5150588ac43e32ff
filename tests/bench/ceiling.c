// Usage: ceiling FILE.safetensors MOUNTPOINT
// The fastest that FUSE can be: shows a file with FILE's header and size whose tensors are constant bytes.
// Its mount settings and request loop are avgfs's own.
#include "front/fuse/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FILE_INODE = 2, HEAD_SIZE = 1 << 20, LARGEST_READ = 1 << 20 };

typedef struct {
    off_t size;
    off_t header_size;
    // The header, then filler. Every read past the header is answered from the same filler.
    char bytes[HEAD_SIZE + LARGEST_READ];
} Content;

static struct stat describe(fuse_req_t request, fuse_ino_t inode) {
    const Content *content = fuse_req_userdata(request);
    struct stat status = {.st_ino = inode, .st_nlink = 1, .st_uid = getuid(), .st_gid = getgid()};
    status.st_mode = inode == FILE_INODE ? S_IFREG | 0644 : S_IFDIR | 0755;
    status.st_size = inode == FILE_INODE ? content->size : 0;
    return status;
}

static void on_init(void *content, struct fuse_conn_info *connection) {
    (void)content;
    channel_configure(connection);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name) {
    if (parent != FUSE_ROOT_ID || strcmp(name, "averaged.safetensors") != 0) {
        fuse_reply_err(request, ENOENT);
        return;
    }
    struct fuse_entry_param entry = {.ino = FILE_INODE, .attr = describe(request, FILE_INODE)};
    entry.attr_timeout = entry.entry_timeout = CHANNEL_CACHE_SECONDS;
    fuse_reply_entry(request, &entry);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    (void)file;
    struct stat status = describe(request, inode);
    fuse_reply_attr(request, &status, CHANNEL_CACHE_SECONDS);
}

static void on_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    (void)inode;
    channel_configure_file(file);
    fuse_reply_open(request, file);
}

static void on_read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset, struct fuse_file_info *file) {
    (void)inode, (void)file;
    const Content *content = fuse_req_userdata(request);
    size_t left = offset < content->size ? content->size - offset : 0;
    if (size > LARGEST_READ)
        fuse_reply_err(request, EIO);
    else
        fuse_reply_buf(request, content->bytes + (offset < content->header_size ? offset : HEAD_SIZE),
                       size < left ? size : left);
}

static int read_header(const char *path, Content *content) {
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0)
        return -1;
    uint64_t length = 0;
    int fits = read(descriptor, &length, sizeof length) == sizeof length && length < HEAD_SIZE - sizeof length;
    content->header_size = sizeof length + length;
    content->size = lseek(descriptor, 0, SEEK_END);
    memset(content->bytes, 0x3c, sizeof content->bytes);
    int whole = fits && pread(descriptor, content->bytes, content->header_size, 0) == content->header_size;
    close(descriptor);
    return whole ? 0 : -1;
}

int main(int argc, char **argv) {
    static Content content;
    if (argc != 3 || read_header(argv[1], &content) != 0) {
        fputs("usage: ceiling FILE.safetensors MOUNTPOINT\n", stderr);
        return 2;
    }
    const struct fuse_lowlevel_ops operations = {
        .init = on_init, .lookup = on_lookup, .getattr = on_getattr, .open = on_open, .read = on_read};
    char *options[] = {argv[0], "-o", CHANNEL_MOUNT_OPTIONS};
    struct fuse_args arguments = FUSE_ARGS_INIT(3, options);
    struct fuse_session *session = fuse_session_new(&arguments, &operations, sizeof operations, &content);
    if (!session || fuse_session_mount(session, argv[2]) != 0 || fuse_daemonize(0) != 0)
        return 3;
    cpu_set_t cpus;
    size_t cpu_count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
    return channel_serve(session, cpu_count, 0, NULL, NULL) != 0;
}

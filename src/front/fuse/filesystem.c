#include "front/fuse/filesystem.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK_BYTES = 4096, SECTOR_BYTES = 512, DOT_ENTRIES = 2, NANOSECONDS = 1000000000 };
#define MAX_VIEW_ID ((1ULL << (64 - NODE_BITS)) - 2)

/* Keeps its view alive until RELEASE, which comes after the last mapping is gone too. */
typedef struct Handle {
    struct Handle *next, **link;
    View *view;
    fuse_ino_t tracked; /* its inode, if its pages are */
    bool is_live;
    char *snapshot;
    size_t snapshot_length;
} Handle;

static fuse_ino_t inode_of(const View *view, Node node) {
    return (view_id(view) << NODE_BITS | node) + FUSE_ROOT_ID;
}

static Node node_of(fuse_ino_t inode) {
    return (inode - FUSE_ROOT_ID) & ((1ULL << NODE_BITS) - 1);
}

static Filesystem *filesystem_of(fuse_req_t request) {
    return fuse_req_userdata(request);
}

static Handle *handle_of(const struct fuse_file_info *file) {
    return (Handle *)(uintptr_t)file->fh;
}

/* NULL, after replying, if the view has expired. */
static View *find_view(fuse_req_t request, fuse_ino_t inode) {
    View *view = session_view_by_id(filesystem_of(request)->session, (inode - FUSE_ROOT_ID) >> NODE_BITS);
    if (!view)
        fuse_reply_err(request, ESTALE);
    return view;
}

/* Logs first, so that the cause is there when the client looks for it. */
static bool reply_if_failed(fuse_req_t request, Error *error, int number) {
    if (!error)
        return false;
    session_log(filesystem_of(request)->session, error);
    fuse_reply_err(request, number);
    return true;
}

static Error *describe(const Filesystem *filesystem, View *view, Node node, struct fuse_entry_param *entry) {
    NodeInfo info;
    TRY(view_stat(view, node, &info));
    mode_t permissions =
        (info.is_folder ? 0755 : 0644) & (info.is_private ? 0700 : readers_mask(info.readers, filesystem->group));
    int64_t modified = info.modified_ns > 0 ? info.modified_ns : 0;
    struct timespec time = {modified / NANOSECONDS, modified % NANOSECONDS};
    *entry = (struct fuse_entry_param){
        .ino = inode_of(view, node),
        .attr = {.st_ino = inode_of(view, node),
                 .st_mode = info.link ? S_IFLNK | 0777 : (info.is_folder ? S_IFDIR : S_IFREG) | permissions,
                 .st_nlink = 1, /* for a folder, this tells find that subfolders are not counted */
                 .st_uid = filesystem->owner,
                 .st_gid = filesystem->group,
                 .st_size = (off_t)info.size,
                 .st_blksize = BLOCK_BYTES,
                 .st_blocks = (blkcnt_t)divide_up(info.size, SECTOR_BYTES),
                 .st_atim = time,
                 .st_mtim = time,
                 .st_ctim = time},
        .attr_timeout = info.is_live ? 0 : CHANNEL_CACHE_SECONDS,
        .entry_timeout = CHANNEL_CACHE_SECONDS,
    };
    return NULL;
}

static void on_init(void *context, struct fuse_conn_info *connection) {
    Filesystem *filesystem = context;
    channel_configure(connection);
    if (filesystem->tuning)
        fuse_apply_conn_info_opts(filesystem->tuning, connection);
}

static Error *describe_view(const Filesystem *filesystem, const char *name, struct fuse_entry_param *entry) {
    AUTO(view) View *view = NULL;
    TRY_IN(session_view_named(filesystem->session, name, &view), "%s", name);
    if (view_id(view) > MAX_VIEW_ID)
        return error_new("%s: this mount has used all its inode numbers; mount again", name);
    TRY(describe(filesystem, view, ROOT_NODE, entry));
    /* Each use must reach us: it keeps the view alive, and later the name may mean another view. */
    entry->entry_timeout = 0;
    return NULL;
}

static void on_lookup(fuse_req_t request, fuse_ino_t folder, const char *name) {
    AUTO(view) View *view = find_view(request, folder);
    if (!view)
        return;
    /* Left as it is, the entry says that the name stays absent. */
    struct fuse_entry_param entry = {.entry_timeout = CHANNEL_CACHE_SECONDS};
    Node node;
    if (view_lookup(view, node_of(folder), name, &node)) {
        if (reply_if_failed(request, describe(filesystem_of(request), view, node, &entry), EIO))
            return;
    } else if (folder == FUSE_ROOT_ID && *name == '@') {
        if (reply_if_failed(request, describe_view(filesystem_of(request), name, &entry), ENOENT))
            return;
    } else if (node_of(folder) == ROOT_NODE && *name == '@') {
        session_log(
            filesystem_of(request)->session,
            error_new("%s: views do not nest; join their options in one name, as in @last:3@weights:ramp", name));
    }
    fuse_reply_entry(request, &entry);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    AUTO(view) View *view = find_view(request, inode);
    struct fuse_entry_param entry = {0};
    if (!view || reply_if_failed(request, describe(filesystem_of(request), view, node_of(inode), &entry), EIO))
        return;
    if (file && handle_of(file)->is_live)
        entry.attr.st_size = (off_t)handle_of(file)->snapshot_length;
    fuse_reply_attr(request, &entry.attr, entry.attr_timeout);
}

static void on_readlink(fuse_req_t request, fuse_ino_t inode) {
    AUTO(view) View *view = find_view(request, inode);
    NodeInfo info;
    if (!view || reply_if_failed(request, view_stat(view, node_of(inode), &info), EIO))
        return;
    if (info.link)
        fuse_reply_readlink(request, info.link);
    else
        fuse_reply_err(request, EINVAL);
}

static Error *open_handle(Filesystem *filesystem, View *view, Node node, struct fuse_file_info *file) {
    NodeInfo info;
    TRY(view_stat(view, node, &info));
    Handle opened = {.is_live = info.is_live};
    if (info.is_live)
        TRY(view_snapshot(view, node, &opened.snapshot, &opened.snapshot_length));
    Handle *handle = malloc(sizeof *handle);
    if (!handle) {
        free(opened.snapshot);
        return error_no_memory();
    }
    *handle = opened;
    handle->view = view_retain(view);
    if (!info.is_live && pages_note_open(&filesystem->pages, inode_of(view, node), view_id(view), info.size))
        handle->tracked = inode_of(view, node);

    pthread_mutex_lock(&filesystem->lock);
    handle->link = &filesystem->handles;
    handle->next = filesystem->handles;
    if (handle->next)
        handle->next->link = &handle->next;
    filesystem->handles = handle;
    pthread_mutex_unlock(&filesystem->lock);

    file->fh = (uintptr_t)handle;
    file->direct_io = info.is_live;
    if (!info.is_live)
        channel_configure_file(file);
    return NULL;
}

static void close_handle(Filesystem *filesystem, Handle *handle) {
    pthread_mutex_lock(&filesystem->lock);
    *handle->link = handle->next;
    if (handle->next)
        handle->next->link = handle->link;
    pthread_mutex_unlock(&filesystem->lock);
    if (handle->tracked)
        pages_note_close(&filesystem->pages, handle->tracked);
    view_release(handle->view);
    free(handle->snapshot);
    free(handle);
}

static void on_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    if ((file->flags & O_ACCMODE) != O_RDONLY || file->flags & O_TRUNC) {
        fuse_reply_err(request, EROFS);
        return;
    }
    Filesystem *filesystem = filesystem_of(request);
    AUTO(view) View *view = find_view(request, inode);
    if (!view || reply_if_failed(request, open_handle(filesystem, view, node_of(inode), file), EIO))
        return;
    /* No RELEASE follows a reply that the kernel did not take. */
    if (fuse_reply_open(request, file) != 0)
        close_handle(filesystem, handle_of(file));
}

static void on_release(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    (void)inode;
    close_handle(filesystem_of(request), handle_of(file));
    fuse_reply_err(request, 0);
}

static Error *send_segments(void *request, const struct iovec *segments, int count) {
    fuse_reply_iov(request, segments, count);
    return NULL;
}

static Error *send_snapshot(fuse_req_t request, const Handle *handle, uint64_t offset, size_t size) {
    offset = min_u64(offset, handle->snapshot_length);
    size = min_u64(size, handle->snapshot_length - offset);
    char *copy = malloc(size + 1);
    if (!copy)
        return error_no_memory();
    if (size)
        memcpy(copy, handle->snapshot + offset, size);
    fuse_reply_buf(request, copy, size);
    free(copy);
    return NULL;
}

/* RELEASE may overtake this call as soon as the kernel has the reply, so the reply borrows nothing from the handle. */
static void on_read(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset, struct fuse_file_info *file) {
    const Handle *handle = handle_of(file);
    AUTO(view) View *view = view_retain(handle->view);
    Error *error = handle->is_live ? send_snapshot(request, handle, (uint64_t)offset, size)
                                   : view_read(view, node_of(inode), (uint64_t)offset, size, send_segments, request);
    reply_if_failed(request, error, EIO);
}

/* The entry at a position of a listing that starts with "." and "..". The name is empty past the last. */
static Error *describe_position(const Filesystem *filesystem, View *view, Node folder, uint64_t position,
                                char name[NAME_MAX + 1], struct fuse_entry_param *entry) {
    if (position >= DOT_ENTRIES) {
        Node node;
        if (view_child(view, folder, position - DOT_ENTRIES, name, &node))
            return describe(filesystem, view, node, entry);
        *name = '\0';
        return NULL;
    }
    NodeInfo info;
    TRY(view_stat(view, folder, &info));
    fuse_ino_t parent = folder == ROOT_NODE ? FUSE_ROOT_ID : inode_of(view, info.parent);
    *entry =
        (struct fuse_entry_param){.attr = {.st_ino = position ? parent : inode_of(view, folder), .st_mode = S_IFDIR}};
    stpcpy(name, position ? ".." : ".");
    return NULL;
}

static void list_folder(fuse_req_t request, View *view, Node folder, size_t size, off_t position, bool with_details) {
    char *buffer = malloc(size);
    Error *error = buffer ? NULL : error_no_memory();
    size_t used = 0;
    while (buffer) {
        char name[NAME_MAX + 1] = "";
        struct fuse_entry_param entry;
        error = describe_position(filesystem_of(request), view, folder, (uint64_t)position++, name, &entry);
        if (error || !*name)
            break;
        size_t length = with_details
                            ? fuse_add_direntry_plus(request, buffer + used, size - used, name, &entry, position)
                            : fuse_add_direntry(request, buffer + used, size - used, name, &entry.attr, position);
        if (length > size - used)
            break;
        used += length;
    }
    if (!reply_if_failed(request, error, EIO))
        fuse_reply_buf(request, buffer, used);
    free(buffer);
}

static void on_readdir(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset, struct fuse_file_info *file) {
    list_folder(request, handle_of(file)->view, node_of(inode), size, offset, false);
}

/* An entry's type takes a view_stat anyway, so its details cost nothing and save a look-up. */
static void on_readdirplus(fuse_req_t request, fuse_ino_t inode, size_t size, off_t offset,
                           struct fuse_file_info *file) {
    list_folder(request, handle_of(file)->view, node_of(inode), size, offset, true);
}

static void on_statfs(fuse_req_t request, fuse_ino_t inode) {
    (void)inode;
    AUTO(view) View *root = session_root(filesystem_of(request)->session);
    /* df hides a filesystem of no blocks. */
    struct statvfs usage = {.f_bsize = BLOCK_BYTES,
                            .f_frsize = BLOCK_BYTES,
                            .f_blocks = max_u64(1, divide_up(view_size(root), BLOCK_BYTES)),
                            .f_namemax = NAME_MAX};
    fuse_reply_statfs(request, &usage);
}

Filesystem filesystem_make(Session *session, struct fuse_conn_info_opts *tuning) {
    return (Filesystem){
        session, tuning, geteuid(), getegid(), PTHREAD_MUTEX_INITIALIZER, NULL, {.lock = PTHREAD_MUTEX_INITIALIZER}};
}

const struct fuse_lowlevel_ops *filesystem_operations(void) {
    static const struct fuse_lowlevel_ops operations = {
        .init = on_init,
        .lookup = on_lookup,
        .getattr = on_getattr,
        .readlink = on_readlink,
        .open = on_open,
        .read = on_read,
        .release = on_release,
        .opendir = on_open,
        .readdir = on_readdir,
        .readdirplus = on_readdirplus,
        .releasedir = on_release,
        .statfs = on_statfs,
    };
    return &operations;
}

void filesystem_close_handles(Filesystem *filesystem) {
    while (filesystem->handles)
        close_handle(filesystem, filesystem->handles);
}

/* A session's views as FUSE operations. An inode number is a view's id and a node, so there is no table of them. */
#pragma once

#include "flow/session/session.h"
#include "front/fuse/channel.h"
#include "front/fuse/pages.h"

#include <pthread.h>

/* The user data of the FUSE session. */
typedef struct {
    Session *session;
    struct fuse_conn_info_opts *tuning; /* from -o; may be NULL */
    uid_t owner;
    gid_t group;
    pthread_mutex_t lock;
    struct Handle *handles; /* open files and folders */
    ServedPages pages;      /* its fuse is set once there is one */
} Filesystem;

Filesystem filesystem_make(Session *session, struct fuse_conn_info_opts *tuning);
const struct fuse_lowlevel_ops *filesystem_operations(void);
/* The kernel drops the RELEASE requests that are still queued when the mount goes. */
void filesystem_close_handles(Filesystem *filesystem);

/* How avgfs talks to the kernel: mount settings and the request loop. It needs libfuse alone, so that the benchmark's
 * ceiling can run with exactly the same. */
#pragma once

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>
#include <stdbool.h>

#define CHANNEL_MOUNT_OPTIONS "ro,nosuid,nodev,default_permissions"
/* For names and attributes that never change. */
#define CHANNEL_CACHE_SECONDS 86400.0

/* These two are for the init handler, and for opening a file whose bytes never change. */
void channel_configure(struct fuse_conn_info *connection);
void channel_configure_file(struct fuse_file_info *file);

/* Serves until the mount is gone, on the calling thread and on more as the load asks, up to worker_limit (0 for the
 * default); none ends early. on_ready, which may be NULL, runs once the kernel's first request is answered. Returns 0,
 * or an errno after which other threads may still be serving, so that the process must exit. */
int channel_serve(struct fuse_session *fuse, size_t cpus, size_t worker_limit, void (*on_ready)(void *), void *context);

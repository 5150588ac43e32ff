/* The process that serves a mount. A first SIGTERM or SIGINT detaches it lazily, and a second ends it. */
#pragma once

#include "flow/session/session.h"

/* {0} is the default. */
typedef struct {
    Strings fuse_options;
    size_t worker_limit;
    bool foreground, auto_unmount;
    int janitor;    /* with auto_unmount, the line from janitor_start */
    bool shared;    /* with other users */
    bool temporary; /* the mount and its mount point go when the process that started the daemon does */
    bool silent;    /* libfuse and fusermount3 print nothing, since the caller can do without a mount */
} DaemonSettings;

/* Takes a -o option, "name" or "name=value", if it belongs to FUSE or to mount(8). */
MUST_USE Error *daemon_take_option(Arena *arena, DaemonSettings *settings, const char *option, bool *taken);
/* NULL in a build without FUSE. */
const char *daemon_fuse_version(void);

/* Mounts, and calls on_ready in this process once the mount answers. Returns then, or with foreground when the mount is
 * gone. The caller has started no thread, and still owns the session. */
MUST_USE Error *daemon_run(Session *session, const DaemonSettings *settings, const char *source, const char *point,
                           void (*on_ready)(void *), void *context);

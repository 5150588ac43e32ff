/* Takes the daemon's place in a build with FUSE=0. */
#include "front/fuse/daemon.h"
#include "front/fuse/mount_table.h"

const char *daemon_fuse_version(void) {
    return NULL;
}

Error *daemon_run(Session *session, const DaemonSettings *settings, const char *source, const char *point,
                  void (*on_ready)(void *), void *context) {
    (void)session, (void)settings, (void)source, (void)on_ready, (void)context;
    return mount_refusal(error_new("this avgfs was built without FUSE"), point);
}

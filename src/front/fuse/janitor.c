#include "front/fuse/janitor.h"
#include "core/base/disk.h"
#include "front/fuse/mount_table.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

typedef struct {
    const char *point;
    dev_t device;
} Charge;

/* The table comes first: under an automounter, touching a point that was unmounted would mount it again. */
static Error *clear_if_dead(void *context) {
    const Charge *charge = context;
    AUTO(arena) Arena *arena = arena_new();
    Mount mount;
    TRY(mount_find(arena, charge->point, &mount));
    bool is_ours = mount.is_avgfs && mount.device == charge->device;
    return is_ours && mount_is_dead(charge->point) ? mount_remove(&mount, true) : NULL;
}

/* It outlasts the signals that end a job, and holds neither the caller's pipes nor its folder. */
static _Noreturn void keep_watch(const char *point, int line) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int stream = STDIN_FILENO; null >= 0 && stream <= STDERR_FILENO; stream++)
        dup2(null, stream);
    Charge charge = {.point = point};
    char end;
    if (!chdir("/") && read(line, &charge.device, sizeof charge.device) == sizeof charge.device &&
        read(line, &end, 1) == 0)
        error_free(arena_guard(clear_if_dead, &charge));
    _exit(0);
}

Error *janitor_start(const char *point, int *line) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return error_system("cannot start the process of auto_unmount");
    AUTO(descriptor) int reader = ends[0];
    pid_t child = fork();
    if (child > 0) {
        *line = ends[1];
        return NULL;
    }
    Error *error = child ? error_system("cannot start the process of auto_unmount") : NULL;
    close(ends[1]);
    if (!error)
        keep_watch(point, reader);
    return error;
}

void janitor_tell(int line, dev_t device) {
    /* If the janitor was killed, the mount is still of use. */
    if (write(line, &device, sizeof device) < 0)
        return;
}

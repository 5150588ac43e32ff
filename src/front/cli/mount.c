#include "core/base/disk.h"
#include "front/cli/cli.h"
#include "front/fuse/janitor.h"
#include "front/fuse/mount_table.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#define LAST_OPERAND "The last path is the mount point: name a new or empty folder."

typedef struct {
    const Invocation *invocation;
    const char *load_path;
} Announcement;

static Error *check_not_mounted(Arena *arena, const char *point) {
    Mount mount;
    TRY(mount_find(arena, point, &mount));
    Text word = {.arena = arena};
    text_shell_word(&word, point);
    if (mount.type && mount_is_dead(point))
        return error_new("a dead mount is in the way\nTo clear it: %s %s",
                         mount.is_avgfs ? "avgfs unmount" : "fusermount3 -uz", text_string(&word));
    if (mount.is_avgfs)
        return error_new("it is already mounted\nTo end that mount: avgfs unmount %s", text_string(&word));
    return NULL;
}

static Error *check_covers_none(Arena *arena, const char *point, Strings paths) {
    FOR_EACH (path, paths)
        if (path_within(disk_resolve(arena, *path), point) || path_within(path_absolute(arena, *path), point))
            return error_new("it would cover the source %s\n" LAST_OPERAND, *path);
    return NULL;
}

static Error *check_mount_point(const Invocation *invocation, const char *point) {
    TRY(check_not_mounted(invocation->arena, point));
    TRY(check_covers_none(invocation->arena, point, invocation->request.sources));
    struct stat status;
    if (stat(point, &status))
        return errno == ENOENT ? NULL : error_system("cannot reach it");
    if (!S_ISDIR(status.st_mode))
        return error_new("it is not a folder\n" LAST_OPERAND);
    return disk_list(invocation->arena, point).count ? error_new("it is not empty\n" LAST_OPERAND) : NULL;
}

Error *cli_open_for_mount(Invocation *invocation, const char *point, Session **session) {
    Error *error = check_mount_point(invocation, point);
    if (error)
        return mount_refusal(error, point);
    if (invocation->daemon.auto_unmount)
        TRY(janitor_start(point, &invocation->daemon.janitor));
    invocation->request.mount_point = point;
    invocation->request.shared = invocation->daemon.shared;
    TRY(session_open(&invocation->request, session));
    error = check_covers_none(invocation->arena, point, session_source_paths(*session, invocation->arena));
    return error ? mount_refusal(error, point) : NULL;
}

static void announce(void *context) {
    const Announcement *announcement = context;
    const Invocation *invocation = announcement->invocation;
    if (invocation->request.options.follow)
        cli_announce(invocation, "The path to load is in",
                     path_join(invocation->arena, invocation->request.mount_point, "latest"));
    else
        cli_announce(invocation, "Load", announcement->load_path);
}

/* Holds no view on return, since the daemon closes the session. */
static const char *describe_root(const Invocation *invocation, Session *session) {
    AUTO(view) View *root = session_root(session);
    cli_describe(invocation, root);
    return path_join(invocation->arena, invocation->request.mount_point, view_load_path(root));
}

Error *cli_mount(const Invocation *invocation, Session *session, const char **load_path) {
    Announcement announcement = {invocation, *load_path = describe_root(invocation, session)};
    /* mount -a takes an fstab line as done when it finds the line's source in the mount table. */
    const char *source = path_absolute(invocation->arena, invocation->request.sources.items[0]);
    return daemon_run(session, &invocation->daemon, source, invocation->request.mount_point, announce, &announcement);
}

Error *command_mount(Invocation *invocation) {
    const char *point = disk_resolve(invocation->arena, invocation->target), *load_path;
    AUTO(session) Session *session = NULL;
    TRY(cli_open_for_mount(invocation, point, &session));
    bool existed = !access(point, F_OK);
    Error *error = disk_make_folder(invocation->arena, point);
    if (error)
        return mount_refusal(error, point);
    error = cli_mount(invocation, session, &load_path);
    if (error && !existed)
        rmdir(point);
    return error;
}

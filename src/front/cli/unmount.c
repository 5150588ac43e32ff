#include "core/base/disk.h"
#include "front/cli/cli.h"
#include "front/fuse/mount_table.h"

#include <errno.h>

static Error *explain_busy(Arena *arena, const Mount *mount, Error *error) {
    Strings holders = mount_holders(arena, mount);
    if (!holders.count && error_number(error) != EBUSY)
        return error;
    error_free(error);
    error = error_new("cannot unmount %s: it is busy", mount->point);
    FOR_EACH (holder, holders)
        error = error_hint(error, "  %s", *holder);
    Text word = {.arena = arena};
    text_shell_word(&word, mount->point);
    return error_hint(error, "To detach it now, and let open files finish: avgfs unmount --lazy %s",
                      text_string(&word));
}

Error *command_unmount(Invocation *invocation) {
    Mount mount;
    TRY(mount_find(invocation->arena, disk_resolve(invocation->arena, invocation->target), &mount));
    if (!mount.type)
        return error_new("%s is not an avgfs mount: nothing is mounted there", invocation->target);
    if (!mount.is_avgfs)
        return error_new("%s is not an avgfs mount: its type is %s", invocation->target, mount.type);
    Error *error = mount_remove(&mount, invocation->flags[FLAG_LAZY]);
    if (!error || invocation->flags[FLAG_LAZY])
        return error;
    if (!mount_is_dead(mount.point))
        return explain_busy(invocation->arena, &mount, error);
    /* Those who hold a dead mount have nothing left to lose. */
    error_free(error);
    return mount_remove(&mount, true);
}

#include "front/fuse/mount_table.h"
#include "core/base/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

/* The mount table spells a space, tab, newline or backslash as \ooo. */
static const char *escape_point(Arena *arena, const char *point) {
    Text text = {.arena = arena};
    for (; *point; point++)
        text_format(&text, strchr(" \t\n\\", *point) ? "\\%03o" : "%c", *point);
    return text_string(&text);
}

static const char *field_of(const char *line, unsigned index) {
    for (; index && line; index--)
        line = (line = strchr(line, ' ')) ? line + 1 : NULL;
    return line ? line : "";
}

static dev_t parse_device(const char *field, int base) {
    char *rest;
    unsigned long major_number = strtoul(field, &rest, base);
    return *rest == ':' ? makedev(major_number, strtoul(rest + 1, NULL, base)) : 0;
}

/* A line is: ID PARENT MAJOR:MINOR ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS */
Error *mount_find(Arena *arena, const char *point, Mount *mount) {
    *mount = (Mount){.point = point};
    Text table = {.arena = arena};
    TRY(disk_read(AT_FDCWD, "/proc/self/mountinfo", &table));
    const char *wanted = arena_format(arena, "%s ", escape_point(arena, point));
    for (char *rest = table.data, *line; (line = strsep(&rest, "\n"));) {
        const char *type = strstr(line, " - ");
        if (!type || !string_starts(field_of(line, 4), wanted))
            continue;
        type += strlen(" - ");
        mount->type = arena_substring(arena, type, strcspn(type, " "));
        mount->device = parse_device(field_of(line, 2), 10);
        mount->is_avgfs = string_equal(mount->type, "fuse." MOUNT_SUBTYPE);
    }
    return NULL;
}

/* stat would be answered from the kernel's cache. */
bool mount_is_dead(const char *path) {
    struct statfs usage;
    return statfs(path, &usage) && (errno == ENOTCONN || errno == ECONNABORTED);
}

static int spawn_fusermount(const char *point, bool lazily, int messages, pid_t *child) {
    posix_spawn_file_actions_t actions;
    int number = posix_spawn_file_actions_init(&actions);
    if (number)
        return number;
    char *words[] = {"fusermount3", lazily ? "-uz" : "-u", "--", (char *)point, NULL};
    number = posix_spawn_file_actions_adddup2(&actions, messages, STDERR_FILENO);
    if (!number)
        number = posix_spawnp(child, words[0], &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return number;
}

static Error *run_fusermount(const char *point, bool lazily) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
        return error_system("cannot run fusermount3");
    AUTO(descriptor) int reader = ends[0];
    AUTO(descriptor) int writer = ends[1];
    pid_t child = 0;
    int status;
    if ((errno = spawn_fusermount(point, lazily, writer, &child)) || waitpid(child, &status, 0) < 0)
        return error_system("cannot run fusermount3 (package fuse3)");
    if (status == 0)
        return NULL;
    char message[1024] = "";
    if (read(reader, message, sizeof message - 1) <= 0)
        return error_new("fusermount3 failed");
    return error_new("%.*s", (int)strcspn(message, "\n"), message);
}

Error *mount_remove(const Mount *mount, bool lazily) {
    if (!umount2(mount->point, UMOUNT_NOFOLLOW | (lazily ? MNT_DETACH : 0)))
        return NULL;
    if (errno != EPERM)
        return error_system("cannot unmount %s", mount->point);
    TRY_IN(run_fusermount(mount->point, lazily), "cannot unmount %s", mount->point);
    return NULL;
}

/* A line is: ADDRESSES PERMISSIONS OFFSET MAJOR:MINOR INODE PATH */
static bool maps_device(Arena *arena, const char *process, dev_t device) {
    Text maps = {.arena = arena};
    error_free(disk_read(AT_FDCWD, path_join(arena, process, "maps"), &maps));
    for (char *rest = maps.data, *line; (line = strsep(&rest, "\n"));)
        if (parse_device(field_of(line, 3), 16) == device)
            return true;
    return false;
}

/* NULL if the process does not hold the mount. */
static const char *describe_hold(const char *process, const Mount *mount) {
    AUTO(arena) Arena *arena = arena_new();
    if (disk_has_open(process, mount->point))
        return "has a file open";
    if (maps_device(arena, process, mount->device))
        return "has a file mapped";
    return disk_link_within(path_join(arena, process, "cwd"), mount->point) ? "works in it" : NULL;
}

Strings mount_holders(Arena *arena, const Mount *mount) {
    Strings holders = {0}, names = disk_list(arena, "/proc");
    FOR_EACH (name, names) {
        int64_t pid;
        const char *process = path_join(arena, "/proc", *name);
        const char *hold = string_to_count(*name, &pid) ? describe_hold(process, mount) : NULL;
        if (!hold)
            continue;
        Text text = {.arena = arena};
        error_free(disk_read(AT_FDCWD, path_join(arena, process, "comm"), &text));
        const char *command = text_string(&text);
        VEC_PUSH(arena, &holders,
                 arena_format(arena, "process %s (%.*s) %s", *name, (int)strcspn(command, "\n"), command, hold));
    }
    return holders;
}

Error *mount_refusal(Error *error, const char *point) {
    error = error_context(error, "cannot mount on %s", point);
    return error_with_cause(error_hint(error, "To write the average out, with no mount: avgfs export SOURCE... DEST"),
                            CAUSE_CANNOT_MOUNT);
}

/* Beside DEST, a running export has the folder .DEST.avgfs-tmp-XXXXXX. Nothing here relies on more than mkdir and
 * rename being atomic, which holds on NFS. */
#include "core/base/disk.h"
#include "flow/export/job_private.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define LOCK_FILE "lock"
#define TURN_SUFFIX OWN_PREFIX "turn"
enum { TURN_TRIES = 3000, TURN_PAUSE_MICROSECONDS = 20000 };

char *staging_path(const Job *job, const char *suffix) {
    const char *destination = job->export->destination;
    return path_join(job->arena, path_folder(job->arena, destination),
                     arena_format(job->arena, ".%s.avgfs-%s", path_base(destination), suffix));
}

Strings staging_find(const Job *job, const char *prefix) {
    const char *folder = path_folder(job->arena, job->export->destination),
               *start = path_base(staging_path(job, prefix));
    Strings found = {0}, names = disk_list(job->arena, folder);
    FOR_EACH (name, names)
        if (string_starts(*name, start))
            VEC_PUSH(job->arena, &found, path_join(job->arena, folder, *name));
    return found;
}

static void remove_if_abandoned(const Job *job, const char *path) {
    const char *lock_path = path_join(job->arena, path, LOCK_FILE),
               *aside = path_join(job->arena, job->own.path, "abandoned");
    int lock = open(lock_path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    struct stat held, named;
    /* By now the name may be another export's. */
    bool is_abandoned = lock >= 0 && !flock(lock, LOCK_EX | LOCK_NB) && !fstat(lock, &held) &&
                        !disk_stat(AT_FDCWD, lock_path, 0, &named) && held.st_ino == named.st_ino;
    /* Moved first: should locks not reach between machines, a live owner then fails instead of publishing remains. */
    bool taken = is_abandoned && !rename(path, aside);
    descriptor_cleanup(&lock);
    if (taken)
        disk_remove(aside);
}

static Error *create(const Job *job, char *pattern, Staging *staging) {
    staging->path = mkdtemp(pattern);
    if (!staging->path || (staging->folder = open(staging->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        (staging->lock = openat(staging->folder, "unlocked", O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0)
        return error_system("cannot create a folder in %s", path_folder(job->arena, job->export->destination));
    if (!flock(staging->lock, LOCK_EX | LOCK_NB))
        renameat(staging->folder, "unlocked", staging->folder, LOCK_FILE);
    return NULL;
}

Error *staging_create(Job *job) {
    if (job->own.path)
        return NULL;
    Strings earlier = staging_find(job, OWN_PREFIX);
    TRY(create(job, staging_path(job, OWN_PREFIX "XXXXXX"), &job->own));
    FOR_EACH (path, earlier)
        remove_if_abandoned(job, *path);
    return NULL;
}

/* Renaming a folder onto one that is not empty fails, on every filesystem. */
Error *staging_take_turn(Job *job) {
    TRY(create(job, path_join(job->arena, job->own.path, "XXXXXX"), &job->turn));
    const char *turn = staging_path(job, TURN_SUFFIX);
    for (int tries = 0; rename(job->turn.path, turn); tries++) {
        if (errno != ENOTEMPTY && errno != EEXIST)
            return error_system("cannot create %s", turn);
        if (tries == TURN_TRIES)
            return error_because(CAUSE_IO, "another export is moving its result there\nIf none is running, delete %s",
                                 turn);
        TRY(export_check_cancelled(job->export));
        usleep(TURN_PAUSE_MICROSECONDS);
        remove_if_abandoned(job, turn);
    }
    job->held_turn = turn;
    return NULL;
}

void staging_remove_all(Job *job) {
    if (job->held_turn)
        rename(job->held_turn, job->turn.path);
    /* NFS cannot remove a folder with an open file in it. */
    const int descriptors[] = {job->turn.lock, job->turn.folder, job->own.lock, job->own.folder};
    for (size_t i = 0; i < COUNT_OF(descriptors); i++)
        descriptor_cleanup(&descriptors[i]);
    if (job->own.path)
        disk_remove(job->own.path);
}

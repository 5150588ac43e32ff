/* Refusing an export that cannot fit, before it has read its sources or filled a disk that others need. */
#include "core/base/disk.h"
#include "flow/export/job_private.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SECTOR_BYTES = 512 };

uint64_t room_free_bytes(const char *folder) {
    struct statvfs disk;
    if (statvfs(folder, &disk) || !disk.f_blocks)
        return UINT64_MAX;
    return (uint64_t)(geteuid() ? disk.f_bavail : disk.f_bfree) * disk.f_frsize;
}

static uint64_t unwritten_bytes(const Manifest *manifest, const char *staging) {
    uint64_t total = 0;
    FOR_EACH (item, manifest->items) {
        char path[2 * PATH_MAX];
        struct stat status = {0};
        if (staging && snprintf(path, sizeof path, "%s/%s", staging, item->path) > 0)
            disk_stat(AT_FDCWD, path, 0, &status);
        total += item->size - min_u64(item->size, (uint64_t)status.st_blocks * SECTOR_BYTES);
    }
    return total;
}

Error *room_check(Job *job, const char *staging) {
    const char *folder = path_folder(job->arena, job->export->destination);
    if (unwritten_bytes(&job->manifest, NULL) <= room_free_bytes(folder))
        return NULL;
    /* That frees what killed exports have left. */
    TRY(staging_create(job));
    /* In this order, what other parts write meanwhile is never counted twice. */
    uint64_t room = room_free_bytes(folder), needed = unwritten_bytes(&job->manifest, staging);
    if (needed <= room)
        return NULL;
    Error *error = error_because(CAUSE_NO_RESOURCES,
                                 "No space left on device: it needs %s, and %s has %s free\n"
                                 "Make room or name a DEST on another disk. A mount needs no space.",
                                 size_to_string(job->arena, needed), folder, size_to_string(job->arena, room));
    return job->export->force ? error_hint(error, "With --force, the earlier export stays until the new one is whole.")
                              : error;
}

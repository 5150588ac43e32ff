/* Beside DEST, a running export has the folder .DEST.avgfs-tmp-XXXXXX, and the parts of one share
 * .DEST.avgfs-parts-N-HASH. Parts rely on nothing but mkdir and rename being atomic, which holds on NFS. */
#include "core/base/disk.h"
#include "flow/export/export.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#define OWN_PREFIX "tmp-"
#define PARTS_PREFIX "parts-"
#define LOCK_FILE "lock"

/* A folder of this process alone. Its lock, where the filesystem has locks, tells that the process lives. */
typedef struct {
    const char *path;
    int folder, lock;
} Staging;

static char *staging_path(Arena *arena, const Export *export, const char *suffix) {
    return path_join(arena, path_folder(arena, export->destination),
                     arena_format(arena, ".%s.avgfs-%s", path_base(export->destination), suffix));
}

static Strings find_stagings(Arena *arena, const Export *export, const char *prefix) {
    const char *folder = path_folder(arena, export->destination),
               *start = path_base(staging_path(arena, export, prefix));
    Strings found = {0}, names = disk_list(arena, folder);
    FOR_EACH (name, names)
        if (string_starts(*name, start))
            VEC_PUSH(arena, &found, path_join(arena, folder, *name));
    return found;
}

static void staging_cleanup(Staging *staging) {
    /* NFS cannot remove a folder with an open file in it. */
    descriptor_cleanup(&staging->lock);
    descriptor_cleanup(&staging->folder);
    if (staging->path)
        disk_remove(staging->path);
}

static void remove_if_abandoned(Arena *arena, const char *path, const Staging *own) {
    int lock = open(path_join(arena, path, LOCK_FILE), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    /* Moved first: should locks not reach between machines, a live owner then fails instead of publishing remains. */
    const char *aside = path_join(arena, own->path, "abandoned");
    bool taken = lock >= 0 && !flock(lock, LOCK_EX | LOCK_NB) && !rename(path, aside);
    descriptor_cleanup(&lock);
    if (taken)
        disk_remove(aside);
}

static Error *staging_create(Arena *arena, const Export *export, Staging *staging) {
    Strings earlier = find_stagings(arena, export, OWN_PREFIX);
    staging->path = mkdtemp(staging_path(arena, export, OWN_PREFIX "XXXXXX"));
    if (!staging->path || (staging->folder = open(staging->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_system("cannot create a folder in %s", path_folder(arena, export->destination));
    staging->lock = openat(staging->folder, "unlocked", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (staging->lock >= 0 && !flock(staging->lock, LOCK_EX | LOCK_NB))
        renameat(staging->folder, "unlocked", staging->folder, LOCK_FILE);
    FOR_EACH (path, earlier)
        remove_if_abandoned(arena, *path, staging);
    return NULL;
}

static Error *export_whole(Arena *arena, const Export *export, Manifest *manifest) {
    AUTO(staging) Staging staging = {NULL, -1, -1};
    TRY(staging_create(arena, export, &staging));
    TRY(manifest_write_share(manifest, export, staging.folder));
    TRY(manifest_seal(manifest, export->view, staging.folder));
    return destination_publish(arena, export, staging.path);
}

/* Everything that decides the bytes and how they are shared out. */
static Text describe_job(Arena *arena, const Export *export, const Manifest *manifest) {
    uLong files = 0;
    FOR_EACH (item, manifest->items) {
        files = crc32_z(files, (const Bytef *)item->path, strlen(item->path) + 1);
        files = crc32_z(files, (const Bytef *)&item->size, sizeof item->size);
    }
    Text job = {.arena = arena};
    text_format(&job, "avgfs " AVGFS_VERSION ", files %08lx\n", files);
    text_add(&job, export->recipe);
    return job;
}

static const char *marker_name(Arena *arena, uint64_t part) {
    return arena_format(arena, "done-%" PRIu64, part);
}

/* A marker holds the job in full, so that not even equal hashes mix two; then CRCs, witnesses and visit times. */
static Error *write_marker(Arena *arena, const Export *export, const Manifest *manifest, const Text *job, int folder) {
    Text marker = {.arena = arena};
    text_append(&marker, job->data, job->length);
    for (uint64_t i = 0; i < manifest->crc_count; i++)
        text_little_endian(&marker, manifest->crcs[i], sizeof(uint32_t));
    for (size_t i = 0; i < COUNT_OF(manifest->witnesses); i++)
        text_little_endian(&marker, manifest->witnesses[i], sizeof(uint64_t));
    text_little_endian(&marker, (uint64_t) export->visit_times->started_ns, sizeof(int64_t));
    text_little_endian(&marker, (uint64_t) export->visit_times->newest_change_ns, sizeof(int64_t));
    const char *name = marker_name(arena, export->part), *draft = arena_format(arena, "draft-%" PRIu64, export->part);
    TRY(disk_write(folder, draft, marker.data, marker.length));
    return renameat(folder, draft, folder, name) ? error_system("cannot write %s", name) : disk_sync(folder, ".");
}

static Error *merge_marker(Manifest *manifest, VisitTimes *times, const Text *job, int folder, uint64_t part) {
    AUTO(arena) Arena *arena = arena_new();
    Text marker = {.arena = arena};
    TRY(disk_read(folder, marker_name(arena, part), &marker));
    if (marker.length !=
            job->length + manifest->crc_count * sizeof(uint32_t) + sizeof manifest->witnesses + 2 * sizeof(int64_t) ||
        !string_starts(text_string(&marker), text_string(job)))
        return error_new("part %" PRIu64 " was written for another recipe", part);
    const char *field = text_string(&marker) + job->length;
    for (uint64_t i = 0; i < manifest->crc_count; i++, field += sizeof(uint32_t))
        manifest->crcs[i] |= load_little_endian(field, sizeof(uint32_t));
    for (size_t i = 0; i < COUNT_OF(manifest->witnesses); i++, field += sizeof(uint64_t))
        TRY(manifest_check_witness(manifest, folder, load_little_endian(field, sizeof(uint64_t))));
    int64_t started = (int64_t)load_little_endian(field, sizeof(int64_t)),
            changed = (int64_t)load_little_endian(field + sizeof(int64_t), sizeof(int64_t));
    if (started < times->started_ns)
        times->started_ns = started;
    if (changed > times->newest_change_ns)
        times->newest_change_ns = changed;
    return NULL;
}

static Error *seal_parts(const Export *export, Manifest *manifest, const Text *job, int folder) {
    VisitTimes times = {.started_ns = INT64_MAX};
    for (uint64_t part = 0; part < export->part_count; part++)
        TRY(merge_marker(manifest, &times, job, folder, part));
    /* The recipe's fingerprints do not cover chunk files. */
    if (times.newest_change_ns > times.started_ns)
        return error_because(CAUSE_SOURCE_CHANGED,
                             "a source's chunks changed after the first part began, so the parts may not agree");
    return manifest_seal(manifest, export->view, folder);
}

/* Several parts may get here at once. The one that moves the shared folder away publishes it. */
static Error *finish_parts(Arena *arena, const Export *export, Manifest *manifest, const Text *job, const char *shared,
                           int folder) {
    Error *error = seal_parts(export, manifest, job, folder);
    if (error)
        return error_hint(error, "To start again, delete %s and run every part.", shared);
    AUTO(staging) Staging staging = {NULL, -1, -1};
    TRY(staging_create(arena, export, &staging));
    const char *claimed = path_join(arena, staging.path, "parts");
    if (rename(shared, claimed))
        return error_system("cannot move %s", shared);
    error = destination_publish(arena, export, claimed);
    if (error && !access(path_join(arena, claimed, STAGED_DATA), F_OK))
        rename(claimed, shared);
    return error;
}

/* Whether another part has finished the export, or is about to. */
static bool is_claimed(Arena *arena, const Export *export, const char *shared) {
    if (!access(shared, F_OK))
        return false;
    Strings stagings = find_stagings(arena, export, OWN_PREFIX);
    FOR_EACH (path, stagings)
        if (!access(path_join(arena, *path, "parts"), F_OK))
            return true;
    return destination_is_current(arena, export);
}

static uint64_t count_missing_parts(Arena *arena, const Export *export, const char *shared) {
    uint64_t done = 0;
    Strings names = disk_list(arena, shared);
    FOR_EACH (name, names)
        done += string_starts(*name, "done-");
    return export->part_count - min_u64(done, export->part_count);
}

static Error *export_part(Arena *arena, const Export *export, Manifest *manifest, ExportResult *result) {
    Text job = describe_job(arena, export, manifest);
    const char *shared = staging_path(arena, export,
                                      arena_format(arena, PARTS_PREFIX "%" PRIu64 "-%08lx", export->part_count,
                                                   crc32_z(0, (const Bytef *)job.data, job.length)));
    Strings stagings = find_stagings(arena, export, PARTS_PREFIX);
    FOR_EACH (path, stagings)
        if (!string_equal(*path, shared))
            VEC_PUSH(arena, &result->foreign_parts, *path);

    TRY(disk_make_folder(arena, shared));
    AUTO(descriptor) int folder = open(shared, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return error_system("cannot open %s", shared);
    /* Writing a finished share again could wipe CRCs that another part is filling in. */
    Error *error = NULL;
    result->had_share = !faccessat(folder, marker_name(arena, export->part), F_OK, 0);
    if (!result->had_share) {
        TRY(manifest_write_share(manifest, export, folder));
        error = write_marker(arena, export, manifest, &job, folder);
    }
    if (!error && !(result->parts_missing = count_missing_parts(arena, export, shared)))
        error = finish_parts(arena, export, manifest, &job, shared, folder);
    if (!is_claimed(arena, export, shared))
        return error;
    error_free(error);
    result->parts_missing = 0;
    return NULL;
}

Error *export_run(Arena *arena, const Export *export, ExportResult *result) {
    *result = (ExportResult){0};
    /* A scheduler may run a part again after the export is complete. */
    result->was_complete = export->part_count && !export->force && destination_is_current(arena, export);
    if (result->was_complete)
        return NULL;
    TRY(destination_check(arena, export));
    Manifest manifest;
    TRY(manifest_build(arena, export, &manifest));
    TRY(disk_make_folder(arena, path_folder(arena, export->destination)));
    return export->part_count ? export_part(arena, export, &manifest, result) : export_whole(arena, export, &manifest);
}

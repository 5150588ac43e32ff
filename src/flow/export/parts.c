/* An export that several tasks share. They meet in the folder .DEST.avgfs-parts-N-HASH. */
#include "core/base/disk.h"
#include "flow/export/job_private.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#define DONE_PREFIX "done-"
#define RUNNING_PREFIX "running-"

/* Everything that decides the bytes and how they are shared out. */
static Text describe_job(const Job *job) {
    uLong files = 0;
    FOR_EACH (item, job->manifest.items) {
        files = crc32_z(files, (const Bytef *)item->path, strlen(item->path) + 1);
        files = crc32_z(files, (const Bytef *)&item->size, sizeof item->size);
    }
    Text description = {.arena = job->arena};
    text_format(&description, "avgfs " AVGFS_VERSION ", files %08lx\n%s", files, job->recipe);
    return description;
}

static const char *marker_name(Arena *arena, uint64_t part) {
    return arena_format(arena, DONE_PREFIX "%" PRIu64, part);
}

/* A marker holds the job in full, so that not even equal hashes mix two; then CRCs, witnesses and visit times. */
static Error *write_marker(Arena *arena, const Export *export, const Manifest *manifest, const Text *description,
                           int folder) {
    Text marker = {.arena = arena};
    text_append(&marker, description->data, description->length);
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

static Error *merge_marker(Manifest *manifest, VisitTimes *times, const Text *description, int folder, uint64_t part) {
    AUTO(arena) Arena *arena = arena_new();
    Text marker = {.arena = arena};
    TRY(disk_read(folder, marker_name(arena, part), &marker));
    if (marker.length != description->length + manifest->crc_count * sizeof(uint32_t) + sizeof manifest->witnesses +
                             2 * sizeof(int64_t) ||
        !string_starts(text_string(&marker), text_string(description)))
        return error_new("part %" PRIu64 " was written for another recipe", part);
    const char *field = text_string(&marker) + description->length;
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

static Error *seal_parts(const Export *export, Manifest *manifest, const Text *description, int folder) {
    VisitTimes times = {.started_ns = INT64_MAX};
    for (uint64_t part = 0; part < export->part_count; part++)
        TRY(merge_marker(manifest, &times, description, folder, part));
    /* The recipe's fingerprints cover only a few chunk files. */
    if (times.newest_change_ns > times.started_ns)
        return error_because(CAUSE_SOURCE_CHANGED,
                             "a source's chunks changed after the first part began, so the parts may not agree");
    return manifest_seal(manifest, export->view, folder);
}

/* Several parts may get here at once. The one that moves the shared folder away publishes it. */
static Error *finish_parts(Job *job, const Text *description, int folder) {
    Error *error = seal_parts(job->export, &job->manifest, description, folder);
    if (error)
        return error_hint(error, "To start again, delete %s and run every part.", job->shared);
    TRY(staging_create(job));
    const char *claimed = path_join(job->arena, job->own.path, "parts"),
               *data = path_join(job->arena, claimed, STAGED_DATA);
    if (rename(job->shared, claimed))
        return error_system("cannot move %s", job->shared);
    error = staging_take_turn(job);
    if (!error)
        error = destination_publish(job->arena, job->export, job->recipe, claimed);
    if (error && !access(data, F_OK))
        rename(claimed, job->shared);
    return error;
}

/* Whether another part has finished the export, or is about to. */
static bool is_claimed(const Job *job) {
    if (!disk_stat(AT_FDCWD, job->shared, 0, &(struct stat){0}))
        return false;
    Strings stagings = staging_find(job, OWN_PREFIX);
    FOR_EACH (path, stagings)
        if (!string_equal(*path, job->own.path) && !access(path_join(job->arena, *path, "parts"), F_OK))
            return true;
    return destination_is_current(job->arena, job->export, job->recipe);
}

static uint64_t count_missing_parts(Arena *arena, const Export *export, const char *shared) {
    uint64_t done = 0;
    Strings names = disk_list(arena, shared);
    FOR_EACH (name, names)
        done += string_starts(*name, DONE_PREFIX);
    return export->part_count - min_u64(done, export->part_count);
}

static Error *write_share(Job *job, const Text *description, int folder) {
    const Export *export = job->export;
    job->running_mark = arena_format(job->arena, "%s/" RUNNING_PREFIX "%" PRIu64, job->shared, export->part);
    TRY(disk_write(AT_FDCWD, job->running_mark, "", 0));
    TRY(room_check(job, job->shared));
    TRY(manifest_write_share(&job->manifest, export, folder));
    return write_marker(job->arena, export, &job->manifest, description, folder);
}

Error *parts_write(Job *job) {
    Arena *arena = job->arena;
    const Export *export = job->export;
    ExportResult *result = job->result;
    Text description = describe_job(job);
    job->shared = staging_path(job, arena_format(arena, PARTS_PREFIX "%" PRIu64 "-%08lx", export->part_count,
                                                 crc32_z(0, (const Bytef *)description.data, description.length)));
    Strings stagings = staging_find(job, PARTS_PREFIX);
    FOR_EACH (path, stagings)
        if (!string_equal(*path, job->shared))
            VEC_PUSH(arena, &result->foreign_parts, *path);

    TRY(disk_make_folder(arena, job->shared));
    AUTO(descriptor) int folder = open(job->shared, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return error_system("cannot open %s", job->shared);
    /* Writing a finished share again could wipe CRCs that another part is filling in. */
    result->had_share = !faccessat(folder, marker_name(arena, export->part), F_OK, 0);
    Error *error = result->had_share ? NULL : write_share(job, &description, folder);
    if (!error && !(result->parts_missing = count_missing_parts(arena, export, job->shared)))
        error = finish_parts(job, &description, folder);
    if (!is_claimed(job))
        return error;
    error_free(error);
    result->parts_missing = 0;
    return NULL;
}

static bool holds_work(const char *shared) {
    DIR *stream = opendir(shared);
    bool holds = !stream;
    for (const struct dirent *entry; !holds && (entry = readdir(stream));)
        holds = string_starts(entry->d_name, DONE_PREFIX) || string_starts(entry->d_name, RUNNING_PREFIX);
    if (stream)
        closedir(stream);
    return holds;
}

void parts_withdraw(Job *job) {
    if (job->running_mark)
        unlink(job->running_mark);
    if (!job->shared || holds_work(job->shared))
        return;
    /* Moved first, so that a part that is just starting fails as a whole, and publishes nothing with holes. */
    char aside[PATH_MAX];
    snprintf(aside, sizeof aside, "%s-given-up-%" PRIu64, job->shared, job->export->part);
    if (!rename(job->shared, aside))
        disk_remove(aside);
}

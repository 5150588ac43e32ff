/* An export from start to end. Whatever goes wrong, it leaves nothing but the finished shares of parts. */
#include "core/base/disk.h"
#include "flow/export/job_private.h"

#include <errno.h>
#include <unistd.h>

Error *export_check_cancelled(const Export *export) {
    if (export->is_cancelled && export->is_cancelled(export->context))
        return error_because(CAUSE_CANCELLED, "interrupted");
    return NULL;
}

static Error *make_folders(Job *job) {
    const char *parent = path_folder(job->arena, job->export->destination);
    for (const char *path = parent; *path && access(path, F_OK) && errno == ENOENT;
         path = path_folder(job->arena, path))
        VEC_PUSH(job->arena, &job->made_folders, path);
    return disk_make_folder(job->arena, parent);
}

static Error *write_whole(Job *job) {
    const Export *export = job->export;
    TRY(room_check(job, NULL));
    TRY(export_recipe(job->arena, export, &job->recipe));
    TRY(staging_create(job));
    TRY(manifest_write_share(&job->manifest, export, job->own.folder));
    TRY(manifest_seal(&job->manifest, export->view, job->own.folder));
    TRY(staging_take_turn(job));
    TRY(export_check_cancelled(export));
    return destination_publish(job->arena, export, job->recipe, job->own.path);
}

static Error *run(void *context) {
    Job *job = context;
    const Export *export = job->export;
    if (export->part_count) {
        TRY(export_recipe(job->arena, export, &job->recipe));
        /* A scheduler may run a part again after the export is complete. */
        job->result->was_complete = !export->force && destination_is_current(job->arena, export, job->recipe);
        if (job->result->was_complete)
            return NULL;
    }
    TRY(destination_check(job->arena, export));
    TRY(manifest_build(job->arena, export, &job->manifest));
    TRY(make_folders(job));
    return export->part_count ? parts_write(job) : write_whole(job);
}

Error *export_run(Arena *arena, const Export *export, ExportResult *result) {
    *result = (ExportResult){0};
    Job job = {.arena = arena, .export = export, .result = result, .own = {NULL, -1, -1}, .turn = {NULL, -1, -1}};
    Error *error = arena_guard(run, &job);
    staging_remove_all(&job);
    if (error) {
        parts_withdraw(&job);
        FOR_EACH (folder, job.made_folders)
            rmdir(*folder);
    }
    return error;
}

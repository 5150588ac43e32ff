/* What the commands plan, check and export do. */
#include "flow/export/export.h"
#include "flow/view/check.h"
#include "front/library/library_private.h"

typedef struct {
    const avgfs_view *view;
    const volatile int *stop;
    char **text;
    const char *destination;
    bool force;
} Task;

static bool is_stopped(void *context) {
    const Task *task = context;
    return task->stop && __atomic_load_n(task->stop, __ATOMIC_RELAXED);
}

static bool goes_on(void *task, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return !is_stopped(task);
}

static Error *write_recipe(Arena *scratch, void *context) {
    const Task *task = context;
    Text json = {.arena = scratch};
    TRY(view_recipe_json(task->view->plan, &json));
    return guest_give_string(text_string(&json), task->text);
}

avgfs_error *avgfs_recipe(const avgfs_view *view, char **json) {
    *json = NULL;
    return guest_run(view, write_recipe, &(Task){.view = view, .text = json});
}

static Error *list_choices(Arena *scratch, void *context) {
    const Task *task = context;
    Text json = {.arena = scratch};
    TRY(selection_list_json(task->view->choice.selection.set, &task->view->choice.options, &json));
    return guest_give_string(text_string(&json), task->text);
}

avgfs_error *avgfs_choices(const avgfs_view *view, char **json) {
    *json = NULL;
    return guest_run(view, list_choices, &(Task){.view = view, .text = json});
}

static Error *check(Arena *scratch, void *context) {
    Task *task = context;
    Check report;
    TRY(check_run(scratch, task->view->plan, CHECK_EVERYTHING, &(CheckWatch){goes_on, task}, &report));
    Text json = {.arena = scratch};
    check_add_json(&report, &json);
    return guest_give_string(text_string(&json), task->text);
}

avgfs_error *avgfs_check(const avgfs_view *view, const volatile int *stop, char **json) {
    *json = NULL;
    return guest_run(view, check, &(Task){.view = view, .stop = stop, .text = json});
}

static Error *give_warnings(Arena *scratch, const View *view, char **text) {
    Text lines = {.arena = scratch};
    Strings warnings = contents_warnings(scratch, view);
    FOR_EACH (warning, warnings)
        text_format(&lines, "%s\n", *warning);
    return guest_give_string(text_string(&lines), text);
}

static void export_cleanup(Export *export) {
    view_release(export->view);
}

static Error *write_export(Arena *scratch, void *context) {
    Task *task = context;
    const Origin *origin = task->view->origin;
    if (!*task->destination)
        return error_usage("a path is empty");
    AUTO(export)
    Export export = {
        .force = task->force, .typed_sources = origin->typed_sources, .is_cancelled = is_stopped, .context = task};
    TRY(export_open_choice(scratch, task->destination, origin->session, &task->view->choice, &export));
    if (task->text)
        TRY(give_warnings(scratch, export.view, task->text));
    Error *error = export_run(scratch, &export, &(ExportResult){0});
    TRY_IN(check_complete_refusal(scratch, export.view, &(CheckWatch){goes_on, task}, error), "cannot export to %s",
           task->destination);
    return NULL;
}

avgfs_error *avgfs_export(const avgfs_view *view, const char *destination, bool force, const volatile int *stop,
                          char **warnings) {
    char *text = NULL;
    avgfs_error *error = guest_run(view, write_export, &(Task){view, stop, &text, destination, force});
    if (warnings)
        *warnings = error ? NULL : STEAL(text);
    avgfs_free(text);
    return error;
}

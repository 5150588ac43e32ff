/* From a destination and a request to an Export. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "core/base/disk.h"
#include "flow/export/export.h"
#include "flow/session/choice.h"

#include <ctype.h>
#include <string.h>

static Error *refuse_kind(const char *destination, const char *extension) {
    return error_usage("%s: avgfs does not write %s files\nExport to a folder, or to a file such as NAME.safetensors.",
                       destination, extension);
}

static Error *check_format(const char *destination, const Extension *extension, const Options *options) {
    if (!options->format || string_matches(options->format, extension->formats))
        return NULL;
    return error_usage("%s names a %s %s, but the format is %s\nRename DEST, or leave out --format.", destination,
                       extension->is_folder ? extension->text : extension->formats,
                       extension->is_folder ? "folder" : "file", options->format);
}

static Error *imply_file_format(Arena *arena, const char *destination, const Extension *extension, Options *options) {
    const Format *format = format_named(extension->formats);
    if (!format || !(format->write_file || format->pack))
        return refuse_kind(destination, extension->text);
    return options_set(arena, options, OPTION_FORMAT, format->name);
}

static bool changes_a_view(const Options *options) {
    for (OptionId id = 0; id < OPTION_COUNT; id++)
        if (options_has(options, id) && !(option_info(id)->flags & OPTION_MOUNT_WIDE))
            return true;
    return false;
}

static bool repeats_own_recipe(Arena *arena, const SessionRequest *request, const char *destination) {
    return !changes_a_view(&request->options) &&
           string_equal(disk_resolve(arena, request->sources.items[0]),
                        disk_resolve(arena, arena_format(arena, "%s" RECIPE_SUFFIX, destination)));
}

static Error *open_view(const SessionRequest *request, Session **session, Export *export) {
    view_release(STEAL(export->view));
    session_close(STEAL(*session));
    TRY(session_open(request, session));
    export->view = session_root(*session);
    return NULL;
}

static char *lower_case(Arena *arena, const char *string) {
    char *copy = arena_string(arena, string);
    for (char *letter = copy; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return copy;
}

/* *folder is the extension of a destination that is a folder of one format, or NULL. */
static Error *fit_destination(Arena *arena, const char *destination, Options *options, Export *export,
                              const Extension **folder) {
    export->destination = path_absolute(arena, destination);
    const char *name = lower_case(arena, path_base(export->destination));
    const Extension *extension = name_extension(name);
    /* A slash at the end asks for a folder, whatever its name. */
    bool may_be_file = !string_ends(destination, "/");
    extension = extension && (extension->is_folder || may_be_file) ? extension : NULL;
    if (!extension && may_be_file && name_is(name, NAME_FILE_ENDING))
        return refuse_kind(destination, path_extension(name));
    if (extension)
        TRY(check_format(destination, extension, options));
    export->is_file = extension && !extension->is_folder;
    if (extension && export->is_file)
        TRY(imply_file_format(arena, destination, extension, options));
    *folder = export->is_file ? NULL : extension;
    return NULL;
}

/* A zarr source keeps its version, which only opening it tells. Anything else gets the latest. NULL if the view fits.
 */
static const char *format_to_convert_to(const Extension *folder, const View *view) {
    if (!folder || string_matches(view_format(view), folder->formats))
        return NULL;
    const char *space = strrchr(folder->formats, ' ');
    return space ? space + 1 : folder->formats;
}

Error *export_open(Arena *arena, const char *destination, SessionRequest *request, Session **session, Export *export) {
    Options *options = &request->options;
    if (options->follow)
        return error_usage("follow needs a mount: an export is one fixed average");
    export->repeats_own_recipe = repeats_own_recipe(arena, request, path_absolute(arena, destination));
    const Extension *folder = NULL;
    TRY(fit_destination(arena, destination, options, export, &folder));
    request->single_file = export->is_file;
    export->has_card = request->card;
    if (request->card && export->is_file)
        return error_usage("a card goes into a folder, but %s names a file\nGive DEST no checkpoint extension.",
                           destination);

    VisitTimes *times = NEW(arena, VisitTimes);
    *times = visit_times_start();
    export->visit_times = request->visit_times = times;
    Error *error = open_view(request, session, export);
    /* Only DEST's extension may have asked for a format that the sources cannot be given. */
    if (error && export->is_file && format_named(options->format)->converter)
        return error_context(error, "cannot export to %s", destination);
    TRY(error);
    const char *format = format_to_convert_to(folder, export->view);
    if (format) {
        TRY(options_set(arena, options, OPTION_FORMAT, format));
        TRY(open_view(request, session, export));
    }
    export->threads = view_readers(export->view);
    export->sources = session_source_paths(*session, arena);
    export->typed_sources = request->sources;
    return NULL;
}

Error *export_open_choice(Arena *arena, const char *destination, Session *session, const Choice *choice,
                          Export *export) {
    Choice fitted = *choice;
    const Extension *folder = NULL;
    TRY(fit_destination(arena, destination, &fitted.options, export, &folder));
    TRY(choice_make_view(session, &fitted, export->is_file ? SHAPE_SINGLE_FILE : SHAPE_FILES, &export->view));
    const char *format = format_to_convert_to(folder, export->view);
    if (format) {
        TRY(options_set(arena, &fitted.options, OPTION_FORMAT, format));
        view_release(STEAL(export->view));
        TRY(choice_make_view(session, &fitted, SHAPE_FILES, &export->view));
    }
    export->threads = view_readers(export->view);
    export->sources = session_source_paths(session, arena);
    return NULL;
}

Error *export_recipe(Arena *arena, const Export *export, const char **recipe) {
    Text text = {.arena = arena};
    TRY(view_recipe_json(export->view, &text));
    *recipe = text_string(&text);
    return NULL;
}

/* From a destination and a request to an Export. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "core/base/disk.h"
#include "flow/export/export.h"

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

Error *export_open(Arena *arena, const char *destination, SessionRequest *request, Session **session, Export *export) {
    Options *options = &request->options;
    if (options->follow)
        return error_usage("follow needs a mount: an export is one fixed average");
    export->destination = path_absolute(arena, destination);
    export->repeats_own_recipe = repeats_own_recipe(arena, request, export->destination);
    const char *name = lower_case(arena, path_base(export->destination));
    const Extension *extension = name_extension(name);
    /* A slash at the end asks for a folder, whatever its name. */
    bool may_be_file = !string_ends(destination, "/");
    extension = extension && (extension->is_folder || may_be_file) ? extension : NULL;
    if (!extension && may_be_file && name_is(name, NAME_FILE_ENDING))
        return refuse_kind(destination, path_extension(name));
    if (extension)
        TRY(check_format(destination, extension, options));
    export->is_file = request->single_file = extension && !extension->is_folder;
    if (extension && export->is_file)
        TRY(imply_file_format(arena, destination, extension, options));

    VisitTimes *times = NEW(arena, VisitTimes);
    *times = visit_times_start();
    export->visit_times = request->visit_times = times;
    TRY(open_view(request, session, export));
    /* A zarr source keeps its version, which only opening it tells. Anything else gets the latest. */
    if (extension && extension->is_folder && !string_matches(view_format(export->view), extension->formats)) {
        const char *space = strrchr(extension->formats, ' ');
        TRY(options_set(arena, options, OPTION_FORMAT, space ? space + 1 : extension->formats));
        TRY(open_view(request, session, export));
    }
    export->threads = view_readers(export->view);
    export->sources = session_source_paths(*session, arena);
    export->typed_sources = request->sources;
    return NULL;
}

Error *export_recipe(Arena *arena, const Export *export, const char **recipe) {
    Text text = {.arena = arena};
    TRY(view_recipe_json(export->view, &text));
    *recipe = text_string(&text);
    return NULL;
}

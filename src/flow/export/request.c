/* From a destination and a session to an Export. */
#include "checkpoint/format/format.h"
#include "checkpoint/naming/files.h"
#include "flow/export/export.h"

static Error *imply_format(Arena *arena, const char *destination, const Extension *extension, Options *options) {
    const Format *format = format_named(extension->formats);
    if (!format || !(format->write_file || format->pack))
        return error_usage(
            "%s: avgfs does not write %s files\nExport to a folder, or to a file such as NAME.safetensors.",
            destination, extension->text);
    if (!options->format)
        return options_set(arena, options, OPTION_FORMAT, format->name);
    if (!string_equal(options->format, format->name))
        return error_usage("%s names a %s file, but the format is %s", destination, format->name, options->format);
    return NULL;
}

Error *export_prepare(Arena *arena, const char *destination, SessionRequest *request, Export *export) {
    if (request->options.follow)
        return error_usage("follow needs a mount: an export is one fixed average");
    const Extension *extension = name_extension(destination);
    export->destination = path_absolute(arena, destination);
    export->is_file = request->single_file = extension && !extension->is_folder;
    VisitTimes *times = NEW(arena, VisitTimes);
    *times = visit_times_start();
    export->visit_times = request->visit_times = times;
    return export->is_file ? imply_format(arena, destination, extension, &request->options) : NULL;
}

void export_choose_view(Arena *arena, Session *session, const SessionRequest *request, View *view, Export *export) {
    Text recipe = {.arena = arena};
    view_recipe_json(view, &recipe);
    export->view = view;
    export->recipe = text_string(&recipe);
    export->threads = view_readers(view);
    export->sources = session_source_paths(session, arena);
    export->typed_sources = request->sources;
}

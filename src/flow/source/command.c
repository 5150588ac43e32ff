#include "flow/source/command.h"
#include "core/base/text.h"

const char *command_line(Arena *arena, const Command *command, const char *options) {
    if (!command || !command->head)
        return NULL;
    Text line = {.arena = arena};
    text_format(&line, "%s%s%s", command->head, *command->head && *options ? " " : "", options);
    FOR_EACH (source, command->sources) {
        text_format(&line, "%s%s", line.length ? " " : "", **source == '-' ? "./" : "");
        text_shell_word(&line, *source);
    }
    text_format(&line, "%s%s", *command->tail ? " " : "", command->tail);
    return line.length > LONGEST_COMMAND ? NULL : line.data;
}

Error *command_hint(Error *error, const Command *command, const char *options) {
    AUTO(arena) Arena *scratch = arena_new();
    const char *line = command_line(scratch, command, options);
    if (!line)
        return error_hint(error, "If that is what you mean, add these options: %s", options);
    return error_hint(error, "If that is what you mean:\n  %s", line);
}

#include "flow/source/command.h"
#include "core/base/text.h"

/* An error's line is cut a little beyond this, and half a command must not be pasted. */
enum { LONGEST_COMMAND = 16000 };

Error *command_hint(Error *error, const Command *command, const char *options) {
    AUTO(arena) Arena *scratch = arena_new();
    Text line = {.arena = scratch};
    if (command && command->head) {
        text_format(&line, "%s %s", command->head, options);
        FOR_EACH (source, command->sources) {
            text_add(&line, **source == '-' ? " ./" : " ");
            text_shell_word(&line, *source);
        }
        text_format(&line, "%s%s", *command->tail ? " " : "", command->tail);
    }
    if (!line.length || line.length > LONGEST_COMMAND)
        return error_hint(error, "If that is what you mean, add these options: %s", options);
    return error_hint(error, "If that is what you mean:\n  %s", line.data);
}

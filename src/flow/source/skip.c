/* The option skip, and the words that tell of a source that was left out. */
#include "flow/source/find_private.h"

#include <fnmatch.h>
#include <string.h>

bool skip_matches(Arena *arena, const char *pattern, const char *label, const char *path) {
    if (string_equal(pattern, label) || !fnmatch(pattern, path_base(label), 0))
        return true;
    char *plain = arena_string(arena, pattern + (string_starts(pattern, "./") ? 2 : 0));
    for (size_t length = strlen(plain); length > 1 && plain[length - 1] == '/';)
        plain[--length] = '\0';
    /* "*-v1*" is about names, and must not match every source of a project that is called so. */
    if (!strchr(plain, '/'))
        return !fnmatch(plain, path_base(label), 0) ||
               (*plain != '*' && !fnmatch(plain, path_base(path_folder(arena, label)), 0));
    for (const char *at = path; at; at = strchr(at + 1, '/')) {
        if (!fnmatch(plain, at + (*plain != '/'), FNM_LEADING_DIR))
            return true;
    }
    return !fnmatch(pattern, label, FNM_LEADING_DIR) || !fnmatch(plain, label, FNM_LEADING_DIR);
}

Error *skip_refuse_unused(const char *pattern) {
    return error_new("the pattern \"%s\" of the option skip matches no source's name or path", pattern);
}

const char *pattern_of_literal(Arena *arena, const char *text) {
    Text pattern = {.arena = arena};
    for (; *text; text++)
        text_format(&pattern, "%s%c", strchr("*?[\\{", *text) ? "\\" : "", *text);
    return text_string(&pattern);
}

void skip_add_pattern(Text *options, const char *pattern) {
    text_add(options, options->length ? " --skip " : "--skip ");
    text_shell_word(options, pattern);
}

void skip_add_option(Text *options, const char *label) {
    skip_add_pattern(options, pattern_of_literal(options->arena, label));
}

Error *skip_hint(Error *error, const Command *command, const char *options) {
    error = error_hint(error, "No other checkpoint takes the place of a damaged one, unless you leave it out.");
    return command_hint(error, command, options);
}

const char *skip_note(Arena *arena, const char *label, const char *reason) {
    return arena_format(arena, "skipped %s: %.*s", label, (int)strcspn(reason, "\n"), reason);
}

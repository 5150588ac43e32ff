/* What the user typed, kept so that a refusal can end with a command that works. */
#pragma once

#include "core/base/arena.h"

/* An error's line is cut a little beyond this, and half a command must not be pasted. */
enum { LONGEST_COMMAND = 16000 };

typedef struct {
    const char *head, *tail; /* before and after the sources, quoted for a shell */
    Strings sources;
    bool is_recipe; /* the one source is a recipe file */
    /* The head less its view options, as in "avgfs export --force"; NULL unless the command can simply be run again. */
    const char *verb;
} Command;

/* The command with further options, which are quoted for a shell. NULL if there is none, or it is too long to print. */
const char *command_line(Arena *arena, const Command *command, const char *options);
/* Adds a last line: the command again, with further options, which are quoted for a shell. Where command is NULL, as
 * for a view by path, or too long to print, that line names the options alone. */
MAKES_ERROR Error *command_hint(Error *error, const Command *command, const char *options);

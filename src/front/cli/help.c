/* --help, --version and --list-options, all from the tables. */
#include "front/cli/cli.h"

#include <string.h>

enum { HELP_COLUMN = 26, LINE_WIDTH = 100 };

static void add_entry(Text *text, const char *term, const char *help) {
    text_format(text, "  %s", term);
    size_t column = strlen(term) + 2;
    for (bool is_first = true; *help; is_first = false) {
        size_t length = strcspn(help, " ");
        if (is_first ? column + 2 > HELP_COLUMN : column + 1 + length > LINE_WIDTH) {
            text_add(text, "\n");
            column = 0;
        }
        size_t gap = column < HELP_COLUMN ? HELP_COLUMN - column : 1;
        text_repeat(text, ' ', gap);
        text_append(text, help, length);
        column += gap + length;
        help += length + strspn(help + length, " ");
    }
    text_add(text, "\n");
}

static void add_option(Text *text, char letter, const char *name, const char *argument, const char *help) {
    const char *short_form = letter ? arena_format(text->arena, "-%c, ", letter) : "";
    add_entry(text,
              arena_format(text->arena, "%s--%s%s%s", short_form, name, argument ? " " : "", argument ? argument : ""),
              help);
}

static void add_view_options(Text *text, const char *title, unsigned flags) {
    text_format(text, "\n%s:\n", title);
    for (OptionId id = 0; id < OPTION_COUNT; id++) {
        const OptionInfo *option = option_info(id);
        if ((option->flags & (OPTION_SELECTS | OPTION_MOUNT_WIDE | OPTION_MERGES)) == flags)
            add_option(text, 0, option->name, id == OPTION_METHOD ? "NAME" : option->argument, option->help);
    }
}

Error *command_help(Invocation *invocation) {
    Text text = {.arena = invocation->arena};
    for (CommandId id = 0; id < COMMAND_COUNT; id++)
        text_format(&text, "%s avgfs %-7s [OPTION]... %s\n",
                    id ? "      " : "Usage:", id == COMMAND_MOUNT ? "[mount]" : command_info(id)->name,
                    command_info(id)->operands);
    text_add(&text, "\nShows the weighted average of checkpoints as an ordinary checkpoint.\n"
                    "A SOURCE is a checkpoint, a run folder that holds checkpoints, a quoted glob, a recipe in JSON\n"
                    "or in mergekit's YAML, or the ORG/NAME of a model in the local Hugging Face cache.\n"
                    "\nCommands:\n");
    for (CommandId id = 0; id < COMMAND_COUNT; id++)
        add_entry(&text, command_info(id)->name, command_info(id)->help);
    add_view_options(&text, "Which sources, and their weights", OPTION_SELECTS);
    add_view_options(&text, "Merges beyond the average", OPTION_MERGES);
    add_view_options(&text, "What the view holds", 0);
    add_view_options(&text, "The whole mount", OPTION_MOUNT_WIDE);
    text_add(&text, "\nThe program:\n");
    for (FlagId id = 0; id < FLAG_COUNT; id++) {
        const FlagInfo *flag = flag_info(id);
        add_option(&text, flag->letter, flag->name, flag->argument, flag->help);
    }
    text_add(&text, "\nOther averages of the same sources are paths, such as MOUNTPOINT/@last:5@weights:ema:0.9/.\n"
                    "Exit status: 0 done, 1 sources refused or I/O failed, 2 wrong usage, 3 cannot mount.\n"
                    "The manual: man avgfs\n");
    return cli_print(stdout, &text);
}

Error *command_version(Invocation *invocation) {
    Text text = {.arena = invocation->arena};
    const char *fuse = daemon_fuse_version();
    text_format(&text, "avgfs " AVGFS_VERSION "\n%s%s\n", fuse ? "FUSE library version " : "Built without FUSE",
                fuse ? fuse : "");
    return cli_print(stdout, &text);
}

static void add_listed(Text *text, const char *name, const char *argument) {
    text_format(text, "--%s\t%s\n", name, argument ? argument : "");
}

Error *command_list_options(Invocation *invocation) {
    Text text = {.arena = invocation->arena};
    for (OptionId id = 0; id < OPTION_COUNT && invocation->command != COMMAND_UNMOUNT; id++)
        add_listed(&text, option_info(id)->name, option_info(id)->argument);
    for (FlagId id = 0; id < FLAG_COUNT; id++)
        if (flag_applies(id, invocation->command))
            add_listed(&text, flag_info(id)->name, flag_info(id)->argument);
    return cli_print(stdout, &text);
}

#include "front/cli/cli.h"

enum {
    MOUNT = 1 << COMMAND_MOUNT,
    EXEC = 1 << COMMAND_EXEC,
    EXPORT = 1 << COMMAND_EXPORT,
    PLAN = 1 << COMMAND_PLAN,
    CHECK = 1 << COMMAND_CHECK,
    UNMOUNT = 1 << COMMAND_UNMOUNT,
    ALL = (1 << COMMAND_COUNT) - 1,
};

static const CommandInfo commands[COMMAND_COUNT] = {
    [COMMAND_MOUNT] = {"mount", "SOURCE... MOUNTPOINT", "show the average as files that are computed when read",
                       "MOUNTPOINT", command_mount},
    [COMMAND_EXEC] = {"exec", "SOURCE... -- COMMAND [ARG]...",
                      "run COMMAND, with or without FUSE; {} and $AVGFS_VIEW are the path to load", NULL, command_exec},
    [COMMAND_EXPORT] = {"export", "SOURCE... DEST",
                        "write the average to a folder, or to a file such as NAME.safetensors", "DEST", command_export},
    [COMMAND_PLAN] = {"plan", "SOURCE...", "print the sources, their weights and each tensor's fate", NULL,
                      command_plan},
    [COMMAND_CHECK] = {"check", "SOURCE...", "read the sources, and say which diverged, repeat or do not belong", NULL,
                       command_check},
    [COMMAND_UNMOUNT] = {"unmount", "MOUNTPOINT", "end a mount, or name the processes that keep it busy", "MOUNTPOINT",
                         command_unmount},
};

static const FlagInfo flags[FLAG_COUNT] = {
    [FLAG_OPTIONS] = {'o', ALL & ~UNMOUNT, "options", "LIST",
                      "view options and FUSE's, as in -o last=5,allow_other,auto_unmount"},
    [FLAG_FOREGROUND] = {'f', MOUNT, "foreground", NULL, "mount: stay in the foreground"},
    [FLAG_DEBUG] = {'d', MOUNT, "debug", NULL, "mount: print each FUSE request; implies -f"},
    [FLAG_SINGLE_THREAD] = {'s', MOUNT, "single-thread", NULL, "mount: serve one request at a time"},
    [FLAG_VIA] = {0, EXEC, "via", VIA_NAMES,
                  "exec: mount, or write a temporary copy; auto uses memory where it cannot mount"},
    [FLAG_FORCE] = {0, EXPORT, "force", NULL, "export: replace an earlier export"},
    [FLAG_PART] = {0, EXPORT, "part", "I/N", "export: write share I of N, from 0; DEST appears when all are done"},
    [FLAG_CARD] = {0, EXPORT, "card", NULL, "export: add a model card, and a recipe with no absolute path"},
    [FLAG_SCORES] = {0, EXPORT, "scores", "FILE", "export: a JSON object of scores to list in the card"},
    [FLAG_JSON] = {0, PLAN | CHECK, "json", NULL, "plan: print the recipe; check: print the report as JSON"},
    [FLAG_HTML] = {0, CHECK, "html", "FILE", "check: also write the report as a web page"},
    [FLAG_LAZY] = {'z', UNMOUNT, "lazy", NULL, "unmount: detach at once, and let open files finish"},
    [FLAG_QUIET] = {'q', ALL, "quiet", NULL, "leave out the table of sources, and progress"},
    [FLAG_HELP] = {'h', ALL, "help", NULL, "print this text"},
    [FLAG_VERSION] = {'V', ALL, "version", NULL, "print the version"},
    [FLAG_LIST_OPTIONS] = {0, ALL, "list-options", NULL, "list the command's options, for shell completion"},
};

const CommandInfo *command_info(CommandId id) {
    return &commands[id];
}

const FlagInfo *flag_info(FlagId id) {
    return &flags[id];
}

bool flag_applies(FlagId id, CommandId command) {
    return flags[id].commands & 1U << command;
}

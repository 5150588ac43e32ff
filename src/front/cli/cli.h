/* The command line: parsing it, and what the commands share. */
#pragma once

#include "flow/export/temporary.h"
#include "flow/view/check.h"
#include "front/fuse/daemon.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

typedef enum {
    COMMAND_MOUNT,
    COMMAND_EXEC,
    COMMAND_EXPORT,
    COMMAND_PLAN,
    COMMAND_CHECK,
    COMMAND_UNMOUNT,
    COMMAND_COUNT
} CommandId;

/* The program's own options; those that shape a view are in options.h. */
typedef enum {
    FLAG_OPTIONS,
    FLAG_FOREGROUND,
    FLAG_DEBUG,
    FLAG_SINGLE_THREAD,
    FLAG_VIA,
    FLAG_FORCE,
    FLAG_PART,
    FLAG_CARD,
    FLAG_SCORES,
    FLAG_JSON,
    FLAG_HTML,
    FLAG_LAZY,
    FLAG_QUIET,
    FLAG_HELP,
    FLAG_VERSION,
    FLAG_LIST_OPTIONS,
    FLAG_COUNT
} FlagId;

typedef struct {
    Arena *arena;
    CommandId command;
    const char *flags[FLAG_COUNT]; /* NULL unless given; then the value, or "" */
    SessionRequest request;
    DaemonSettings daemon;
    const char *target;             /* MOUNTPOINT or DEST, as typed */
    char **program;                 /* for exec; ends in NULL */
    struct rlimit descriptor_limit; /* as inherited */
    int status;                     /* to exit with, where no error is returned */
} Invocation;

typedef struct {
    const char *name, *operands, *help;
    const char *target; /* what its last operand is called, unless that is a source */
    Error *(*run)(Invocation *invocation);
} CommandInfo;

typedef struct {
    char letter; /* or 0 */
    unsigned commands;
    const char *name, *argument, *help;
} FlagInfo;

typedef struct {
    const char *activity;
    bool is_wanted;
    int percent; /* on the screen, or -1 */
} Progress;

/* It shows only on a terminal, and not with -q. */
Progress progress_new(const Invocation *invocation, const char *activity);
/* context is a Progress. Always true, for a job that asks whether to go on. */
bool progress_show(void *context, uint64_t done, uint64_t total);
void progress_clear(Progress *progress);

typedef struct {
    Progress progress;
    sigset_t signals; /* blocked until the caller has cleared up */
} StopWatch;

/* Lets the export show progress, and stop at any signal that would end the program. */
void stop_watch_start(StopWatch *watch, const Invocation *invocation, Export *export);

const CommandInfo *command_info(CommandId id);
const FlagInfo *flag_info(FlagId id);
bool flag_applies(FlagId id, CommandId command);

/* words is argv. Operands are not checked if the flags ask only for text. */
MUST_USE Error *cli_parse(Invocation *invocation, char **words);
MUST_USE Error *cli_print(FILE *stream, const Text *text);
/* To stderr: the table unless -q, and the warnings. */
void cli_describe(const Invocation *invocation, const View *view);
/* To stderr unless -q: a label and a path. */
void cli_announce(const Invocation *invocation, const char *label, const char *path);
/* Lets a refusal that comes while reading end with this command, mended. */
void cli_offer_retyping(Invocation *invocation);
/* check_complete_refusal, with progress. */
MUST_USE Error *cli_complete_refusal(const Invocation *invocation, View *view, Error *error);
/* Checks point, which is resolved, and opens a session for it. */
MUST_USE Error *cli_open_for_mount(Invocation *invocation, const char *point, Session **session);
/* Mounts on an existing folder, and gives the absolute path to load. */
MUST_USE Error *cli_mount(const Invocation *invocation, Session *session, const char **load_path);

MUST_USE Error *command_mount(Invocation *invocation);
MUST_USE Error *command_exec(Invocation *invocation);
MUST_USE Error *command_export(Invocation *invocation);
MUST_USE Error *command_plan(Invocation *invocation);
MUST_USE Error *command_check(Invocation *invocation);
MUST_USE Error *command_unmount(Invocation *invocation);
MUST_USE Error *command_help(Invocation *invocation);
MUST_USE Error *command_version(Invocation *invocation);
MUST_USE Error *command_list_options(Invocation *invocation);

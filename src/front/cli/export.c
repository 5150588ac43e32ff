#include "flow/export/export.h"
#include "front/cli/cli.h"

#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define MAX_PARTS 100000

static Error *parse_part(Arena *arena, const char *value, Export *export) {
    size_t length = strcspn(value, "/");
    int64_t part, count;
    if (!value[length] || !string_to_count(arena_substring(arena, value, length), &part) ||
        !string_to_count(value + length + 1, &count) || part >= count || count > MAX_PARTS)
        return error_usage("--part needs I/N, with I from 0 to N - 1 and N at most %d, not \"%s\"", MAX_PARTS, value);
    export->part = (uint64_t)part;
    export->part_count = (uint64_t)count;
    return NULL;
}

typedef struct {
    Progress progress;
    sigset_t signals; /* blocked, so that the export can clear up before one of them ends the program */
} Watch;

static void show_progress(void *watch, uint64_t done, uint64_t total) {
    progress_show(&((Watch *)watch)->progress, done, total);
}

static bool is_signalled(void *watch) {
    sigset_t pending;
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&pending, number) == 1 && sigismember(&((Watch *)watch)->signals, number) == 1)
            return true;
    return false;
}

static bool would_end_program(int number, const sigset_t *blocked) {
    static const int harmless[] = {SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (number == harmless[i])
            return false;
    /* A truncated source raises SIGBUS, which the reader must be able to catch. */
    struct sigaction action;
    return number != SIGBUS && !sigismember(blocked, number) && !sigaction(number, NULL, &action) &&
           action.sa_handler == SIG_DFL;
}

static void block_stop_signals(sigset_t *signals) {
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigemptyset(signals);
    for (int number = 1; number < NSIG; number++)
        if (would_end_program(number, &blocked))
            sigaddset(signals, number);
    sigprocmask(SIG_BLOCK, signals, NULL);
}

static void report(const Invocation *invocation, const Export *export, const ExportResult *result) {
    FOR_EACH (path, result->foreign_parts) {
        AUTO(error)
        Error *warning = error_new("%s holds parts of another recipe or count, or of sources that have since changed, "
                                   "which will not join these\n"
                                   "If that export was given up, delete the folder.",
                                   *path);
        fprintf(stderr, "avgfs: warning: %s\n", error_message(warning));
    }
    const char *label = result->was_complete ? "Already complete, so not written again without --force:" : "Wrote";
    if (result->parts_missing)
        label = arena_format(invocation->arena, "Part %" PRIu64 "/%" PRIu64 " %s; %" PRIu64 " more will complete",
                             export->part, export->part_count, result->had_share ? "was done before" : "is done",
                             result->parts_missing);
    cli_announce(invocation, label, export->destination);
}

static Error *run_until_stopped(const Invocation *invocation, Export export) {
    Watch watch = {.progress = progress_new(invocation, "Writing")};
    export.show_progress = show_progress;
    export.is_cancelled = is_signalled;
    export.context = &watch;
    block_stop_signals(&watch.signals);
    ExportResult result;
    Error *error = export_run(invocation->arena, &export, &result);
    progress_clear(&watch.progress);
    /* With all cleaned up, a pending signal may now end the program, so that the caller sees which. */
    sigprocmask(SIG_UNBLOCK, &watch.signals, NULL);
    /* Not in each task of a shared export, where each would read all the sources. */
    if (!export.part_count)
        error = cli_complete_refusal(invocation, export.view, error);
    if (error)
        return error_context(error, "cannot export to %s", invocation->target);
    report(invocation, &export, &result);
    return NULL;
}

Error *command_export(Invocation *invocation) {
    Arena *arena = invocation->arena;
    Export export = {.force = invocation->flags[FLAG_FORCE]};
    if (invocation->flags[FLAG_PART])
        TRY(parse_part(arena, invocation->flags[FLAG_PART], &export));
    cli_offer_retyping(invocation);
    AUTO(session) Session *session = NULL;
    Error *error = export_open(arena, invocation->target, &invocation->request, &session, &export);
    AUTO(view) View *view = export.view;
    TRY(error);
    cli_describe(invocation, view);
    return run_until_stopped(invocation, export);
}

#include "core/base/disk.h"
#include "front/cli/child.h"
#include "front/fuse/mount_table.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Lazily, since a child of the command may live on and hold it. */
static Error *unmount(Arena *arena, const char *point) {
    Mount mount;
    TRY(mount_find(arena, point, &mount));
    return mount.is_avgfs ? mount_remove(&mount, true) : NULL;
}

static Error *mount_temporarily(Invocation *invocation, Session *session, const char *point, const char **load_path) {
    if (mkdir(point, 0700))
        return mount_refusal(error_hint(error_system("cannot create it"), "Set TMPDIR to a writable folder."), point);
    invocation->daemon.temporary = true;
    invocation->daemon.foreground = false;
    Error *error = cli_mount(invocation, session, load_path);
    if (error)
        rmdir(point);
    return error;
}

/* A file of the mount as an error; NULL if it is empty, or the mount has gone. */
static Error *read_failure(Arena *arena, const char *point, const char *file, ErrorCause cause) {
    Text text = {.arena = arena};
    error_free(disk_read(AT_FDCWD, path_join(arena, point, file), &text));
    Error *error = NULL;
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n")) && *line;)
        error = error ? error_hint(error, "%s", line) : error_because(cause, "%s", line);
    return error;
}

/* A loader that mapped the view gets no error from a failed read, only a signal. */
static bool died_of_a_read(const Invocation *invocation) {
    return invocation->status == STATUS_SIGNAL + SIGBUS;
}

static void explain_bus_error(const Invocation *invocation, const char *point) {
    AUTO(error) Error *log = read_failure(invocation->arena, point, ".avgfs/errors.log", CAUSE_IO);
    if (log)
        fprintf(stderr, "avgfs: the command died of SIGBUS, because a read of the view failed:\n%s\n",
                error_message(log));
}

static Error *refuse_result(const Invocation *invocation, Session *session, const Signals *signals, Error *error) {
    /* Reading the sources again takes a while, and Ctrl-C may end it. */
    sigprocmask(SIG_SETMASK, &signals->inherited_mask, NULL);
    AUTO(view) View *view = session_root(session);
    return error_context(cli_complete_refusal(invocation, view, error), "the command %s",
                         died_of_a_read(invocation) ? "died of SIGBUS, because it could not read the view"
                                                    : "could not read the view");
}

static Error *run_on_mount(Invocation *invocation, Session *session, const char *point, const Signals *signals,
                           const char *load_path) {
    Error *error = child_run(invocation, signals, load_path);
    Error *refusal = error ? NULL : read_failure(invocation->arena, point, NON_FINITE_FILE, CAUSE_NON_FINITE);
    if (!refusal && died_of_a_read(invocation))
        explain_bus_error(invocation, point);
    /* The exit status stays the command's. */
    AUTO(error) Error *leftover = unmount(invocation->arena, point);
    if (leftover)
        fprintf(stderr, "avgfs: %s\n", error_message(leftover));
    rmdir(point);
    return refusal ? refuse_result(invocation, session, signals, refusal) : error;
}

static Error *choose_via(const Invocation *invocation, Via *via) {
    const char *name = invocation->flags[FLAG_VIA];
    TRY(via_parse(name ? name : "auto", via));
    if (!invocation->request.options.follow && !invocation->daemon.shared)
        return NULL;
    if (*via == VIA_MEMORY || *via == VIA_DISK)
        return error_usage("%s needs a mount: --via %s is one fixed average, for this user alone",
                           invocation->daemon.shared ? "sharing with other users" : "follow", name);
    *via = VIA_FUSE;
    return NULL;
}

/* The first line, less the mount point, which the user never named. */
static const char *reason_of(Arena *arena, const Error *refusal) {
    const char *message = error_message(refusal), *colon = strstr(message, ": ");
    message = colon ? colon + strlen(": ") : message;
    return arena_substring(arena, message, strcspn(message, "\n"));
}

static Error *open_for_copy(Invocation *invocation, Session **session) {
    invocation->request.mount_point = NULL;
    TRY(session_open(&invocation->request, session));
    AUTO(view) View *view = session_root(*session);
    cli_describe(invocation, view);
    return NULL;
}

Error *command_exec(Invocation *invocation) {
    Via via;
    TRY(choose_via(invocation, &via));
    cli_offer_retyping(invocation);
    AUTO(session) Session *session = NULL;
    const char *why_not_mounted = NULL;
    if (via == VIA_AUTO || via == VIA_FUSE) {
        const char *point = NULL, *load_path = "";
        Signals signals = child_signals();
        /* Only a name, so that nothing is left behind if checking the sources is interrupted. */
        TRY(temporary_name(invocation->arena, temporary_parent(invocation->arena), &point));
        invocation->daemon.silent = via == VIA_AUTO;
        AUTO(error) Error *error = cli_open_for_mount(invocation, point, &session);
        if (!error) {
            child_await_signals(&signals);
            error = mount_temporarily(invocation, session, point, &load_path);
        }
        if (!error)
            return run_on_mount(invocation, session, point, &signals, load_path);
        if (via == VIA_FUSE || error_cause(error) != CAUSE_CANNOT_MOUNT || (session && session_follows(session)))
            return STEAL(error);
        sigprocmask(SIG_SETMASK, &signals.inherited_mask, NULL);
        why_not_mounted = reason_of(invocation->arena, error);
    }
    if (!session)
        TRY(open_for_copy(invocation, &session));
    return child_run_on_copy(invocation, &session, via == VIA_DISK ? VIA_DISK : VIA_MEMORY, why_not_mounted);
}

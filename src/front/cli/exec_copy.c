/* exec without a mount. */
#include "core/base/disk.h"
#include "front/cli/child.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A process that removes the copy if this one is killed. */
typedef struct {
    pid_t process;
    int line;
} Heir;

static _Noreturn void wait_to_inherit(const char *folder, int line) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        close(stream);
    char end;
    if (read(line, &end, 1) == 0)
        disk_remove(folder);
    _exit(0);
}

static Error *heir_start(const char *folder, Heir *heir) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return error_system("cannot start a process");
    AUTO(descriptor) int reader = ends[0];
    *heir = (Heir){fork(), ends[1]};
    if (heir->process == 0) {
        close(heir->line);
        wait_to_inherit(folder, reader);
    }
    return heir->process < 0 ? error_system("cannot start a process") : NULL;
}

static void heir_cleanup(const Heir *heir) {
    descriptor_cleanup(&heir->line);
    if (heir->process > 0)
        waitpid(heir->process, NULL, 0);
}

static Error *write_copy(const Invocation *invocation, View *view, const Signals *signals, Temporary *copy) {
    Export export = {.view = view, .threads = view_readers(view)};
    StopWatch watch;
    stop_watch_start(&watch, invocation, &export);
    Error *error = temporary_write(invocation->arena, &export, copy);
    progress_clear(&watch.progress);
    if (!error) {
        child_await_signals(signals);
        return NULL;
    }
    /* With all cleaned up, a pending signal may now end the program. */
    sigprocmask(SIG_SETMASK, &signals->inherited_mask, NULL);
    return cli_complete_refusal(invocation, view, error);
}

static Error *make_copy(const Invocation *invocation, Session *session, Via via, const char *why_not_mounted,
                        const Signals *signals, Heir *heir, Temporary *copy) {
    AUTO(view) View *view = session_root(session);
    TRY(temporary_plan(invocation->arena, view, via, copy));
    if (why_not_mounted)
        fprintf(stderr, "avgfs: cannot mount, so the view takes %s of memory (%s)\n",
                size_to_string(invocation->arena, copy->size), why_not_mounted);
    TRY(heir_start(copy->folder, heir));
    return write_copy(invocation, view, signals, copy);
}

Error *child_run_on_copy(Invocation *invocation, Session **session, Via via, const char *why_not_mounted) {
    Signals signals = child_signals();
    AUTO(heir) Heir heir = {.line = -1};
    Temporary copy;
    TRY_IN(make_copy(invocation, *session, via, why_not_mounted, &signals, &heir, &copy),
           "%scannot write the view to %s", why_not_mounted ? "cannot mount, and " : "",
           via == VIA_DISK ? "disk" : "memory");
    session_close(STEAL(*session));
    Error *error = child_run(invocation, &signals, copy.load_path);
    temporary_remove(&copy);
    return error;
}

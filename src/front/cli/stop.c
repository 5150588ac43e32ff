/* Holding back the signals that would end the program, so that a job can clear up first. */
#include "front/cli/cli.h"

static void show_progress(void *watch, uint64_t done, uint64_t total) {
    progress_show(&((StopWatch *)watch)->progress, done, total);
}

static bool is_signalled(void *watch) {
    sigset_t pending;
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&pending, number) == 1 && sigismember(&((StopWatch *)watch)->signals, number) == 1)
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

void stop_watch_start(StopWatch *watch, const Invocation *invocation, Export *export) {
    watch->progress = progress_new(invocation, "Writing");
    export->show_progress = show_progress;
    export->is_cancelled = is_signalled;
    export->context = watch;
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigemptyset(&watch->signals);
    for (int number = 1; number < NSIG; number++)
        if (would_end_program(number, &blocked))
            sigaddset(&watch->signals, number);
    sigprocmask(SIG_BLOCK, &watch->signals, NULL);
}

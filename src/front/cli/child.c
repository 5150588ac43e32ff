#include "front/cli/child.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

Signals child_signals(void) {
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD};
    Signals signals;
    sigemptyset(&signals.awaited);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&signals.awaited, numbers[i]);
    sigprocmask(SIG_BLOCK, NULL, &signals.inherited_mask);
    return signals;
}

void child_await_signals(const Signals *signals) {
    sigset_t mask;
    sigorset(&mask, &signals->inherited_mask, &signals->awaited);
    sigprocmask(SIG_SETMASK, &mask, NULL);
}

static char *substitute(Arena *arena, const char *word, const char *load_path) {
    Text text = {.arena = arena};
    for (const char *mark; (mark = strstr(word, "{}")); word = mark + strlen("{}"))
        text_format(&text, "%.*s%s", (int)(mark - word), word, load_path);
    text_add(&text, word);
    return arena_string(arena, text_string(&text));
}

static _Noreturn void become_program(const Invocation *invocation, const Signals *signals, const char *load_path) {
    char **words = invocation->program;
    for (char **word = words; *word; word++)
        *word = substitute(invocation->arena, *word, load_path);
    setrlimit(RLIMIT_NOFILE, &invocation->descriptor_limit);
    sigprocmask(SIG_SETMASK, &signals->inherited_mask, NULL);
    if (*words && !setenv("AVGFS_VIEW", load_path, 1))
        execvp(*words, words);
    Error *error = error_system("cannot run %s", *words);
    fprintf(stderr, "avgfs: %s\n", error_message(error));
    _exit(error_number(error) == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

/* A terminal signals the whole process group by itself, but on hanging up only the leader of its session. */
static bool reached_program(const siginfo_t *signal) {
    return signal->si_code == SI_KERNEL && !(signal->si_signo == SIGHUP && getsid(0) == getpid());
}

Error *child_run(Invocation *invocation, const Signals *signals, const char *load_path) {
    sigset_t early;
    sigpending(&early);
    pid_t child = fork(), ended = 0;
    if (child == 0)
        become_program(invocation, signals, load_path);
    int status = 0;
    while (child > 0 && !(ended = waitpid(child, &status, WNOHANG))) {
        siginfo_t signal;
        int number = sigwaitinfo(&signals->awaited, &signal);
        if (number > 0 && number != SIGCHLD && (sigismember(&early, number) || !reached_program(&signal)))
            kill(child, number);
    }
    if (ended <= 0)
        return error_system("cannot run %s", *invocation->program);
    invocation->status = WIFSIGNALED(status) ? STATUS_SIGNAL + WTERMSIG(status) : WEXITSTATUS(status);
    return NULL;
}

#include "core/base/disk.h"
#include "front/cli/cli.h"
#include "front/fuse/mount_table.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* As in a shell. */
enum { STATUS_CANNOT_RUN = 126, STATUS_NOT_FOUND = 127, STATUS_SIGNAL = 128 };

typedef struct {
    sigset_t awaited, inherited_mask;
} Signals;

/* Only a name, so that nothing is left behind if checking the sources is interrupted. */
static Error *choose_mount_point(Arena *arena, const char **point) {
    uint64_t random;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        return error_system("cannot name a temporary folder");
    const char *folder = getenv("TMPDIR");
    folder = disk_resolve(arena, folder && *folder ? folder : "/tmp");
    *point = path_join(arena, folder, arena_format(arena, "avgfs-%016" PRIx64, random));
    return NULL;
}

static void block_signals(Signals *signals) {
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD};
    sigemptyset(&signals->awaited);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&signals->awaited, numbers[i]);
    sigprocmask(SIG_BLOCK, &signals->awaited, &signals->inherited_mask);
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

static Error *run_program(Invocation *invocation, const Signals *signals, const char *load_path) {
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

/* Lazily, since a child of the command may live on and hold it. */
static Error *unmount(Arena *arena, const char *point) {
    Mount mount;
    TRY(mount_find(arena, point, &mount));
    return mount.is_avgfs ? mount_remove(&mount, true) : NULL;
}

static Error *mount_temporarily(Invocation *invocation, Session *session, const char *point, Signals *signals,
                                const char **load_path) {
    block_signals(signals);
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

Error *command_exec(Invocation *invocation) {
    const char *point = NULL, *load_path = "";
    Signals signals;
    TRY(choose_mount_point(invocation->arena, &point));
    cli_offer_retyping(invocation);
    AUTO(session) Session *session = NULL;
    TRY(cli_open_for_mount(invocation, point, &session));
    TRY(mount_temporarily(invocation, session, point, &signals, &load_path));
    Error *error = run_program(invocation, &signals, load_path);
    Error *refusal = error ? NULL : read_failure(invocation->arena, point, NON_FINITE_FILE, CAUSE_NON_FINITE);
    if (!refusal && died_of_a_read(invocation))
        explain_bus_error(invocation, point);
    /* The exit status stays the command's. */
    AUTO(error) Error *leftover = unmount(invocation->arena, point);
    if (leftover)
        fprintf(stderr, "avgfs: %s\n", error_message(leftover));
    rmdir(point);
    return refusal ? refuse_result(invocation, session, &signals, refusal) : error;
}

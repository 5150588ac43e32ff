#include "front/fuse/daemon.h"
#include "front/fuse/filesystem.h"
#include "front/fuse/janitor.h"
#include "front/fuse/mount_table.h"
#include "front/fuse/status.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define FUSE_DEVICE "/dev/fuse"

typedef struct {
    Session *session;
    const DaemonSettings *settings;
    const char *source, *point;
    Filesystem filesystem;
    struct fuse_session *fuse;
    dev_t device;
    sigset_t signals;
    atomic_bool is_finished;
} Daemon;

static Error *explain_device(void) {
    int device = open(FUSE_DEVICE, O_RDWR | O_CLOEXEC);
    if (device >= 0) {
        close(device);
        return NULL;
    }
    Error *error = error_system("cannot open " FUSE_DEVICE);
    return error_hint(error, error_number(error) == EACCES ? "An administrator can allow it: chmod 666 " FUSE_DEVICE
                                                           : "An administrator can load the driver: modprobe fuse");
}

static Error *explain_mount_failure(const Daemon *daemon) {
    Error *error = explain_device();
    if (!error) {
        error = error_new("the system refused\nAn ordinary user needs fusermount3 (package fuse3), and write access "
                          "to the mount point.");
        if (daemon->settings->shared)
            error = error_hint(error, "allow_other and allow_root also need user_allow_other in /etc/fuse.conf.");
    }
    error = error_hint(error, "A container needs: --device " FUSE_DEVICE
                              " --cap-add SYS_ADMIN --security-opt apparmor=unconfined");
    return mount_refusal(error, daemon->point);
}

static bool build_arguments(Arena *arena, const Daemon *daemon, struct fuse_args *arguments) {
    char *options = NULL;
    bool built = !fuse_opt_add_opt(&options, CHANNEL_MOUNT_OPTIONS ",subtype=" MOUNT_SUBTYPE) &&
                 !fuse_opt_add_opt_escaped(&options, arena_format(arena, "fsname=%s", daemon->source));
    FOR_EACH (option, daemon->settings->fuse_options)
        built = built && !fuse_opt_add_opt_escaped(&options, *option);
    built = built && !fuse_opt_add_arg(arguments, "avgfs") && !fuse_opt_add_arg(arguments, "-o") &&
            !fuse_opt_add_arg(arguments, options);
    free(options);
    return built;
}

static Error *create_fuse_session(Arena *arena, Daemon *daemon) {
    struct fuse_args arguments = FUSE_ARGS_INIT(0, NULL);
    bool built = build_arguments(arena, daemon, &arguments);
    daemon->filesystem = filesystem_make(daemon->session, built ? fuse_parse_conn_info_opts(&arguments) : NULL);
    if (daemon->filesystem.tuning) {
        arena_defer(arena, free, daemon->filesystem.tuning);
        daemon->fuse = fuse_session_new(&arguments, filesystem_operations(), sizeof(struct fuse_lowlevel_ops),
                                        &daemon->filesystem);
    }
    daemon->filesystem.pages.fuse = daemon->fuse;
    fuse_opt_free_args(&arguments);
    return daemon->fuse ? NULL : built ? error_usage("libfuse refused the mount options") : error_no_memory();
}

static bool is_connected(const Daemon *daemon) {
    struct pollfd device = {.fd = fuse_session_fd(daemon->fuse)};
    return poll(&device, 1, 0) == 0;
}

static Error *detach(void *context) {
    const Daemon *daemon = context;
    AUTO(arena) Arena *arena = arena_new();
    Mount mount;
    TRY(mount_find(arena, daemon->point, &mount));
    /* Another mount may have taken the path by now, and once ours is gone even its device number. */
    if (mount.is_avgfs && mount.device == daemon->device && is_connected(daemon))
        TRY(mount_remove(&mount, true));
    if (daemon->settings->temporary)
        rmdir(daemon->point);
    return NULL;
}

/* Exiting at once, as libfuse's handlers do, would kill with SIGBUS each loader that has a file mapped. */
static void *watch_signals(void *context) {
    Daemon *daemon = context;
    bool was_asked = false;
    for (int number; !sigwait(&daemon->signals, &number) && !atomic_load(&daemon->is_finished);) {
        Error *error = arena_guard(detach, daemon);
        if (error)
            session_log(daemon->session, error);
        if (was_asked && number != SIGHUP)
            _exit(128 + number);
        was_asked |= number != SIGHUP;
    }
    return NULL;
}

static void block_signals(Daemon *daemon) {
    sigemptyset(&daemon->signals);
    sigaddset(&daemon->signals, SIGTERM);
    sigaddset(&daemon->signals, SIGINT);
    struct sigaction hangup;
    if (daemon->settings->temporary || sigaction(SIGHUP, NULL, &hangup) || hangup.sa_handler != SIG_IGN)
        sigaddset(&daemon->signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &daemon->signals, NULL);
    signal(SIGPIPE, SIG_IGN);
}

static Error *prepare(void *context) {
    Daemon *daemon = context;
    AUTO(arena) Arena *arena = arena_new();
    Mount mount;
    TRY(mount_find(arena, daemon->point, &mount));
    daemon->device = mount.device;
    if (daemon->settings->auto_unmount)
        janitor_tell(daemon->settings->janitor, mount.device);
    return session_start(daemon->session);
}

static Error *serve_mounted(Daemon *daemon, void (*on_ready)(void *), void *context) {
    /* Running out of memory here must lead to unmounting, not to a dead mount. */
    TRY(arena_guard(prepare, daemon));
    pthread_t watcher;
    if ((errno = pthread_create(&watcher, NULL, watch_signals, daemon)))
        return error_system("cannot start a thread");

    int number = channel_serve(daemon->fuse, session_thread_count(daemon->session), daemon->settings->worker_limit,
                               on_ready, context);
    if (number) {
        fprintf(stderr, "avgfs: cannot serve the mount: %s\n", strerror(number));
        error_free(arena_guard(detach, daemon));
        _exit(STATUS_CANNOT_MOUNT);
    }
    atomic_store(&daemon->is_finished, true);
    pthread_kill(watcher, SIGINT);
    pthread_join(watcher, NULL);
    return NULL;
}

static void silence(int first_stream) {
    int null = open("/dev/null", O_RDWR);
    for (int stream = first_stream; null >= 0 && stream <= STDERR_FILENO; stream++)
        dup2(null, stream);
    if (null > STDERR_FILENO)
        close(null);
}

static Error *serve(Daemon *daemon, void (*on_ready)(void *), void *context) {
    AUTO(arena) Arena *arena = arena_new();
    TRY(create_fuse_session(arena, daemon));
    block_signals(daemon);
    if (daemon->settings->silent)
        silence(STDERR_FILENO);
    Error *error;
    if (fuse_session_mount(daemon->fuse, daemon->point)) {
        error = explain_mount_failure(daemon);
    } else {
        error = serve_mounted(daemon, on_ready, context);
        fuse_session_unmount(daemon->fuse);
    }
    filesystem_close_handles(&daemon->filesystem);
    fuse_session_destroy(daemon->fuse);
    return error;
}

/* Lets go of the caller's terminal and pipes, then tells it to return. Not before the mount stands: autofs lets only
 * the automounter's own process group touch a mount point, and makes any other wait for that very mount. */
static void report_ready(void *context) {
    setsid();
    silence(STDIN_FILENO);
    int *report = context;
    dprintf(*report, "%c", 0);
    close(*report);
    *report = -1;
}

/* The report is one byte, 0 or the cause of an error, and then that error's message. */
static _Noreturn void run_in_background(Daemon *daemon, pid_t parent, int report) {
    if (daemon->settings->temporary && (prctl(PR_SET_PDEATHSIG, SIGHUP) || getppid() != parent))
        _exit(STATUS_CANNOT_MOUNT);
    Error *error = chdir("/") ? error_system("cannot enter /") : serve(daemon, report_ready, &report);
    int status = error ? exit_status(error) : 0;
    if (error)
        dprintf(report, "%c%s", error_cause(error), error_message(error));
    error_free(error);
    session_close(daemon->session);
    exit(status);
}

static Error *read_report(FILE *report, const char *point) {
    int cause = fgetc(report);
    if (cause == 0)
        return NULL;
    Error *error = NULL;
    for (char line[2 * PATH_MAX]; fgets(line, sizeof line, report);) {
        line[strcspn(line, "\n")] = '\0';
        error = error ? error_hint(error, "%s", line) : error_new("%s", line);
    }
    return error ? error_with_cause(error, (ErrorCause)cause)
                 : mount_refusal(error_new("the daemon ended before the mount answered"), point);
}

static Error *start_in_background(Daemon *daemon) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return error_system("cannot start the daemon");
    fflush(NULL);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        close(ends[0]);
        run_in_background(daemon, parent, ends[1]);
    }
    FILE *report = child > 0 ? fdopen(ends[0], "r") : NULL;
    Error *error = report ? NULL : error_system("cannot start the daemon");
    close(ends[1]);
    if (!report) {
        close(ends[0]);
        return error;
    }
    error = read_report(report, daemon->point);
    fclose(report);
    if (error)
        waitpid(child, NULL, 0);
    return error;
}

Error *daemon_run(Session *session, const DaemonSettings *settings, const char *source, const char *point,
                  void (*on_ready)(void *), void *context) {
    Daemon daemon = {.session = session, .settings = settings, .source = source, .point = point};
    if (settings->foreground)
        return serve(&daemon, on_ready, context);
    TRY(start_in_background(&daemon));
    on_ready(context);
    return NULL;
}

const char *daemon_fuse_version(void) {
    return fuse_pkgversion();
}

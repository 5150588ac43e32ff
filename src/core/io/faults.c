#include "core/io/faults.h"
#include "core/io/file_private.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

/* A process has one disposition for each signal, so this state cannot but be global. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction hosts_action;
static size_t visits;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    bool is_absorbed = info->si_code > 0 && reading_absorb_fault(info->si_addr);
    errno = saved_errno;
    if (is_absorbed)
        return;
    if (hosts_action.sa_handler == SIG_DFL || hosts_action.sa_handler == SIG_IGN) {
        /* A fault cannot be ignored, unlike a signal that was sent. */
        if (hosts_action.sa_handler == SIG_DFL || info->si_code > 0) {
            signal(number, SIG_DFL);
            raise(number);
        }
    } else if (hosts_action.sa_flags & SA_SIGINFO) {
        hosts_action.sa_sigaction(number, info, context);
    } else {
        hosts_action.sa_handler(number);
    }
}

static bool is_installed(void) {
    struct sigaction current;
    return sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error;
}

bool faults_catch(void) {
    if (is_installed())
        return true;
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    pthread_mutex_lock(&lock);
    bool catches = is_installed() || sigaction(SIGBUS, &action, &hosts_action) == 0;
    pthread_mutex_unlock(&lock);
    return catches;
}

/* A handler that the host has installed meanwhile stays. */
static void give_back(void) {
    if (is_installed())
        sigaction(SIGBUS, &hosts_action, NULL);
}

static void before_fork(void) {
    pthread_mutex_lock(&lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&lock);
}

/* The threads that were visiting are not in the child. */
static void after_fork_in_child(void) {
    if (visits)
        give_back();
    visits = 0;
    after_fork();
}

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void faults_begin_visit(void) {
    pthread_mutex_lock(&lock);
    visits++;
    pthread_mutex_unlock(&lock);
    faults_catch();
}

void faults_end_visit(void) {
    pthread_mutex_lock(&lock);
    if (--visits == 0)
        give_back();
    pthread_mutex_unlock(&lock);
}

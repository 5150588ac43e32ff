/* Living in another program's process. */
#include "core/io/faults.h"
#include "front/library/library_private.h"

#include <errno.h>
#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    GuestWork work;
    void *context;
} Call;

static Error *call_with_scratch(void *context) {
    const Call *call = context;
    AUTO(arena) Arena *scratch = arena_new();
    return call->work(scratch, call->context);
}

/* A blocked SIGBUS kills the process whatever its handler. */
static Error *call_catching_faults(Call *call) {
    sigset_t bus_error, hosts_mask;
    sigemptyset(&bus_error);
    sigaddset(&bus_error, SIGBUS);
    faults_begin_visit();
    pthread_sigmask(SIG_UNBLOCK, &bus_error, &hosts_mask);
    Error *error = arena_guard(call_with_scratch, call);
    pthread_sigmask(SIG_SETMASK, &hosts_mask, NULL);
    faults_end_visit();
    return error;
}

static Error *call_in_own_modes(Call *call) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return error_no_memory();
    int hosts_errno = errno, hosts_cancel_state;
    fenv_t hosts_float_mode;
    locale_t hosts_locale = uselocale(plain);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &hosts_cancel_state);
    fegetenv(&hosts_float_mode);
    fesetenv(FE_DFL_ENV);
    Error *error = call_catching_faults(call);
    fesetenv(&hosts_float_mode);
    pthread_setcancelstate(hosts_cancel_state, NULL);
    uselocale(hosts_locale);
    freelocale(plain);
    errno = hosts_errno;
    return error;
}

avgfs_error *guest_run(const avgfs_view *view, GuestWork work, void *context) {
    if (view && view->origin->process != getpid())
        return (avgfs_error *)error_usage("this view was opened before a fork; open another in this process");
    return (avgfs_error *)call_in_own_modes(&(Call){work, context});
}

Error *guest_give_string(const char *string, char **copy) {
    *copy = strdup(string);
    return *copy ? NULL : error_no_memory();
}

void avgfs_free(char *string) {
    free(string);
}

avgfs_cause avgfs_error_cause(const avgfs_error *error) {
    switch (error_cause((const Error *)error)) {
    case CAUSE_USAGE:
        return AVGFS_USAGE;
    case CAUSE_NON_FINITE:
        return AVGFS_NON_FINITE;
    case CAUSE_IO:
    case CAUSE_CANNOT_MOUNT:
        return AVGFS_IO;
    case CAUSE_NO_RESOURCES:
        return AVGFS_NO_RESOURCES;
    case CAUSE_SOURCE_CHANGED:
        return AVGFS_SOURCE_CHANGED;
    case CAUSE_TOO_FEW_SOURCES:
        return AVGFS_TOO_FEW_SOURCES;
    case CAUSE_CANCELLED:
        return AVGFS_CANCELLED;
    default:
        return AVGFS_BAD_DATA;
    }
}

const char *avgfs_error_message(const avgfs_error *error) {
    return error_message((const Error *)error);
}

void avgfs_error_free(avgfs_error *error) {
    error_free((Error *)error);
}

const char *avgfs_version(void) {
    return AVGFS_VERSION;
}

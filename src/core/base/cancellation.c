#include "core/base/cancellation.h"

#include <time.h>

enum { PATIENCE_NS = 100000000, SECOND_NS = 1000000000 };

static _Thread_local struct {
    bool (*is_cancelled)(void *context);
    void *context;
} current;

void cancellation_set(bool (*is_cancelled)(void *context), void *context) {
    current.is_cancelled = is_cancelled;
    current.context = context;
}

Error *cancellation_check(void) {
    bool is_cancelled = current.is_cancelled && current.is_cancelled(current.context);
    return is_cancelled ? error_because(CAUSE_CANCELLED, "interrupted") : NULL;
}

Error *cancellation_lock(pthread_mutex_t *lock) {
    for (;;) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + PATIENCE_NS) / SECOND_NS;
        until.tv_nsec = (until.tv_nsec + PATIENCE_NS) % SECOND_NS;
        if (pthread_mutex_timedlock(lock, &until) == 0)
            return NULL;
        TRY(cancellation_check());
    }
}

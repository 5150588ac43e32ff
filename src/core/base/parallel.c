#include "core/base/parallel.h"
#include "core/base/arena.h"

#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>

#define STACK_BYTES (2 * MIB)
/* Each thread may have a file open, and loops nest. */
#define DESCRIPTORS_FOR_EACH_THREAD 64

typedef struct {
    Error *(*work)(void *context, size_t index);
    void *context;
    locale_t locale;
    pthread_mutex_t lock; /* for the rest */
    size_t next, end;     /* a failure moves the end to its index */
    Error *error;
} Loop;

typedef struct {
    const Loop *loop;
    size_t index;
} Call;

static Error *make_call(void *context) {
    const Call *call = context;
    return call->loop->work(call->loop->context, call->index);
}

static void take_part(Loop *loop) {
    pthread_mutex_lock(&loop->lock);
    while (loop->next < loop->end) {
        Call call = {loop, loop->next++};
        pthread_mutex_unlock(&loop->lock);
        AUTO(error) Error *error = arena_guard(make_call, &call);
        pthread_mutex_lock(&loop->lock);
        if (error && call.index < loop->end) {
            loop->end = call.index;
            loop->error = error_prefer(STEAL(error), loop->error);
        }
    }
    pthread_mutex_unlock(&loop->lock);
}

/* A new thread inherits its maker's floating-point mode, but not its locale. */
static void *run_thread(void *context) {
    Loop *loop = context;
    uselocale(loop->locale);
    take_part(loop);
    return NULL;
}

/* Signals are for the program's own threads, except those that a fault raises. */
static size_t start_threads(Loop *loop, pthread_t *threads, size_t wanted) {
    pthread_attr_t attributes;
    if (!wanted || pthread_attr_init(&attributes))
        return 0;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    size_t count = 0;
    while (count < wanted && !pthread_create(&threads[count], &attributes, run_thread, loop))
        count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return count;
}

static size_t extra_threads(size_t count, size_t width) {
    struct rlimit descriptors;
    width = min_u64(min_u64(count, width), PARALLEL_WAITS);
    if (width <= 1 || getrlimit(RLIMIT_NOFILE, &descriptors))
        return 0;
    return min_u64(width - 1, descriptors.rlim_cur / DESCRIPTORS_FOR_EACH_THREAD);
}

Error *parallel_for(size_t count, size_t width, Error *(*work)(void *context, size_t index), void *context) {
    Loop loop = {work, context, uselocale((locale_t)0), PTHREAD_MUTEX_INITIALIZER, 0, count, NULL};
    pthread_t threads[PARALLEL_WAITS];
    size_t started = start_threads(&loop, threads, extra_threads(count, width));
    take_part(&loop);
    while (started)
        pthread_join(threads[--started], NULL);
    pthread_mutex_destroy(&loop.lock);
    return loop.error;
}

/* libfuse's own loop is configured differently before and after 3.12, and ends its threads by cancelling them. */
#include "front/fuse/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* Requests that wait for a hung source keep their workers and their places in the kernel's queue. */
enum { MAX_WORKERS = 512, BACKGROUND_REQUESTS = 256 };
enum { OPCODE_STATX = 52, STALL_MICROSECONDS = 2000 };

/* More running workers than CPUs only preempt one another. So the rest are spares, which step in when all the others
 * are held up: by a disk, by a block that another computes, or by a new view. */
typedef struct {
    struct fuse_session *fuse;
    size_t cpus;
    atomic_size_t idle, received, started, standing_by;
    pthread_mutex_t watch; /* held by the spare that is next; taken before lock */
    pthread_mutex_t lock;
    pthread_cond_t all_busy;
    size_t count, limit; /* of threads beside the caller's */
    pthread_t threads[MAX_WORKERS];
} Workers;

void channel_configure(struct fuse_conn_info *connection) {
    /* The first would ask for attributes before reads. Replies come from memory, so splicing only adds a copy. */
    connection->want &= ~(unsigned)(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ | FUSE_CAP_SPLICE_WRITE);
    connection->max_background = BACKGROUND_REQUESTS;
    connection->congestion_threshold = BACKGROUND_REQUESTS * 3 / 4;
}

void channel_configure_file(struct fuse_file_info *file) {
    file->keep_cache = 1;
}

/* Positive for a request, 0 once the mount is gone, else a negated errno. */
static int receive(struct fuse_session *fuse, struct fuse_buf *request) {
    int result;
    do
        result = fuse_session_receive_buf(fuse, request);
    while (result == -EINTR || result == -EAGAIN);
    return result;
}

/* Some builds of libfuse 3.18 never answer STATX, which hangs every safetensors loader. Refused once, the kernel asks
 * for plain attributes instead. */
static bool refuse_statx(struct fuse_session *fuse, const struct fuse_buf *request) {
    const struct fuse_in_header *header = request->mem;
    if (request->flags & FUSE_BUF_IS_FD || !header || header->opcode != OPCODE_STATX)
        return false;
    struct fuse_out_header reply = {.len = sizeof reply, .error = -ENOSYS, .unique = header->unique};
    return write(fuse_session_fd(fuse), &reply, sizeof reply) == sizeof reply;
}

static void *run_worker(void *workers);

static void call_for_help(Workers *workers) {
    pthread_mutex_lock(&workers->lock);
    if (workers->standing_by)
        pthread_cond_signal(&workers->all_busy);
    else if (workers->count < workers->limit &&
             !pthread_create(&workers->threads[workers->count], NULL, run_worker, workers))
        workers->count++;
    pthread_mutex_unlock(&workers->lock);
}

/* False once serving has ended. */
static bool wait_until_all_are_busy(Workers *workers) {
    pthread_mutex_lock(&workers->lock);
    while (workers->limit && workers->idle)
        pthread_cond_wait(&workers->all_busy, &workers->lock);
    bool is_serving = workers->limit;
    pthread_mutex_unlock(&workers->lock);
    return is_serving;
}

static void wait_for_stall(Workers *workers) {
    workers->standing_by++;
    pthread_mutex_lock(&workers->watch);
    while (wait_until_all_are_busy(workers)) {
        size_t received = workers->received;
        usleep(STALL_MICROSECONDS);
        if (!workers->idle && workers->received == received)
            break;
    }
    workers->standing_by--;
    pthread_mutex_unlock(&workers->watch);
}

static int serve_requests(Workers *workers, struct fuse_buf *request) {
    bool is_spare = workers->started++ >= workers->cpus;
    for (;;) {
        if (is_spare && workers->idle)
            wait_for_stall(workers);
        atomic_fetch_add(&workers->idle, 1);
        int result = receive(workers->fuse, request);
        bool was_last = atomic_fetch_sub(&workers->idle, 1) == 1;
        if (result <= 0)
            return -result;
        workers->received++;
        if (was_last)
            call_for_help(workers);
        if (!refuse_statx(workers->fuse, request))
            fuse_session_process_buf(workers->fuse, request);
    }
}

/* A worker that cannot get its buffer leaves the load to the others. */
static void *run_worker(void *workers) {
    struct fuse_buf request = {0};
    serve_requests(workers, &request);
    free(request.mem);
    return NULL;
}

/* Without memory libfuse turns the kernel away, and says nothing to its caller. */
static int process_init(struct fuse_session *fuse, const struct fuse_buf *request) {
    errno = 0;
    fuse_session_process_buf(fuse, request);
    return errno == ENOMEM ? ENOMEM : fuse_session_exited(fuse) ? EPROTO : 0;
}

/* Unless the first reply says otherwise, one slow look-up holds up all others in its folder. Not every libfuse can say
 * so, and its reply therefore passes through a pipe to be amended. */
static int amend_init(struct fuse_session *fuse, const struct fuse_buf *request, int kernel, const int ends[2]) {
    struct {
        struct fuse_out_header header;
        struct fuse_init_out body;
        char later_fields[256];
    } reply = {0};
    if (dup3(ends[1], fuse_session_fd(fuse), O_CLOEXEC) < 0)
        return errno;
    int number = process_init(fuse, request);
    ssize_t length = read(ends[0], &reply, sizeof reply);
    reply.body.flags |= FUSE_PARALLEL_DIROPS;
    if (dup3(kernel, fuse_session_fd(fuse), O_CLOEXEC) < 0 || (length > 0 && write(kernel, &reply, length) < 0))
        return errno;
    return number;
}

static int answer_first_request(struct fuse_session *fuse, struct fuse_buf *request) {
    int result = receive(fuse, request);
    if (result <= 0)
        return result ? -result : ENODEV;
    /* Not fcntl: ThreadSanitizer would lose track of the order that the descriptor gives to requests. */
    int ends[2], kernel = dup(fuse_session_fd(fuse));
    if (kernel < 0)
        return errno;
    int number = pipe2(ends, O_CLOEXEC | O_NONBLOCK) ? errno : 0;
    if (!number) {
        number = amend_init(fuse, request, kernel, ends);
        close(ends[0]);
        close(ends[1]);
    }
    close(kernel);
    return number;
}

static void join_workers(Workers *workers) {
    pthread_mutex_lock(&workers->lock);
    workers->limit = 0;
    pthread_cond_signal(&workers->all_busy);
    pthread_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->count; i++)
        pthread_join(workers->threads[i], NULL);
}

int channel_serve(struct fuse_session *fuse, size_t cpus, size_t worker_limit, void (*on_ready)(void *),
                  void *context) {
    Workers *workers = malloc(sizeof *workers);
    if (!workers)
        return ENOMEM;
    size_t limit = worker_limit ? worker_limit : MAX_WORKERS;
    *workers = (Workers){.fuse = fuse,
                         .cpus = cpus,
                         .watch = PTHREAD_MUTEX_INITIALIZER,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .all_busy = PTHREAD_COND_INITIALIZER,
                         .limit = limit < MAX_WORKERS ? limit - 1 : MAX_WORKERS};
    struct fuse_buf request = {0};
    int number = answer_first_request(fuse, &request);
    if (!number && on_ready)
        on_ready(context);
    if (!number)
        number = serve_requests(workers, &request);
    free(request.mem);
    /* After a failure the others may still be serving. */
    if (number)
        return number;
    join_workers(workers);
    free(workers);
    return 0;
}

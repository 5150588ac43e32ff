/* Working ahead of sequential readers. The threads of a loader share a handle and jump about, so a stream is a region
 * of a file, not a handle. */
#include "core/engine/engine_private.h"

#include <errno.h>
#include <stdlib.h>

enum { STREAM_COUNT = 64, SPARE_WORKERS = 64 };
/* How far apart two reads of one stream may land, since the kernel reads around a fault and out of order. */
#define NEARBY MIB
/* Opening a checkpoint reads a little here and there, and must not start prefetch. */
#define SHORTEST_RUN (512 * KIB)
/* A round trip takes as long as reading megabytes does, so the lead over a remote reader must grow fast. */
#define REMOTE_GROWTH 8

typedef struct {
    uint64_t owner, last_used;
    Node node;
    uint64_t end, run; /* of what was read */
    uint64_t computed, compute_to;
    size_t workers;
    CountedTree *files; /* held while there is work */
} Stream;

struct Prefetcher {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    Stream streams[STREAM_COUNT];
    uint64_t clock, local_lead, remote_lead;
    bool is_stopping;
    size_t worker_count, worker_limit, idle_count;
    pthread_t workers[];
};

static bool has_work(const Stream *stream) {
    return stream->computed < stream->compute_to;
}

/* A tree gets only so many workers, or one whose source hangs would take them all. */
static bool may_have_worker(const Prefetcher *prefetcher, const CountedTree *files) {
    size_t workers = 0;
    for (const Stream *stream = prefetcher->streams; stream < prefetcher->streams + STREAM_COUNT; stream++)
        workers += stream->owner == files->cache_owner ? stream->workers : 0;
    return workers < counted_tree_readers(files);
}

static Stream *find_work(Prefetcher *prefetcher) {
    Stream *neediest = NULL;
    for (Stream *stream = prefetcher->streams; stream < prefetcher->streams + STREAM_COUNT; stream++) {
        if (stream->files && (!neediest || stream->computed - stream->end < neediest->computed - neediest->end) &&
            may_have_worker(prefetcher, stream->files))
            neediest = stream;
    }
    return neediest;
}

static void *work(void *context);

static bool start_worker(Prefetcher *prefetcher) {
    errno = pthread_create(&prefetcher->workers[prefetcher->worker_count], NULL, work, prefetcher);
    prefetcher->worker_count += errno == 0;
    return errno == 0;
}

/* Workers on a remote tree mostly wait, so more are started for it. */
static void call_worker(Prefetcher *prefetcher, const CountedTree *files) {
    if (prefetcher->idle_count)
        pthread_cond_signal(&prefetcher->has_work);
    else if (files->is_remote && !prefetcher->is_stopping && prefetcher->worker_count < prefetcher->worker_limit &&
             may_have_worker(prefetcher, files))
        start_worker(prefetcher);
}

/* Entered and left with the lock. */
static void do_one_step(Prefetcher *prefetcher, Stream *stream) {
    uint64_t offset = stream->computed, step = stream->files->is_remote ? REMOTE_BLOCK_BYTES : MIX_BLOCK_BYTES;
    uint64_t length = has_work(stream) ? step : 0;
    stream->computed += length;
    stream->workers++;
    Node node = stream->node;
    CountedTree *files = has_work(stream) ? counted_tree_retain(stream->files) : STEAL(stream->files);
    if (stream->files)
        call_worker(prefetcher, files);
    pthread_mutex_unlock(&prefetcher->lock);
    engine_compute_ahead(files, node, offset, length);
    counted_tree_release(files);
    pthread_mutex_lock(&prefetcher->lock);
    stream->workers--;
}

static void *work(void *context) {
    Prefetcher *prefetcher = context;
    pthread_mutex_lock(&prefetcher->lock);
    while (!prefetcher->is_stopping) {
        Stream *stream = find_work(prefetcher);
        if (stream) {
            do_one_step(prefetcher, stream);
            continue;
        }
        prefetcher->idle_count++;
        pthread_cond_wait(&prefetcher->has_work, &prefetcher->lock);
        prefetcher->idle_count--;
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return NULL;
}

/* NULL if it is new and every stream is busy. */
static Stream *find_stream(Prefetcher *prefetcher, uint64_t owner, Node node, uint64_t offset) {
    Stream *oldest = NULL;
    for (Stream *stream = prefetcher->streams; stream < prefetcher->streams + STREAM_COUNT; stream++) {
        if (stream->run && stream->owner == owner && stream->node == node && offset + NEARBY >= stream->end &&
            offset <= stream->end + NEARBY / 4)
            return stream;
        if (!stream->files && !stream->workers && (!oldest || stream->last_used < oldest->last_used))
            oldest = stream;
    }
    if (oldest)
        *oldest = (Stream){.owner = owner, .node = node};
    return oldest;
}

static void advance(const Prefetcher *prefetcher, Stream *stream, bool is_remote, uint64_t end, uint64_t file_size) {
    stream->end = max_u64(stream->end, end);
    stream->computed = max_u64(stream->computed, stream->end);
    uint64_t lead = is_remote ? min_u64(REMOTE_GROWTH * stream->run, prefetcher->remote_lead)
                              : min_u64(stream->run, prefetcher->local_lead);
    if (stream->run > SHORTEST_RUN)
        stream->compute_to = min_u64(stream->end + lead, file_size);
}

bool prefetcher_notice(Prefetcher *prefetcher, CountedTree *files, Node node, uint64_t offset, size_t length,
                       uint64_t file_size) {
    bool reads_on = length > SHORTEST_RUN;
    if (!prefetcher || !length || file_size <= SHORTEST_RUN || (!files->is_remote && !prefetcher->local_lead))
        return reads_on;
    pthread_mutex_lock(&prefetcher->lock);
    Stream *stream = find_stream(prefetcher, files->cache_owner, node, offset);
    if (stream) {
        stream->last_used = ++prefetcher->clock;
        stream->run += length;
        reads_on = stream->run > SHORTEST_RUN;
        advance(prefetcher, stream, files->is_remote, offset + length, file_size);
        if (!stream->files && has_work(stream)) {
            stream->files = counted_tree_retain(files);
            call_worker(prefetcher, files);
        }
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return reads_on;
}

Error *prefetcher_start(Engine *engine) {
    size_t wanted = engine->thread_count;
    Prefetcher *prefetcher = calloc(1, sizeof *prefetcher + (wanted + SPARE_WORKERS) * sizeof(pthread_t));
    if (!prefetcher)
        return error_no_memory();
    pthread_mutex_init(&prefetcher->lock, NULL);
    pthread_cond_init(&prefetcher->has_work, NULL);
    /* The loader and the kernel's own readahead keep two CPUs busy, so only further ones can gain by computing ahead.
     */
    size_t spare = wanted > 2 ? wanted - 2 : 0;
    prefetcher->local_lead =
        min_u64(4 * MIX_BLOCK_BYTES * spare, engine->budget / 16 / MIX_BLOCK_BYTES * MIX_BLOCK_BYTES);
    prefetcher->remote_lead = min_u64(engine->budget / 8, REMOTE_READERS * REMOTE_BLOCK_BYTES);
    prefetcher->worker_limit = wanted + SPARE_WORKERS;
    engine->prefetcher = prefetcher;
    while (prefetcher->worker_count < wanted && start_worker(prefetcher))
        continue;
    return prefetcher->worker_count ? NULL : error_system("cannot start a thread");
}

void prefetcher_stop(Prefetcher *prefetcher) {
    if (!prefetcher)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->is_stopping = true;
    pthread_cond_broadcast(&prefetcher->has_work);
    pthread_mutex_unlock(&prefetcher->lock);
    for (size_t i = 0; i < prefetcher->worker_count; i++)
        pthread_join(prefetcher->workers[i], NULL);
    for (size_t i = 0; i < STREAM_COUNT; i++)
        counted_tree_release(prefetcher->streams[i].files);
    pthread_cond_destroy(&prefetcher->has_work);
    pthread_mutex_destroy(&prefetcher->lock);
    free(prefetcher);
}

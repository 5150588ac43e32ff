/* Working ahead of sequential readers. The threads of a loader share a handle and jump about, so a stream is a region
 * of a file, not a handle. */
#include "core/engine/engine_private.h"

#include <errno.h>
#include <stdlib.h>

enum { STREAM_COUNT = 32 };
/* How far apart two reads of one stream may land, since the kernel reads around a fault and out of order. */
#define NEARBY MIB
/* Opening a checkpoint reads a little here and there, and must not start prefetch. */
#define SHORTEST_RUN (512 * KIB)
#define ADVISE_STEP (2 * MIB)
#define ADVISE_AHEAD (16 * MIB)

typedef struct {
    uint64_t owner, last_used;
    Node node;
    uint64_t end, run; /* of what was read */
    uint64_t advised, advise_to, computed, compute_to;
    CountedTree *files; /* held while there is work */
} Stream;

struct Prefetcher {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    Stream streams[STREAM_COUNT];
    uint64_t clock, compute_ahead;
    bool is_stopping;
    size_t worker_count;
    pthread_t workers[];
};

static bool has_work(const Stream *stream) {
    return stream->advised < stream->advise_to || stream->computed < stream->compute_to;
}

static Stream *find_work(Prefetcher *prefetcher) {
    Stream *neediest = NULL;
    for (Stream *stream = prefetcher->streams; stream < prefetcher->streams + STREAM_COUNT; stream++) {
        if (stream->files && (!neediest || stream->computed - stream->end < neediest->computed - neediest->end))
            neediest = stream;
    }
    return neediest;
}

/* Entered and left with the lock. */
static void do_one_step(Prefetcher *prefetcher, Stream *stream) {
    bool advises = stream->advised < stream->advise_to;
    uint64_t *position = advises ? &stream->advised : &stream->computed, offset = *position;
    uint64_t length = !has_work(stream) ? 0 : advises ? stream->advise_to - offset : MIX_BLOCK_BYTES;
    *position += length;
    Node node = stream->node;
    CountedTree *files = has_work(stream) ? counted_tree_retain(stream->files) : STEAL(stream->files);
    if (stream->files)
        pthread_cond_signal(&prefetcher->has_work);
    pthread_mutex_unlock(&prefetcher->lock);
    if (advises)
        engine_advise(files, node, offset, length);
    else
        engine_compute_ahead(files, node, offset, length);
    counted_tree_release(files);
    pthread_mutex_lock(&prefetcher->lock);
}

static void *work(void *context) {
    Prefetcher *prefetcher = context;
    pthread_mutex_lock(&prefetcher->lock);
    while (!prefetcher->is_stopping) {
        Stream *stream = find_work(prefetcher);
        if (stream)
            do_one_step(prefetcher, stream);
        else
            pthread_cond_wait(&prefetcher->has_work, &prefetcher->lock);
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
        if (!stream->files && (!oldest || stream->last_used < oldest->last_used))
            oldest = stream;
    }
    if (oldest)
        *oldest = (Stream){.owner = owner, .node = node};
    return oldest;
}

static void advance(const Prefetcher *prefetcher, Stream *stream, uint64_t end, size_t length, uint64_t file_size) {
    stream->run += length;
    stream->end = max_u64(stream->end, end);
    stream->advised = max_u64(stream->advised, stream->end);
    stream->computed = max_u64(stream->computed, stream->end);
    if (stream->run <= SHORTEST_RUN)
        return;
    stream->compute_to = min_u64(stream->end + min_u64(stream->run, prefetcher->compute_ahead), file_size);
    uint64_t wanted = stream->end + min_u64(2 * stream->run, ADVISE_AHEAD);
    if (wanted >= stream->advised + ADVISE_STEP)
        stream->advise_to = min_u64(wanted, file_size);
}

void prefetcher_notice(Prefetcher *prefetcher, CountedTree *files, Node node, uint64_t offset, size_t length,
                       uint64_t file_size) {
    if (!prefetcher || !length || file_size <= SHORTEST_RUN)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    Stream *stream = find_stream(prefetcher, files->cache_owner, node, offset);
    if (stream) {
        stream->last_used = ++prefetcher->clock;
        advance(prefetcher, stream, offset + length, length, file_size);
        if (!stream->files && has_work(stream)) {
            stream->files = counted_tree_retain(files);
            pthread_cond_signal(&prefetcher->has_work);
        }
    }
    pthread_mutex_unlock(&prefetcher->lock);
}

Error *prefetcher_start(Engine *engine) {
    size_t wanted = engine->thread_count;
    Prefetcher *prefetcher = calloc(1, sizeof *prefetcher + wanted * sizeof(pthread_t));
    if (!prefetcher)
        return error_no_memory();
    pthread_mutex_init(&prefetcher->lock, NULL);
    pthread_cond_init(&prefetcher->has_work, NULL);
    /* The loader and the kernel's own readahead keep two CPUs busy, so only further ones can gain by computing ahead.
     */
    size_t spare = wanted > 2 ? wanted - 2 : 0;
    prefetcher->compute_ahead =
        min_u64(4 * MIX_BLOCK_BYTES * spare, engine->budget / 16 / MIX_BLOCK_BYTES * MIX_BLOCK_BYTES);
    engine->prefetcher = prefetcher;
    for (; prefetcher->worker_count < wanted; prefetcher->worker_count++) {
        errno = pthread_create(&prefetcher->workers[prefetcher->worker_count], NULL, work, prefetcher);
        if (errno)
            return prefetcher->worker_count ? NULL : error_system("cannot start a thread");
    }
    return NULL;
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

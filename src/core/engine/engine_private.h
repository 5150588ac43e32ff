#pragma once

#include "core/engine/engine.h"

#include <pthread.h>

typedef struct Prefetcher Prefetcher;

enum { LOG_BYTES = 65536 };

struct Engine {
    Cache *cache;
    uint64_t budget;
    const Kernel *kernel;
    size_t thread_count;
    void (*on_log)(const char *message);
    Prefetcher *prefetcher;
    atomic_uint_fast64_t source_bytes, computed_bytes;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t lane_freed;
    /* A lane is a Reading. Their number bounds the scratch memory and the decoded chunks in use. */
    Reading **idle_lanes;
    size_t idle_count;
    uint64_t lanes_taken, lanes_taken_at_rest;
    char log[LOG_BYTES];
    size_t log_length;
    uint64_t last_logged;
};

Reading *engine_take_lane(Engine *engine);
/* Verifies what the lane read. Returns the error that was passed in, unless a changed source explains it better. */
MUST_USE Error *engine_leave_lane(Engine *engine, Reading *lane, Error *error);

/* Computes a range's blocks into the cache, or only starts source I/O for it. */
void engine_compute_ahead(CountedTree *files, Node node, uint64_t offset, uint64_t length);
void engine_advise(CountedTree *files, Node node, uint64_t offset, uint64_t length);

MUST_USE Error *prefetcher_start(Engine *engine);
void prefetcher_stop(Prefetcher *prefetcher);
void prefetcher_notice(Prefetcher *prefetcher, CountedTree *files, Node node, uint64_t offset, size_t length,
                       uint64_t file_size);

#pragma once

#include "core/engine/engine.h"
#include "core/engine/gate_private.h"

typedef struct Prefetcher Prefetcher;

enum { LOG_BYTES = 65536, REMOTE_READERS = 16 };
#define REMOTE_BLOCK_BYTES (2 * MIB)

struct Engine {
    Cache *cache;
    Tallies *tallies;
    uint64_t budget;
    const Kernel *kernel;
    size_t thread_count;
    void (*on_log)(const char *message);
    Prefetcher *prefetcher;
    atomic_uint_fast64_t source_bytes, computed_bytes;

    /* The number of lanes bounds the scratch memory and the decoded chunks in use. */
    Gate lanes;
    Gate fetching; /* in bytes */

    pthread_mutex_t lock; /* for the rest */
    Reading **idle_lanes; /* at most thread_count */
    size_t idle_count;
    uint64_t lanes_taken, lanes_taken_at_rest;
    char log[LOG_BYTES];
    size_t log_length;
    uint64_t last_logged;
};

typedef struct {
    Reading *reading;
    Ticket ticket;
} Lane;

MUST_USE Error *engine_take_lane(const CountedTree *files, Lane *lane);
/* Verifies what the lane read. Returns the error that was passed in, unless a changed source explains it better. */
MUST_USE Error *engine_leave_lane(const CountedTree *files, Lane *lane, Error *error);

/* Computes into the cache the blocks that start in a range. */
void engine_compute_ahead(CountedTree *files, Node node, uint64_t offset, uint64_t length);

void checksums_free(struct KnownChecksums *known);

MUST_USE Error *prefetcher_start(Engine *engine);
void prefetcher_stop(Prefetcher *prefetcher);
/* Whether the reader is likely to read on. The prefetcher may be NULL. */
bool prefetcher_notice(Prefetcher *prefetcher, CountedTree *files, Node node, uint64_t offset, size_t length,
                       uint64_t file_size);

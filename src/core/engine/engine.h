/* What serves reads of every tree: the cache, the kernel, lanes to compute in, prefetch, the counters and the log. */
#pragma once

#include "core/io/fetch.h"
#include "core/tensor/merge.h"
#include "core/tensor/reweighting.h"
#include "core/tree/nodes.h"

#include <stdatomic.h>
#include <sys/uio.h>

typedef struct Engine Engine;

/* {0} gives the defaults. */
typedef struct {
    const char *cpu;
    size_t threads;
    bool has_budget;
    uint64_t budget; /* of the cache */
    /* Hears of each new line of the log, from any thread. */
    void (*on_log)(const char *message);
} EngineSettings;

/* Starts no thread. */
MUST_USE Error *engine_new(const EngineSettings *settings, Engine **engine);
MUST_USE Error *engine_start(Engine *engine);
/* After this the engine holds no tree. */
void engine_stop(Engine *engine);
void engine_free(Engine *engine);
Cache *engine_cache(const Engine *engine);
const Kernel *engine_kernel(const Engine *engine);
Tallies *engine_tallies(const Engine *engine);
size_t engine_thread_count(const Engine *engine);
/* Called now and then: lets go of decoded chunks if nothing was read since the last call. */
void engine_rest(Engine *engine);

/* Frees the error. */
void engine_log(Engine *engine, Error *error);
void engine_add_log(Engine *engine, Text *text);
void engine_add_stats(Engine *engine, Text *text);
/* Counts the source bytes of a reading that is no lane. */
void engine_count_reading(Engine *engine, Reading *reading);

/* A tree that prefetch may go on reading after its owner has let go. It lives in the arena, which the last release
 * frees. */
typedef struct {
    atomic_uint references;
    Arena *arena;
    Engine *engine;
    Tree *tree;
    uint64_t cache_owner;             /* never reused */
    bool is_remote;                   /* a source lies on network storage. Set before the first read */
    Reweighting reweighting;          /* applies to the mix of every extent */
    struct KnownChecksums *checksums; /* under the engine's lock */
} CountedTree;

/* With one reference, and no tree yet. */
CountedTree counted_tree(Engine *engine, Arena *arena);
CountedTree *counted_tree_retain(CountedTree *files);
void counted_tree_release(CountedTree *files);
/* How many threads should read at once, to keep the lanes or the storage busy. */
size_t counted_tree_readers(const CountedTree *files);

/* Calls deliver once, with all of the range that lies inside the file, or fails without calling it. */
#define MAX_SEGMENTS 64
typedef Error *(*Deliver)(void *context, const struct iovec *segments, int count);
MUST_USE Error *engine_read(CountedTree *files, Node node, uint64_t offset, size_t length, Deliver deliver,
                            void *context);
/* As engine_read, which gives every LateChecksum as 0, but with those of a file that shows them filled in. */
MUST_USE Error *engine_read_with_checksums(CountedTree *files, Node node, uint64_t offset, size_t length,
                                           Deliver deliver, void *context);
/* For those who read a mix outside any tree: fetches in parallel what a few MiB of it need from network storage, for
 * reading_use_fetch. It is the caller's, and may be NULL. */
Fetch *engine_fetch(Engine *engine, const Mix *mix, const Box *box, uint64_t offset, size_t size);
/* mix_compute with the engine's kernel, counted and not cached. */
MUST_USE Error *engine_compute(Engine *engine, const Mix *mix, Reading *reading, const Box *box, uint64_t offset,
                               size_t size, void *out);

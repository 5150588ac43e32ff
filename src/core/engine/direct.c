#include "core/engine/direct.h"
#include "core/base/cancellation.h"
#include "core/base/parallel.h"

/* A huge page: one thread has a fresh page cleared, and fills it while it is still in that thread's cache. */
#define STRETCH_BYTES (2 * MIB)
/* Of the sources, for one stretch: bounds the time until a cancellation is seen, and the memory for a fetch. */
#define STRETCH_SOURCE_BYTES (32 * MIB)
#define REMOTE_SOURCE_BYTES (8 * MIB)
/* Less than this is done sooner than a thread is started. */
#define BYTES_FOR_A_THREAD (256 * KIB)

typedef struct {
    const Target *target;
    uint64_t offset;
    size_t size;
} Stretch;

typedef struct {
    const CountedTree *files;
    const DirectJob *job;
    VEC(Stretch) stretches;
    atomic_size_t next;
} Work;

/* Whole blocks, so that no chunk of a source is decoded twice. */
static uint64_t stretch_size(const CountedTree *files, const Target *target) {
    uint64_t block = mix_block_size(target->mix, target->box);
    uint64_t share = (files->is_remote ? REMOTE_SOURCE_BYTES : STRETCH_SOURCE_BYTES) / target->mix->term_count;
    return block * max_u64(min_u64(STRETCH_BYTES, share) / block, 1);
}

static Error *compute_stretch(const CountedTree *files, Reading *reading, const Stretch *stretch) {
    const Target *target = stretch->target;
    AUTO(fetch)
    Fetch *fetch =
        files->is_remote ? engine_fetch(files->engine, target->mix, target->box, stretch->offset, stretch->size) : NULL;
    reading_use_fetch(reading, fetch);
    Error *error = engine_compute(files->engine, target->mix, reading, target->box, stretch->offset, stretch->size,
                                  (uint8_t *)target->out + stretch->offset);
    reading_use_fetch(reading, NULL);
    return reading_finish(reading, error);
}

static Error *take_stretches(Work *work) {
    AUTO(reading) Reading *reading = reading_new(engine_cache(work->files->engine));
    if (!reading)
        return error_no_memory();
    if (work->job->keeps_mappings)
        reading_keep_mappings(reading);
    for (size_t index; (index = work->next++) < work->stretches.count;) {
        TRY(cancellation_check());
        TRY(compute_stretch(work->files, reading, &work->stretches.items[index]));
    }
    return NULL;
}

static bool is_stopped(void *context) {
    const Work *work = context;
    return work->job->stop && __atomic_load_n(work->job->stop, __ATOMIC_RELAXED);
}

static Error *run_thread(void *context, size_t index) {
    (void)index;
    Work *work = context;
    cancellation_set(is_stopped, work);
    Error *error = take_stretches(work);
    cancellation_set(NULL, NULL);
    if (error)
        work->next = work->stretches.count;
    return error;
}

Error *direct_compute(Arena *arena, const CountedTree *files, const DirectJob *job) {
    Work work = {.files = files, .job = job};
    uint64_t total = 0;
    for (const Target *target = job->targets; target != job->targets + job->count; target++) {
        uint64_t size = mix_size(target->mix, target->box), step = size ? stretch_size(files, target) : 0;
        for (uint64_t offset = 0; offset < size; offset += step)
            VEC_PUSH(arena, &work.stretches, (Stretch){target, offset, min_u64(step, size - offset)});
        total += size;
    }
    size_t threads = min_u64(counted_tree_readers(files), work.stretches.count);
    if (!files->is_remote)
        threads = min_u64(threads, divide_up(total, BYTES_FOR_A_THREAD));
    return parallel_for(threads, threads, run_thread, &work);
}

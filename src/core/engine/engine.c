#include "core/base/map.h"
#include "core/engine/engine_private.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DEFAULT_BUDGET (256 * MIB)
/* Linux keeps what it was served, so unless the user gives memory for the purpose, a block that was read through is
 * worth less than its buffer, which is mapped already and still in the CPU's cache. */
#define DEFAULT_SPENT_BUDGET (2 * MIB)
#define LEAST_FETCHING (16 * MIB)

static size_t usable_cpus(void) {
    cpu_set_t cpus;
    long count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (size_t)count : 1;
}

static bool allocate_parts(Engine *engine) {
    engine->cache = cache_new(engine->budget);
    engine->idle_lanes = calloc(engine->thread_count, sizeof(Reading *));
    engine->tallies = tallies_new(engine->thread_count);
    return engine->cache && engine->idle_lanes && engine->tallies;
}

Error *engine_new(const EngineSettings *settings, Engine **made) {
    const Kernel *kernel;
    TRY(kernel_choose(settings->cpu ? settings->cpu : "auto", &kernel));
    Engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return error_no_memory();
    engine->kernel = kernel;
    engine->on_log = settings->on_log;
    engine->budget = settings->has_budget ? settings->budget : DEFAULT_BUDGET;
    engine->thread_count = settings->threads ? settings->threads : usable_cpus();
    pthread_mutex_init(&engine->lock, NULL);
    engine->lanes = gate_make(engine->thread_count, false);
    engine->fetching = gate_make(max_u64(engine->budget / 4, LEAST_FETCHING), true);
    if (!allocate_parts(engine)) {
        engine_free(engine);
        return error_no_memory();
    }
    if (!settings->has_budget)
        cache_limit_spent(engine->cache, DEFAULT_SPENT_BUDGET);
    *made = engine;
    return NULL;
}

Error *engine_start(Engine *engine) {
    return prefetcher_start(engine);
}

void engine_stop(Engine *engine) {
    if (!engine)
        return;
    if (engine->tallies)
        tallies_stop(engine->tallies);
    prefetcher_stop(STEAL(engine->prefetcher));
}

void engine_free(Engine *engine) {
    if (!engine)
        return;
    engine_stop(engine);
    for (size_t i = 0; i < engine->idle_count; i++)
        reading_free(engine->idle_lanes[i]);
    free(engine->idle_lanes);
    tallies_free(engine->tallies);
    cache_free(engine->cache);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

Cache *engine_cache(const Engine *engine) {
    return engine->cache;
}

const Kernel *engine_kernel(const Engine *engine) {
    return engine->kernel;
}

Tallies *engine_tallies(const Engine *engine) {
    return engine->tallies;
}

size_t engine_thread_count(const Engine *engine) {
    return engine->thread_count;
}

/* The lane used last comes first: it holds the chunks that the next read is likely to want. */
Error *engine_take_lane(const CountedTree *files, Lane *lane) {
    Engine *engine = files->engine;
    gate_enter(&engine->lanes, &lane->ticket, files->cache_owner, 1);
    pthread_mutex_lock(&engine->lock);
    lane->reading = engine->idle_count ? engine->idle_lanes[--engine->idle_count] : reading_new(engine->cache);
    engine->lanes_taken++;
    pthread_mutex_unlock(&engine->lock);
    if (lane->reading)
        return NULL;
    gate_leave(&engine->lanes, &lane->ticket);
    return error_no_memory();
}

void engine_count_reading(Engine *engine, Reading *reading) {
    engine->source_bytes += reading_take_count(reading);
}

Error *engine_leave_lane(const CountedTree *files, Lane *lane, Error *error) {
    Engine *engine = files->engine;
    error = reading_finish(lane->reading, error);
    engine_count_reading(engine, lane->reading);
    pthread_mutex_lock(&engine->lock);
    if (engine->idle_count < engine->thread_count)
        engine->idle_lanes[engine->idle_count++] = STEAL(lane->reading);
    pthread_mutex_unlock(&engine->lock);
    reading_free(STEAL(lane->reading));
    gate_leave(&engine->lanes, &lane->ticket);
    return error;
}

void engine_rest(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    for (size_t i = 0; engine->lanes_taken == engine->lanes_taken_at_rest && i < engine->idle_count; i++)
        reading_drop_chunks(engine->idle_lanes[i]);
    engine->lanes_taken_at_rest = engine->lanes_taken;
    pthread_mutex_unlock(&engine->lock);
}

/* Padded to one length, so that the size from stat is still true when the file is opened. */
void engine_add_stats(Engine *engine, Text *text) {
    CacheCounts counts = cache_counts(engine->cache);
    const struct {
        const char *name;
        uint64_t value;
    } fields[] = {{"pid", (uint64_t)getpid()},
                  {"source_bytes_read", engine->source_bytes + tallies_source_bytes(engine->tallies)},
                  {"computed_bytes", engine->computed_bytes},
                  {"cache_hits", counts.hits},
                  {"cache_misses", counts.misses},
                  {"cache_evictions", counts.evictions},
                  {"cache_bytes", counts.bytes}};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        text_format(text, "%s\n  \"%s\": %*" PRIu64, i ? "," : "{", fields[i].name, 37 - (int)strlen(fields[i].name),
                    fields[i].value);
    text_add(text, "\n}\n");
}

static void append_line(Engine *engine, const char *line, size_t length) {
    if (engine->log_length + length > LOG_BYTES) {
        const char *end = engine->log + engine->log_length;
        const char *kept =
            (const char *)memchr(engine->log + LOG_BYTES / 2, '\n', engine->log_length - LOG_BYTES / 2) + 1;
        engine->log_length = (size_t)(end - kept);
        memmove(engine->log, kept, engine->log_length);
    }
    memcpy(engine->log + engine->log_length, line, length);
    engine->log_length += length;
}

void engine_log(Engine *engine, Error *error) {
    char line[LOG_BYTES / 8];
    struct tm now;
    size_t stamp = strftime(line, sizeof line, "%Y-%m-%dT%H:%M:%SZ ", gmtime_r(&(time_t){time(NULL)}, &now));
    snprintf(line + stamp, sizeof line - stamp, "%.8000s\n", error_message(error));
    error_free(error);
    /* The kernel retries a failed read page by page; one line a second says as much. */
    uint64_t hash = hash_bytes(line, strlen(line));
    pthread_mutex_lock(&engine->lock);
    bool is_new = hash != engine->last_logged;
    if (is_new)
        append_line(engine, line, strlen(line));
    engine->last_logged = hash;
    pthread_mutex_unlock(&engine->lock);
    if (is_new && engine->on_log)
        engine->on_log(line + stamp);
}

void engine_add_log(Engine *engine, Text *text) {
    char *copy = NEW_ARRAY(text->arena, char, LOG_BYTES);
    pthread_mutex_lock(&engine->lock);
    size_t length = engine->log_length;
    memcpy(copy, engine->log, length);
    pthread_mutex_unlock(&engine->lock);
    text_append(text, copy, length);
}

#include "core/base/parallel.h"
#include "core/io/file_private.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Reading over a gap is cheaper than another round trip. */
#define WIDEST_GAP (32 * KIB)
#define LONGEST_MERGED (4 * MIB)
/* Ranges of one file may overlap, so the nearest need not be the one that holds a read. */
#define CANDIDATES 4

typedef struct {
    FetchJob run;
    void *context;
} Job;

struct Fetch {
    Reading *advisor;
    Job *jobs;
    size_t job_count, job_capacity;
    uint64_t job_bytes;
    bool is_done;
    atomic_bool is_spoiled;

    pthread_mutex_t lock; /* for the rest, while jobs run */
    Fetched *ranges;
    size_t count, capacity;
    uint64_t room;
    atomic_uint_fast64_t source_bytes;
};

Fetch *fetch_new(Cache *cache) {
    Fetch *fetch = calloc(1, sizeof *fetch);
    Reading *advisor = fetch ? reading_new(cache) : NULL;
    if (!advisor) {
        free(fetch);
        return NULL;
    }
    fetch->advisor = advisor;
    pthread_mutex_init(&fetch->lock, NULL);
    reading_use_fetch(advisor, fetch);
    return fetch;
}

static void free_range(const Fetched *range) {
    free(range->data);
    free((char *)range->path);
}

static void drop_ranges(Fetch *fetch) {
    while (fetch->count)
        free_range(&fetch->ranges[--fetch->count]);
}

void fetch_cleanup(Fetch **place) {
    Fetch *fetch = *place;
    if (!fetch)
        return;
    drop_ranges(fetch);
    for (size_t i = 0; i < fetch->job_count; i++)
        free(fetch->jobs[i].context);
    free(fetch->ranges);
    free(fetch->jobs);
    reading_free(fetch->advisor);
    pthread_mutex_destroy(&fetch->lock);
    free(fetch);
}

Reading *fetch_advisor(const Fetch *fetch) {
    return fetch->advisor;
}

bool fetch_takes_advice(const Fetch *fetch) {
    return fetch && !fetch->is_done;
}

/* The items with room for one more, or NULL. */
static void *with_room(void *items, size_t count, size_t *capacity, size_t size) {
    if (count < *capacity)
        return items;
    items = reallocarray(items, 2 * count + 16, size);
    *capacity = items ? 2 * count + 16 : *capacity;
    return items;
}

void fetch_add_job(Reading *advisor, FetchJob job, const void *context, size_t context_size, uint64_t bytes) {
    Fetch *fetch = reading_fetch(advisor);
    /* The list is closed once jobs run. */
    Job *jobs =
        advisor == fetch->advisor ? with_room(fetch->jobs, fetch->job_count, &fetch->job_capacity, sizeof *jobs) : NULL;
    if (!jobs)
        return;
    fetch->jobs = jobs;
    void *copy = malloc(context_size);
    if (!copy)
        return;
    jobs[fetch->job_count++] = (Job){job, memcpy(copy, context, context_size)};
    fetch->job_bytes += bytes;
}

void fetch_add(Fetch *fetch, Fetched range) {
    const char *path = range.path;
    range.path = path ? strdup(path) : NULL;
    pthread_mutex_lock(&fetch->lock);
    Fetched *ranges =
        !path || range.path ? with_room(fetch->ranges, fetch->count, &fetch->capacity, sizeof *ranges) : NULL;
    if (ranges) {
        fetch->ranges = ranges;
        ranges[fetch->count++] = range;
    }
    pthread_mutex_unlock(&fetch->lock);
    if (!ranges)
        free_range(&range);
}

void fetch_spoil(Fetch *fetch) {
    fetch->is_spoiled = true;
}

uint8_t *fetch_read(Fetch *fetch, File *file, uint64_t offset, uint64_t length) {
    pthread_mutex_lock(&fetch->lock);
    bool fits = length <= fetch->room;
    fetch->room -= fits ? length : 0;
    pthread_mutex_unlock(&fetch->lock);
    uint8_t *data = fits ? malloc(length) : NULL;
    AUTO(error) Error *error = data ? file_read_at(file, offset, length, data) : NULL;
    if (error)
        free(STEAL(data));
    fetch->source_bytes += data ? length : 0;
    return data;
}

static int compare_files(const Fetched *a, const Fetched *b) {
    if (a->owner != b->owner)
        return (uintptr_t)a->owner < (uintptr_t)b->owner ? -1 : 1;
    return a->path ? strcmp(a->path, b->path) : 0;
}

static int compare_ranges(const void *left, const void *right) {
    const Fetched *a = left, *b = right;
    int order = compare_files(a, b);
    return order ? order : (a->offset > b->offset) - (a->offset < b->offset);
}

static void sort_and_merge(Fetch *fetch) {
    if (!fetch->count)
        return;
    qsort(fetch->ranges, fetch->count, sizeof(Fetched), compare_ranges);
    Fetched *last = fetch->ranges;
    for (const Fetched *next = last + 1; next < fetch->ranges + fetch->count; next++) {
        uint64_t end = last->offset + last->length;
        bool is_near = next->offset <= end + WIDEST_GAP && (next->offset < end || last->length < LONGEST_MERGED);
        if (!next->path && next->owner == last->owner && is_near)
            last->length = max_u64(end, next->offset + next->length) - last->offset;
        else
            *++last = *next;
    }
    fetch->count = (size_t)(last + 1 - fetch->ranges);
}

uint64_t fetch_size(Fetch *fetch) {
    sort_and_merge(fetch);
    uint64_t size = fetch->job_bytes;
    for (size_t i = 0; i < fetch->count; i++)
        size += fetch->ranges[i].length;
    return size;
}

static Error *run_job(void *context, size_t index) {
    Fetch *fetch = context;
    AUTO(reading) Reading *reading = reading_new(reading_cache(fetch->advisor));
    if (!reading)
        return error_no_memory();
    reading_use_fetch(reading, fetch);
    Error *error = reading_finish(reading, fetch->jobs[index].run(fetch->jobs[index].context, reading));
    fetch->source_bytes += reading_take_count(reading);
    return error;
}

/* True for the thread that ends the last read of the range's file. */
static bool count_off(Fetch *fetch, Fetched *range) {
    pthread_mutex_lock(&fetch->lock);
    bool is_last = --range->first->unread == 0;
    pthread_mutex_unlock(&fetch->lock);
    return is_last;
}

static Error *read_range(void *context, size_t index) {
    Fetch *fetch = context;
    Fetched *range = &fetch->ranges[index];
    if (range->path)
        return NULL;
    range->data = fetch_read(fetch, range->owner, range->offset, range->length);
    return count_off(fetch, range) ? file_verify(range->owner, false) : NULL;
}

/* False if all ranges are of visited files, which their jobs have read. */
static bool count_reads(Fetch *fetch) {
    bool has_any = false;
    for (size_t i = 0, first = 0; i < fetch->count; i++) {
        first = fetch->ranges[i].owner == fetch->ranges[first].owner ? first : i;
        fetch->ranges[i].first = &fetch->ranges[first];
        fetch->ranges[first].unread++;
        has_any |= !fetch->ranges[i].path;
    }
    return has_any;
}

uint64_t fetch_run(Fetch *fetch, uint64_t room) {
    fetch->room = room;
    AUTO(error) Error *error = parallel_for(fetch->job_count, PARALLEL_WAITS, run_job, fetch);
    sort_and_merge(fetch);
    if (!error && count_reads(fetch))
        error = parallel_for(fetch->count, PARALLEL_WAITS, read_range, fetch);
    /* Some of it is then not verified. */
    if (error || fetch->is_spoiled)
        drop_ranges(fetch);
    fetch->is_done = true;
    return fetch->source_bytes;
}

static Error *warm_range(void *context, size_t index) {
    const Fetched *range = &((const Fetch *)context)->ranges[index];
    file_warm(range->owner, range->offset, range->length);
    return NULL;
}

void fetch_warm(Fetch *fetch) {
    sort_and_merge(fetch);
    error_free(parallel_for(fetch->count, PARALLEL_WAITS, warm_range, fetch));
}

/* The last range that starts at or before the key, plus one. */
static size_t upper_bound(const Fetch *fetch, const Fetched *key) {
    size_t low = 0;
    for (size_t high = fetch && fetch->is_done ? fetch->count : 0; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (compare_ranges(&fetch->ranges[middle], key) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const Fetched *fetch_find_file(const Fetch *fetch, void *owner, const char *path) {
    Fetched key = {.owner = owner, .path = path, .offset = UINT64_MAX};
    size_t end = upper_bound(fetch, &key);
    return end && compare_files(&fetch->ranges[end - 1], &key) == 0 ? &fetch->ranges[end - 1] : NULL;
}

const uint8_t *fetch_find(const Fetch *fetch, void *owner, const char *path, uint64_t offset, uint64_t length) {
    Fetched key = {.owner = owner, .path = path, .offset = offset};
    for (size_t end = upper_bound(fetch, &key), i = end; i > 0 && end - i < CANDIDATES; i--) {
        const Fetched *range = &fetch->ranges[i - 1];
        if (compare_files(range, &key) == 0 && range->data &&
            range_within(offset - range->offset, length, range->length))
            return range->data + (offset - range->offset);
    }
    return NULL;
}

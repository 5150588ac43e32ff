/* Stored recipes hold these numbers, so what is sampled, and how it is hashed, must never change. */
#include "flow/source/fingerprint.h"
#include "core/base/parallel.h"
#include "core/base/text.h"
#include "flow/source/chunk_versions.h"

#include <inttypes.h>
#include <isa-l/crc64.h>
#include <string.h>

#define SAMPLE_BYTES (16 * KIB)
#define LONGEST_READ (512 * KIB)
#define LARGEST_WHOLE_FILE (64 * MIB)
/* Sampling a compressed chunk decodes all of it. */
#define DECODING_BUDGET (32 * MIB)
enum { FILE_SAMPLES = 32, FEWEST_FILE_SAMPLES = 3, CELL_SAMPLES = 16, REMOTE_LANES = 16, REMOTE_SOURCES = 4 };
#define MOST_CHUNKS_LISTED 100000
/* Not every side file: people delete optimiser state, and add notes and scores. */
#define SETTINGS_FILES \
    "*config.json *config.yaml params.json tokenizer.json *.model vocab.* merges.txt added_tokens.json"
/* In place of the samples of a source that changed after it was opened. */
#define UNREADABLE "unreadable"

/* A range of bytes, or of a box of a tensor. */
typedef struct {
    const char *name;
    const Bytes *bytes;
    const Tensor *tensor;
    Box box;
    uint64_t offset, length;
} Sample;

typedef struct {
    Arena *arena;
    Cache *cache;
    VEC(Sample) samples;
    size_t lanes;
    _Atomic uint64_t hash; /* a sum, so that order does not matter */
} Sampling;

/* Number index of count places from 0 to last, evenly spaced. */
static uint64_t spread(uint64_t last, uint64_t index, uint64_t count) {
    return count < 2 ? last / 2 : last / (count - 1) * index + last % (count - 1) * index / (count - 1);
}

static void add_file(Sampling *sampling, const char *name, const Bytes *bytes, uint64_t count, uint64_t whole_up_to) {
    bool is_whole = bytes->size <= max_u64(whole_up_to, count * SAMPLE_BYTES);
    count = is_whole ? bytes->size / LONGEST_READ + 1 : count;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t offset = is_whole ? i * LONGEST_READ : spread(bytes->size - SAMPLE_BYTES, i, count);
        uint64_t length = is_whole ? min_u64(LONGEST_READ, bytes->size - offset) : SAMPLE_BYTES;
        VEC_PUSH(sampling->arena, &sampling->samples,
                 (Sample){.name = name, .bytes = bytes, .offset = offset, .length = length});
    }
}

/* A cell is a piece of a tensor, or a chunk of its grid. */
static uint64_t count_cells(const Entry *entry) {
    const Tensor *tensor = entry->tensor;
    if (!tensor || !tensor->size || entry->is_train_state || dtype_info(tensor->dtype)->bits < 8)
        return 0;
    uint64_t count = tensor->grid ? 1 : tensor->piece_count;
    for (unsigned axis = 0; tensor->grid && axis < tensor->rank; axis++)
        count *= divide_up(tensor->shape[axis], tensor->grid->cell_shape[axis]);
    return count;
}

static Box box_of_cell(Arena *arena, const Tensor *tensor, uint64_t cell) {
    if (!tensor->grid)
        return tensor->pieces[cell].box;
    uint64_t *start = NEW_ARRAY(arena, uint64_t, tensor->rank), *extent = NEW_ARRAY(arena, uint64_t, tensor->rank);
    for (unsigned axis = tensor->rank; axis-- > 0;) {
        uint64_t step = tensor->grid->cell_shape[axis], across = divide_up(tensor->shape[axis], step);
        start[axis] = cell % across * step;
        extent[axis] = min_u64(step, tensor->shape[axis] - start[axis]);
        cell /= across;
    }
    return (Box){start, extent};
}

static uint64_t box_size(const Tensor *tensor, Box box) {
    uint64_t size = dtype_size(tensor->dtype);
    for (unsigned axis = 0; axis < tensor->rank; axis++)
        size *= box.extent[axis];
    return size;
}

static void add_cell(Sampling *sampling, const Entry *entry, uint64_t cell) {
    Box box = box_of_cell(sampling->arena, entry->tensor, cell);
    uint64_t length = min_u64(box_size(entry->tensor, box), SAMPLE_BYTES);
    VEC_PUSH(sampling->arena, &sampling->samples,
             (Sample){.name = entry->name, .tensor = entry->tensor, .box = box, .length = length});
}

/* So that no rank's file goes unseen. */
static void add_a_piece_of_each_file(Sampling *sampling, const Model *model) {
    Map seen = {0};
    FOR_EACH (entry, model->entries) {
        for (size_t i = 0; count_cells(entry) && i < entry->tensor->piece_count; i++)
            if (!map_put(sampling->arena, &seen, entry->tensor->pieces[i].bytes->name, entry))
                add_cell(sampling, entry, i);
    }
}

static void add_cells(Sampling *sampling, const Model *model) {
    uint64_t total = 0, largest_decoded = 1, before = 0, taken = 0;
    FOR_EACH (entry, model->entries) {
        const Tensor *tensor = entry->tensor;
        total += count_cells(entry);
        if (count_cells(entry) && tensor->grid && tensor->grid->is_decoded)
            largest_decoded = max_u64(largest_decoded, box_size(tensor, box_of_cell(sampling->arena, tensor, 0)));
    }
    uint64_t count = min_u64(min_u64(total, CELL_SAMPLES), max_u64(DECODING_BUDGET / largest_decoded, 2));
    FOR_EACH (entry, model->entries) {
        uint64_t end = before + count_cells(entry);
        for (; taken < count && spread(total - 1, taken, count) < end; taken++)
            add_cell(sampling, entry, spread(total - 1, taken, count) - before);
        before = end;
    }
    add_a_piece_of_each_file(sampling, model);
}

static void add_source(Sampling *sampling, const Catalog *catalog) {
    FOR_EACH (each, catalog->models) {
        const Model *model = *each;
        if (!model->files.count)
            add_cells(sampling, model);
        FOR_EACH (file, model->files) {
            /* A checkpoint that is one file stays the same under another name. */
            const char *name = catalog->file_name ? "" : path_join(sampling->arena, model->folder, (*file)->name);
            if ((*file)->bytes)
                add_file(sampling, name, (*file)->bytes,
                         max_u64(FILE_SAMPLES / model->files.count, FEWEST_FILE_SAMPLES), 0);
        }
    }
    FOR_EACH (file, catalog->side_files)
        if (!file->is_train_state && string_matches(path_base(file->path), SETTINGS_FILES))
            add_file(sampling, file->path, file->bytes, FILE_SAMPLES, LARGEST_WHOLE_FILE);
}

static Error *hash_sample(Sampling *sampling, const Sample *sample, Reading *reading, uint8_t *buffer) {
    TRY(sample->bytes ? bytes_read(sample->bytes, reading, sample->offset, sample->length, buffer)
                      : tensor_read(sample->tensor, reading, &sample->box, 0, sample->length, buffer));
    uint64_t hash = crc64_ecma_refl(sample->offset, (const uint8_t *)sample->name, strlen(sample->name));
    for (unsigned axis = 0; sample->tensor && axis < sample->tensor->rank; axis++)
        hash = crc64_ecma_refl(hash, (const uint8_t *)&sample->box.start[axis], sizeof(uint64_t));
    sampling->hash += crc64_ecma_refl(hash, buffer, sample->length);
    return NULL;
}

static Error *hash_lane(void *context, size_t lane) {
    Sampling *sampling = context;
    AUTO(arena) Arena *scratch = arena_new();
    uint8_t *buffer = NEW_ARRAY(scratch, uint8_t, LONGEST_READ);
    AUTO(reading) Reading *reading = reading_new(sampling->cache);
    if (!reading)
        return error_no_memory();
    Error *error = NULL;
    for (size_t i = lane; i < sampling->samples.count && !error; i += sampling->lanes)
        error = hash_sample(sampling, &sampling->samples.items[i], reading, buffer);
    return reading_finish(reading, error);
}

/* 0 if the files have changed or are damaged: a view still has a recipe then, but one that nothing matches. */
static Error *hash_samples(Sampling *sampling, bool is_remote, uint64_t *hash) {
    sampling->lanes = is_remote ? min_u64(REMOTE_LANES, sampling->samples.count) : 1;
    AUTO(error) Error *error = parallel_for(sampling->lanes, sampling->lanes, hash_lane, sampling);
    *hash = error ? 0 : max_u64(sampling->hash, 1);
    return error && error_is_from_system(error) ? STEAL(error) : NULL;
}

static const char *hash_text(Arena *arena, uint64_t hash) {
    return hash ? arena_format(arena, "%016" PRIx64, hash) : UNREADABLE;
}

typedef struct {
    Source *const *sources;
    Cache *cache;
} Batch;

static bool has_chunks_to_list(const Catalog *catalog) {
    uint64_t count = 0;
    FOR_EACH (model, catalog->models) {
        FOR_EACH (entry, (*model)->entries)
            count += entry->tensor && entry->tensor->grid ? min_u64(count_cells(entry), MOST_CHUNKS_LISTED + 1) : 0;
    }
    return count && count <= MOST_CHUNKS_LISTED && !catalog->file_name;
}

static Error *sample_source(void *context, size_t index) {
    const Batch *batch = context;
    Source *source = batch->sources[index];
    if (source->samples)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    Sampling sampling = {.arena = scratch, .cache = batch->cache};
    add_source(&sampling, source->catalog);
    uint64_t hash = 0;
    if (has_chunks_to_list(source->catalog))
        TRY(chunk_versions(source, &hash));
    source->chunk_versions = hash;
    TRY(hash_samples(&sampling, source->catalog->facts.is_remote, &hash));
    if (hash)
        source->samples = hash;
    return NULL;
}

/* Less further weight files, which version 1 did not count. */
static uint64_t size_of_weights(const Catalog *catalog) {
    uint64_t size = 0;
    FOR_EACH (model, catalog->models) {
        if ((*model)->is_extra)
            continue;
        FOR_EACH (file, (*model)->files)
            size += (*file)->bytes ? (*file)->bytes->size : 0;
        FOR_EACH (entry, (*model)->entries)
            size += !(*model)->files.count && entry->tensor ? entry->tensor->size : 0;
    }
    return size;
}

Error *fingerprint_sources(Arena *arena, Source *const *sources, size_t count, Cache *cache, Strings *fingerprints) {
    bool waits = false;
    for (size_t i = 0; i < count; i++)
        waits |= sources[i]->catalog->facts.is_remote && !sources[i]->samples;
    TRY(parallel_for(count, waits ? REMOTE_SOURCES : 1, sample_source, &(Batch){sources, cache}));
    *fingerprints = (Strings){0};
    for (size_t i = 0; i < count; i++) {
        const Catalog *catalog = sources[i]->catalog;
        VEC_PUSH(arena, fingerprints,
                 arena_format(arena, "%" PRIu64 ":%s@%016" PRIx64, size_of_weights(catalog),
                              hash_text(arena, sources[i]->samples),
                              catalog->facts.versions + sources[i]->chunk_versions));
    }
    return NULL;
}

Error *fingerprint_assets(Arena *arena, const Catalog *assets, Cache *cache, const char **fingerprint) {
    Sampling sampling = {.arena = arena, .cache = cache};
    FOR_EACH (file, assets->side_files)
        add_file(&sampling, path_base(file->bytes->name), file->bytes, FILE_SAMPLES, LARGEST_WHOLE_FILE);
    uint64_t hash;
    TRY(hash_samples(&sampling, false, &hash));
    *fingerprint = hash_text(arena, hash);
    return NULL;
}

static Error *refuse(const char *path, const char *what) {
    return error_because(CAUSE_SOURCE_CHANGED,
                         "%s: %s changed since the recipe was saved\n"
                         "To use it anyway, remove its \"fingerprint\" from the recipe.",
                         path, what);
}

/* A fingerprint of version 1, SIZE@SECONDS.NANOSECONDS, has no samples. The time is then all that there is to go by. */
static void compare_time(Arena *arena, const Wanted *wanted, const Catalog *catalog, Strings *warnings) {
    int64_t time = catalog->facts.newest_ns;
    if (!string_ends(wanted->fingerprint,
                     arena_format(arena, "@%" PRId64 ".%09" PRId64, time / 1000000000, time % 1000000000)))
        VEC_PUSH(arena, warnings,
                 arena_format(arena, "%s: its modification time has changed since the recipe was saved", wanted->path));
}

Error *fingerprint_check(Arena *arena, const Wanted *wanted, Source *source, Cache *cache, Strings *warnings) {
    const char *saved = wanted->fingerprint;
    if (!saved)
        return NULL;
    size_t digits = strcspn(saved, ":@");
    if (!string_equal(arena_substring(arena, saved, digits),
                      arena_format(arena, "%" PRIu64, size_of_weights(source->catalog))))
        return refuse(wanted->path, "its size has");
    if (saved[digits] != ':') {
        compare_time(arena, wanted, source->catalog, warnings);
        return NULL;
    }
    Strings now;
    TRY(fingerprint_sources(arena, &source, 1, cache, &now));
    bool is_same = source->samples && !strncasecmp(saved, now.items[0], strcspn(now.items[0], "@"));
    return is_same ? NULL : refuse(wanted->path, "its weights, config or vocabulary have");
}

Error *fingerprint_check_assets(const char *saved, const Catalog *assets, Cache *cache) {
    if (!saved)
        return NULL;
    AUTO(arena) Arena *scratch = arena_new();
    const char *now;
    TRY(fingerprint_assets(scratch, assets, cache, &now));
    if (!strcasecmp(saved, now))
        return NULL;
    return error_because(CAUSE_SOURCE_CHANGED,
                         "the assets have changed since the recipe was saved\n"
                         "To use them anyway, give --assets again, or remove \"assets-fingerprint\" from the recipe.");
}

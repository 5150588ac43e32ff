/* Filling in, for a reader, the checksums that its loader verifies. Each costs one more pass over its range, once. */
#include "core/base/parallel.h"
#include "core/engine/engine_private.h"

#include <isa-l/crc.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#define STRETCH_BYTES (4 * MIB)
#define IS_KNOWN (1ULL << 32)
enum { CRC_BYTES = 4 };

/* Of one file. They belong to the tree, since trees with other weights may share the file. */
struct KnownChecksums {
    struct KnownChecksums *next;
    Node node;
    _Atomic uint64_t crcs[]; /* 0, or a CRC with IS_KNOWN */
};

typedef struct {
    CountedTree *files;
    Node node;
    const LateChecksum *checksum;
    _Atomic uint64_t *result;
    uint32_t *crcs; /* by stretch */
} Summing;

static Error *add_to_crc(void *context, const struct iovec *segments, int count) {
    uint32_t *crc = context;
    for (int i = 0; i < count; i++)
        *crc = crc32_gzip_refl(*crc, segments[i].iov_base, segments[i].iov_len);
    return NULL;
}

static uint64_t stretch_length(const LateChecksum *checksum, size_t index) {
    return min_u64(STRETCH_BYTES, checksum->length - index * STRETCH_BYTES);
}

static Error *sum_stretch(void *context, size_t index) {
    const Summing *summing = context;
    uint64_t at = summing->checksum->start + index * STRETCH_BYTES, end = at + stretch_length(summing->checksum, index);
    for (; at < end; at += MIB)
        TRY(engine_read(summing->files, summing->node, at, min_u64(MIB, end - at), add_to_crc, &summing->crcs[index]));
    return NULL;
}

static Error *sum_all(void *context, uint8_t *data, size_t size) {
    (void)data, (void)size;
    Summing *summing = context;
    size_t count = divide_up(summing->checksum->length, STRETCH_BYTES);
    if (!(summing->crcs = calloc(count + 1, sizeof *summing->crcs)))
        return error_no_memory();
    Error *error = parallel_for(count, counted_tree_readers(summing->files), sum_stretch, summing);
    uLong crc = 0;
    for (size_t i = 0; i < count && !error; i++)
        crc = crc32_combine(crc, summing->crcs[i], (z_off_t)stretch_length(summing->checksum, i));
    if (!error)
        *summing->result = crc | IS_KNOWN;
    free(summing->crcs);
    return error;
}

/* NULL without memory. */
static struct KnownChecksums *known_checksums(CountedTree *files, Node node, size_t count) {
    pthread_mutex_lock(&files->engine->lock);
    struct KnownChecksums *known = files->checksums;
    while (known && known->node != node)
        known = known->next;
    if (!known && (known = calloc(1, sizeof *known + count * sizeof *known->crcs))) {
        known->next = files->checksums;
        known->node = node;
        files->checksums = known;
    }
    pthread_mutex_unlock(&files->engine->lock);
    return known;
}

void checksums_free(struct KnownChecksums *known) {
    for (struct KnownChecksums *next; known; known = next) {
        next = known->next;
        free(known);
    }
}

/* The cache entry holds nothing: it only makes those who want the same checksum wait for one pass. */
static Error *find_crc(CountedTree *files, Node node, const VFile *file, size_t index, uint32_t *crc) {
    struct KnownChecksums *known = known_checksums(files, node, file->checksums.count);
    if (!known)
        return error_no_memory();
    if (!known->crcs[index]) {
        Cache *cache = files->engine->cache;
        CacheEntry *entry;
        TRY(cache_acquire(cache, (CacheKey){files->cache_owner, node, ~(uint64_t)index}, 1, sum_all,
                          &(Summing){files, node, &file->checksums.items[index], &known->crcs[index], NULL}, &entry));
        cache_release(cache, entry, 1);
    }
    *crc = (uint32_t)known->crcs[index];
    return NULL;
}

/* The first checksum whose place ends after the offset. */
static size_t first_from(const VFile *file, size_t place, uint64_t offset) {
    size_t low = 0;
    for (size_t high = file->checksums.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (file->checksums.items[middle].places[place] + CRC_BYTES <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

typedef struct {
    CountedTree *files;
    Node node;
    uint64_t offset;
    size_t length;
    uint8_t *data; /* made when the first checksum is met */
} Patched;

static void patched_cleanup(Patched *patched) {
    free(patched->data);
}

static Error *copy_segments(void *context, const struct iovec *segments, int count) {
    uint8_t *out = context;
    for (int i = 0; i < count; i++)
        out = mempcpy(out, segments[i].iov_base, segments[i].iov_len);
    return NULL;
}

static Error *patch(Patched *patched, const VFile *file, size_t index, uint64_t place) {
    uint32_t crc = 0;
    TRY(find_crc(patched->files, patched->node, file, index, &crc));
    if (!patched->data) {
        if (!(patched->data = malloc(patched->length)))
            return error_no_memory();
        TRY(engine_read(patched->files, patched->node, patched->offset, patched->length, copy_segments, patched->data));
    }
    for (unsigned byte = 0; byte < CRC_BYTES; byte++) {
        if (place + byte - patched->offset < patched->length)
            patched->data[place + byte - patched->offset] = (uint8_t)(crc >> 8 * byte);
    }
    return NULL;
}

Error *engine_read_with_checksums(CountedTree *files, Node node, uint64_t offset, size_t length, Deliver deliver,
                                  void *context) {
    if (!tree_holds(files->tree, node) || tree_is_folder(files->tree, node))
        return error_new("no such file in the view");
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    AUTO(patched)
    Patched patched = {files, node, offset, offset < file->size ? min_u64(length, file->size - offset) : 0, NULL};
    for (size_t place = 0; file->shows_checksums && patched.length && place < COUNT_OF(file->checksums.items->places);
         place++) {
        for (size_t i = first_from(file, place, offset); i < file->checksums.count; i++) {
            uint64_t at = file->checksums.items[i].places[place];
            if (at >= offset + patched.length)
                break;
            TRY(patch(&patched, file, i, at));
        }
    }
    return patched.data ? deliver(context, &(struct iovec){patched.data, patched.length}, 1)
                        : engine_read(files, node, offset, length, deliver, context);
}

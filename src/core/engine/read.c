/* Serving a range of a virtual file: literals and cached blocks go out as they lie, and the rest is copied. */
#include "core/engine/engine_private.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    CountedTree *files;
    Node node;
    const Extent *extent;
    uint64_t offset; /* in the extent */
    size_t size;
    Reading *lane;
} Block;

typedef struct {
    Engine *engine;
    struct iovec segments[MAX_SEGMENTS];
    CacheEntry *pins[MAX_SEGMENTS];
    int count;
    uint8_t *buffer; /* as long as the reply; made when first needed */
    size_t length, done;
} Reply;

static const Extent *extent_at(const VFile *file, uint64_t offset) {
    size_t low = 0;
    for (size_t high = file->extents.count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (file->extents.items[middle].start <= offset)
            low = middle;
        else
            high = middle;
    }
    return &file->extents.items[low];
}

/* The block that holds an offset of the extent. A large one would not last in a small cache. */
static Block block_at(CountedTree *files, Node node, const Extent *extent, uint64_t offset) {
    uint64_t room = max_u64(files->engine->budget / 8 / MIX_BLOCK_BYTES, 1) * MIX_BLOCK_BYTES;
    uint64_t unit = min_u64(mix_block_size(extent->mix, extent->box), room), start = offset - offset % unit;
    return (Block){files, node, extent, start, min_u64(unit, extent->length - start), NULL};
}

static CacheKey block_key(const Block *block) {
    return (CacheKey){block->files->cache_owner, block->node, block->extent->start + block->offset};
}

Error *engine_compute(Engine *engine, const Mix *mix, Reading *reading, const Box *box, uint64_t offset, size_t size,
                      void *out) {
    TRY(mix_compute(mix, engine->kernel, reading, box, offset, size, out));
    engine->computed_bytes += size;
    return NULL;
}

static Error *compute_block(void *context, uint8_t *data, size_t size) {
    const Block *block = context;
    const Extent *extent = block->extent;
    return reading_finish(block->lane, engine_compute(block->files->engine, extent->mix, block->lane, extent->box,
                                                      block->offset, size, data));
}

/* The lane comes before the cache entry, so that readers who queue for one hold no memory, and so that whoever fills
 * an entry never waits for a lane that those who wait for the entry hold. */
static Error *fill_block(Block *block, CacheEntry **entry) {
    Engine *engine = block->files->engine;
    block->lane = engine_take_lane(engine);
    Error *error = cache_acquire(engine->cache, block_key(block), block->size, compute_block, block, entry);
    return engine_leave_lane(engine, block->lane, error);
}

/* Room in the buffer for the next bytes of the reply. */
static Error *reply_claim(Reply *reply, size_t length, uint8_t **room) {
    if (!reply->buffer && !(reply->buffer = malloc(reply->length)))
        return error_no_memory();
    *room = reply->buffer + reply->done;
    struct iovec *last = reply->count ? &reply->segments[reply->count - 1] : NULL;
    if (last && (uint8_t *)last->iov_base + last->iov_len == *room)
        last->iov_len += length;
    else
        reply->segments[reply->count++] = (struct iovec){*room, length};
    reply->done += length;
    return NULL;
}

/* Takes over the pin, if there is one. The last segment is kept for the buffer. */
static Error *reply_add(Reply *reply, const uint8_t *data, size_t length, CacheEntry *pin) {
    if (reply->count < MAX_SEGMENTS - 1) {
        reply->pins[reply->count] = pin;
        reply->segments[reply->count++] = (struct iovec){(void *)data, length};
        reply->done += length;
        return NULL;
    }
    uint8_t *room = NULL;
    Error *error = reply_claim(reply, length, &room);
    if (!error)
        memcpy(room, data, length);
    if (pin)
        cache_release(reply->engine->cache, pin, length);
    return error;
}

/* Adds at least one byte of the range, which lies inside the extent. */
static Error *reply_add_extent(Reply *reply, CountedTree *files, Node node, const Extent *extent, uint64_t offset,
                               size_t length) {
    if (extent->literal)
        return reply_add(reply, extent->literal + offset, length, NULL);
    if (extent->bytes) {
        uint8_t *room = NULL;
        TRY(reply_claim(reply, length, &room));
        Reading *lane = engine_take_lane(reply->engine);
        return engine_leave_lane(reply->engine, lane,
                                 bytes_read(extent->bytes, lane, extent->offset + offset, length, room));
    }
    Block block = block_at(files, node, extent, offset);
    size_t skipped = offset - block.offset, taken = min_u64(length, block.size - skipped);
    /* Neighbouring reads share a block. Rather than wait for it, compute the next one meanwhile. */
    if (taken < length && block.size <= MIX_BLOCK_BYTES &&
        cache_state(reply->engine->cache, block_key(&block)) == CACHE_FILLING)
        engine_compute_ahead(files, node, extent->start + offset + taken, 1);
    CacheEntry *entry;
    TRY(cache_find(reply->engine->cache, block_key(&block), &entry));
    if (!entry)
        TRY(fill_block(&block, &entry));
    return reply_add(reply, cache_data(entry) + skipped, taken, entry);
}

static void reply_cleanup(Reply *reply) {
    for (int i = 0; i < reply->count; i++) {
        if (reply->pins[i])
            cache_release(reply->engine->cache, reply->pins[i], reply->segments[i].iov_len);
    }
    free(reply->buffer);
}

Error *engine_read(CountedTree *files, Node node, uint64_t offset, size_t length, Deliver deliver, void *context) {
    if (!tree_holds(files->tree, node) || tree_is_folder(files->tree, node))
        return error_new("no such file in the view");
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    AUTO(reply)
    Reply reply = {.engine = files->engine, .length = offset < file->size ? min_u64(length, file->size - offset) : 0};
    prefetcher_notice(reply.engine->prefetcher, files, node, offset, reply.length, file->size);
    while (reply.done < reply.length) {
        const Extent *extent = extent_at(file, offset + reply.done);
        uint64_t inner = offset + reply.done - extent->start;
        TRY(reply_add_extent(&reply, files, node, extent, inner,
                             min_u64(reply.length - reply.done, extent->length - inner)));
    }
    return deliver(context, reply.segments, reply.count);
}

void engine_compute_ahead(CountedTree *files, Node node, uint64_t offset, uint64_t length) {
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    Cache *cache = files->engine->cache;
    for (uint64_t end = min_u64(offset + length, file->size); offset < end;) {
        const Extent *extent = extent_at(file, offset);
        if (!extent->mix) {
            offset = extent->start + extent->length;
            continue;
        }
        Block block = block_at(files, node, extent, offset - extent->start);
        CacheEntry *entry = NULL;
        /* A failure is for the reader to meet and report. */
        if (cache_state(cache, block_key(&block)) == CACHE_ABSENT)
            error_free(fill_block(&block, &entry));
        if (entry)
            cache_release(cache, entry, 0);
        offset = extent->start + block.offset + block.size;
    }
}

void engine_advise(CountedTree *files, Node node, uint64_t offset, uint64_t length) {
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    for (uint64_t end = min_u64(offset + length, file->size), step; offset < end; offset += step) {
        const Extent *extent = extent_at(file, offset);
        uint64_t inner = offset - extent->start;
        step = min_u64(end - offset, extent->length - inner);
        /* From the start of an element, whatever its size. */
        if (extent->mix)
            mix_advise(extent->mix, extent->box, inner - inner % 16, (step + inner % 16) / 16 * 16);
        else if (extent->bytes)
            bytes_advise(extent->bytes, NULL, extent->offset + inner, step);
    }
}

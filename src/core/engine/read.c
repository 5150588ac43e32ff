/* Serving a range of a virtual file: literals and cached blocks go out as they lie, and the rest is copied. */
#include "core/engine/block_private.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    CountedTree *files;
    Node node;
    const VFile *file;
    bool reads_on;
    struct iovec segments[MAX_SEGMENTS];
    CacheEntry *pins[MAX_SEGMENTS];
    int count;
    uint8_t *buffer; /* as long as the reply; made when first needed */
    size_t length, done;
} Reply;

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
        cache_release(reply->files->engine->cache, pin, length);
    return error;
}

static Error *reply_add_copy(Reply *reply, const Bytes *bytes, uint64_t offset, size_t length) {
    uint8_t *room = NULL;
    Lane lane;
    TRY(reply_claim(reply, length, &room));
    TRY(engine_take_lane(reply->files, &lane));
    return engine_leave_lane(reply->files, &lane, bytes_read(bytes, lane.reading, offset, length, room));
}

static Error *reply_add_block(Reply *reply, const Extent *extent, uint64_t offset) {
    CountedTree *files = reply->files;
    Cache *cache = files->engine->cache;
    size_t wanted = reply->length - reply->done;
    Block block = block_at(files, reply->node, reply->file, extent, offset, files->is_remote);
    /* Neighbouring reads share a block. Rather than wait for it, compute the next one meanwhile. */
    if (!files->is_remote && offset + wanted > block.start + block.size && block.size <= MIX_BLOCK_BYTES &&
        cache_state(cache, block_key(&block)) == CACHE_FILLING)
        engine_compute_ahead(files, reply->node, block.start + block.size, 1);
    CacheEntry *entry;
    TRY(cache_find(cache, block_key(&block), &entry));
    if (!entry && block.is_large && !reply->reads_on) {
        Block small = block_at(files, reply->node, reply->file, extent, offset, false);
        block = small.size < block.size ? small : block;
    }
    if (!entry)
        TRY(block_acquire(&block, &entry));
    size_t skipped = offset - block.start;
    return reply_add(reply, cache_data(entry) + skipped, min_u64(wanted, block.size - skipped), entry);
}

/* Adds at least one byte from that offset of the file. */
static Error *reply_add_next(Reply *reply, uint64_t offset) {
    const Extent *extent = extent_at(reply->file, offset);
    if (extent_has_blocks(reply->files, extent))
        return reply_add_block(reply, extent, offset);
    uint64_t inner = offset - extent->start, length = min_u64(reply->length - reply->done, extent->length - inner);
    return extent->literal ? reply_add(reply, extent->literal + inner, length, NULL)
                           : reply_add_copy(reply, extent->bytes, extent->offset + inner, length);
}

static void reply_cleanup(Reply *reply) {
    for (int i = 0; i < reply->count; i++) {
        if (reply->pins[i])
            cache_release(reply->files->engine->cache, reply->pins[i], reply->segments[i].iov_len);
    }
    free(reply->buffer);
}

Error *engine_read(CountedTree *files, Node node, uint64_t offset, size_t length, Deliver deliver, void *context) {
    if (!tree_holds(files->tree, node) || tree_is_folder(files->tree, node))
        return error_new("no such file in the view");
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    AUTO(reply) Reply reply = {.files = files, .node = node, .file = file};
    reply.length = offset < file->size ? min_u64(length, file->size - offset) : 0;
    reply.reads_on = prefetcher_notice(files->engine->prefetcher, files, node, offset, reply.length, file->size);
    while (reply.done < reply.length)
        TRY(reply_add_next(&reply, offset + reply.done));
    return deliver(context, reply.segments, reply.count);
}

void engine_compute_ahead(CountedTree *files, Node node, uint64_t offset, uint64_t length) {
    FILE_ARENA(arena);
    const VFile *file = tree_file(files->tree, node, arena);
    Cache *cache = files->engine->cache;
    for (uint64_t end = min_u64(offset + length, file->size); offset < end;) {
        const Extent *extent = extent_at(file, offset);
        if (!extent_has_blocks(files, extent)) {
            offset = extent->start + extent->length;
            continue;
        }
        Block block = block_at(files, node, file, extent, offset, files->is_remote);
        CacheEntry *entry = NULL;
        /* A failure is for the reader to meet and report. */
        if (block.start >= offset && cache_state(cache, block_key(&block)) == CACHE_ABSENT)
            error_free(block_acquire(&block, &entry));
        if (entry)
            cache_release(cache, entry, 0);
        offset = block.start + block.size;
    }
}

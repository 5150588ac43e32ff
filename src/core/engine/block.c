#include "core/engine/block_private.h"

#include <string.h>

/* Bounds the blocks being fetched, and so the threads and descriptors, where blocks are small. */
enum { MOST_FETCHES = 16 };

const Extent *extent_at(const VFile *file, uint64_t offset) {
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

bool extent_has_blocks(const CountedTree *files, const Extent *extent) {
    return extent->mix || (extent->bytes && files->is_remote);
}

static uint64_t extent_end(const Extent *extent) {
    return extent->start + extent->length;
}

static bool shares_block(const Extent *extent, uint64_t reach, uint64_t window) {
    return extent->length < reach / 2 && extent->start / reach == window;
}

/* Short extents that start in one window of the file are fetched together. */
static void gather_neighbours(Block *block, const VFile *file, uint64_t reach) {
    const Extent *first = block->extent, *last = first, *end = file->extents.items + file->extents.count;
    uint64_t window = first->start / reach;
    while (first > file->extents.items && shares_block(first - 1, reach, window))
        first--;
    while (last + 1 < end && shares_block(last + 1, reach, window))
        last++;
    while (first->literal)
        first++;
    while (last->literal)
        last--;
    block->extent = first;
    block->start = first->start;
    block->size = extent_end(last) - first->start;
}

Block block_at(CountedTree *files, Node node, const VFile *file, const Extent *extent, uint64_t offset, bool is_large) {
    /* A larger block would not last in a small cache. */
    uint64_t room = max_u64(files->engine->budget / 8 / MIX_BLOCK_BYTES, 1) * MIX_BLOCK_BYTES;
    uint64_t reach = is_large ? min_u64(REMOTE_BLOCK_BYTES, room) : MIX_BLOCK_BYTES;
    Block block = {files, node, extent, .is_large = is_large};
    if (files->is_remote && extent->length < reach / 2) {
        gather_neighbours(&block, file, reach);
        return block;
    }
    uint64_t unit = extent->mix ? min_u64(mix_block_size(extent->mix, extent->box), room) : MIX_BLOCK_BYTES;
    if (is_large) {
        uint64_t share = files->engine->fetching.limit / 2 / (extent->mix ? extent->mix->term_count : 1);
        unit *= max_u64(min_u64(reach, share) / unit, 1);
    }
    block.start = offset - (offset - extent->start) % unit;
    block.size = min_u64(unit, extent_end(extent) - block.start);
    return block;
}

CacheKey block_key(const Block *block) {
    return (CacheKey){block->files->cache_owner, block->node, block->start << 1 | block->is_large};
}

Error *engine_compute(Engine *engine, const Mix *mix, Reading *reading, const Box *box, uint64_t offset, size_t size,
                      void *out) {
    TRY(mix_compute(mix, engine->kernel, reading, box, offset, size, out));
    engine->computed_bytes += size;
    return NULL;
}

Fetch *engine_fetch(Engine *engine, const Mix *mix, const Box *box, uint64_t offset, size_t size) {
    Fetch *fetch = fetch_new(engine->cache);
    if (!fetch)
        return NULL;
    mix_advise(mix, fetch_advisor(fetch), box, offset, size);
    engine->source_bytes += fetch_run(fetch, engine->fetching.limit);
    return fetch;
}

static void advise_block(const Block *block, Reading *advisor) {
    const Extent *extent = block->extent;
    for (uint64_t at = block->start, end = at + block->size; at < end; at = extent_end(extent++)) {
        uint64_t inner = at - extent->start, length = min_u64(end, extent_end(extent)) - at;
        if (extent->mix)
            mix_advise(extent->mix, advisor, extent->box, inner, length);
        else if (extent->bytes)
            bytes_advise(extent->bytes, advisor, extent->offset + inner, length);
    }
}

static Error *compute_extent(const CountedTree *files, const Extent *extent, Reading *lane, uint64_t offset,
                             size_t size, void *out) {
    Mix mix = reweighting_apply(&files->reweighting, extent->mix);
    return engine_compute(files->engine, &mix, lane, extent->box, offset, size, out);
}

static Error *compute_block(const Block *block, Reading *lane, uint8_t *data) {
    const Extent *extent = block->extent;
    for (uint64_t at = block->start, end = at + block->size; at < end; at = extent_end(extent++)) {
        uint64_t inner = at - extent->start, length = min_u64(end, extent_end(extent)) - at;
        uint8_t *out = data + (at - block->start);
        if (extent->mix)
            TRY(compute_extent(block->files, extent, lane, inner, length, out));
        else if (extent->bytes)
            TRY(bytes_read(extent->bytes, lane, extent->offset + inner, length, out));
        else
            memcpy(out, extent->literal + inner, length);
    }
    return NULL;
}

typedef struct {
    const Block *block;
    Lane lane;
} Filling;

static Error *fill_in_lane(void *context, uint8_t *data, size_t size) {
    (void)size;
    const Filling *filling = context;
    return reading_finish(filling->lane.reading, compute_block(filling->block, filling->lane.reading, data));
}

static Error *compute_from(Filling *filling, Fetch *fetch, uint8_t *data) {
    TRY(engine_take_lane(filling->block->files, &filling->lane));
    reading_use_fetch(filling->lane.reading, fetch);
    Error *error = compute_block(filling->block, filling->lane.reading, data);
    reading_use_fetch(filling->lane.reading, NULL);
    return engine_leave_lane(filling->block->files, &filling->lane, error);
}

/* No lane is taken while the storage is waited for. */
static Error *fetch_and_fill(void *context, uint8_t *data, size_t size) {
    (void)size;
    Filling *filling = context;
    const CountedTree *files = filling->block->files;
    Gate *gate = &files->engine->fetching;
    Fetch *fetch = fetch_new(files->engine->cache);
    if (!fetch)
        return error_no_memory();
    advise_block(filling->block, fetch_advisor(fetch));
    uint64_t amount = min_u64(max_u64(fetch_size(fetch), gate->limit / MOST_FETCHES), gate->limit);
    Ticket ticket;
    gate_enter(gate, &ticket, files->cache_owner, amount);
    files->engine->source_bytes += fetch_run(fetch, amount + amount / 8);
    Error *error = compute_from(filling, fetch, data);
    fetch_cleanup(&fetch);
    gate_leave(gate, &ticket);
    return error;
}

/* In a local tree the lane comes before the cache entry, so that readers who queue for one hold no memory. In a remote
 * tree it comes after. Each keeps to its order, so whoever fills an entry never waits for those who wait for it. */
Error *block_acquire(const Block *block, CacheEntry **entry) {
    Cache *cache = block->files->engine->cache;
    Filling filling = {.block = block};
    if (block->files->is_remote)
        return cache_acquire(cache, block_key(block), block->size, fetch_and_fill, &filling, entry);
    TRY(engine_take_lane(block->files, &filling.lane));
    Error *error = cache_acquire(cache, block_key(block), block->size, fill_in_lane, &filling, entry);
    return engine_leave_lane(block->files, &filling.lane, error);
}

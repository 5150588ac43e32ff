/* An array as a tensor: each chunk is found, and if need be decoded, when it is read. */
#include "checkpoint/format/zarr/zarr_private.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    Grid grid;
    const ZarrArray *array;
    Store *store;
    const char *folder, *name;
    uint64_t owner;
    bool needs_every_chunk;
} ArrayGrid;

/* One chunk being read. It goes to sink if it is raw, and to decoded if not, unless it is only advised. */
typedef struct {
    const ArrayGrid *grid;
    uint64_t start[MAX_RANK];
    const char *key;
    PieceSink *sink;
    uint8_t *decoded;
    bool is_advice;
} Chunk;

void zarr_chunk_key(ZarrKeys keys, const uint64_t *position, unsigned rank, char key[ZARR_KEY_BYTES]) {
    int length = snprintf(key, ZARR_KEY_BYTES, "%s", keys.has_prefix ? "c" : rank == 0 ? "0" : "");
    for (unsigned axis = 0; axis < rank; axis++) {
        if (length)
            key[length++] = keys.separator;
        length += snprintf(key + length, ZARR_KEY_BYTES - length, "%" PRIu64, position[axis]);
    }
}

/* Names the box of that shape which holds the chunk: kind 0 is the chunk itself, and the rest are shard indexes. */
static CacheKey cache_key(const Chunk *chunk, const uint64_t *shape, unsigned kind) {
    const ZarrArray *array = chunk->grid->array;
    uint64_t number = 0;
    for (unsigned axis = 0; axis < array->rank; axis++)
        number = number * divide_up(array->shape[axis], shape[axis]) + chunk->start[axis] / shape[axis];
    return (CacheKey){chunk->grid->owner, number, kind};
}

typedef struct {
    const ZarrShard *shard;
    const Bytes *file;
    Reading *reading;
    uint64_t offset;
} IndexLoad;

static Error *load_index(void *context, uint8_t *data, size_t size) {
    const IndexLoad *load = context;
    TRY(bytes_read(load->file, load->reading, load->offset, size, data));
    return zarr_index_check(load->shard, data);
}

/* Narrows range from a shard to the part of it that holds the chunk. */
static Error *enter_shard(const Chunk *chunk, unsigned level, const Bytes *file, Reading *reading, ZarrRange *range) {
    const ZarrArray *array = chunk->grid->array;
    const ZarrShard *shard = &array->shards[level];
    ZarrRange whole = *range;
    uint64_t size = zarr_index_size(shard), entry = 0;
    if (whole.length < size)
        return error_new("it is too short to hold its shard index");
    for (unsigned axis = 0; axis < array->rank; axis++)
        entry += chunk->start[axis] % shard->shape[axis] / shard->inner_shape[axis] * shard->index_stride[axis];
    IndexLoad load = {shard, file, reading, whole.offset + (shard->index_at_start ? 0 : whole.length - size)};
    Cache *cache = reading_cache(reading);
    CacheEntry *index = NULL;
    TRY(cache_acquire(cache, cache_key(chunk, shard->shape, level + 1), size, load_index, &load, &index));
    Error *error = zarr_index_find(shard, cache_data(index), entry, whole.length, range);
    cache_release(cache, index, 0);
    range->offset += whole.offset;
    return error;
}

static Piece chunk_piece(const Chunk *chunk, const Bytes *bytes, uint64_t offset) {
    const ZarrArray *array = chunk->grid->array;
    return (Piece){.box = {chunk->start, array->chunk_shape},
                   .stride = array->stride,
                   .bytes = bytes,
                   .offset = offset,
                   .flags = array->is_big_endian ? PIECE_BIG_ENDIAN : 0};
}

static void decode_fill(const ZarrArray *array, uint8_t *out) {
    size_t size = dtype_size(array->dtype), component = dtype_size(dtype_info(array->dtype)->component);
    size_t swap = array->is_big_endian ? component - 1 : 0;
    for (size_t i = 0; i < size; i++)
        out[i] = array->fill[i ^ swap];
    for (size_t done = size; done < array->chunk_size; done *= 2)
        memcpy(out + done, out, min_u64(done, array->chunk_size - done));
}

static Error *use_fill(const Chunk *chunk) {
    static const uint64_t repeat[MAX_RANK];
    const ZarrArray *array = chunk->grid->array;
    if (chunk->grid->needs_every_chunk)
        return error_new("it is missing, and this kind of checkpoint writes every chunk");
    if (chunk->decoded) {
        decode_fill(array, chunk->decoded);
        return NULL;
    }
    MemoryBytes fill = bytes_of_memory(chunk->grid->name, array->fill, sizeof array->fill);
    Piece piece = {.box = {chunk->start, array->chunk_shape}, .stride = repeat, .bytes = &fill.bytes};
    return piece_sink_accept(chunk->sink, &piece);
}

static Error *use_file(const Chunk *chunk, Reading *reading, const Bytes *file) {
    const ZarrArray *array = chunk->grid->array;
    ZarrRange range = {.is_absent = !file, .length = file ? file->size : 0};
    for (unsigned level = 0; level < array->shard_levels && !range.is_absent; level++)
        TRY(enter_shard(chunk, level, file, reading, &range));
    if (chunk->is_advice) {
        if (!range.is_absent)
            bytes_advise(file, reading, range.offset, range.length);
        return NULL;
    }
    if (range.is_absent)
        return use_fill(chunk);
    if (chunk->decoded)
        return zarr_pipeline_decode(&array->pipeline, file, reading, range, chunk->decoded, array->chunk_size);
    if (range.length != array->chunk_size)
        return error_new("it holds %" PRIu64 " bytes, but a chunk has %" PRIu64, range.length, array->chunk_size);
    Piece piece = chunk_piece(chunk, file, range.offset);
    return piece_sink_accept(chunk->sink, &piece);
}

static Error *visit_file(void *context, Reading *reading, const Bytes *file) {
    const Chunk *chunk = context;
    TRY_IN(use_file(chunk, reading, file), "chunk %s/%s", chunk->grid->name, chunk->key);
    return NULL;
}

static Error *read_chunk(Chunk chunk, Reading *reading) {
    const ArrayGrid *grid = chunk.grid;
    const ZarrArray *array = grid->array;
    const uint64_t *file_shape = array->shard_levels ? array->shards[0].shape : array->chunk_shape;
    uint64_t position[MAX_RANK];
    for (unsigned axis = 0; axis < array->rank; axis++)
        position[axis] = chunk.start[axis] / file_shape[axis];
    char key[ZARR_KEY_BYTES], path[PATH_MAX];
    zarr_chunk_key(array->keys, position, array->rank, key);
    chunk.key = key;
    if (snprintf(path, sizeof path, "%s%s%s", grid->folder, *grid->folder ? "/" : "", key) >= (int)sizeof path)
        return error_new("%s: the path of chunk %s is too long", grid->name, key);
    return store_visit(grid->store, reading, path, visit_file, &chunk);
}

/* The file is opened only here, so a chunk that is already decoded costs no system call and no shard index. */
static Error *decode_chunk(void *context, Reading *reading, uint8_t *out, size_t size) {
    (void)size;
    Chunk chunk = *(const Chunk *)context;
    chunk.decoded = out;
    return read_chunk(chunk, reading);
}

static void advise_chunk(void *context, Reading *reading) {
    Chunk chunk = *(const Chunk *)context;
    chunk.is_advice = true;
    error_free(read_chunk(chunk, reading));
}

static Error *visit_cell(const Grid *base, Reading *reading, const uint64_t *cell, PieceSink *sink) {
    const ArrayGrid *grid = (const ArrayGrid *)base;
    const ZarrArray *array = grid->array;
    Chunk chunk = {.grid = grid, .sink = sink};
    for (unsigned axis = 0; axis < array->rank; axis++)
        chunk.start[axis] = cell[axis] * array->chunk_shape[axis];
    if (!base->is_decoded)
        return read_chunk(chunk, reading);
    CacheKey key = cache_key(&chunk, array->chunk_shape, 0);
    DecodedBytes decoded = bytes_decoded(grid->name, array->chunk_size, key, decode_chunk, &chunk);
    decoded.advise = advise_chunk;
    Piece piece = chunk_piece(&chunk, &decoded.bytes, 0);
    return piece_sink_accept(sink, &piece);
}

Error *zarr_tensor(Scan *scan, const char *folder, const ZarrArray *array, bool needs_every_chunk,
                   const Tensor **tensor) {
    ArrayGrid *grid = NEW(scan->arena, ArrayGrid);
    *grid = (ArrayGrid){
        .grid = {.cell_shape = array->chunk_shape,
                 .visit = visit_cell,
                 .is_decoded = array->pipeline.count > 0,
                 .takes_advice = store_facts(scan->store).is_remote},
        .array = array,
        .store = scan->store,
        .folder = folder,
        .name = store_name(scan->store, scan->arena, folder),
        .owner = cache_new_owner(reading_cache(scan->reading)),
        .needs_every_chunk = needs_every_chunk,
    };
    return tensor_from_grid(scan->arena, array->dtype, array->shape, array->rank, &grid->grid, tensor);
}

const ZarrNode *zarr_node_of(const Entry *entry) {
    const Grid *grid = entry && entry->tensor ? entry->tensor->grid : NULL;
    return grid && grid->visit == visit_cell ? entry->origin : NULL;
}

/* From the record of a chunk to a piece of its tensor. */
#include "checkpoint/format/dcp/dcp_private.h"
#include "core/io/codec.h"

#include <stdlib.h>

/* Room for the zip and the pickle around a compressed chunk's elements. */
#define ENVELOPE_BYTES MIB

/* What .metadata says that a record holds. */
typedef struct {
    const Bytes *bytes;
    DType dtype;
    unsigned rank;
    Box box;
} Chunk;

static Error *load_chunk(Arena *arena, Reading *reading, const Chunk *chunk, const Bytes *bytes,
                         const Tensor **tensor) {
    TRY(torch_load_tensor(arena, bytes, reading, tensor));
    const Tensor *found = *tensor, listed = {.rank = chunk->rank, .shape = chunk->box.extent};
    if (found->dtype == chunk->dtype && tensor_same_shape(found, &listed))
        return NULL;
    return error_new("%s: the chunk at %s holds %s %s, but " DCP_METADATA " says %s %s", bytes->name,
                     shape_to_string(arena, chunk->box.start, chunk->rank), dtype_info(found->dtype)->name,
                     shape_to_string(arena, found->shape, found->rank), dtype_info(chunk->dtype)->name,
                     shape_to_string(arena, listed.shape, listed.rank));
}

typedef struct {
    const Chunk *chunk;
    Reading *reading;
    Arena *arena;
    uint8_t *archive, *out;
    size_t size;
} Decoding;

static Error *extract_elements(void *context) {
    const Decoding *decoding = context;
    const Bytes *packed = decoding->chunk->bytes;
    size_t capacity = decoding->size + ENVELOPE_BYTES, length;
    TRY_IN(codec_zstd_head(packed, decoding->reading, decoding->archive, capacity, &length), "%s", packed->name);
    if (length == capacity)
        return error_new("%s: it decompresses to far more than its shape holds", packed->name);
    MemoryBytes archive = bytes_of_memory(packed->name, decoding->archive, length);
    const Tensor *chunk;
    TRY(load_chunk(decoding->arena, decoding->reading, decoding->chunk, &archive.bytes, &chunk));
    return tensor_read(chunk, decoding->reading, NULL, 0, decoding->size, decoding->out);
}

/* Gives the elements in C order, since their number is known without decoding, and the archive's size is not. */
static Error *decode_chunk(void *context, Reading *reading, uint8_t *out, size_t size) {
    uint64_t room[512];
    AUTO(arena) Arena *arena = arena_in(room, sizeof room);
    Decoding decoding = {context, reading, arena, malloc(size + ENVELOPE_BYTES), out, size};
    Error *error = decoding.archive ? arena_guard(extract_elements, &decoding) : error_no_memory();
    free(decoding.archive);
    return error;
}

static Error *compressed_piece(Arena *arena, Reading *reading, const Bytes *file, const DcpRecord *record,
                               Piece *piece) {
    const DcpValue *value = record->value;
    uint64_t size;
    TRY(shape_size(value->dtype, record->box.extent, value->rank, &size));
    if (size > MAX_CHUNK_BYTES)
        return error_new("%s: a compressed chunk is over the limit of 2 GiB", file->name);
    size_t box_size = value->rank * sizeof(uint64_t);
    Chunk *chunk = NEW(arena, Chunk);
    *chunk = (Chunk){NULL,
                     value->dtype,
                     value->rank,
                     {arena_copy(arena, record->box.start, box_size), arena_copy(arena, record->box.extent, box_size)}};
    TRY(bytes_range(arena, file, record->offset, record->length, NULL, &chunk->bytes));
    DecodedBytes *decoded = NEW(arena, DecodedBytes);
    CacheKey key = {.owner = cache_new_owner(reading_cache(reading))};
    *decoded = bytes_decoded(file->name, size, key, decode_chunk, chunk);
    *piece = (Piece){.box = record->box, .bytes = &decoded->bytes};
    return NULL;
}

static Error *stored_piece(Arena *arena, Reading *reading, const Bytes *file, const DcpRecord *record, Piece *piece) {
    Chunk chunk = {NULL, record->value->dtype, record->value->rank, record->box};
    const Tensor *tensor;
    TRY(bytes_range(arena, file, record->offset, record->length, NULL, &chunk.bytes));
    TRY(load_chunk(arena, reading, &chunk, chunk.bytes, &tensor));
    *piece = *tensor->pieces;
    piece->box = record->box;
    return NULL;
}

Error *dcp_record_piece(Arena *arena, Arena *scratch, Reading *reading, const Bytes *file, const DcpRecord *record,
                        Piece *piece) {
    if (record->is_compressed)
        return compressed_piece(arena, reading, file, record, piece);
    TRY(stored_piece(scratch, reading, file, record, piece));
    /* Only a deflated member needs more than its place in the file. */
    if (!bytes_place_in(piece->bytes, file, &piece->offset))
        return stored_piece(arena, reading, file, record, piece);
    piece->bytes = file;
    return NULL;
}

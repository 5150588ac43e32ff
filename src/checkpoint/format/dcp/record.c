/* From the record of a chunk to a piece of its tensor. */
#include "checkpoint/format/dcp/dcp.h"
#include "core/io/codec.h"

#include <stdlib.h>

/* Room for the zip and the pickle around a compressed chunk's elements. */
#define ENVELOPE_BYTES MIB

static Error *load_chunk(Arena *arena, Reading *reading, const DcpRecord *record, const Bytes *bytes,
                         const Tensor **chunk) {
    const DcpValue *value = record->value;
    TRY(torch_load_tensor(arena, bytes, reading, chunk));
    const Tensor *found = *chunk, listed = {.rank = value->rank, .shape = record->box.extent};
    if (found->dtype == value->dtype && tensor_same_shape(found, &listed))
        return NULL;
    return error_new("%s: the chunk at %s holds %s %s, but " DCP_METADATA " says %s %s", bytes->name,
                     shape_to_string(arena, record->box.start, value->rank), dtype_info(found->dtype)->name,
                     shape_to_string(arena, found->shape, found->rank), dtype_info(value->dtype)->name,
                     shape_to_string(arena, listed.shape, listed.rank));
}

typedef struct {
    const DcpRecord *record;
    Reading *reading;
    Arena *arena;
    uint8_t *archive, *out;
    size_t size;
} Decoding;

static Error *extract_elements(void *context) {
    const Decoding *decoding = context;
    const Bytes *packed = decoding->record->bytes;
    size_t capacity = decoding->size + ENVELOPE_BYTES, length;
    TRY_IN(codec_zstd_head(packed, decoding->reading, decoding->archive, capacity, &length), "%s", packed->name);
    if (length == capacity)
        return error_new("%s: it decompresses to far more than its shape holds", packed->name);
    MemoryBytes archive = bytes_of_memory(packed->name, decoding->archive, length);
    const Tensor *chunk;
    TRY(load_chunk(decoding->arena, decoding->reading, decoding->record, &archive.bytes, &chunk));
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

Error *dcp_record_piece(Arena *arena, Reading *reading, const DcpRecord *record, Piece *piece) {
    if (!record->is_compressed) {
        const Tensor *chunk;
        TRY(load_chunk(arena, reading, record, record->bytes, &chunk));
        *piece = *chunk->pieces;
        piece->box = record->box;
        return NULL;
    }
    uint64_t size;
    TRY(shape_size(record->value->dtype, record->box.extent, record->value->rank, &size));
    if (size > MAX_CHUNK_BYTES)
        return error_new("%s: a compressed chunk is over the limit of 2 GiB", record->bytes->name);
    DecodedBytes *decoded = NEW(arena, DecodedBytes);
    CacheKey key = {.owner = cache_new_owner(reading_cache(reading))};
    *decoded = bytes_decoded(record->bytes->name, size, key, decode_chunk, (void *)record);
    *piece = (Piece){.box = record->box, .bytes = &decoded->bytes};
    return NULL;
}

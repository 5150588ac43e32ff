/* What lies around a chunk's elements: byte codecs, and the index of a shard.
 *
 *     index = (u64 offset, u64 length) for each inner chunk, both all ones if it is absent; then perhaps a CRC-32C */
#include "checkpoint/format/zarr/metadata.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Checks it, and leaves its bytes out of the size. */
static Error *verify_checksum(Checksum checksum, bool is_at_start, const uint8_t *data, size_t *size) {
    if (*size < ZARR_CRC_BYTES)
        return error_new("it is too short to hold its %s checksum", checksum_name(checksum));
    *size -= ZARR_CRC_BYTES;
    uint64_t stored = load_little_endian(is_at_start ? data : data + *size, ZARR_CRC_BYTES);
    if (checksum_compute(checksum, is_at_start ? data + ZARR_CRC_BYTES : data, *size) != stored)
        return error_new("its %s checksum is wrong", checksum_name(checksum));
    return NULL;
}

uint64_t zarr_index_size(const ZarrShard *shard) {
    return shard->entry_count * ZARR_INDEX_ENTRY_BYTES + (shard->index_has_checksum ? ZARR_CRC_BYTES : 0);
}

Error *zarr_index_check(const ZarrShard *shard, const uint8_t *index) {
    size_t size = zarr_index_size(shard);
    if (shard->index_has_checksum)
        TRY_IN(verify_checksum(CHECKSUM_CRC32C, false, index, &size), "shard index");
    return NULL;
}

static uint64_t index_number(const ZarrShard *shard, const uint8_t *at) {
    uint64_t value = load_little_endian(at, sizeof value);
    return shard->index_is_big_endian ? __builtin_bswap64(value) : value;
}

Error *zarr_index_find(const ZarrShard *shard, const uint8_t *index, uint64_t entry, uint64_t shard_size,
                       ZarrRange *range) {
    const uint8_t *at = index + entry * ZARR_INDEX_ENTRY_BYTES;
    *range = (ZarrRange){.offset = index_number(shard, at), .length = index_number(shard, at + sizeof(uint64_t))};
    range->is_absent = range->offset == UINT64_MAX && range->length == UINT64_MAX;
    if (range->is_absent)
        return NULL;
    uint64_t index_size = zarr_index_size(shard), first = shard->index_at_start ? index_size : 0;
    if (shard_size < index_size || range->offset < first ||
        !range_within(range->offset - first, range->length, shard_size - index_size))
        return error_new("its shard index puts inner chunk %" PRIu64 " outside the shard's data", entry);
    return NULL;
}

/* The most that the first steps of a pipeline can make of size bytes. */
static uint64_t encoded_bound(unsigned steps, uint64_t size) {
    while (steps--)
        size = codec_bound(size);
    return size;
}

typedef struct {
    uint8_t *data;
    size_t size;
    bool is_owned;
} Buffer;

static void buffer_cleanup(Buffer *buffer) {
    if (buffer->is_owned)
        free(buffer->data);
}

static Error *decompress_buffer(Codec codec, Buffer *buffer, size_t capacity) {
    AUTO(buffer) Buffer encoded = *buffer;
    *buffer = (Buffer){malloc(capacity), 0, true};
    if (!buffer->data)
        return error_no_memory();
    return codec_decode(codec, encoded.data, encoded.size, buffer->data, capacity, &buffer->size);
}

static Error *expect_size(size_t found, size_t size) {
    return found == size ? NULL : error_new("it decodes to %zu bytes, but a chunk has %zu", found, size);
}

Error *zarr_pipeline_decode(const ZarrPipeline *pipeline, const Bytes *file, Reading *reading, ZarrRange range,
                            uint8_t *out, size_t size) {
    if (range.length > encoded_bound(pipeline->count, size))
        return error_new("it holds %" PRIu64 " bytes, far more than a chunk of %zu needs", range.length, size);
    AUTO(buffer) Buffer buffer = {reading_scratch(reading, SCRATCH_ENCODED, range.length), range.length, false};
    if (!buffer.data)
        return error_no_memory();
    TRY(bytes_read(file, reading, range.offset, range.length, buffer.data));
    for (unsigned i = pipeline->count; i-- > 0;) {
        const ZarrStep *step = &pipeline->steps[i];
        if (step->is_checksum) {
            TRY(verify_checksum(step->checksum, step->is_at_start, buffer.data, &buffer.size));
            if (step->is_at_start)
                memmove(buffer.data, buffer.data + ZARR_CRC_BYTES, buffer.size);
        } else if (i > 0) {
            TRY(decompress_buffer(step->codec, &buffer, encoded_bound(i, size)));
        } else {
            size_t made = 0;
            TRY(codec_decode(step->codec, buffer.data, buffer.size, out, size, &made));
            return expect_size(made, size);
        }
    }
    TRY(expect_size(buffer.size, size));
    memcpy(out, buffer.data, size);
    return NULL;
}

#include "checkpoint/container/ocdbt/ocdbt_private.h"
#include "core/io/codec.h"

#include <string.h>

enum { MAGIC_BYTES = 4, LENGTH_BYTES = 8, CHECKSUM_BYTES = 4, LONGEST_STRING = 65535 };
enum { COMPRESSION_NONE, COMPRESSION_ZSTD };

static Error *over_budget(void) {
    return error_new("its tree takes more than the limit of 1 GiB");
}

/* A stream need not say how long it is. */
static Error *decompress(Body *body, Reading *reading) {
    MemoryBytes input = bytes_of_memory("its body", body->data + body->at, body->size - body->at);
    for (size_t room = 8 * body->size;; room *= 4) {
        if (!body_spend(body, room))
            return over_budget();
        uint8_t *data = NEW_ARRAY(body->arena, uint8_t, room);
        TRY(codec_zstd_head(&input.bytes, reading, data, room, &body->size));
        if (body->size < room) {
            body->data = data;
            body->at = 0;
            return NULL;
        }
    }
}

Error *body_open(Body *body, const Bytes *frame, Reading *reading, uint32_t magic) {
    if (frame->size < MAGIC_BYTES + LENGTH_BYTES + CHECKSUM_BYTES)
        return error_new("it is cut short");
    if (!body_spend(body, frame->size))
        return over_budget();
    char *data;
    TRY(bytes_load(body->arena, frame, reading, frame->size, &data));
    body->data = (const uint8_t *)data;
    body->size = frame->size - CHECKSUM_BYTES;
    body->at = MAGIC_BYTES + LENGTH_BYTES;
    if (load_little_endian(data, MAGIC_BYTES) != __builtin_bswap32(magic))
        return error_new("it is not part of an OCDBT database");
    if (load_little_endian(data + MAGIC_BYTES, LENGTH_BYTES) != frame->size)
        return error_new("it is cut short, or longer than it says");
    if (load_little_endian(data + body->size, CHECKSUM_BYTES) != codec_crc32c(data, body->size))
        return error_new("its checksum is wrong");
    uint64_t version = body_number(body), compression = body_number(body);
    if (version || compression > COMPRESSION_ZSTD)
        return error_new("it is of a newer OCDBT than avgfs reads");
    return compression == COMPRESSION_ZSTD ? decompress(body, reading) : NULL;
}

bool body_spend(Body *body, uint64_t bytes) {
    body->is_damaged |= bytes > *body->budget;
    *body->budget -= min_u64(bytes, *body->budget);
    return !body->is_damaged;
}

const uint8_t *body_take(Body *body, uint64_t length) {
    body->is_damaged |= !range_within(body->at, length, body->size);
    if (body->is_damaged)
        return NULL;
    body->at += length;
    return body->data + body->at - length;
}

uint8_t body_byte(Body *body) {
    const uint8_t *byte = body_take(body, 1);
    return byte ? *byte : 0;
}

uint64_t body_number(Body *body) {
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint8_t byte = body_byte(body);
        number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return number;
    }
    body->is_damaged = true;
    return 0;
}

size_t body_count(Body *body) {
    enum { BYTES_FOR_A_ROW = 128 };
    uint64_t count = body_number(body);
    body->is_damaged |= count > body->size - body->at;
    return !body->is_damaged && body_spend(body, count * BYTES_FOR_A_ROW) ? count : 0;
}

uint64_t *body_column(Body *body, size_t count) {
    uint64_t *column = NEW_ARRAY(body->arena, uint64_t, count);
    for (size_t i = 0; i < count; i++)
        column[i] = body_number(body);
    return column;
}

const char **body_strings(Body *body, size_t count, uint64_t **cuts) {
    const uint64_t *shared = body_column(body, count ? count - 1 : 0), *own = body_column(body, count);
    if (cuts)
        *cuts = body_column(body, count);
    const char **strings = NEW_ARRAY(body->arena, const char *, count);
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t kept = i ? shared[i - 1] : 0;
        const uint8_t *suffix = body_take(body, own[i]);
        body->is_damaged |= !suffix || kept > length || kept + own[i] > LONGEST_STRING || memchr(suffix, 0, own[i]);
        length = kept + own[i];
        body->is_damaged |= cuts && (*cuts)[i] > length;
        strings[i] = suffix && body_spend(body, length) ? arena_format(body->arena, "%.*s%.*s", (int)kept,
                                                                       i ? strings[i - 1] : "", (int)own[i], suffix)
                                                        : "";
    }
    return strings;
}

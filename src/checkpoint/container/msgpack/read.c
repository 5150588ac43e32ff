#include "checkpoint/container/msgpack/msgpack.h"

#include <string.h>

/* The types from 0xc0 on. A header is the type, a big-endian number of this width, and for an extension its own type.
 */
static const struct {
    PackedKind kind;
    uint8_t width, fixed_length;
} types[] = {
    {PACKED_OTHER, 0, 0},      {PACKED_OTHER, 0, 0},     {PACKED_OTHER, 0, 0},     {PACKED_OTHER, 0, 0},
    {PACKED_BINARY, 1, 0},     {PACKED_BINARY, 2, 0},    {PACKED_BINARY, 4, 0},    {PACKED_EXTENSION, 1, 0},
    {PACKED_EXTENSION, 2, 0},  {PACKED_EXTENSION, 4, 0}, {PACKED_OTHER, 4, 0},     {PACKED_OTHER, 8, 0},
    {PACKED_COUNT, 1, 0},      {PACKED_COUNT, 2, 0},     {PACKED_COUNT, 4, 0},     {PACKED_COUNT, 8, 0},
    {PACKED_OTHER, 1, 0},      {PACKED_OTHER, 2, 0},     {PACKED_OTHER, 4, 0},     {PACKED_OTHER, 8, 0},
    {PACKED_EXTENSION, 0, 1},  {PACKED_EXTENSION, 0, 2}, {PACKED_EXTENSION, 0, 4}, {PACKED_EXTENSION, 0, 8},
    {PACKED_EXTENSION, 0, 16}, {PACKED_STRING, 1, 0},    {PACKED_STRING, 2, 0},    {PACKED_STRING, 4, 0},
    {PACKED_LIST, 2, 0},       {PACKED_LIST, 4, 0},      {PACKED_MAP, 2, 0},       {PACKED_MAP, 4, 0},
};
enum {
    SHORT_MAP = 0x80,
    SHORT_LIST = 0x90,
    SHORT_STRING = 0xa0,
    FIRST_TYPE = 0xc0,
    NEVER_USED = 0xc1,
    NEGATIVE = 0xe0
};

#define CUT_SHORT "it is cut short"

static Error *peek(Unpacker *unpacker, uint64_t offset, size_t length, const uint8_t **data) {
    if (!range_within(offset, length, unpacker->bytes->size))
        return error_new(CUT_SHORT);
    if (offset < unpacker->window_start || offset + length > unpacker->window_start + unpacker->window_length) {
        unpacker->window_start = offset;
        unpacker->window_length = min_u64(sizeof unpacker->window, unpacker->bytes->size - offset);
        TRY(bytes_read(unpacker->bytes, unpacker->reading, offset, unpacker->window_length, unpacker->window));
    }
    *data = unpacker->window + (offset - unpacker->window_start);
    return NULL;
}

static Error *take_number(Unpacker *unpacker, unsigned width, uint64_t *number) {
    const uint8_t *data = NULL;
    TRY(peek(unpacker, unpacker->offset, width, &data));
    unpacker->offset += width;
    for (*number = 0; width--;)
        *number = *number << 8 | *data++;
    return NULL;
}

static Error *take_long_header(Unpacker *unpacker, uint64_t type, Packed *packed) {
    if (type == NEVER_USED)
        return error_new("it holds a byte that is no MessagePack type");
    uint64_t extension = 0;
    packed->kind = types[type - FIRST_TYPE].kind;
    TRY(take_number(unpacker, types[type - FIRST_TYPE].width, &packed->number));
    TRY(take_number(unpacker, packed->kind == PACKED_EXTENSION, &extension));
    packed->number += types[type - FIRST_TYPE].fixed_length;
    packed->extension = (int)extension;
    return NULL;
}

static Error *skip_body(Unpacker *unpacker, const Packed *packed) {
    if (!range_within(packed->body, packed->number, unpacker->bytes->size))
        return error_new(CUT_SHORT);
    unpacker->offset += packed->number;
    return NULL;
}

Error *unpack_header(Unpacker *unpacker, Packed *packed) {
    uint64_t type = 0, start = unpacker->offset;
    TRY(take_number(unpacker, 1, &type));
    *packed = type < SHORT_MAP      ? (Packed){PACKED_COUNT, .number = type}
              : type < SHORT_LIST   ? (Packed){PACKED_MAP, .number = type - SHORT_MAP}
              : type < SHORT_STRING ? (Packed){PACKED_LIST, .number = type - SHORT_LIST}
              : type < FIRST_TYPE   ? (Packed){PACKED_STRING, .number = type - SHORT_STRING}
                                    : (Packed){.kind = PACKED_OTHER};
    if (type >= FIRST_TYPE && type < NEGATIVE)
        TRY(take_long_header(unpacker, type, packed));
    packed->start = start;
    packed->body = unpacker->offset;
    return packed->kind == PACKED_STRING || packed->kind == PACKED_BINARY ? skip_body(unpacker, packed) : NULL;
}

Error *unpack_next(Unpacker *unpacker, Packed *packed) {
    TRY(unpack_header(unpacker, packed));
    return packed->kind == PACKED_EXTENSION ? skip_body(unpacker, packed) : NULL;
}

Error *unpack_string(Arena *arena, Unpacker *unpacker, const Packed *packed, size_t limit, const char **string) {
    limit = min_u64(limit, sizeof unpacker->window);
    if (packed->kind != PACKED_STRING || packed->number > limit)
        return error_new("a name is no string, or is over the limit of %zu bytes", limit);
    const uint8_t *data = NULL;
    TRY(peek(unpacker, packed->body, packed->number, &data));
    if (memchr(data, 0, packed->number))
        return error_new("a name holds a NUL");
    *string = arena_substring(arena, (const char *)data, packed->number);
    return NULL;
}

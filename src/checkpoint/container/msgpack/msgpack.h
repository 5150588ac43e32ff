/* MessagePack as a stream of headers. Its library unpacks only from memory, and a checkpoint's bodies stay on disk. */
#pragma once

#include "core/io/bytes.h"

typedef enum {
    PACKED_COUNT,
    PACKED_STRING,
    PACKED_BINARY,
    PACKED_EXTENSION,
    PACKED_LIST,
    PACKED_MAP,
    PACKED_OTHER
} PackedKind;

typedef struct {
    PackedKind kind;
    uint64_t start, body; /* where its header starts and ends */
    uint64_t number;      /* the value of a count, the bytes of a body, or the members of a list or map */
    int extension;
} Packed;

/* Start with bytes and reading. */
typedef struct {
    const Bytes *bytes;
    Reading *reading;
    uint64_t offset;
    uint64_t window_start, window_length;
    uint8_t window[4096];
} Unpacker;

/* Reads one header, and moves past its body. The members of a list or map come next. */
MUST_USE Error *unpack_next(Unpacker *unpacker, Packed *packed);
/* The same, but it stays at the body of an extension, which need not be whole. */
MUST_USE Error *unpack_header(Unpacker *unpacker, Packed *packed);
/* The body of a string of at most limit bytes, none of them NUL. */
MUST_USE Error *unpack_string(Arena *arena, Unpacker *unpacker, const Packed *packed, size_t limit,
                              const char **string);

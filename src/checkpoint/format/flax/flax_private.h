/* What the flax reader and writer share. */
#pragma once

#include "checkpoint/container/msgpack/msgpack.h"
#include "checkpoint/format/flax/flax.h"

enum { EXTENSION_ARRAY = 1, EXTENSION_SCALAR = 3 };
/* An array too large for one extension is a map of this mark, its shape and its flat chunks. */
#define CHUNKED_MARK "__msgpack_chunked_array__"

/* A file's detail is its top node, and an entry's origin is its own. */
typedef struct FlaxNode {
    const char *key; /* a string, or the digits of a number */
    bool has_number_key;
    Packed packed;
    uint64_t end;
    VEC(struct FlaxNode *) children;
    bool is_entry;
    uint64_t chunk_elements; /* of a chunked array */
} FlaxNode;

MUST_USE Error *flax_write_file(const WriteJob *job, VFile *out);

/* Byte sources: anything with a size and a positioned read. Immutable, thread-safe, and owned by an arena. */
#pragma once

#include "core/base/arena.h"
#include "core/io/cache.h"

typedef struct Bytes Bytes;

/* One thread's reading: the files that it touched, and the decoded chunks that it holds. */
typedef struct Reading Reading;

typedef struct {
    Error *(*read)(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out);
    /* The rest are optional. */
    Error *(*borrow)(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data);
    void (*advise)(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length);
} BytesOps;

struct Bytes {
    const BytesOps *ops;
    uint64_t size;
    const char *name; /* for messages: a path, or "archive:member" */
};

/* All of the range or an error; the range is checked. */
MUST_USE Error *bytes_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out);
/* The range without a copy, or NULL in *data where bytes_read is needed. It stays valid until reading_verify, or
 * until the next read or borrow in the same slot. It may be unaligned. */
MUST_USE Error *bytes_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data);
/* Names a range that will be read soon to the reading's fetch (fetch.h), if it lies on network storage. */
void bytes_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length);
/* Holds a file from store_find open, as store_open would have, if it is still there. Thread-safe. */
void bytes_hold(const Bytes *bytes);
/* Makes a file as if it came from store_find. Nothing may be reading it, and nothing borrowed from it be in use. */
void bytes_let_go(const Bytes *bytes);
/* The whole source, with a NUL after it. More than limit bytes are refused. */
MUST_USE Error *bytes_load(Arena *arena, const Bytes *bytes, Reading *reading, uint64_t limit, char **data);

/* data is not copied. The first form is by value, for the stack. */
typedef struct {
    Bytes bytes;
    const uint8_t *data;
} MemoryBytes;
MemoryBytes bytes_of_memory(const char *name, const void *data, size_t size);
const Bytes *bytes_memory(Arena *arena, const char *name, const void *data, size_t size);
/* Refuses a range that passes the end. name may be NULL for the parent's. */
MUST_USE Error *bytes_range(Arena *arena, const Bytes *parent, uint64_t offset, uint64_t length, const char *name,
                            const Bytes **out);
/* Whether part is whole, or a range of it at any depth. If so, an offset in part becomes one in whole. */
bool bytes_place_in(const Bytes *part, const Bytes *whole, uint64_t *offset);
/* Parts end to end. The array is copied. */
MUST_USE Error *bytes_chain(Arena *arena, const Bytes *const *parts, size_t count, const Bytes **out);

/* Bytes that are decoded whole on first use and then live in the cache. */
typedef Error *(*Decode)(void *context, Reading *reading, uint8_t *out, size_t size);
typedef struct {
    Bytes bytes;
    CacheKey key;
    Decode decode;
    void *context;
    void (*advise)(void *context, Reading *reading); /* optional: advises what decode reads */
} DecodedBytes;
/* By value, so that it can sit on the stack for one read. A size over MAX_CHUNK_BYTES is refused when read, but a
 * reader should refuse it before mounting. What is borrowed outlives the struct. */
DecodedBytes bytes_decoded(const char *name, uint64_t size, CacheKey key, Decode decode, void *context);

/* NULL without memory. */
Reading *reading_new(Cache *cache);
void reading_free(Reading *reading);
void reading_cleanup(Reading **reading);
/* What it reads of a mapped file stays mapped. That counts as resident memory, and halves the cost of reading it again.
 */
void reading_keep_mappings(Reading *reading);
Cache *reading_cache(const Reading *reading);
/* Each slot keeps the last decoded chunk read in it, even beyond the cache's budget. A mix gives each term a slot. */
MUST_USE Error *reading_use_slot(Reading *reading, size_t slot);
/* Lets go of the chunks that the slots hold, and of the scratch buffers. */
void reading_drop_chunks(Reading *reading);
/* Fails if a file that was read since the last call has changed. Nothing read may be shown before this passes. */
MUST_USE Error *reading_verify(Reading *reading);
/* Verifies after work that may have failed. A change explains a failure, so it takes the place of that error. */
MUST_USE Error *reading_finish(Reading *reading, Error *error);
/* Source bytes read since the last call. */
uint64_t reading_take_count(Reading *reading);

/* A buffer for each purpose, 64-aligned and reused. Growing it loses its content. NULL without memory. */
typedef enum {
    SCRATCH_TERMS,
    SCRATCH_POINTERS,
    SCRATCH_CLIPPED,
    SCRATCH_SPAN,
    SCRATCH_ENCODED,
    SCRATCH_DECODED,
    SCRATCH_INPUTS,
    SCRATCH_KINDS
} ScratchKind;
void *reading_scratch(Reading *reading, ScratchKind kind, size_t size);
/* Between these two a read has scratch buffers of its own, and leaves alone those of the read that it serves. */
MUST_USE Error *reading_descend(Reading *reading);
void reading_ascend(Reading *reading);

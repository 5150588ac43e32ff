#include "core/io/bytes.h"
#include "core/base/text.h"

#include <inttypes.h>
#include <string.h>

static Error *check_range(const Bytes *bytes, uint64_t offset, uint64_t length) {
    if (range_within(offset, length, bytes->size))
        return NULL;
    return error_new("%s: truncated: it has %" PRIu64 " bytes, but %" PRIu64 " are needed at offset %" PRIu64,
                     bytes->name, bytes->size, length, offset);
}

Error *bytes_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    TRY(check_range(bytes, offset, length));
    return length ? bytes->ops->read(bytes, reading, offset, length, out) : NULL;
}

Error *bytes_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    *data = NULL;
    TRY(check_range(bytes, offset, length));
    return length && bytes->ops->borrow ? bytes->ops->borrow(bytes, reading, offset, length, data) : NULL;
}

void bytes_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length) {
    if (bytes->ops->advise && length && offset < bytes->size)
        bytes->ops->advise(bytes, reading, offset, min_u64(length, bytes->size - offset));
}

Error *bytes_load(Arena *arena, const Bytes *bytes, Reading *reading, uint64_t limit, char **data) {
    if (bytes->size > limit)
        return error_new("%s: its %" PRIu64 " bytes are over the limit of %" PRIu64 " (%s)", bytes->name, bytes->size,
                         limit, size_to_string(arena, limit));
    size_t capacity = 0;
    *data = arena_reserve(arena, NULL, &capacity, bytes->size + 1, 1);
    (*data)[bytes->size] = '\0';
    return bytes_read(bytes, reading, 0, bytes->size, *data);
}

static Error *memory_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    (void)reading;
    memcpy(out, ((const MemoryBytes *)bytes)->data + offset, length);
    return NULL;
}

static Error *memory_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    (void)reading, (void)length;
    *data = ((const MemoryBytes *)bytes)->data + offset;
    return NULL;
}

MemoryBytes bytes_of_memory(const char *name, const void *data, size_t size) {
    static const BytesOps ops = {memory_read, memory_borrow, NULL};
    return (MemoryBytes){{&ops, size, name}, data};
}

const Bytes *bytes_memory(Arena *arena, const char *name, const void *data, size_t size) {
    MemoryBytes *memory = NEW(arena, MemoryBytes);
    *memory = bytes_of_memory(name, data, size);
    return &memory->bytes;
}

typedef struct {
    Bytes bytes;
    const Bytes *parent;
    uint64_t offset;
} Range;

static Error *range_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    const Range *range = (const Range *)bytes;
    return bytes_read(range->parent, reading, range->offset + offset, length, out);
}

static Error *range_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    const Range *range = (const Range *)bytes;
    return bytes_borrow(range->parent, reading, range->offset + offset, length, data);
}

static void range_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length) {
    const Range *range = (const Range *)bytes;
    bytes_advise(range->parent, reading, range->offset + offset, length);
}

Error *bytes_range(Arena *arena, const Bytes *parent, uint64_t offset, uint64_t length, const char *name,
                   const Bytes **out) {
    static const BytesOps ops = {range_read, range_borrow, range_advise};
    TRY(check_range(parent, offset, length));
    Range *range = NEW(arena, Range);
    *range = (Range){{&ops, length, name ? name : parent->name}, parent, offset};
    *out = &range->bytes;
    return NULL;
}

bool bytes_place_in(const Bytes *part, const Bytes *whole, uint64_t *offset) {
    uint64_t start = 0;
    for (; part != whole && part->ops->read == range_read; part = ((const Range *)part)->parent)
        start += ((const Range *)part)->offset;
    if (part == whole)
        *offset += start;
    return part == whole;
}

typedef struct {
    const Bytes *bytes;
    uint64_t end;
} ChainPart;

typedef struct {
    Bytes bytes;
    ChainPart *parts;
    size_t count;
} Chain;

/* The part that holds an offset, which becomes an offset into that part. */
static const Bytes *chain_locate(const Bytes *bytes, uint64_t *offset) {
    const Chain *chain = (const Chain *)bytes;
    size_t low = 0;
    for (size_t high = chain->count - 1; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (chain->parts[middle].end > *offset)
            high = middle;
        else
            low = middle + 1;
    }
    *offset -= chain->parts[low].end - chain->parts[low].bytes->size;
    return chain->parts[low].bytes;
}

static Error *chain_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    for (size_t done = 0, step; done < length; done += step) {
        uint64_t inner = offset + done;
        const Bytes *part = chain_locate(bytes, &inner);
        step = min_u64(length - done, part->size - inner);
        TRY(bytes_read(part, reading, inner, step, (char *)out + done));
    }
    return NULL;
}

static Error *chain_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    const Bytes *part = chain_locate(bytes, &offset);
    return range_within(offset, length, part->size) ? bytes_borrow(part, reading, offset, length, data) : NULL;
}

static void chain_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length) {
    for (uint64_t done = 0, step; done < length; done += step) {
        uint64_t inner = offset + done;
        const Bytes *part = chain_locate(bytes, &inner);
        step = min_u64(length - done, part->size - inner);
        bytes_advise(part, reading, inner, step);
    }
}

Error *bytes_chain(Arena *arena, const Bytes *const *parts, size_t count, const Bytes **out) {
    static const BytesOps ops = {chain_read, chain_borrow, chain_advise};
    Chain *chain = NEW(arena, Chain);
    *chain = (Chain){{&ops, 0, count ? parts[0]->name : ""}, NEW_ARRAY(arena, ChainPart, count), count};
    for (size_t i = 0; i < count; i++) {
        if (!checked_add(chain->bytes.size, parts[i]->size, &chain->bytes.size))
            return error_new("%s: the parts are too large together", parts[i]->name);
        chain->parts[i] = (ChainPart){parts[i], chain->bytes.size};
    }
    *out = &chain->bytes;
    return NULL;
}

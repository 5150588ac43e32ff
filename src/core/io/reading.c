#include "core/base/parallel.h"
#include "core/io/file_private.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    File *file;
    bool is_mapped;
} Touch;

typedef struct {
    CacheEntry *chunk;
    CacheKey key;
    size_t used;
} Slot;

typedef struct {
    void *data;
    size_t size;
} Scratch;

/* A mix may read a LoRA product, which reads its base, which decodes its codes. */
enum { MAX_DEPTH = 5 };

struct Reading {
    Cache *cache;
    Fetch *fetch;
    Touch *touches;
    size_t touch_count, touch_capacity;
    Slot *slots;
    size_t slot_count, slot;
    Scratch scratch[MAX_DEPTH][SCRATCH_KINDS];
    unsigned depth;
    uint64_t source_bytes;
    bool keeps_mappings;
};

/* A signal handler has no argument to tell it whose mappings this thread is reading. */
static _Thread_local Reading *borrower;

bool reading_absorb_fault(const void *address) {
    for (size_t i = 0; borrower && i < borrower->touch_count; i++)
        if (file_absorb_fault(borrower->touches[i].file, address))
            return true;
    return false;
}

/* A blocked SIGBUS kills the process whatever its handler, and threads are often started with all signals blocked. */
static void become_borrower(Reading *reading) {
    static _Thread_local bool is_unblocked;
    borrower = reading;
    if (is_unblocked)
        return;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGBUS);
    is_unblocked = pthread_sigmask(SIG_UNBLOCK, &signals, NULL) == 0;
}

Reading *reading_new(Cache *cache) {
    Reading *reading = calloc(1, sizeof *reading);
    Slot *first_slot = calloc(1, sizeof *first_slot);
    if (!reading || !first_slot) {
        free(reading);
        free(first_slot);
        return NULL;
    }
    *reading = (Reading){.cache = cache, .slots = first_slot, .slot_count = 1};
    return reading;
}

void reading_free(Reading *reading) {
    if (!reading)
        return;
    if (borrower == reading)
        borrower = NULL;
    reading_drop_chunks(reading);
    free(reading->touches);
    free(reading->slots);
    free(reading);
}

void reading_cleanup(Reading **reading) {
    reading_free(*reading);
}

Cache *reading_cache(const Reading *reading) {
    return reading->cache;
}

void reading_keep_mappings(Reading *reading) {
    reading->keeps_mappings = true;
}

bool reading_keeps_mappings(const Reading *reading) {
    return reading->keeps_mappings;
}

void reading_use_fetch(Reading *reading, Fetch *fetch) {
    reading->fetch = fetch;
}

Fetch *reading_fetch(const Reading *reading) {
    return reading->fetch;
}

void *reading_scratch(Reading *reading, ScratchKind kind, size_t size) {
    Scratch *scratch = &reading->scratch[reading->depth][kind];
    if (scratch->data && size <= scratch->size)
        return scratch->data;
    free(STEAL(scratch->data));
    /* Compressed chunks differ a little in size, and a new buffer costs a fault for each page. */
    size += size / 16;
    scratch->size = size;
    if (posix_memalign(&scratch->data, 64, size ? size : 1) != 0)
        scratch->data = NULL;
    return scratch->data;
}

Error *reading_descend(Reading *reading) {
    if (reading->depth + 1 == MAX_DEPTH)
        return error_new("tensors are decoded from one another deeper than the limit of %d", MAX_DEPTH - 1);
    reading->depth++;
    return NULL;
}

void reading_ascend(Reading *reading) {
    reading->depth--;
}

static Touch *find_touch(const Reading *reading, const File *file) {
    for (size_t i = reading->touch_count; i-- > 0;) {
        if (reading->touches[i].file == file)
            return &reading->touches[i];
    }
    return NULL;
}

Error *reading_touch(Reading *reading, File *file, size_t length, bool is_mapped) {
    reading->source_bytes += length;
    if (is_mapped)
        become_borrower(reading);
    Touch *touch = find_touch(reading, file);
    if (touch) {
        touch->is_mapped |= is_mapped;
        return NULL;
    }
    if (reading->touch_count == reading->touch_capacity) {
        size_t capacity = reading->touch_capacity * 2 + 16;
        Touch *touches = realloc(reading->touches, capacity * sizeof *touches);
        if (!touches)
            return error_no_memory();
        reading->touches = touches;
        reading->touch_capacity = capacity;
    }
    reading->touches[reading->touch_count++] = (Touch){file, is_mapped};
    return NULL;
}

Error *reading_forget(Reading *reading, File *file) {
    Touch *touch = find_touch(reading, file);
    if (!touch)
        return NULL;
    *touch = reading->touches[--reading->touch_count];
    return file_verify(file, false);
}

static Error *verify_touch(void *touches, size_t index) {
    const Touch *touch = (const Touch *)touches + index;
    return file_verify(touch->file, touch->is_mapped);
}

static Error *verify_touched(const Reading *reading) {
    for (size_t i = 0; i < reading->touch_count; i++) {
        if (reading->touches[i].file->storage == STORAGE_REMOTE)
            return parallel_for(reading->touch_count - i, PARALLEL_WAITS, verify_touch, reading->touches + i);
        TRY(verify_touch(reading->touches, i));
    }
    return NULL;
}

Error *reading_verify(Reading *reading) {
    Error *error = verify_touched(reading);
    reading->touch_count = 0;
    borrower = NULL;
    return error;
}

Error *reading_finish(Reading *reading, Error *error) {
    return error_prefer(reading_verify(reading), error);
}

uint64_t reading_take_count(Reading *reading) {
    uint64_t count = reading->source_bytes;
    reading->source_bytes = 0;
    return count;
}

Error *reading_use_slot(Reading *reading, size_t slot) {
    if (slot >= reading->slot_count) {
        size_t count = slot * 2;
        Slot *slots = realloc(reading->slots, count * sizeof *slots);
        if (!slots)
            return error_no_memory();
        memset(slots + reading->slot_count, 0, (count - reading->slot_count) * sizeof *slots);
        reading->slots = slots;
        reading->slot_count = count;
    }
    reading->slot = slot;
    return NULL;
}

static void empty_slot(Reading *reading, Slot *slot) {
    if (slot->chunk)
        cache_release(reading->cache, slot->chunk, slot->used);
    *slot = (Slot){0};
}

void reading_drop_chunks(Reading *reading) {
    for (size_t i = 0; i < reading->slot_count; i++)
        empty_slot(reading, &reading->slots[i]);
    for (size_t depth = 0; depth < MAX_DEPTH; depth++)
        for (size_t kind = 0; kind < SCRATCH_KINDS; kind++)
            free(STEAL(reading->scratch[depth][kind].data));
}

typedef struct {
    const DecodedBytes *decoded;
    Reading *reading;
} Decoding;

static Error *decode_and_verify(void *context, uint8_t *data, size_t size) {
    const Decoding *decoding = context;
    Error *error = decoding->decoded->decode(decoding->decoded->context, decoding->reading, data, size);
    /* A change explains a chunk that would not decode, so it is the better message. */
    return error_prefer(verify_touched(decoding->reading), error);
}

static Error *decoded_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    const DecodedBytes *decoded = (const DecodedBytes *)bytes;
    size_t index = reading->slot;
    Slot *slot = &reading->slots[index];
    if (!slot->chunk || memcmp(&slot->key, &decoded->key, sizeof slot->key) != 0) {
        if (bytes->size > MAX_CHUNK_BYTES)
            return error_new("%s: a decoded chunk is over the limit of 2 GiB", bytes->name);
        empty_slot(reading, slot);
        Decoding decoding = {decoded, reading};
        CacheEntry *chunk;
        TRY(cache_acquire(reading->cache, decoded->key, bytes->size, decode_and_verify, &decoding, &chunk));
        /* Decoding may have read other chunks, and moved the slots. */
        slot = &reading->slots[index];
        empty_slot(reading, slot);
        *slot = (Slot){chunk, decoded->key, 0};
    }
    slot->used += length;
    *data = cache_data(slot->chunk) + offset;
    return NULL;
}

static Error *decoded_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    const void *data;
    TRY(decoded_borrow(bytes, reading, offset, length, &data));
    memcpy(out, data, length);
    return NULL;
}

static void decoded_advise(const Bytes *bytes, Reading *reading, uint64_t offset, uint64_t length) {
    (void)offset, (void)length;
    const DecodedBytes *decoded = (const DecodedBytes *)bytes;
    if (decoded->advise && cache_state(reading->cache, decoded->key) == CACHE_ABSENT)
        decoded->advise(decoded->context, reading);
}

DecodedBytes bytes_decoded(const char *name, uint64_t size, CacheKey key, Decode decode, void *context) {
    static const BytesOps ops = {decoded_read, decoded_borrow, decoded_advise};
    return (DecodedBytes){{&ops, size, name}, key, decode, context, NULL};
}

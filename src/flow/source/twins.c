/* Telling whether two files are one checkpoint, as last.ckpt and the newest numbered one often are. */
#include "checkpoint/naming/keys.h"
#include "core/base/text.h"
#include "flow/source/save_private.h"

#include <string.h>

/* From each tensor's start, middle and end: new tokens lie at the end of an embedding. */
enum { SAMPLE_BYTES = 4096, SAMPLES = 3 };

static bool is_compared(const Entry *entry) {
    /* Two of Lightning's callbacks save one step with different lists of scores. */
    return entry->tensor && !key_is(entry->top, KEY_CALLBACKS) && dtype_is_averaged(entry->tensor->dtype) &&
           entry_may_be_weight(entry);
}

/* A file to resume from holds under a key, such as "model", what its twin holds at the top. */
static Map list_tensors(Arena *arena, const Catalog *catalog, size_t *count) {
    Map tensors = {0};
    FOR_EACH (model, catalog->models) {
        FOR_EACH (entry, (*model)->entries) {
            if (!is_compared(entry))
                continue;
            ++*count;
            map_put(arena, &tensors, path_join(arena, (*model)->folder, entry->name), entry->tensor);
            const char *inner = entry->top ? entry->name + strlen(entry->top) : "";
            inner = *inner ? path_join(arena, (*model)->folder, inner + 1) : NULL;
            if (inner && !map_get(&tensors, inner))
                map_put(arena, &tensors, inner, entry->tensor);
        }
    }
    return tensors;
}

static Error *compare_samples(Reading *reading, const Tensor *a, const Tensor *b, bool *are_same) {
    *are_same = b && a->dtype == b->dtype && tensor_same_shape(a, b);
    size_t length = min_u64(a->size, SAMPLE_BYTES), element = dtype_size(a->dtype);
    for (uint64_t i = 0; length && i < (a->size > length ? SAMPLES : 1) && *are_same; i++) {
        uint8_t first[SAMPLE_BYTES], second[SAMPLE_BYTES];
        uint64_t offset = (a->size - length) / element * i / (SAMPLES - 1) * element;
        TRY(reading_use_slot(reading, 0));
        TRY(tensor_read(a, reading, NULL, offset, length, first));
        TRY(reading_use_slot(reading, 1));
        TRY(tensor_read(b, reading, NULL, offset, length, second));
        *are_same = !memcmp(first, second, length);
    }
    return NULL;
}

static Error *compare_catalogs(Arena *arena, Reading *reading, const Catalog *a, const Catalog *b, bool *are_same) {
    size_t a_count = 0, b_count = 0;
    Map of_a = list_tensors(arena, a, &a_count), of_b = list_tensors(arena, b, &b_count);
    const Catalog *smaller = a_count < b_count ? a : b;
    const Map *larger = smaller == a ? &of_b : &of_a;
    *are_same = a_count && b_count;
    FOR_EACH (model, smaller->models) {
        FOR_EACH (entry, (*model)->entries) {
            if (!*are_same || !is_compared(entry))
                continue;
            const Tensor *other = map_get(larger, path_join(arena, (*model)->folder, entry->name));
            if (!other && entry->top && entry->name[strlen(entry->top)])
                other = map_get(larger, path_join(arena, (*model)->folder, entry->name + strlen(entry->top) + 1));
            TRY(compare_samples(reading, entry->tensor, other, are_same));
        }
    }
    return NULL;
}

Error *saves_are_twins(Save *a, Save *b, bool *are_twins) {
    *are_twins = a == b;
    if (a == b)
        return NULL;
    uint64_t other = save_identity(b);
    pthread_mutex_lock(&a->asking);
    bool is_known = a->compared_with == other;
    *are_twins = is_known && a->is_twin;
    pthread_mutex_unlock(&a->asking);
    if (is_known)
        return NULL;

    AUTO(arena) Arena *scratch = arena_new();
    Opened pair[] = {{.save = a}, {.save = b}};
    TRY(saves_open(scratch, pair, COUNT_OF(pair), NEED_SOURCE));
    if (!pair[0].source || !pair[1].source)
        return NULL;
    AUTO(reading) Reading *reading = reading_new(a->rules.cache);
    if (!reading)
        return error_no_memory();
    TRY(reading_finish(
        reading, compare_catalogs(scratch, reading, pair[0].source->catalog, pair[1].source->catalog, are_twins)));
    pthread_mutex_lock(&a->asking);
    a->compared_with = other;
    a->is_twin = *are_twins;
    pthread_mutex_unlock(&a->asking);
    return NULL;
}

/* The numbers, strings and keys of a header. */
#include "checkpoint/format/gguf/gguf_private.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100000000, MAX_KEYS = 65536, MAX_NAME_BYTES = 65535, MAX_ARRAY_DEPTH = 8 };

static const DType value_dtypes[VALUE_TYPE_COUNT] = {
    [VALUE_U8] = DTYPE_U8,   [VALUE_I8] = DTYPE_I8,   [VALUE_U16] = DTYPE_U16, [VALUE_I16] = DTYPE_I16,
    [VALUE_U32] = DTYPE_U32, [VALUE_I32] = DTYPE_I32, [VALUE_F32] = DTYPE_F32, [VALUE_BOOL] = DTYPE_BOOL,
    [VALUE_U64] = DTYPE_U64, [VALUE_I64] = DTYPE_I64, [VALUE_F64] = DTYPE_F64,
};

Error *gguf_truncated(const Bytes *bytes, uint64_t needed) {
    return error_hint(
        error_new("truncated: it needs %" PRIu64 " bytes or more, but the file has %" PRIu64, needed, bytes->size),
        "Wait for the save or copy to finish, or leave this checkpoint out.");
}

static Error *load_more(Cursor *cursor, uint64_t length) {
    if (!range_within(cursor->at, length, MAX_HEADER_BYTES))
        return error_new("its header is damaged, or over the limit of 100 MB");
    if (!range_within(cursor->at, length, cursor->bytes->size))
        return gguf_truncated(cursor->bytes, cursor->at + length);
    size_t wanted = min_u64(max_u64(cursor->at + length, 2 * cursor->loaded + 16 * KIB),
                            min_u64(cursor->bytes->size, MAX_HEADER_BYTES));
    cursor->data = arena_reserve(cursor->arena, cursor->data, &cursor->capacity, wanted, 1);
    TRY(bytes_read(cursor->bytes, cursor->reading, cursor->loaded, wanted - cursor->loaded,
                   cursor->data + cursor->loaded));
    cursor->loaded = wanted;
    return NULL;
}

/* What it passes lies just before cursor->at, until the next call. */
static inline Error *advance(Cursor *cursor, uint64_t length) {
    if (length > cursor->loaded - cursor->at)
        TRY(load_more(cursor, length));
    cursor->at += length;
    return NULL;
}

Error *cursor_number(Cursor *cursor, unsigned width, uint64_t *number) {
    *number = 0;
    TRY(advance(cursor, width));
    *number = load_little_endian(cursor->data + cursor->at - width, width);
    return NULL;
}

static Error *pass_string(Cursor *cursor, Span *string) {
    uint64_t length;
    TRY(cursor_number(cursor, 8, &length));
    TRY(advance(cursor, length));
    *string = (Span){(const char *)cursor->data + cursor->at - length, length};
    return NULL;
}

Error *cursor_name(Cursor *cursor, Arena *arena, const char **name) {
    Span string;
    TRY(pass_string(cursor, &string));
    if (!string.length || string.length > MAX_NAME_BYTES || memchr(string.start, '\0', string.length))
        return error_new("a name is empty, holds a NUL, or is over the limit of 65,535 bytes");
    *name = arena_substring(arena, string.start, string.length);
    return NULL;
}

/* With no arena, values are only passed over. */
typedef struct {
    Cursor *cursor;
    Arena *arena;
    uint64_t count; /* of the values made */
} Values;

static Error *read_type(Cursor *cursor, uint64_t *type) {
    TRY(cursor_number(cursor, 4, type));
    return *type < VALUE_TYPE_COUNT ? NULL : error_new("unknown value type %" PRIu64, *type);
}

static Error *read_value(Values *values, uint64_t type, unsigned depth, const Document **value);

static Error *read_array(Values *values, unsigned depth, const Document **value) {
    uint64_t type, count;
    if (depth >= MAX_ARRAY_DEPTH)
        return error_new("arrays nest deeper than the limit of %d", MAX_ARRAY_DEPTH);
    TRY(read_type(values->cursor, &type));
    TRY(cursor_number(values->cursor, 8, &count));
    if (count > MAX_HEADER_BYTES)
        return error_new("an array of %" PRIu64 " items is damaged, or over the header's limit of 100 MB", count);
    if (!values->arena && value_dtypes[type])
        return advance(values->cursor, count * dtype_size(value_dtypes[type]));
    Document *list = values->arena ? document_new(values->arena, DOCUMENT_LIST, NULL) : NULL;
    for (uint64_t i = 0; i < count; i++) {
        const Document *item = NULL;
        TRY(read_value(values, type, depth + 1, &item));
        if (list)
            document_add(values->arena, list, (DocumentMember){.value = item});
    }
    *value = list;
    return NULL;
}

static Error *read_value(Values *values, uint64_t type, unsigned depth, const Document **value) {
    Cursor *cursor = values->cursor;
    Arena *arena = values->arena;
    if (arena && ++values->count > MAX_DOCUMENT_SIZE)
        return error_new("more than the limit of 4,000,000 values to compare");
    if (type == VALUE_ARRAY)
        return read_array(values, depth, value);
    if (type == VALUE_STRING) {
        Span string;
        TRY(pass_string(cursor, &string));
        if (arena)
            *value = document_new(arena, DOCUMENT_STRING, arena_substring(arena, string.start, string.length));
        return NULL;
    }
    DType dtype = value_dtypes[type];
    TRY(advance(cursor, dtype_size(dtype)));
    if (arena)
        *value = document_new_number(arena, type == VALUE_BOOL ? DOCUMENT_BOOL : DOCUMENT_NUMBER,
                                     dtype_load(dtype, cursor->data + cursor->at - dtype_size(dtype)));
    return NULL;
}

static Error *read_typed_value(Cursor *cursor, Arena *arena, const Document **value) {
    uint64_t type;
    TRY(read_type(cursor, &type));
    return read_value(&(Values){cursor, arena, 0}, type, 0, value);
}

Error *gguf_key_value(Arena *arena, Reading *reading, const GgufFile *file, const GgufKey *key,
                      const Document **value) {
    AUTO(arena) Arena *scratch = arena_new();
    Cursor cursor = {.arena = scratch, .reading = reading};
    TRY(bytes_range(scratch, file->bytes, key->value_start, key->end - key->value_start, NULL, &cursor.bytes));
    TRY_IN(read_typed_value(&cursor, arena, value), "%s: %s", file->bytes->name, key->name);
    return NULL;
}

/* A key that says how the file is laid out. *count stays as it is without it. */
static Error *read_count(const Cursor *cursor, const GgufFile *file, const char *name, uint64_t *count) {
    const GgufKey *key = map_get(&file->keys_by_name, name);
    if (!key)
        return NULL;
    const uint8_t *value = cursor->data + key->value_start;
    DType dtype = value_dtypes[load_little_endian(value, 4)];
    if (!dtype || dtype_is_averaged(dtype) || dtype_load_integer(dtype, value + 4) < 0)
        return error_new("%s is not a whole number", name);
    *count = (uint64_t)dtype_load_integer(dtype, value + 4);
    return NULL;
}

Error *cursor_keys(Cursor *cursor, Arena *arena, uint64_t count, GgufFile *file) {
    if (count > MAX_KEYS)
        return error_new("more than the limit of 65,536 keys");
    while (file->keys.count < count) {
        GgufKey key = {.start = cursor->at};
        TRY(cursor_name(cursor, arena, &key.name));
        key.value_start = cursor->at;
        TRY_IN(read_typed_value(cursor, NULL, &(const Document *){NULL}), "%s", key.name);
        key.end = cursor->at;
        key.hash = hash_bytes(cursor->data + key.value_start, key.end - key.value_start);
        VEC_PUSH(arena, &file->keys, key);
    }
    FOR_EACH (key, file->keys) {
        if (map_put(arena, &file->keys_by_name, key->name, key))
            return error_new("the key %s is listed twice", key->name);
    }
    file->alignment = USUAL_ALIGNMENT;
    TRY(read_count(cursor, file, KEY_ALIGNMENT, &file->alignment));
    if (__builtin_popcountll(file->alignment) != 1 || file->alignment > MAX_ALIGNMENT)
        return error_new(KEY_ALIGNMENT " is %" PRIu64 ", not a power of two up to 65,536", file->alignment);
    TRY(read_count(cursor, file, KEY_PART, &file->part));
    TRY(read_count(cursor, file, KEY_PART_COUNT, &file->part_count));
    return read_count(cursor, file, KEY_TENSOR_TOTAL, &file->tensor_total);
}

#include "../support/unit.h"
#include "checkpoint/container/tar/tar.h"
#include "checkpoint/container/zip/zip.h"

#include <string.h>

typedef Error *(*ReadStore)(Arena *arena, const Bytes *bytes, Reading *reading, Store **store);

static void release_cache(void *cache) {
    cache_free(cache);
}

static void release_reading(void *reading) {
    reading_free(reading);
}

static Reading *new_reading(Arena *arena) {
    Cache *cache = cache_new(MIB);
    arena_defer(arena, release_cache, cache);
    Reading *reading = reading_new(cache);
    arena_defer(arena, release_reading, reading);
    return reading;
}

static Text flatten(Arena *arena, const VFile *file) {
    Text text = {.arena = arena};
    FOR_EACH (extent, file->extents) {
        ck_assert_ptr_nonnull(extent->literal);
        text_append(&text, extent->literal, extent->length);
    }
    return text;
}

/* Each member holds its own name. */
static const char *member_name(Arena *arena, const char *folder, size_t number) {
    return arena_format(arena, "%s/%zu", folder, number);
}

static Text make_zip(Arena *arena, const char *folder, size_t count) {
    VFile file = {.arena = arena};
    ZipWriter writer = {.out = &file, .directory = {.arena = arena}};
    for (size_t i = 0; i < count; i++) {
        const char *name = member_name(arena, folder, i);
        zip_add_literal(&writer, name, name, strlen(name));
    }
    zip_finish(&writer);
    return flatten(arena, &file);
}

static Text make_tar(Arena *arena, const char *folder, size_t count) {
    Tree *tree = tree_new(arena);
    for (size_t i = 0; i < count; i++) {
        const char *name = member_name(arena, folder, i);
        ck_assert_ptr_null(tree_add_text(tree, name, name, strlen(name)));
    }
    VFile file = {.arena = arena};
    ck_assert_ptr_null(tar_write(arena, tree, &file));
    return flatten(arena, &file);
}

static Error *read_member(Arena *arena, ReadStore read_store, Text archive, const char *name, char **content) {
    Reading *reading = new_reading(arena);
    Store *store;
    const Bytes *bytes;
    TRY(read_store(arena, bytes_memory(arena, "archive", archive.data, archive.length), reading, &store));
    TRY(store_open(store, read_store == zip_read_store ? name + strlen("a/") : name, &bytes));
    return bytes_load(arena, bytes, reading, KIB, content);
}

static void check_member(Arena *arena, ReadStore read_store, Text archive, const char *name) {
    char *content = NULL;
    Error *error = read_member(arena, read_store, archive, name, &content);
    ck_assert_msg(!error, "%s", error ? error_message(error) : "");
    ck_assert_pstr_eq(content, name);
}

START_TEST(a_zip_lists_more_than_65535_members) {
    AUTO(arena) Arena *arena = arena_new();
    check_member(arena, zip_read_store, make_zip(arena, "a", 65537), "a/65536");
}
END_TEST

START_TEST(a_zip_may_end_in_a_comment) {
    AUTO(arena) Arena *arena = arena_new();
    Text zip = make_zip(arena, "a", 2);
    zip.length -= 2;
    text_little_endian(&zip, UINT16_MAX, 2);
    text_repeat(&zip, 'P', UINT16_MAX);
    check_member(arena, zip_read_store, zip, "a/1");
}
END_TEST

/* The lengths cross the size of the name field. */
START_TEST(tar_names_of_every_length) {
    for (size_t length = 85; length < 110; length++) {
        AUTO(arena) Arena *arena = arena_new();
        Text folder = {.arena = arena};
        text_repeat(&folder, 'f', length);
        check_member(arena, tar_read_store, make_tar(arena, folder.data, 2), member_name(arena, folder.data, 1));
    }
}
END_TEST

static void check_truncations(ReadStore read_store, Text archive, size_t needed) {
    for (archive.length = 0; archive.length < needed; archive.length++) {
        AUTO(arena) Arena *arena = arena_new();
        char *content;
        AUTO(error) Error *error = read_member(arena, read_store, archive, "a/0", &content);
        ck_assert(error && strstr(error_message(error), "truncated"));
    }
}

START_TEST(every_truncation_is_refused) {
    AUTO(arena) Arena *arena = arena_new();
    Text zip = make_zip(arena, "a", 2);
    check_truncations(zip_read_store, zip, zip.length);
    /* Two folders, two files with their data, and an empty block. */
    check_truncations(tar_read_store, make_tar(arena, "a", 2), 7 * TAR_BLOCK);
}
END_TEST

START_TEST(a_wrong_byte_in_a_zip_directory_never_gives_other_data) {
    AUTO(arena) Arena *outer = arena_new();
    Text zip = make_zip(outer, "a", 2);
    ck_assert_ptr_nonnull(zip.data);
    for (char *at = memmem(zip.data, zip.length, "PK\1\2", 4); at < zip.data + zip.length; at++) {
        AUTO(arena) Arena *arena = arena_new();
        char *content = NULL;
        *at = (char)~*at;
        AUTO(error) Error *error = read_member(arena, zip_read_store, zip, "a/1", &content);
        ck_assert(error || string_equal(content, "a/1"));
        *at = (char)~*at;
    }
}
END_TEST

UNIT_MAIN(a_zip_lists_more_than_65535_members, a_zip_may_end_in_a_comment, tar_names_of_every_length,
          every_truncation_is_refused, a_wrong_byte_in_a_zip_directory_never_gives_other_data)

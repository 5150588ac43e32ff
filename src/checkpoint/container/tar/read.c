#include "checkpoint/container/tar/tar_private.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_EXTENDED_BYTES MIB
/* A zarr checkpoint inside has a member, and a header before it, for each chunk. */
#define MAX_HEADERS 4000000

/* What extended headers say of the next member. */
typedef struct {
    const char *name;
    int64_t size; /* or -1 */
    bool is_sparse;
} Overrides;

uint64_t tar_checksum(const TarHeader *header) {
    TarHeader blanked = *header;
    memset(blanked.checksum, ' ', sizeof blanked.checksum);
    uint64_t sum = 0;
    for (size_t i = 0; i < TAR_BLOCK; i++)
        sum += ((const uint8_t *)&blanked)[i];
    return sum;
}

/* Octal, or GNU's big-endian binary after a byte of 0x80. */
static bool read_number(const char *field, size_t width, uint64_t *value) {
    size_t at = 0;
    *value = 0;
    if ((uint8_t)field[0] == 0x80) {
        while (++at < width && !(*value >> 56))
            *value = *value << 8 | (uint8_t)field[at];
        return at == width;
    }
    while (at < width && field[at] == ' ')
        at++;
    for (; at < width && field[at] >= '0' && field[at] <= '7'; at++)
        *value = *value * 8 + (uint64_t)(field[at] - '0');
    return at == width || field[at] == ' ' || !field[at];
}

static bool has_sound_checksum(const TarHeader *header) {
    uint64_t checksum;
    return read_number(header->checksum, sizeof header->checksum, &checksum) && checksum == tar_checksum(header);
}

bool tar_recognise(const uint8_t *head) {
    TarHeader header;
    memcpy(&header, head, sizeof header);
    return !memcmp(header.magic, "ustar", strlen("ustar")) && has_sound_checksum(&header);
}

/* Records are "LENGTH KEY=VALUE\n", where the length counts all of it. */
static Error *read_pax(char *text, size_t size, Overrides *overrides) {
    for (char *at = text, *end = text + size; at < end && *at;) {
        char *key;
        uint64_t length = strtoull(at, &key, 10);
        if (*key++ != ' ' || length > (uint64_t)(end - at) || at + length <= key || at[length - 1] != '\n')
            return error_new("the tar archive is damaged: an extended header is malformed");
        at += length;
        at[-1] = '\0';
        if (string_starts(key, "path="))
            overrides->name = key + strlen("path=");
        if (string_starts(key, "size=") && !string_to_count(key + strlen("size="), &overrides->size))
            return error_new("the tar archive is damaged: an extended header has a bad size");
        overrides->is_sparse |= string_starts(key, "GNU.sparse.");
    }
    return NULL;
}

static const char *header_name(Arena *arena, const TarHeader *header) {
    /* GNU's header, whose magic ends in a space, keeps other things where the prefix would be. */
    int prefix_length = header->magic[5] ? 0 : (int)strnlen(header->prefix, sizeof header->prefix);
    return arena_format(arena, "%.*s%s%.*s", prefix_length, header->prefix, prefix_length ? "/" : "",
                        (int)sizeof header->name, header->name);
}

typedef struct {
    Arena *arena, *scratch;
    const Bytes *bytes;
    Reading *reading;
    Store *store;
    Overrides overrides;
    uint64_t offset;
} Unpacking;

static Error *read_extended(Unpacking *tar, char type, uint64_t size) {
    if (size > MAX_EXTENDED_BYTES)
        return error_new("an extended tar header is larger than the limit of %llu MiB", MAX_EXTENDED_BYTES / MIB);
    char *text = NEW_ARRAY(tar->scratch, char, size + 1);
    TRY(bytes_read(tar->bytes, tar->reading, tar->offset, size, text));
    if (type == TAR_PAX)
        return read_pax(text, size, &tar->overrides);
    tar->overrides.name = text;
    return NULL;
}

static Error *add_member(Unpacking *tar, const TarHeader *header, uint64_t size) {
    const char *name =
        tar->overrides.name ? arena_string(tar->arena, tar->overrides.name) : header_name(tar->arena, header);
    if (header->type == 'S' || tar->overrides.is_sparse)
        return error_new("\"%s\" is a sparse member, which is not supported; unpack the archive with tar -xf", name);
    bool is_file = header->type == TAR_FILE || header->type == '7' || (!header->type && !string_ends(name, "/"));
    if (!is_file)
        return NULL;
    const Bytes *contents;
    const char *shown = string_starts(name, "./") ? name + 2 : name;
    TRY(bytes_range(tar->arena, tar->bytes, tar->offset, size,
                    arena_format(tar->arena, "%s:%s", tar->bytes->name, shown), &contents));
    return store_add_member(tar->store, name, contents);
}

static Error *truncated(void) {
    return error_new("the tar archive is truncated, or still being written");
}

static Error *read_member(Unpacking *tar, const TarHeader *header) {
    uint64_t size;
    if (!has_sound_checksum(header) || !read_number(header->size, sizeof header->size, &size))
        return error_new("the tar archive is damaged: the header at byte %" PRIu64 " is bad", tar->offset);
    tar->offset += TAR_BLOCK;
    bool is_extended = header->type == TAR_PAX || header->type == TAR_LONG_NAME;
    if (!is_extended && tar->overrides.size >= 0)
        size = (uint64_t)tar->overrides.size;
    if (header->type >= '1' && header->type <= '6')
        size = 0; /* links, devices and folders have no data, whatever size they give */
    if (!range_within(tar->offset, size, tar->bytes->size))
        return truncated();
    TRY(is_extended ? read_extended(tar, header->type, size) : add_member(tar, header, size));
    if (!is_extended)
        tar->overrides = (Overrides){.size = -1};
    tar->offset += size + tar_padding(size);
    return NULL;
}

static Error *read_members(Unpacking *tar) {
    for (size_t count = 0; count < MAX_HEADERS; count++) {
        TarHeader header;
        /* Without the empty block that ends an archive, members may be missing. */
        if (!range_within(tar->offset, TAR_BLOCK, tar->bytes->size))
            return truncated();
        TRY(bytes_read(tar->bytes, tar->reading, tar->offset, TAR_BLOCK, &header));
        if (!memcmp(&header, &(TarHeader){0}, TAR_BLOCK))
            return NULL;
        TRY(read_member(tar, &header));
    }
    return error_new("the tar archive has more than the limit of %d headers", MAX_HEADERS);
}

Error *tar_read_store(Arena *arena, const Bytes *bytes, Reading *reading, Store **store) {
    AUTO(arena) Arena *scratch = arena_new();
    *store = store_for_archive(arena, bytes->name);
    Unpacking tar = {arena, scratch, bytes, reading, *store, .overrides = {.size = -1}};
    TRY_IN(read_members(&tar), "%s", bytes->name);
    return NULL;
}

#include "checkpoint/container/tar/tar_private.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Eleven octal digits. */
#define MAX_HEADER_SIZE (8 * GIB - 1)

enum { RECORD_BYTES = 20 * TAR_BLOCK };

static void add_zeros(VFile *out, size_t count) {
    static const char zeros[RECORD_BYTES];
    vfile_add_literal(out, zeros, count);
}

static void add_header(VFile *out, char type, const char *name, uint64_t size) {
    TarHeader header = {.owner = "0000000",
                        .group = "0000000",
                        .time = "00000000000",
                        .type = type,
                        .magic = "ustar",
                        .version = {'0', '0'}};
    memcpy(header.name, name, strnlen(name, sizeof header.name));
    snprintf(header.mode, sizeof header.mode, "%07o", type == TAR_FOLDER ? 0755 : 0644);
    snprintf(header.size, sizeof header.size, "%011" PRIo64, size > MAX_HEADER_SIZE ? 0 : size);
    snprintf(header.checksum, sizeof header.checksum, "%06o", (unsigned)tar_checksum(&header) & 0777777);
    header.checksum[7] = ' ';
    vfile_add_literal(out, &header, sizeof header);
}

/* The length that starts a record counts its own digits. */
static void add_pax_record(Text *text, const char *key, const char *value) {
    size_t rest = strlen(key) + strlen(value) + strlen(" =\n"), length = rest;
    while (length != rest + (size_t)snprintf(NULL, 0, "%zu", length))
        length++;
    text_format(text, "%zu %s=%s\n", length, key, value);
}

static Error *add_member(void *context, const char *path, const VFile *file) {
    VFile *out = context;
    AUTO(arena) Arena *scratch = arena_new();
    const char *name = arena_format(scratch, "./%s%s", path, file || !*path ? "" : "/");
    uint64_t size = file ? file->size : 0;
    Text pax = {.arena = scratch};
    if (strlen(name) > sizeof((TarHeader){0}).name)
        add_pax_record(&pax, "path", name);
    if (size > MAX_HEADER_SIZE)
        add_pax_record(&pax, "size", arena_format(scratch, "%" PRIu64, size));
    if (pax.length) {
        add_header(out, TAR_PAX, "./PaxHeader", pax.length);
        vfile_add_literal(out, pax.data, pax.length);
        add_zeros(out, tar_padding(pax.length));
    }
    add_header(out, file ? TAR_FILE : TAR_FOLDER, name, size);
    if (file)
        vfile_add_file(out, file);
    add_zeros(out, tar_padding(size));
    return NULL;
}

static Error *add_inner_member(void *context, const char *path, const VFile *file) {
    return *path ? add_member(context, path, file) : NULL;
}

Error *tar_write(Arena *arena, const Tree *contents, VFile *out) {
    TRY(add_member(out, "", NULL));
    TRY(tree_walk(contents, arena, add_inner_member, out));
    add_zeros(out, 2 * TAR_BLOCK);
    add_zeros(out, (RECORD_BYTES - out->size % RECORD_BYTES) % RECORD_BYTES);
    return NULL;
}

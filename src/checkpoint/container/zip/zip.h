/* Zip archives, zip64 too, over any byte source. libzip cannot tell where a member lies, so the directory is walked
 * here, and libzip only inflates. */
#pragma once

#include "core/io/store.h"
#include "core/tree/tree.h"

typedef struct {
    const char *name;
    uint64_t header_offset, packed_size, size;
    uint32_t crc;
    uint16_t method, flags;
} ZipMember;

typedef struct {
    const Bytes *bytes;
    VEC(ZipMember) members; /* in the directory's order; names may repeat */
} ZipArchive;

/* head is at least four bytes. */
bool zip_recognise(const uint8_t *head);
/* Reads the directory alone. Errors here and below name the source. */
MUST_USE Error *zip_read_directory(Arena *arena, const Bytes *bytes, Reading *reading, ZipArchive *archive);
/* A stored member is a range, whose CRC is not checked. A deflated one is decoded whole when first read. The result
 * points into arena and the archive's bytes, and nowhere else. */
MUST_USE Error *zip_member_bytes(Arena *arena, const ZipArchive *archive, const ZipMember *member, Reading *reading,
                                 const Bytes **bytes);
/* The first bytes of a member that zip_member_bytes accepts, inflating no more than those. */
MUST_USE Error *zip_member_head(const ZipArchive *archive, const ZipMember *member, Reading *reading, uint32_t length,
                                void *out);
/* Every file of the archive, less a folder that holds them all. Of a repeated name, the last counts. */
MUST_USE Error *zip_read_store(Arena *arena, const Bytes *bytes, Reading *reading, Store **store);

/* Writes stored members whose data is 64-aligned. Start with {.out = file, .directory = {.arena = scratch}}, where
 * the file is empty. Names are shorter than 64 KiB. */
typedef struct {
    VFile *out;
    Text directory;
    uint64_t member_count;
} ZipWriter;

/* With its true CRC. */
void zip_add_literal(ZipWriter *writer, const char *name, const void *data, size_t length);
/* With a LateChecksum. box is NULL for the whole tensor. */
void zip_add_mix(ZipWriter *writer, const char *name, const Mix *mix, const Box *box);
/* With a LateChecksum that a mount shows too. The member has none of its own. */
void zip_add_checked(ZipWriter *writer, const char *name, const VFile *member);
void zip_add_copy(ZipWriter *writer, const char *name, const Bytes *bytes, uint32_t crc);
void zip_finish(ZipWriter *writer);

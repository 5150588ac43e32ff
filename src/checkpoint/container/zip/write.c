#include "checkpoint/container/zip/zip_private.h"

#include <string.h>
#include <zlib.h>

enum { ALIGNMENT = 64, EXTRA_HEADER_BYTES = 4, VERSION_PLAIN = 20, VERSION_ZIP64 = 45, FIRST_DAY_OF_1980 = 0x21 };

static bool needs_zip64(const ZipMember *member) {
    return member->size >= UINT32_MAX || member->packed_size >= UINT32_MAX || member->header_offset >= UINT32_MAX;
}

/* From the version needed to the extra length, the two headers are alike. */
static void put_common_fields(Text *text, const ZipMember *member, size_t extra_length) {
    bool is_zip64 = needs_zip64(member);
    text_little_endian(text, is_zip64 ? VERSION_ZIP64 : VERSION_PLAIN, 2);
    text_little_endian(text, member->flags, 2);
    text_little_endian(text, member->method, 2);
    text_little_endian(text, 0, 2); /* time */
    text_little_endian(text, FIRST_DAY_OF_1980, 2);
    text_little_endian(text, member->crc, 4);
    text_little_endian(text, is_zip64 ? UINT32_MAX : member->packed_size, 4);
    text_little_endian(text, is_zip64 ? UINT32_MAX : member->size, 4);
    text_little_endian(text, strlen(member->name), 2);
    text_little_endian(text, extra_length, 2);
}

static void put_zip64_extra(Text *text, const ZipMember *member, size_t field_count) {
    const uint64_t fields[] = {member->size, member->packed_size, member->header_offset};
    text_little_endian(text, ZIP64_EXTRA, 2);
    text_little_endian(text, 8 * field_count, 2);
    for (size_t i = 0; i < field_count; i++)
        text_little_endian(text, fields[i], 8);
}

void zip_put_local_header(Text *text, const ZipMember *member) {
    size_t extra_length = EXTRA_HEADER_BYTES + (needs_zip64(member) ? EXTRA_HEADER_BYTES + 2 * 8 : 0);
    size_t padding = -(member->header_offset + ZIP_LOCAL_BYTES + strlen(member->name) + extra_length) % ALIGNMENT;
    text_little_endian(text, ZIP_LOCAL_SIGNATURE, 4);
    put_common_fields(text, member, extra_length + padding);
    text_add(text, member->name);
    if (needs_zip64(member))
        put_zip64_extra(text, member, 2);
    text_add(text, "FB"); /* the field that PyTorch pads with */
    text_little_endian(text, padding, 2);
    text_repeat(text, 'Z', padding);
}

void zip_put_central_entry(Text *text, const ZipMember *member) {
    bool is_zip64 = needs_zip64(member);
    text_little_endian(text, ZIP_CENTRAL_SIGNATURE, 4);
    text_little_endian(text, VERSION_ZIP64, 2);
    put_common_fields(text, member, is_zip64 ? EXTRA_HEADER_BYTES + 3 * 8 : 0);
    text_repeat(text, 0, 10); /* comment length, disk, attributes */
    text_little_endian(text, is_zip64 ? UINT32_MAX : member->header_offset, 4);
    text_add(text, member->name);
    if (is_zip64)
        put_zip64_extra(text, member, 3);
}

static void put_zip64_end(Text *text, uint64_t member_count, uint64_t directory_offset, uint64_t directory_size) {
    text_little_endian(text, ZIP64_END_SIGNATURE, 4);
    text_little_endian(text, ZIP64_END_BYTES - 12, 8); /* what follows this field */
    text_little_endian(text, VERSION_ZIP64, 2);
    text_little_endian(text, VERSION_ZIP64, 2);
    text_repeat(text, 0, 8); /* disks */
    text_little_endian(text, member_count, 8);
    text_little_endian(text, member_count, 8);
    text_little_endian(text, directory_size, 8);
    text_little_endian(text, directory_offset, 8);

    text_little_endian(text, ZIP64_LOCATOR_SIGNATURE, 4);
    text_little_endian(text, 0, 4); /* disk */
    text_little_endian(text, directory_offset + directory_size, 8);
    text_little_endian(text, 1, 4); /* disks */
}

void zip_put_end(Text *text, uint64_t member_count, uint64_t directory_offset, uint64_t directory_size) {
    if (member_count >= UINT16_MAX || directory_offset + directory_size >= UINT32_MAX)
        put_zip64_end(text, member_count, directory_offset, directory_size);
    text_little_endian(text, ZIP_END_SIGNATURE, 4);
    text_repeat(text, 0, 4); /* disks */
    text_little_endian(text, min_u64(member_count, UINT16_MAX), 2);
    text_little_endian(text, min_u64(member_count, UINT16_MAX), 2);
    text_little_endian(text, min_u64(directory_size, UINT32_MAX), 4);
    text_little_endian(text, min_u64(directory_offset, UINT32_MAX), 4);
    text_little_endian(text, 0, 2); /* comment length */
}

/* The directory's spare end is the room in which a record is put together. */
static void move_to_file(ZipWriter *writer, size_t start) {
    vfile_add_literal(writer->out, writer->directory.data + start, writer->directory.length - start);
    writer->directory.length = start;
}

/* Without the flag, a name beyond ASCII is read as code page 437. */
static uint16_t flags_of_name(const char *name) {
    bool is_ascii = true;
    uint32_t code;
    for (size_t length; *name && (length = utf8_decode(name, &code)); name += length)
        is_ascii &= length == 1;
    return is_ascii || *name ? 0 : ZIP_NAME_IS_UTF8;
}

static void add_headers(ZipWriter *writer, const char *name, uint64_t size, uint32_t crc) {
    ZipMember member = {.name = name,
                        .header_offset = writer->out->size,
                        .packed_size = size,
                        .size = size,
                        .crc = crc,
                        .flags = flags_of_name(name)};
    size_t start = writer->directory.length;
    zip_put_local_header(&writer->directory, &member);
    move_to_file(writer, start);
    zip_put_central_entry(&writer->directory, &member);
    writer->member_count++;
}

void zip_add_literal(ZipWriter *writer, const char *name, const void *data, size_t length) {
    add_headers(writer, name, length, (uint32_t)crc32_z(0, data, length));
    vfile_add_literal(writer->out, data, length);
}

void zip_add_copy(ZipWriter *writer, const char *name, const Bytes *bytes, uint32_t crc) {
    add_headers(writer, name, bytes->size, crc);
    vfile_add_copy(writer->out, bytes, 0, bytes->size);
}

static void add_headers_with_late_checksum(ZipWriter *writer, const char *name, uint64_t size) {
    VFile *out = writer->out;
    /* The second place counts from the directory until zip_finish knows where that lies. */
    LateChecksum checksum = {.length = size,
                             .places = {out->size + ZIP_LOCAL_CRC_AT, writer->directory.length + ZIP_CENTRAL_CRC_AT}};
    add_headers(writer, name, checksum.length, 0);
    checksum.start = out->size;
    if (size)
        VEC_PUSH(out->arena, &out->checksums, checksum);
}

void zip_add_mix(ZipWriter *writer, const char *name, const Mix *mix, const Box *box) {
    add_headers_with_late_checksum(writer, name, mix_size(mix, box));
    vfile_add_mix(writer->out, mix, box);
}

void zip_add_checked(ZipWriter *writer, const char *name, const VFile *member) {
    add_headers_with_late_checksum(writer, name, member->size);
    vfile_add_file(writer->out, member);
    writer->out->shows_checksums = true;
}

void zip_finish(ZipWriter *writer) {
    FOR_EACH (checksum, writer->out->checksums)
        checksum->places[1] += writer->out->size;
    zip_put_end(&writer->directory, writer->member_count, writer->out->size, writer->directory.length);
    move_to_file(writer, 0);
}

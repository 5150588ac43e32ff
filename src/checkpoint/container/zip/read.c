#include "checkpoint/container/zip/zip_private.h"
#include "core/io/fetch.h"

#include <string.h>

/* Some 130 bytes for each of a few million members. */
#define MAX_DIRECTORY_BYTES (256 * MIB)

typedef struct {
    uint64_t member_count, size, offset;
} Directory;

bool zip_recognise(const uint8_t *head) {
    return load_little_endian(head, 4) == ZIP_LOCAL_SIGNATURE;
}

MAKES_ERROR static Error *damaged(const Bytes *bytes, const char *what) {
    return error_new("%s: the zip archive is damaged: %s", bytes->name, what);
}

static Error *read_record(const Bytes *bytes, Reading *reading, uint64_t offset, uint32_t signature, size_t length,
                          uint8_t *record) {
    if (!range_within(offset, length, bytes->size))
        return damaged(bytes, "a record lies past its end");
    TRY(bytes_read(bytes, reading, offset, length, record));
    return load_little_endian(record, 4) == signature ? NULL : damaged(bytes, "a record is not where it should be");
}

/* Looks in the last window bytes. *offset is left alone if the record is not there. */
static Error *search_end(Arena *scratch, const Bytes *bytes, Reading *reading, size_t window, uint64_t *offset) {
    size_t length = min_u64(window, bytes->size);
    uint8_t *tail = NEW_ARRAY(scratch, uint8_t, length);
    TRY(bytes_read(bytes, reading, bytes->size - length, length, tail));
    for (size_t back = ZIP_END_BYTES; back <= length; back++) {
        const uint8_t *record = tail + length - back;
        if (load_little_endian(record, 4) == ZIP_END_SIGNATURE &&
            load_little_endian(record + 20, 2) <= back - ZIP_END_BYTES) {
            *offset = bytes->size - back;
            break;
        }
    }
    return NULL;
}

static Error *read_zip64_end(const Bytes *bytes, Reading *reading, uint64_t end_offset, Directory *directory) {
    uint8_t locator[ZIP64_LOCATOR_BYTES], end[ZIP64_END_BYTES];
    if (end_offset < sizeof locator)
        return NULL;
    TRY(bytes_read(bytes, reading, end_offset - sizeof locator, sizeof locator, locator));
    if (load_little_endian(locator, 4) != ZIP64_LOCATOR_SIGNATURE)
        return NULL;
    TRY(read_record(bytes, reading, load_little_endian(locator + 8, 8), ZIP64_END_SIGNATURE, sizeof end, end));
    *directory =
        (Directory){load_little_endian(end + 32, 8), load_little_endian(end + 40, 8), load_little_endian(end + 48, 8)};
    return NULL;
}

static Error *find_directory(Arena *scratch, const Bytes *bytes, Reading *reading, Directory *directory) {
    uint64_t offset = UINT64_MAX;
    TRY(search_end(scratch, bytes, reading, ZIP_END_BYTES, &offset));
    if (offset == UINT64_MAX)
        TRY(search_end(scratch, bytes, reading, ZIP_END_BYTES + UINT16_MAX, &offset));
    if (offset == UINT64_MAX)
        return error_new("%s: the zip archive has no directory; it is truncated, or still being written", bytes->name);
    uint8_t end[ZIP_END_BYTES];
    TRY(read_record(bytes, reading, offset, ZIP_END_SIGNATURE, sizeof end, end));
    *directory =
        (Directory){load_little_endian(end + 10, 2), load_little_endian(end + 12, 4), load_little_endian(end + 16, 4)};
    TRY(read_zip64_end(bytes, reading, offset, directory));
    if (!range_within(directory->offset, directory->size, offset))
        return damaged(bytes, "its directory lies past its end");
    if (directory->size > MAX_DIRECTORY_BYTES)
        return error_new("%s: the zip directory is larger than the limit of %llu MiB", bytes->name,
                         MAX_DIRECTORY_BYTES / MIB);
    return NULL;
}

/* The zip64 field lists only the numbers that did not fit, in this order. */
static void read_extra(const uint8_t *extra, size_t length, ZipMember *member) {
    uint64_t *fields[] = {&member->size, &member->packed_size, &member->header_offset};
    for (size_t at = 0, end; at + 4 <= length; at = end) {
        end = min_u64(length, at + 4 + load_little_endian(extra + at + 2, 2));
        if (load_little_endian(extra + at, 2) != ZIP64_EXTRA)
            continue;
        at += 4;
        for (size_t i = 0; i < COUNT_OF(fields) && at + 8 <= end; i++) {
            if (*fields[i] == UINT32_MAX) {
                *fields[i] = load_little_endian(extra + at, 8);
                at += 8;
            }
        }
    }
}

/* The entry's length, or 0 if there is none. */
static size_t read_entry(Arena *arena, const uint8_t *entry, size_t available, ZipMember *member) {
    if (available < ZIP_CENTRAL_BYTES || load_little_endian(entry, 4) != ZIP_CENTRAL_SIGNATURE)
        return 0;
    size_t name_length = load_little_endian(entry + 28, 2), extra_length = load_little_endian(entry + 30, 2);
    size_t length = ZIP_CENTRAL_BYTES + name_length + extra_length + load_little_endian(entry + 32, 2);
    const uint8_t *name = entry + ZIP_CENTRAL_BYTES;
    if (length > available || memchr(name, '\0', name_length))
        return 0;
    *member = (ZipMember){
        .name = arena_substring(arena, (const char *)name, name_length),
        .flags = (uint16_t)load_little_endian(entry + 8, 2),
        .method = (uint16_t)load_little_endian(entry + 10, 2),
        .crc = (uint32_t)load_little_endian(entry + ZIP_CENTRAL_CRC_AT, 4),
        .packed_size = load_little_endian(entry + 20, 4),
        .size = load_little_endian(entry + 24, 4),
        .header_offset = load_little_endian(entry + 42, 4),
    };
    read_extra(name + name_length, extra_length, member);
    return length;
}

/* Each member has a header of its own, and on network storage each is a round trip. */
static void warm_headers(const ZipArchive *archive, Reading *reading) {
    enum { FEW_MEMBERS = 8 };
    AUTO(fetch) Fetch *fetch = archive->members.count > FEW_MEMBERS ? fetch_new(reading_cache(reading)) : NULL;
    if (!fetch)
        return;
    FOR_EACH (member, archive->members)
        bytes_advise(archive->bytes, fetch_advisor(fetch), member->header_offset, ZIP_LOCAL_BYTES);
    fetch_warm(fetch);
}

Error *zip_read_directory(Arena *arena, const Bytes *bytes, Reading *reading, ZipArchive *archive) {
    AUTO(arena) Arena *scratch = arena_new();
    Directory directory;
    TRY(find_directory(scratch, bytes, reading, &directory));
    uint8_t *entries = NEW_ARRAY(scratch, uint8_t, directory.size);
    TRY(bytes_read(bytes, reading, directory.offset, directory.size, entries));
    *archive = (ZipArchive){.bytes = bytes};
    for (size_t at = 0; archive->members.count < directory.member_count;) {
        ZipMember member;
        size_t length = read_entry(arena, entries + at, directory.size - at, &member);
        if (!length)
            return damaged(bytes, "its directory has a bad entry");
        VEC_PUSH(arena, &archive->members, member);
        at += length;
    }
    warm_headers(archive, reading);
    return NULL;
}

static Error *check_member(const ZipMember *member) {
    if (member->flags & ZIP_IS_ENCRYPTED)
        return error_new("it is encrypted");
    if (member->method != ZIP_STORED && member->method != ZIP_DEFLATED)
        return error_new("zip compression method %u is not supported; store or deflate it", member->method);
    if (member->method == ZIP_STORED && member->size != member->packed_size)
        return error_new("the zip archive is damaged: it gives two sizes");
    if (member->method == ZIP_DEFLATED && member->size > MAX_CHUNK_BYTES)
        return error_new("it inflates to more than the limit of %llu GiB; zip it again without compression (zip -0)",
                         MAX_CHUNK_BYTES / GIB);
    return NULL;
}

Error *zip_member_bytes(Arena *arena, const ZipArchive *archive, const ZipMember *member, Reading *reading,
                        const Bytes **bytes) {
    const char *name = arena_format(arena, "%s:%s", archive->bytes->name, member->name);
    TRY_IN(check_member(member), "%s", name);
    uint8_t header[ZIP_LOCAL_BYTES];
    TRY(read_record(archive->bytes, reading, member->header_offset, ZIP_LOCAL_SIGNATURE, sizeof header, header));
    uint64_t offset =
        member->header_offset + sizeof header + load_little_endian(header + 26, 2) + load_little_endian(header + 28, 2);
    if (!range_within(offset, member->packed_size, archive->bytes->size))
        return error_new("%s: the zip archive is damaged: the member lies past its end", name);
    TRY(bytes_range(arena, archive->bytes, offset, member->packed_size, name, bytes));
    if (member->method == ZIP_DEFLATED)
        *bytes = zip_inflated(arena, member, *bytes, reading);
    return NULL;
}

/* `zip -r` puts a store inside a folder, whose name would differ from one checkpoint to the next. */
static size_t shared_folder_length(const ZipArchive *archive) {
    const char *first = archive->members.count ? archive->members.items[0].name : "";
    size_t length = strcspn(first, "/");
    if (!first[length++])
        return 0;
    for (size_t i = 0; i < archive->members.count; i++)
        if (strncmp(archive->members.items[i].name, first, length) != 0)
            return 0;
    return length;
}

Error *zip_read_store(Arena *arena, const Bytes *bytes, Reading *reading, Store **store) {
    AUTO(arena) Arena *scratch = arena_new();
    ZipArchive archive;
    TRY(zip_read_directory(scratch, bytes, reading, &archive));
    size_t skipped = shared_folder_length(&archive);
    *store = store_for_archive(arena, bytes->name);
    FOR_EACH (member, archive.members) {
        if (string_ends(member->name, "/"))
            continue;
        const Bytes *contents;
        TRY(zip_member_bytes(arena, &archive, member, reading, &contents));
        TRY_IN(store_add_member(*store, member->name + skipped, contents), "%s", bytes->name);
    }
    return NULL;
}

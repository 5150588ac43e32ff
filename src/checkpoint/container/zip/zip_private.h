/* The records of a zip archive, with the offsets of the fields that are read.
 *
 *     local header   0 signature  26 name length  28 extra length  30 name, extra, data
 *     central entry  0 signature  8 flags  10 method  16 CRC  20 packed size  24 size  28 name length
 *                    30 extra length  32 comment length  42 header offset  46 name, extra, comment
 *     zip64 end      0 signature  32 entries  40 directory size  48 directory offset
 *     zip64 locator  0 signature  8 offset of the zip64 end
 *     end            0 signature  10 entries  12 directory size  16 directory offset  20 comment length  22 comment
 */
#pragma once

#include "checkpoint/container/zip/zip.h"

enum {
    ZIP_LOCAL_SIGNATURE = 0x04034b50,
    ZIP_CENTRAL_SIGNATURE = 0x02014b50,
    ZIP64_END_SIGNATURE = 0x06064b50,
    ZIP64_LOCATOR_SIGNATURE = 0x07064b50,
    ZIP_END_SIGNATURE = 0x06054b50,
};
enum {
    ZIP_LOCAL_BYTES = 30,
    ZIP_CENTRAL_BYTES = 46,
    ZIP64_END_BYTES = 56,
    ZIP64_LOCATOR_BYTES = 20,
    ZIP_END_BYTES = 22
};
enum { ZIP_LOCAL_CRC_AT = 14, ZIP_CENTRAL_CRC_AT = 16 };
enum { ZIP_STORED = 0, ZIP_DEFLATED = 8, ZIP_IS_ENCRYPTED = 1, ZIP_NAME_IS_UTF8 = 0x800, ZIP64_EXTRA = 1 };

/* The local header is padded so that the data after it is aligned. */
void zip_put_local_header(Text *text, const ZipMember *member);
void zip_put_central_entry(Text *text, const ZipMember *member);
void zip_put_end(Text *text, uint64_t member_count, uint64_t directory_offset, uint64_t directory_size);

const Bytes *zip_inflated(Arena *arena, const ZipMember *member, const Bytes *packed, Reading *reading);

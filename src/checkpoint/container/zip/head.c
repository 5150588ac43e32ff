/* The start of a member, without inflating the rest. */
#include "checkpoint/container/zip/zip_private.h"

#include <zlib.h>

static Error *inflate_head(z_stream *stream, const Bytes *packed, Reading *reading, uint8_t input[KIB]) {
    int status = Z_OK;
    for (uint64_t offset = 0; stream->avail_out && status == Z_OK && offset < packed->size; offset += KIB) {
        stream->next_in = input;
        stream->avail_in = (uInt)min_u64(KIB, packed->size - offset);
        TRY(bytes_read(packed, reading, offset, stream->avail_in, input));
        status = inflate(stream, Z_SYNC_FLUSH);
    }
    if (status == Z_MEM_ERROR)
        return error_no_memory();
    return stream->avail_out ? error_new("%s: cannot inflate: it is damaged", packed->name) : NULL;
}

Error *zip_member_head(const ZipArchive *archive, const ZipMember *member, Reading *reading, uint32_t length,
                       void *out) {
    AUTO(arena) Arena *scratch = arena_new();
    ZipMember as_stored = *member;
    as_stored.method = ZIP_STORED;
    as_stored.size = member->packed_size;
    const Bytes *packed;
    TRY(zip_member_bytes(scratch, archive, &as_stored, reading, &packed));
    if (member->method == ZIP_STORED)
        return bytes_read(packed, reading, 0, length, out);
    uint8_t input[KIB];
    z_stream stream = {.next_out = out, .avail_out = length};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK)
        return error_no_memory();
    Error *error = inflate_head(&stream, packed, reading, input);
    inflateEnd(&stream);
    return error;
}

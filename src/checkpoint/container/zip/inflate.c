/* libzip is shown an archive of the one member. Opening the real one would cost its whole directory each time, and a
 * handle that stayed open could not be shared by threads. */
#include "checkpoint/container/zip/zip_private.h"

#include <errno.h>
#include <zip.h>

typedef struct {
    DecodedBytes decoded;
    const Bytes *packed;
    uint32_t crc;
} Inflated;

typedef struct {
    const Bytes *parts[3]; /* header, data, directory */
    uint64_t size, position;
    Reading *reading;
    Error *failure;
    zip_error_t zip_error;
} Source;

static zip_int64_t source_read(Source *source, uint8_t *out, uint64_t length) {
    uint64_t done = 0, start = 0;
    for (size_t i = 0; i < COUNT_OF(source->parts) && !source->failure; start += source->parts[i++]->size) {
        const Bytes *part = source->parts[i];
        if (done == length || source->position >= start + part->size)
            continue;
        uint64_t step = min_u64(length - done, start + part->size - source->position);
        source->failure = bytes_read(part, source->reading, source->position - start, step, out + done);
        source->position += step;
        done += step;
    }
    if (!source->failure)
        return (zip_int64_t)done;
    zip_error_set(&source->zip_error, ZIP_ER_READ, 0);
    return -1;
}

static zip_int64_t source_seek(Source *source, void *arguments, uint64_t length) {
    zip_int64_t position =
        zip_source_seek_compute_offset(source->position, source->size, arguments, length, &source->zip_error);
    if (position < 0)
        return -1;
    source->position = (uint64_t)position;
    return 0;
}

static zip_int64_t source_command(void *context, void *data, zip_uint64_t length, zip_source_cmd_t command) {
    Source *source = context;
    switch (command) {
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_STAT:
        zip_stat_init(data);
        ((zip_stat_t *)data)->valid = ZIP_STAT_SIZE;
        ((zip_stat_t *)data)->size = source->size;
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_READ:
        return source_read(source, data, length);
    case ZIP_SOURCE_SEEK:
        return source_seek(source, data, length);
    case ZIP_SOURCE_TELL:
        return (zip_int64_t)source->position;
    case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&source->zip_error, data, length);
    default:
        return 0;
    }
}

static Error *read_member(zip_t *archive, const Inflated *inflated, uint8_t *out, size_t size) {
    zip_file_t *file = zip_fopen_index(archive, 0, 0);
    if (!file)
        return error_new("%s", zip_strerror(archive));
    uint8_t beyond;
    zip_int64_t length = zip_fread(file, out, size);
    /* libzip checks the CRC on reading past the end. PyTorch may leave it 0. */
    zip_int64_t excess = length == (zip_int64_t)size && inflated->crc ? zip_fread(file, &beyond, 1) : 0;
    Error *error = NULL;
    if (length < 0 || excess < 0)
        error = error_new("%s", zip_file_strerror(file));
    else if (length + excess != (zip_int64_t)size)
        error = error_new("its size is not the one that the directory gives");
    zip_fclose(file);
    return error;
}

static Error *read_archive(Source *source, const Inflated *inflated, uint8_t *out, size_t size) {
    zip_error_t zip_error;
    zip_error_init(&zip_error);
    zip_source_t *input = zip_source_function_create(source_command, source, &zip_error);
    zip_t *archive = input ? zip_open_from_source(input, ZIP_RDONLY, &zip_error) : NULL;
    Error *error =
        archive ? read_member(archive, inflated, out, size) : error_new("%s", zip_error_strerror(&zip_error));
    if (archive)
        zip_discard(archive);
    else
        zip_source_free(input);
    zip_error_fini(&zip_error);
    return error;
}

static Error *inflate_member(void *context, Reading *reading, uint8_t *out, size_t size) {
    const Inflated *inflated = context;
    uint64_t room[512];
    AUTO(arena) Arena *arena = arena_in(room, sizeof room);
    ZipMember member = {.name = "member",
                        .packed_size = inflated->packed->size,
                        .size = size,
                        .crc = inflated->crc,
                        .method = ZIP_DEFLATED};
    Text head = {.arena = arena}, tail = {.arena = arena};
    zip_put_local_header(&head, &member);
    zip_put_central_entry(&tail, &member);
    zip_put_end(&tail, 1, head.length + member.packed_size, tail.length);

    MemoryBytes header = bytes_of_memory("header", head.data, head.length);
    MemoryBytes directory = bytes_of_memory("directory", tail.data, tail.length);
    Source source = {.parts = {&header.bytes, inflated->packed, &directory.bytes},
                     .size = head.length + member.packed_size + tail.length,
                     .reading = reading};
    zip_error_init(&source.zip_error);
    errno = 0;
    Error *error = read_archive(&source, inflated, out, size);
    /* Discovery skips a damaged checkpoint, so a lack of memory must not pass for damage. */
    if (error && errno == ENOMEM && !source.failure)
        source.failure = error_no_memory();
    zip_error_fini(&source.zip_error);
    if (source.failure) {
        error_free(error);
        return source.failure;
    }
    return error ? error_context(error, "%s: cannot inflate", inflated->packed->name) : NULL;
}

const Bytes *zip_inflated(Arena *arena, const ZipMember *member, const Bytes *packed, Reading *reading) {
    Inflated *inflated = NEW(arena, Inflated);
    CacheKey key = {.owner = cache_new_owner(reading_cache(reading))};
    *inflated =
        (Inflated){bytes_decoded(packed->name, member->size, key, inflate_member, inflated), packed, member->crc};
    return &inflated->decoded.bytes;
}

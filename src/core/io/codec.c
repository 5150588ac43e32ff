#include "core/io/codec.h"

#define ZLIB_CONST
#include <blosc.h>
#include <bzlib.h>
#include <inttypes.h>
#include <isa-l/crc.h>
#include <limits.h>
#include <lz4.h>
#include <lzma.h>
#include <stdlib.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#define LZ4_HEADER_BYTES 4
#define GZIP_WINDOW_BITS (MAX_WBITS + 16)
#define STREAM_BUFFER_BYTES (128 * KIB)
#define MAX_LZMA_MEMORY (256 * MIB) /* the highest preset needs 65 MiB */

const char *codec_name(Codec codec) {
    static const char *const names[] = {"zstd", "gzip", "zlib", "lz4", "blosc", "bz2", "lzma"};
    return names[codec];
}

uint64_t codec_bound(uint64_t size) {
    return size + size / 4 + 128 * KIB;
}

static Error *damaged(Codec codec, const char *detail) {
    return error_new("the %s data is damaged (%s)", codec_name(codec), detail);
}

static Error *too_long(Codec codec, uint64_t capacity) {
    return error_new("the %s data decodes to more than the %" PRIu64 " bytes expected", codec_name(codec), capacity);
}

static Error *zstd_failure(size_t code) {
    if (ZSTD_getErrorCode(code) == ZSTD_error_memory_allocation)
        return error_no_memory();
    return damaged(CODEC_ZSTD, ZSTD_getErrorName(code));
}

static Error *decode_zstd(const void *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    *size = ZSTD_decompress(out, capacity, input, input_size);
    if (ZSTD_getErrorCode(*size) == ZSTD_error_dstSize_tooSmall)
        return too_long(CODEC_ZSTD, capacity);
    return ZSTD_isError(*size) ? zstd_failure(*size) : NULL;
}

static Error *inflate_all(Codec codec, z_stream *stream, size_t capacity) {
    int status = inflate(stream, Z_FINISH);
    while (status == Z_STREAM_END && stream->avail_in && codec == CODEC_GZIP && inflateReset(stream) == Z_OK)
        status = inflate(stream, Z_FINISH);
    if (status == Z_STREAM_END)
        return stream->avail_in ? damaged(codec, "bytes follow its end") : NULL;
    if (status == Z_MEM_ERROR)
        return error_no_memory();
    if (status == Z_BUF_ERROR)
        return stream->avail_in ? too_long(codec, capacity) : damaged(codec, "it is cut short");
    return damaged(codec, stream->msg ? stream->msg : "it cannot be inflated");
}

static Error *decode_deflate(Codec codec, const void *input, size_t input_size, void *out, size_t capacity,
                             size_t *size) {
    if (input_size > UINT_MAX)
        return damaged(codec, "it is too long");
    uInt room = (uInt)min_u64(capacity, UINT_MAX);
    z_stream stream = {.next_in = input, .avail_in = (uInt)input_size, .next_out = out, .avail_out = room};
    if (inflateInit2(&stream, codec == CODEC_GZIP ? GZIP_WINDOW_BITS : MAX_WBITS) != Z_OK)
        return error_no_memory();
    Error *error = inflate_all(codec, &stream, capacity);
    *size = room - stream.avail_out;
    inflateEnd(&stream);
    return error;
}

static Error *decode_lz4(const char *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    if (input_size <= LZ4_HEADER_BYTES || input_size > INT_MAX)
        return damaged(CODEC_LZ4, "its length is impossible");
    *size = load_little_endian(input, LZ4_HEADER_BYTES);
    if (*size > min_u64(capacity, INT_MAX))
        return too_long(CODEC_LZ4, capacity);
    int made = LZ4_decompress_safe(input + LZ4_HEADER_BYTES, out, (int)input_size - LZ4_HEADER_BYTES, (int)*size);
    return made == (int)*size ? NULL : damaged(CODEC_LZ4, "its block does not match its header");
}

static Error *decode_blosc(const void *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    if (blosc_cbuffer_validate(input, input_size, size) != 0)
        return damaged(CODEC_BLOSC, "its header is wrong, or it is cut short");
    if (*size > capacity)
        return too_long(CODEC_BLOSC, capacity);
    int made = blosc_decompress_ctx(input, out, *size, 1);
    return made == (int)*size ? NULL : damaged(CODEC_BLOSC, "or uses a compressor that this c-blosc lacks");
}

static Error *decode_bz2(const void *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    if (input_size > UINT_MAX)
        return damaged(CODEC_BZ2, "it is too long");
    unsigned room = (unsigned)min_u64(capacity, UINT_MAX);
    bz_stream stream = {.next_in = (char *)input, .avail_in = (unsigned)input_size, .next_out = out, .avail_out = room};
    if (BZ2_bzDecompressInit(&stream, 0, 0) != BZ_OK)
        return error_no_memory();
    int status = BZ2_bzDecompress(&stream);
    BZ2_bzDecompressEnd(&stream);
    *size = room - stream.avail_out;
    if (status == BZ_STREAM_END)
        return stream.avail_in ? damaged(CODEC_BZ2, "bytes follow its end") : NULL;
    if (status == BZ_OK)
        return stream.avail_in ? too_long(CODEC_BZ2, capacity) : damaged(CODEC_BZ2, "it is cut short");
    return status == BZ_MEM_ERROR ? error_no_memory() : damaged(CODEC_BZ2, "it cannot be decoded");
}

static Error *decode_lzma(const void *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    lzma_stream stream = {.next_in = input, .avail_in = input_size, .next_out = out, .avail_out = capacity};
    lzma_ret status = lzma_auto_decoder(&stream, MAX_LZMA_MEMORY, LZMA_CONCATENATED);
    while (status == LZMA_OK)
        status = lzma_code(&stream, LZMA_FINISH);
    lzma_end(&stream);
    *size = capacity - stream.avail_out;
    if (status == LZMA_STREAM_END)
        return NULL;
    if (status == LZMA_MEMLIMIT_ERROR)
        return error_new("the lzma data needs more than the limit of %llu MiB to decode", MAX_LZMA_MEMORY / MIB);
    if (status == LZMA_BUF_ERROR)
        return stream.avail_in ? too_long(CODEC_LZMA, capacity) : damaged(CODEC_LZMA, "it is cut short");
    return status == LZMA_MEM_ERROR ? error_no_memory() : damaged(CODEC_LZMA, "it cannot be decoded");
}

Error *codec_decode(Codec codec, const void *input, size_t input_size, void *out, size_t capacity, size_t *size) {
    if (input_size == 0)
        return damaged(codec, "it is empty");
    switch (codec) {
    case CODEC_ZSTD:
        return decode_zstd(input, input_size, out, capacity, size);
    case CODEC_LZ4:
        return decode_lz4(input, input_size, out, capacity, size);
    case CODEC_BLOSC:
        return decode_blosc(input, input_size, out, capacity, size);
    case CODEC_BZ2:
        return decode_bz2(input, input_size, out, capacity, size);
    case CODEC_LZMA:
        return decode_lzma(input, input_size, out, capacity, size);
    default:
        return decode_deflate(codec, input, input_size, out, capacity, size);
    }
}

typedef struct {
    const Bytes *input;
    Reading *reading;
    ZSTD_DCtx *context;
    uint64_t offset;
    ZSTD_inBuffer pending;
    bool frame_ended;
    uint8_t encoded[STREAM_BUFFER_BYTES];
} ZstdStream;

static void zstd_stream_cleanup(ZstdStream **stream) {
    if (*stream)
        ZSTD_freeDCtx((*stream)->context);
    free(*stream);
}

static Error *zstd_stream_open(const Bytes *input, Reading *reading, ZstdStream **stream) {
    *stream = calloc(1, sizeof **stream);
    if (!*stream)
        return error_no_memory();
    (*stream)->input = input;
    (*stream)->reading = reading;
    (*stream)->context = ZSTD_createDCtx();
    return (*stream)->context ? NULL : error_no_memory();
}

/* Fills out, unless the stream ends first. */
static Error *zstd_stream_read(ZstdStream *stream, ZSTD_outBuffer *out) {
    while (out->pos < out->size) {
        if (stream->pending.pos == stream->pending.size) {
            size_t length = min_u64(stream->input->size - stream->offset, sizeof stream->encoded);
            if (length == 0 && stream->frame_ended)
                return NULL;
            TRY(bytes_read(stream->input, stream->reading, stream->offset, length, stream->encoded));
            stream->offset += length;
            stream->pending = (ZSTD_inBuffer){stream->encoded, length, 0};
        }
        size_t before = out->pos;
        size_t wanted = ZSTD_decompressStream(stream->context, out, &stream->pending);
        if (ZSTD_isError(wanted))
            return zstd_failure(wanted);
        stream->frame_ended = wanted == 0;
        if (wanted && stream->pending.size == 0 && out->pos == before)
            return damaged(CODEC_ZSTD, "it is cut short");
    }
    return NULL;
}

Error *codec_zstd_head(const Bytes *input, Reading *reading, void *out, size_t size, size_t *got) {
    AUTO(zstd_stream) ZstdStream *stream = NULL;
    TRY(zstd_stream_open(input, reading, &stream));
    ZSTD_outBuffer buffer = {out, size, 0};
    TRY(zstd_stream_read(stream, &buffer));
    *got = buffer.pos;
    return NULL;
}

uint32_t codec_crc32c(const void *data, size_t size) {
    uint32_t crc = UINT32_MAX;
    /* ISA-L counts in an int. */
    for (size_t done = 0; done < size; done += INT_MAX)
        crc = crc32_iscsi((unsigned char *)data + done, (int)min_u64(size - done, INT_MAX), crc);
    return ~crc;
}

/* HDF5's variant, which no library exports: over big-endian 16-bit words, their sum and the sum of the running sums,
 * each reduced to 1..65535 unless it is 0. */
static uint32_t fletcher32(const uint8_t *data, size_t size) {
    enum { MODULUS = 65535, BYTES_BEFORE_OVERFLOW = 65536 };
    uint64_t sum = 0, sum_of_sums = 0;
    for (size_t at = 0; at < size;) {
        for (size_t end = min_u64(size, at + BYTES_BEFORE_OVERFLOW); at < end; at += 2) {
            sum += (unsigned)data[at] << 8 | (at + 1 < size ? data[at + 1] : 0U);
            sum_of_sums += sum;
        }
        sum = sum ? (sum - 1) % MODULUS + 1 : 0;
        sum_of_sums = sum_of_sums ? (sum_of_sums - 1) % MODULUS + 1 : 0;
    }
    return (uint32_t)(sum_of_sums << 16 | sum);
}

const char *checksum_name(Checksum checksum) {
    static const char *const names[] = {"crc32c", "crc32", "adler32", "fletcher32"};
    return names[checksum];
}

uint32_t checksum_compute(Checksum checksum, const void *data, size_t size) {
    switch (checksum) {
    case CHECKSUM_CRC32:
        return crc32_gzip_refl(0, data, size);
    case CHECKSUM_ADLER32:
        return (uint32_t)adler32_z(1, data, size);
    case CHECKSUM_FLETCHER32:
        return fletcher32(data, size);
    default:
        return codec_crc32c(data, size);
    }
}

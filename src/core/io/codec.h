/* Decompression and checksums. Thread-safe, and never writes more than the caller has room for. */
#pragma once

#include "core/io/bytes.h"

typedef enum {
    CODEC_ZSTD,  /* one frame or several */
    CODEC_GZIP,  /* one member or several */
    CODEC_ZLIB,  /* one stream */
    CODEC_LZ4,   /* as numcodecs writes it: the decoded size in four bytes, then one block */
    CODEC_BLOSC, /* a Blosc 1 frame */
    CODEC_BZ2,   /* one stream */
    CODEC_LZMA,  /* xz, or the older .lzma */
    CODEC_COUNT
} Codec;

const char *codec_name(Codec codec);
/* No encoder makes more than this of size bytes, so longer input need not be loaded to be refused. */
uint64_t codec_bound(uint64_t size);

/* Decodes all of the input. *size is what came of it; more than capacity is an error. */
MUST_USE Error *codec_decode(Codec codec, const void *input, size_t input_size, void *out, size_t capacity,
                             size_t *size);

/* The first size bytes of a zstd stream, decoding little more than those. *got is less if the stream ends sooner. */
MUST_USE Error *codec_zstd_head(const Bytes *input, Reading *reading, void *out, size_t size, size_t *got);

/* Each is 32 bits. */
typedef enum { CHECKSUM_CRC32C, CHECKSUM_CRC32, CHECKSUM_ADLER32, CHECKSUM_FLETCHER32, CHECKSUM_COUNT } Checksum;

const char *checksum_name(Checksum checksum);
uint32_t checksum_compute(Checksum checksum, const void *data, size_t size);
/* The Castagnoli checksum, which zlib's crc32 is not. */
uint32_t codec_crc32c(const void *data, size_t size);

#include "../support/unit.h"
#include "core/io/codec.h"

#include <blosc.h>
#include <bzlib.h>
#include <lz4.h>
#include <lzma.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

enum { PLAIN_BYTES = 300000, ROOM = 2 * PLAIN_BYTES };

typedef struct {
    uint8_t plain[PLAIN_BYTES], encoded[ROOM], out[ROOM];
    size_t size;
} Sample;

static size_t deflated(Sample *sample, int window_bits) {
    z_stream stream = {.next_in = sample->plain, .avail_in = PLAIN_BYTES, .next_out = sample->encoded};
    stream.avail_out = ROOM;
    ck_assert_int_eq(deflateInit2(&stream, 1, Z_DEFLATED, window_bits, 8, Z_DEFAULT_STRATEGY), Z_OK);
    ck_assert_int_eq(deflate(&stream, Z_FINISH), Z_STREAM_END);
    deflateEnd(&stream);
    return stream.total_out;
}

/* As a streaming writer makes it: with no size in its header. */
static size_t zstd_unsized(Sample *sample) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    ZSTD_CCtx_setParameter(context, ZSTD_c_contentSizeFlag, 0);
    size_t size = ZSTD_compress2(context, sample->encoded, ROOM, sample->plain, PLAIN_BYTES);
    ZSTD_freeCCtx(context);
    return size;
}

static size_t bz2_stream(Sample *sample) {
    unsigned size = ROOM;
    ck_assert_int_eq(
        BZ2_bzBuffToBuffCompress((char *)sample->encoded, &size, (char *)sample->plain, PLAIN_BYTES, 1, 0, 0), BZ_OK);
    return size;
}

static size_t xz_stream(Sample *sample) {
    size_t size = 0;
    ck_assert_int_eq(
        lzma_easy_buffer_encode(0, LZMA_CHECK_CRC32, NULL, sample->plain, PLAIN_BYTES, sample->encoded, &size, ROOM),
        LZMA_OK);
    return size;
}

static size_t encode(Codec codec, Sample *sample) {
    switch (codec) {
    case CODEC_ZSTD:
        return zstd_unsized(sample);
    case CODEC_LZ4:
        for (int i = 0; i < 4; i++)
            sample->encoded[i] = (uint8_t)(PLAIN_BYTES >> 8 * i);
        return 4 + LZ4_compress_default((char *)sample->plain, (char *)sample->encoded + 4, PLAIN_BYTES, ROOM - 4);
    case CODEC_BLOSC:
        return blosc_compress_ctx(5, 1, 4, PLAIN_BYTES, sample->plain, sample->encoded, ROOM, "lz4", 0, 1);
    case CODEC_BZ2:
        return bz2_stream(sample);
    case CODEC_LZMA:
        return xz_stream(sample);
    default:
        return deflated(sample, codec == CODEC_GZIP ? 31 : 15);
    }
}

static Sample *sample_new(Arena *arena, Codec codec) {
    Sample *sample = NEW(arena, Sample);
    for (size_t i = 0; i < PLAIN_BYTES; i++)
        sample->plain[i] = (uint8_t)(i * i >> 9);
    sample->size = encode(codec, sample);
    return sample;
}

static void expect_error(Error *error, const char *words) {
    ck_assert_ptr_nonnull(error);
    ck_assert_msg(strstr(error_message(error), words), "%s", error_message(error));
    error_free(error);
}

static Error *decode(Codec codec, Sample *sample, size_t encoded_size, size_t size) {
    size_t made = 0;
    TRY(codec_decode(codec, sample->encoded, encoded_size, sample->out, size, &made));
    return made == size ? NULL : error_new("it decodes to %zu bytes", made);
}

START_TEST(each_codec_gives_exactly_the_size_or_fails) {
    AUTO(arena) Arena *arena = arena_new();
    for (Codec codec = CODEC_ZSTD; codec < CODEC_COUNT; codec++) {
        Sample *sample = sample_new(arena, codec);
        expect_error(decode(codec, sample, sample->size, PLAIN_BYTES - 1), "more than");
        ck_assert_uint_eq(sample->out[PLAIN_BYTES - 1], 0);
        expect_error(decode(codec, sample, sample->size, PLAIN_BYTES + 1), "decodes to 300000 bytes");
        const size_t cuts[] = {0, 1, 4, 15, sample->size / 2, sample->size - 1};
        for (size_t i = 0; i < COUNT_OF(cuts); i++)
            expect_error(decode(codec, sample, cuts[i], PLAIN_BYTES), codec_name(codec));
        ck_assert_ptr_null(decode(codec, sample, sample->size, PLAIN_BYTES));
        ck_assert_mem_eq(sample->out, sample->plain, PLAIN_BYTES);
    }
}
END_TEST

START_TEST(frames_and_members_may_follow_one_another) {
    AUTO(arena) Arena *arena = arena_new();
    for (Codec codec = CODEC_ZSTD; codec <= CODEC_GZIP; codec++) {
        Sample *sample = sample_new(arena, codec);
        memcpy(sample->encoded + sample->size, sample->encoded, sample->size);
        ck_assert_ptr_null(decode(codec, sample, 2 * sample->size, ROOM));
        ck_assert_mem_eq(sample->out + PLAIN_BYTES, sample->plain, PLAIN_BYTES);
    }
}
END_TEST

START_TEST(a_zstd_stream_is_peeked) {
    AUTO(arena) Arena *arena = arena_new();
    Sample *sample = sample_new(arena, CODEC_ZSTD);
    MemoryBytes input = bytes_of_memory("sample", sample->encoded, sample->size);
    size_t got = 0;
    ck_assert_ptr_null(codec_zstd_head(&input.bytes, NULL, sample->out, 1000, &got));
    ck_assert_uint_eq(got, 1000);
    ck_assert_mem_eq(sample->out, sample->plain, 1000);
    ck_assert_ptr_null(codec_zstd_head(&input.bytes, NULL, sample->out, ROOM, &got));
    ck_assert_uint_eq(got, PLAIN_BYTES);
    input = bytes_of_memory("sample", sample->encoded, sample->size - 1);
    expect_error(codec_zstd_head(&input.bytes, NULL, sample->out, ROOM, &got), "cut short");
}
END_TEST

/* The first is the usual check value; the second is from RFC 3720. */
START_TEST(crc32c_matches_published_values) {
    const uint8_t zeros[32] = {0};
    ck_assert_uint_eq(codec_crc32c("123456789", 9), 0xE3069283);
    ck_assert_uint_eq(codec_crc32c(zeros, sizeof zeros), 0x8A9136AA);
    ck_assert_uint_eq(codec_crc32c("", 0), 0);
}
END_TEST

UNIT_MAIN(each_codec_gives_exactly_the_size_or_fails, frames_and_members_may_follow_one_another,
          a_zstd_stream_is_peeked, crc32c_matches_published_values)

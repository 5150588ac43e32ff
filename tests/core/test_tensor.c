// Tensors are built by scattering a plain array into random layouts, so that array is what they must read as.
#include "../support/seeded.h"
#include "../support/unit.h"
#include "core/io/fetch.h"
#include "core/tensor/mix.h"

#include <string.h>

enum { RANK = 4, TERMS = 4 };

// A byte source in memory that counts its reads, and may refuse to lend.
typedef struct {
    Bytes bytes;
    uint8_t *data;
    bool lends;
    uint64_t reads, bytes_read;
} Source;

typedef struct {
    Arena *arena;
    Cache *cache;
    Reading *reading;
    const Kernel *kernel;
    Random random;
    unsigned rank;
    uint64_t shape[RANK];
} World;

typedef struct {
    DType dtype;
    uint8_t *data; // in C order
} Plain;

static void ok(Error *error) {
    if (error)
        ck_abort_msg("%s", error_message(error));
}

static void refused(Error *error, const char *words) {
    ck_assert_msg(error && strstr(error_message(error), words), "wanted \"%s\", got \"%s\"", words,
                  error ? error_message(error) : "success");
    error_free(error);
}

static World world_new(uint64_t seed) {
    World world = {.arena = arena_new(), .cache = cache_new(0), .random = {seed}};
    world.reading = reading_new(world.cache);
    ok(kernel_choose("auto", &world.kernel));
    world.rank = random_below(&world.random, RANK + 1);
    for (unsigned axis = 0; axis < world.rank; axis++)
        world.shape[axis] = 1 + random_below(&world.random, world.rank <= 2 ? 80 : 7);
    return world;
}

static World world_of_matrix(uint64_t rows, uint64_t columns) {
    World world = world_new(1);
    world.rank = 2;
    world.shape[0] = rows;
    world.shape[1] = columns;
    return world;
}

static void world_cleanup(World *world) {
    reading_free(world->reading);
    cache_free(world->cache);
    arena_free(world->arena);
}

static Error *source_read(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, void *out) {
    (void)reading;
    Source *source = (Source *)bytes;
    source->reads++;
    source->bytes_read += length;
    memcpy(out, source->data + offset, length);
    return NULL;
}

static Error *source_borrow(const Bytes *bytes, Reading *reading, uint64_t offset, size_t length, const void **data) {
    (void)reading, (void)length;
    const Source *source = (const Source *)bytes;
    *data = source->lends ? source->data + offset : NULL;
    return NULL;
}

static Source *source_new(World *world, uint64_t size, bool lends) {
    static const BytesOps ops = {source_read, source_borrow, NULL};
    Source *source = NEW(world->arena, Source);
    *source = (Source){.bytes = {&ops, size, "source"}, .data = NEW_ARRAY(world->arena, uint8_t, size), .lends = lends};
    return source;
}

static uint64_t volume(const World *world, const uint64_t *extent) {
    uint64_t count = 1;
    for (unsigned axis = 0; axis < world->rank; axis++)
        count *= extent[axis];
    return count;
}

// Finds the nth element of a box: its index in the box, and its place in a plain array. False outside the shape.
static bool locate(const World *world, Box box, uint64_t n, uint64_t *index, uint64_t *place) {
    bool is_inside = true;
    for (unsigned axis = world->rank; axis-- > 0; n /= box.extent[axis])
        index[axis] = n % box.extent[axis];
    *place = 0;
    for (unsigned axis = 0; axis < world->rank; axis++) {
        is_inside &= box.start[axis] + index[axis] < world->shape[axis];
        *place = *place * world->shape[axis] + box.start[axis] + index[axis];
    }
    return is_inside;
}

static Plain plain_new(World *world, DType dtype) {
    size_t size = volume(world, world->shape) * dtype_size(dtype);
    Plain plain = {dtype, NEW_ARRAY(world->arena, uint8_t, size)};
    for (size_t i = 0; i < size; i++)
        plain.data[i] = random_bits(&world->random);
    return plain;
}

static void encode(DType dtype, unsigned flags, const uint8_t *value, uint8_t *out) {
    size_t size = dtype_size(dtype), width = dtype_size(dtype_info(dtype)->component);
    uint8_t element[16];
    memcpy(element, value, size);
    for (size_t end = width; (flags & PIECE_NEGATE) && end <= size; end += width)
        element[end - 1] ^= 0x80;
    if ((flags & PIECE_CONJUGATE) && width < size)
        element[size - 1] ^= 0x80;
    for (size_t i = 0; i < size; i++)
        out[i] = element[flags & PIECE_BIG_ENDIAN ? i ^ (width - 1) : i];
}

// Stores a box with its axes in a random order, padded, at an odd offset.
static Piece scatter(World *world, Plain plain, Box box) {
    Random *random = &world->random;
    size_t size = dtype_size(plain.dtype), numbers = sizeof world->shape;
    bool is_plain = random_below(random, 2);
    unsigned order[RANK] = {0, 1, 2, 3};
    for (unsigned i = 1; !is_plain && i < world->rank; i++) {
        unsigned other = random_below(random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    uint64_t *stride = NEW_ARRAY(world->arena, uint64_t, RANK), step = size;
    for (unsigned i = world->rank; i-- > 0; step *= box.extent[order[i]]) {
        if (!is_plain && random_below(random, 4) == 0)
            step += i == 0 && random_below(random, 4) == 0 ? 9000 : size;
        stride[order[i]] = step;
    }
    Piece piece = {.box = {arena_copy(world->arena, box.start, numbers), arena_copy(world->arena, box.extent, numbers)},
                   .stride = is_plain ? NULL : stride,
                   .offset = random_below(random, 4)};
    if (random_below(random, 4) == 0)
        piece.flags = dtype_is_averaged(plain.dtype) ? random_below(random, 8) : PIECE_BIG_ENDIAN;
    Source *source = source_new(world, piece.offset + step, random_below(random, 2));
    piece.bytes = &source->bytes;
    for (uint64_t n = 0, index[RANK], place; n < volume(world, box.extent); n++) {
        if (!locate(world, box, n, index, &place))
            continue;
        uint64_t at = piece.offset;
        for (unsigned axis = 0; axis < world->rank; axis++)
            at += index[axis] * stride[axis];
        encode(plain.dtype, piece.flags, plain.data + place * size, source->data + at);
    }
    return piece;
}

static const Tensor *scatter_in_pieces(World *world, Plain plain) {
    struct {
        uint64_t start[RANK], extent[RANK];
    } boxes[8] = {0};
    Piece pieces[COUNT_OF(boxes)];
    size_t count = 1;
    memcpy(boxes[0].extent, world->shape, sizeof world->shape);
    for (size_t cuts = random_below(&world->random, 2) * (COUNT_OF(boxes) - 1); world->rank && cuts > 0; cuts--) {
        size_t i = random_below(&world->random, count), axis = random_below(&world->random, world->rank);
        uint64_t cut = random_below(&world->random, boxes[i].extent[axis] + 1);
        boxes[count] = boxes[i];
        boxes[count++].extent[axis] = cut;
        boxes[i].start[axis] += cut;
        boxes[i].extent[axis] -= cut;
        if (cut == 0 || boxes[i].extent[axis] == 0)
            break;
    }
    for (size_t i = 0; i < count; i++)
        pieces[i] = scatter(world, plain, (Box){boxes[i].start, boxes[i].extent});
    const Tensor *tensor;
    ok(tensor_from_pieces(world->arena, plain.dtype, world->shape, world->rank, pieces, count, &tensor));
    return tensor;
}

typedef struct {
    Grid grid;
    unsigned rank;
    uint64_t cell_shape[RANK], counts[RANK], owner, decodings;
    Piece *pieces;
} TestGrid;

typedef struct {
    TestGrid *grid;
    const Source *source;
} Cell;

static Error *decode_cell(void *context, Reading *reading, uint8_t *out, size_t size) {
    (void)reading;
    Cell *cell = context;
    cell->grid->decodings++;
    memcpy(out, cell->source->data, size);
    return NULL;
}

static Error *visit_cell(const Grid *base, Reading *reading, const uint64_t *index, PieceSink *sink) {
    (void)reading;
    TestGrid *grid = (TestGrid *)base;
    uint64_t n = 0;
    for (unsigned axis = 0; axis < grid->rank; axis++)
        n = n * grid->counts[axis] + index[axis];
    Piece piece = grid->pieces[n];
    Cell cell = {grid, (const Source *)piece.bytes};
    DecodedBytes decoded = bytes_decoded("cell", piece.bytes->size, (CacheKey){grid->owner, n, 0}, decode_cell, &cell);
    if (base->is_decoded)
        piece.bytes = &decoded.bytes;
    return piece_sink_accept(sink, &piece);
}

static const Tensor *scatter_in_grid(World *world, Plain plain, const uint64_t *cell_shape, bool is_decoded) {
    TestGrid *grid = NEW(world->arena, TestGrid);
    *grid = (TestGrid){
        {grid->cell_shape, visit_cell, is_decoded, true}, world->rank, .owner = cache_new_owner(world->cache)};
    for (unsigned axis = 0; axis < world->rank; axis++) {
        grid->cell_shape[axis] = cell_shape ? cell_shape[axis] : 2 + random_below(&world->random, world->shape[axis]);
        ck_assert_uint_gt(grid->cell_shape[axis], 0);
        grid->counts[axis] = divide_up(world->shape[axis], grid->cell_shape[axis]);
    }
    grid->pieces = NEW_ARRAY(world->arena, Piece, volume(world, grid->counts));
    for (uint64_t n = 0, origin[RANK] = {0}, start[RANK] = {0}, place; n < volume(world, grid->counts); n++) {
        locate(world, (Box){origin, grid->counts}, n, start, &place);
        for (unsigned axis = 0; axis < world->rank; axis++)
            start[axis] *= grid->cell_shape[axis];
        grid->pieces[n] = scatter(world, plain, (Box){start, grid->cell_shape});
    }
    const Tensor *tensor;
    ok(tensor_from_grid(world->arena, plain.dtype, world->shape, world->rank, &grid->grid, &tensor));
    return tensor;
}

static const Tensor *scatter_somehow(World *world, Plain plain) {
    uint64_t kind = random_below(&world->random, 6);
    return kind < 2 ? scatter_in_grid(world, plain, NULL, kind) : scatter_in_pieces(world, plain);
}

static Plain plain_average(World *world, const Mix *mix, const Plain *terms) {
    Plain average = plain_new(world, mix->dtype);
    DType out = dtype_info(mix->dtype)->component;
    for (size_t i = 0; i < mix_size(mix, NULL) / dtype_size(out); i++) {
        double sum = -0.0;
        for (size_t term = 0; term < mix->term_count; term++) {
            DType in = dtype_info(terms[term].dtype)->component;
            sum += mix->weights[term] * dtype_load(in, terms[term].data + i * dtype_size(in));
        }
        dtype_store(out, sum / mix->divisor, average.data + i * dtype_size(out));
    }
    return average;
}

static void check_random_range(World *world, const Mix *mix, Plain expected) {
    Random *random = &world->random;
    uint64_t start[RANK] = {0}, extent[RANK] = {0}, kind = random_below(random, 3);
    for (unsigned axis = 0; axis < world->rank; axis++) {
        start[axis] = kind ? random_below(random, world->shape[axis]) : 0;
        uint64_t room = world->shape[axis] - start[axis];
        extent[axis] = kind ? 1 + random_below(random, kind == 1 ? room : room + 3) : room;
    }
    Box box = {start, extent};
    size_t size = dtype_size(mix->dtype);
    uint64_t total = volume(world, extent), first = random_below(random, 3) ? random_below(random, total) : 0;
    uint64_t count = random_below(random, 3) ? 1 + random_below(random, total - first) : total - first;
    uint8_t *out = malloc(count * size), zeros[16] = {0};
    ck_assert_ptr_nonnull(out);
    memset(out, 0xAA, count * size);
    AUTO(fetch) Fetch *fetch = fetch_new(world->cache);
    mix_advise(mix, fetch_advisor(fetch), kind ? &box : NULL, first * size, count * size);
    if (mix->op == MIX_COPY && kind == 1)
        ok(tensor_read(mix->terms[0], world->reading, &box, first * size, count * size, out));
    else
        ok(mix_compute(mix, world->kernel, world->reading, kind ? &box : NULL, first * size, count * size, out));
    for (uint64_t n = 0, index[RANK], place; n < count; n++) {
        const uint8_t *wanted = locate(world, box, first + n, index, &place) ? expected.data + place * size : zeros;
        if (memcmp(out + n * size, wanted, size) != 0)
            ck_abort_msg("element %llu differs", (unsigned long long)(first + n));
    }
    free(out);
    ck_assert(mix_size(mix, &box) == total * size && mix_block_size(mix, &box) % size == 0);
}

static void check_reads_as(World *world, const Tensor *tensor, Plain plain) {
    Mix mix = {.op = MIX_COPY, .dtype = plain.dtype, .term_count = 1, .terms = &tensor};
    for (int i = 0; i < 6; i++)
        check_random_range(world, &mix, plain);
}

START_TEST(any_layout_reads_as_its_plain_array) {
    static const DType dtypes[] = {DTYPE_U8, DTYPE_BF16, DTYPE_F32, DTYPE_I64, DTYPE_C32, DTYPE_C64, DTYPE_C128};
    for (uint64_t seed = 0; seed < 1000; seed++) {
        AUTO(world) World world = world_new(seed);
        Plain plain = plain_new(&world, RANDOM_ITEM(&world.random, dtypes));
        check_reads_as(&world, scatter_somehow(&world, plain), plain);
    }
}
END_TEST

static void check_average(World *world, size_t term_count, const DType dtypes[4]) {
    Plain plains[TERMS];
    const Tensor *terms[TERMS];
    double weights[TERMS] = {1, 0.3, -2, 0.5};
    for (size_t term = 0; term < term_count; term++) {
        plains[term] = plain_new(world, dtypes[random_below(&world->random, 4)]);
        terms[term] = scatter_somehow(world, plains[term]);
    }
    Mix mix = {.dtype = dtypes[random_below(&world->random, 4)],
               .term_count = term_count,
               .terms = terms,
               .weights = weights,
               .divisor = 3,
               .non_finite = NON_FINITE_ALLOW};
    Plain expected = plain_average(world, &mix, plains);
    for (int i = 0; i < 6; i++)
        check_random_range(world, &mix, expected);
}

START_TEST(terms_of_differing_layouts_average_by_index) {
    static const DType real[] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32, DTYPE_F64};
    static const DType complex[] = {DTYPE_C32, DTYPE_C64, DTYPE_C64, DTYPE_C128};
    for (uint64_t seed = 0; seed < 600; seed++) {
        AUTO(world) World world = world_new(seed);
        check_average(&world, 1 + seed % TERMS, seed % 5 ? real : complex);
    }
}
END_TEST

START_TEST(ranges_larger_than_the_scratch_are_done_in_tiles) {
    static const DType wide[] = {DTYPE_C128, DTYPE_C128, DTYPE_C128, DTYPE_C128};
    for (uint64_t seed = 0; seed < 4; seed++) {
        AUTO(world) World world = world_of_matrix(401, 503);
        world.random.state = seed;
        check_average(&world, TERMS, wide);
    }
}
END_TEST

START_TEST(slices_join_back_into_the_whole) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        AUTO(world) World world = world_new(seed);
        if (world.rank == 0)
            continue;
        Plain plain = plain_new(&world, DTYPE_F32);
        const Tensor *whole = scatter_in_pieces(&world, plain), *parts[2], *joined;
        unsigned axis = random_below(&world.random, world.rank);
        uint64_t cut = random_below(&world.random, world.shape[axis] + 1);
        ok(tensor_slice(world.arena, whole, axis, 0, cut, &parts[0]));
        ok(tensor_slice(world.arena, whole, axis, cut, world.shape[axis] - cut, &parts[1]));
        ok(tensor_join(world.arena, parts, 2, axis, &joined));
        ck_assert(parts[0]->shape[axis] == cut && tensor_same_shape(joined, whole));
        check_reads_as(&world, joined, plain);
        refused(tensor_slice(world.arena, whole, axis, 1, world.shape[axis], &joined), "passes the end");
    }
}
END_TEST

START_TEST(each_chunk_is_decoded_once_without_a_cache) {
    AUTO(world) World world = world_of_matrix(700, 900);
    uint64_t cell_shape[RANK] = {300, 400};
    Plain plains[] = {plain_new(&world, DTYPE_F64), plain_new(&world, DTYPE_F64)};
    const Tensor *terms[] = {scatter_in_grid(&world, plains[0], cell_shape, true),
                             scatter_in_grid(&world, plains[1], cell_shape, true)};
    Mix mix = {.dtype = DTYPE_F64,
               .term_count = 2,
               .terms = terms,
               .weights = (double[]){1, 1},
               .divisor = 2,
               .non_finite = NON_FINITE_ALLOW};
    uint64_t size = mix_size(&mix, NULL), block = mix_block_size(&mix, NULL);
    uint8_t *out = NEW_ARRAY(world.arena, uint8_t, size);
    for (uint64_t at = 0; at < size; at += block)
        ok(mix_compute(&mix, world.kernel, world.reading, NULL, at, min_u64(block, size - at), out + at));
    ck_assert(memcmp(out, plain_average(&world, &mix, plains).data, size) == 0);
    ck_assert_uint_eq(((const TestGrid *)terms[0]->grid)->decodings, 9);
    ck_assert_uint_eq(((const TestGrid *)terms[1]->grid)->decodings, 9);
}
END_TEST

static const Tensor *strided(World *world, DType dtype, const Source *source, const uint64_t *stride, unsigned flags) {
    Piece piece = {{NULL, world->shape}, stride, &source->bytes, 0, flags};
    const Tensor *tensor;
    ok(tensor_from_pieces(world->arena, dtype, world->shape, world->rank, &piece, 1, &tensor));
    return tensor;
}

START_TEST(reads_are_few_and_small) {
    AUTO(world) World world = world_of_matrix(512, 64);
    Source *left = source_new(&world, 512 * 128, false), *lender = source_new(&world, 512 * 128, true);
    Source *sparse = source_new(&world, 512 * 32 * KIB, false);
    const Tensor *parts[] = {strided(&world, DTYPE_F16, left, NULL, 0), strided(&world, DTYPE_F16, lender, NULL, 0)};
    const Tensor *joined, *rows = strided(&world, DTYPE_F16, sparse, (uint64_t[]){32 * KIB, 2}, 0);
    uint8_t *out = NEW_ARRAY(world.arena, uint8_t, 512 * 256);
    Mix mix = {.dtype = DTYPE_F16,
               .term_count = 2,
               .terms = parts,
               .weights = (double[]){1, 1},
               .divisor = 2,
               .non_finite = NON_FINITE_ALLOW};
    ok(mix_compute(&mix, world.kernel, world.reading, NULL, 10, 5000, out));
    ck_assert(left->reads == 1 && left->bytes_read == 5000 && lender->reads == 0);
    ck_assert_uint_eq(mix_block_size(&mix, NULL), MIX_BLOCK_BYTES);

    ok(tensor_join(world.arena, parts, 2, 1, &joined));
    ok(tensor_read(joined, world.reading, NULL, 10, joined->size - 20, out));
    ck_assert_uint_le(left->reads, 1 + 3);
    ok(tensor_read(rows, world.reading, NULL, 0, rows->size, out));
    ck_assert(sparse->reads == 512 && sparse->bytes_read == rows->size);

    parts[1] = strided(&world, DTYPE_F16, left, (uint64_t[]){2, 1024}, 0);
    ck_assert_uint_gt(mix_block_size(&mix, NULL), MIX_BLOCK_BYTES);
}
END_TEST

START_TEST(zero_strides_repeat_and_integers_negate) {
    AUTO(world) World world = world_of_matrix(2, 3);
    for (int lends = 0; lends < 2; lends++) {
        Source *source = source_new(&world, 3, lends);
        memcpy(source->data, (int8_t[]){1, 2, 3}, 3);
        int8_t out[6];
        ok(tensor_read(strided(&world, DTYPE_I8, source, (uint64_t[]){0, 1}, 0), world.reading, NULL, 0, 6, out));
        ck_assert_mem_eq(out, "\1\2\3\1\2\3", 6);
        ok(tensor_read(strided(&world, DTYPE_I8, source, (uint64_t[]){1, 0}, 0), world.reading, NULL, 0, 6, out));
        ck_assert_mem_eq(out, "\1\1\1\2\2\2", 6);
        const Tensor *negated = strided(&world, DTYPE_I8, source, (uint64_t[]){0, 0}, PIECE_NEGATE);
        ok(tensor_read(negated, world.reading, NULL, 0, 6, out));
        ck_assert_mem_eq(out, "\xFF\xFF\xFF\xFF\xFF\xFF", 6);
    }
}
END_TEST

static Error *mix_integers(MixOp op, DType dtype, int64_t a, uint8_t b, int64_t *result) {
    AUTO(world) World world = world_new(0);
    const Tensor *terms[2];
    ok(tensor_contiguous(world.arena, DTYPE_I64, NULL, 0, bytes_memory(world.arena, "a", &a, 8), 0, &terms[0]));
    ok(tensor_contiguous(world.arena, DTYPE_U8, NULL, 0, bytes_memory(world.arena, "b", &b, 1), 0, &terms[1]));
    Mix mix = {.op = op, .dtype = dtype, .term_count = 2, .terms = terms};
    *result = 0;
    return mix_compute(&mix, world.kernel, world.reading, NULL, 0, dtype_size(dtype), result);
}

START_TEST(integers_sum_and_round_down_or_overflow) {
    int64_t result;
    ok(mix_integers(MIX_INTEGER_SUM, DTYPE_I64, (1LL << 60) + 1, 200, &result));
    ck_assert_int_eq(result, (1LL << 60) + 201);
    ok(mix_integers(MIX_INTEGER_MEAN, DTYPE_I64, -5, 2, &result));
    ck_assert_int_eq(result, -2);
    ok(mix_integers(MIX_INTEGER_MEAN, DTYPE_I64, INT64_MAX, 2, &result));
    ck_assert_int_eq(result, 1LL << 62);
    refused(mix_integers(MIX_INTEGER_SUM, DTYPE_I64, INT64_MAX, 1, &result), "overflows int64");
    refused(mix_integers(MIX_INTEGER_SUM, DTYPE_U8, 56, 200, &result), "overflows uint8");
    refused(mix_integers(MIX_INTEGER_MEAN, DTYPE_U64, -1, 0, &result), "overflows uint64");
}
END_TEST

START_TEST(narrow_and_empty_tensors_are_copied) {
    AUTO(world) World world = world_new(0);
    const Bytes *bytes = bytes_memory(world.arena, "six", "abcdef", 6);
    const Tensor *tensor, *other;
    char out[2];
    ok(tensor_contiguous(world.arena, DTYPE_F6_E2M3, (uint64_t[]){2, 2}, 2, bytes, 3, &tensor));
    Mix mix = {.op = MIX_COPY, .dtype = DTYPE_F6_E2M3, .term_count = 1, .terms = &tensor};
    ok(mix_compute(&mix, world.kernel, world.reading, NULL, 1, 2, out));
    ck_assert(mix_size(&mix, NULL) == 3 && memcmp(out, "ef", 2) == 0);
    refused(tensor_slice(world.arena, tensor, 0, 0, 1, &other), "cannot be split");
    refused(tensor_contiguous(world.arena, DTYPE_F4, (uint64_t[]){3}, 1, bytes, 0, &other), "whole bytes");
    refused(tensor_contiguous(world.arena, DTYPE_F4, (uint64_t[]){14}, 1, bytes, 0, &other), "passes the end");

    ok(tensor_contiguous(world.arena, DTYPE_F32, (uint64_t[]){1ULL << 62, 0}, 2, bytes, 6, &tensor));
    mix.dtype = DTYPE_F32;
    ck_assert(tensor->size == 0 && mix_size(&mix, NULL) == 0);
    ok(mix_compute(&mix, world.kernel, world.reading, NULL, 0, 0, out));
    refused(mix_compute(&mix, world.kernel, world.reading, NULL, 0, 4, out), "inside it");
}
END_TEST

START_TEST(gaps_overlaps_and_overruns_are_refused) {
    enum { SIDE = 300, COUNT = SIDE * SIDE };
    AUTO(world) World world = world_of_matrix(SIDE, SIDE);
    const Bytes *bytes = bytes_memory(world.arena, "four", "abcd", 4);
    Piece *pieces = NEW_ARRAY(world.arena, Piece, COUNT);
    uint64_t *starts = NEW_ARRAY(world.arena, uint64_t, 2 * COUNT), one[] = {1, 1};
    for (size_t i = 0; i < COUNT; i++) {
        starts[2 * i] = i % SIDE;
        starts[2 * i + 1] = i / SIDE;
        pieces[i] = (Piece){.box = {&starts[2 * i], one}, .bytes = bytes};
    }
    const Tensor *tensor;
    ok(tensor_from_pieces(world.arena, DTYPE_F32, world.shape, 2, pieces, COUNT, &tensor));
    refused(tensor_from_pieces(world.arena, DTYPE_F32, world.shape, 2, pieces, COUNT - 1, &tensor), "gap");
    // Every row and column still holds the right number of elements.
    pieces[0].box = pieces[1].box;
    pieces[SIDE + 1].box = pieces[SIDE].box;
    refused(tensor_from_pieces(world.arena, DTYPE_F32, world.shape, 2, pieces, COUNT, &tensor), "overlap");
    refused(tensor_from_pieces(world.arena, DTYPE_F32, one, 2, pieces, 1, &tensor), "outside");

    refused(tensor_contiguous(world.arena, DTYPE_F32, one, 2, bytes, 1, &tensor), "passes the end of four");
    refused(tensor_contiguous(world.arena, DTYPE_F32, one, 2, bytes, UINT64_MAX, &tensor), "passes the end");
    Piece wrapping = {.box.extent = (uint64_t[]){3}, .stride = (uint64_t[]){1ULL << 63}, .bytes = bytes};
    refused(tensor_from_pieces(world.arena, DTYPE_U8, wrapping.box.extent, 1, &wrapping, 1, &tensor), "strides");
    uint64_t size, huge[MAX_RANK + 1] = {1ULL << 32, 1ULL << 32};
    refused(shape_size(DTYPE_U8, huge, 2, &size), "too large");
    refused(shape_size(DTYPE_U8, huge, MAX_RANK + 1, &size), "limit is 32");
}
END_TEST

START_TEST(only_the_same_elements_are_the_same_tensor) {
    AUTO(world) World world = world_of_matrix(3, 3);
    Source *source = source_new(&world, 9, true);
    const Tensor *tensor = strided(&world, DTYPE_U8, source, NULL, 0);
    const Tensor *twin = strided(&world, DTYPE_U8, source, (uint64_t[]){3, 1}, 0);
    ck_assert(tensor_same(tensor, twin) && tensor_hash(tensor) == tensor_hash(twin));
    ck_assert(!tensor_same(tensor, strided(&world, DTYPE_U8, source, (uint64_t[]){1, 3}, 0)));
    ck_assert(!tensor_same(tensor, strided(&world, DTYPE_U8, source, NULL, PIECE_NEGATE)));
    ck_assert(!tensor_same(tensor, strided(&world, DTYPE_I8, source, NULL, 0)));
    ck_assert(!tensor_same(tensor, strided(&world, DTYPE_U8, source_new(&world, 9, true), NULL, 0)));
}
END_TEST

UNIT_MAIN(any_layout_reads_as_its_plain_array, terms_of_differing_layouts_average_by_index,
          ranges_larger_than_the_scratch_are_done_in_tiles, slices_join_back_into_the_whole,
          each_chunk_is_decoded_once_without_a_cache, reads_are_few_and_small, zero_strides_repeat_and_integers_negate,
          integers_sum_and_round_down_or_overflow, narrow_and_empty_tensors_are_copied,
          gaps_overlaps_and_overruns_are_refused, only_the_same_elements_are_the_same_tensor)

/* Making, cutting, joining and comparing tensors. No element is read here. */
#include "core/base/map.h"
#include "core/base/text.h"
#include "core/tensor/gather.h"

#include <stdlib.h>
#include <string.h>

static const uint64_t ORIGIN[MAX_RANK];

static bool is_empty(const uint64_t *extent, unsigned rank) {
    for (unsigned axis = 0; axis < rank; axis++)
        if (extent[axis] == 0)
            return true;
    return false;
}

static bool same_numbers(const uint64_t *a, const uint64_t *b, unsigned rank) {
    return rank == 0 || memcmp(a, b, rank * sizeof *a) == 0;
}

static const uint64_t *copy_numbers(Arena *arena, const uint64_t *numbers, unsigned rank) {
    return !numbers || same_numbers(numbers, ORIGIN, rank) ? ORIGIN
                                                           : arena_copy(arena, numbers, rank * sizeof *numbers);
}

Error *shape_size(DType dtype, const uint64_t *shape, unsigned rank, uint64_t *size) {
    if (rank > MAX_RANK)
        return error_new("it has %u dimensions, and the limit is %d", rank, MAX_RANK);
    WideInteger bits = is_empty(shape, rank) ? 0 : dtype_info(dtype)->bits;
    for (unsigned axis = 0; axis < rank; axis++) {
        if (shape[axis] > INT64_MAX || (bits *= shape[axis]) > (WideInteger)MAX_FILE_BYTES * 8)
            return error_new("its shape is too large: the limit is 2^60 bytes");
    }
    if (bits % 8)
        return error_new("its %s elements do not fill whole bytes", dtype_info(dtype)->name);
    *size = (uint64_t)(bits / 8);
    return NULL;
}

const char *shape_to_string(Arena *arena, const uint64_t *shape, unsigned rank) {
    Text text = {.arena = arena};
    text_add(&text, "[");
    for (unsigned axis = 0; axis < rank; axis++)
        text_format(&text, "%s%llu", axis ? ", " : "", (unsigned long long)shape[axis]);
    text_add(&text, "]");
    return text_string(&text);
}

static Error *check_span(const Piece *piece, uint64_t span) {
    if (range_within(piece->offset, span, piece->bytes->size))
        return NULL;
    return error_new("its data passes the end of %s: %llu bytes at offset %llu, of %llu", piece->bytes->name,
                     (unsigned long long)span, (unsigned long long)piece->offset,
                     (unsigned long long)piece->bytes->size);
}

Error *piece_check_bounds(const Piece *piece, unsigned rank, size_t size) {
    uint64_t span = size, reach;
    for (unsigned axis = 0; axis < rank; axis++)
        if (!checked_multiply(piece->box.extent[axis] - 1, piece->stride[axis], &reach) ||
            !checked_add(span, reach, &span))
            return error_new("its strides pass the end of %s", piece->bytes->name);
    return check_span(piece, span);
}

static Error *tensor_new(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, Tensor **tensor) {
    uint64_t size = 0;
    TRY(shape_size(dtype, shape, rank, &size));
    *tensor = NEW(arena, Tensor);
    **tensor = (Tensor){.dtype = dtype, .rank = rank, .shape = copy_numbers(arena, shape, rank), .size = size};
    return NULL;
}

/* Axes of one element get the stride of C order, so that equal layouts compare equal. */
static Error *piece_copy(Arena *arena, const Tensor *tensor, const Piece *piece, Piece *copy) {
    unsigned rank = tensor->rank;
    size_t size = dtype_size(tensor->dtype);
    Region region;
    region_of_box(&region, &piece->box, NULL, rank);
    if (!region_within(&region, (Box){NULL, tensor->shape}))
        return error_new("a piece of %s at %s lies outside its shape, %s", shape_to_string(arena, region.extent, rank),
                         shape_to_string(arena, region.start, rank), shape_to_string(arena, tensor->shape, rank));
    uint64_t stride[MAX_RANK];
    extent_strides(region.extent, rank, size, stride);
    for (unsigned axis = 0; piece->stride && axis < rank; axis++)
        if (region.extent[axis] > 1)
            stride[axis] = piece->stride[axis];

    bool is_whole = same_numbers(region.extent, tensor->shape, rank);
    *copy = *piece;
    copy->box.start = copy_numbers(arena, region.start, rank);
    copy->box.extent = is_whole ? tensor->shape : copy_numbers(arena, region.extent, rank);
    copy->stride = copy_numbers(arena, stride, rank);
    if (size > 0)
        return piece_check_bounds(copy, rank, size);
    if (!is_whole || copy->stride != ORIGIN || piece->flags)
        return error_new("a %s tensor cannot be split or strided", dtype_info(tensor->dtype)->name);
    return check_span(copy, tensor->size);
}

static int compare_starts(const void *a, const void *b, void *rank) {
    const uint64_t *left = ((const Piece *)a)->box.start, *right = ((const Piece *)b)->box.start;
    for (unsigned axis = 0; axis < *(unsigned *)rank; axis++)
        if (left[axis] != right[axis])
            return left[axis] < right[axis] ? -1 : 1;
    return 0;
}

Error *tensor_from_pieces(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Piece *pieces,
                          size_t piece_count, const Tensor **tensor) {
    Tensor *made;
    TRY(tensor_new(arena, dtype, shape, rank, &made));
    Piece *copies = NEW_ARRAY(arena, Piece, piece_count);
    for (size_t i = 0; i < piece_count; i++) {
        if (is_empty(pieces[i].box.extent, rank))
            continue;
        TRY(piece_copy(arena, made, &pieces[i], &copies[made->piece_count++]));
        made->tallest = max_u64(made->tallest, rank ? pieces[i].box.extent[0] : 1);
    }
    TRY(pieces_check_cover(copies, made->piece_count, made->shape, rank));
    qsort_r(copies, made->piece_count, sizeof *copies, compare_starts, &rank);
    made->pieces = copies;
    *tensor = made;
    return NULL;
}

Error *tensor_contiguous(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Bytes *bytes,
                         uint64_t offset, const Tensor **tensor) {
    Piece piece = {.box.extent = shape, .bytes = bytes, .offset = offset};
    return tensor_from_pieces(arena, dtype, shape, rank, &piece, 1, tensor);
}

Error *tensor_from_grid(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Grid *grid,
                        const Tensor **tensor) {
    Tensor *made;
    TRY(tensor_new(arena, dtype, shape, rank, &made));
    if (dtype_size(dtype) == 0)
        return error_new("a %s tensor cannot be split into chunks", dtype_info(dtype)->name);
    if (made->size > 0 && is_empty(grid->cell_shape, rank))
        return error_new("its chunks are empty");
    uint64_t cell_size;
    TRY_IN(shape_size(dtype, grid->cell_shape, rank, &cell_size), "a chunk");
    made->grid = grid;
    *tensor = made;
    return NULL;
}

static Error *check_cuttable(const Tensor *tensor, unsigned axis) {
    if (axis >= tensor->rank)
        return error_new("a tensor of %u dimensions has no dimension %u", tensor->rank, axis);
    if (tensor->grid)
        return error_new("a chunked array cannot be split or joined; export it as safetensors first");
    if (dtype_size(tensor->dtype) == 0)
        return error_new("a %s tensor cannot be split or joined", dtype_info(tensor->dtype)->name);
    return NULL;
}

/* The numbers with one of them replaced. */
static const uint64_t *numbers_with(Arena *arena, const uint64_t *numbers, unsigned rank, unsigned axis,
                                    uint64_t value) {
    uint64_t *copy = arena_copy(arena, numbers, rank * sizeof *numbers);
    copy[axis] = value;
    return copy;
}

Error *tensor_slice(Arena *arena, const Tensor *whole, unsigned axis, uint64_t start, uint64_t length,
                    const Tensor **slice) {
    TRY(check_cuttable(whole, axis));
    unsigned rank = whole->rank;
    if (!range_within(start, length, whole->shape[axis]))
        return error_new("a slice of %llu at %llu passes the end of dimension %u of %s", (unsigned long long)length,
                         (unsigned long long)start, axis, shape_to_string(arena, whole->shape, rank));
    AUTO(arena) Arena *scratch = arena_new();
    VEC(Piece) pieces = {0};
    for (size_t i = 0; i < whole->piece_count; i++) {
        Piece piece = whole->pieces[i];
        uint64_t from = max_u64(start, piece.box.start[axis]);
        uint64_t to = min_u64(start + length, piece.box.start[axis] + piece.box.extent[axis]);
        if (from >= to)
            continue;
        piece.offset += (from - piece.box.start[axis]) * piece.stride[axis];
        piece.box.start = numbers_with(scratch, piece.box.start, rank, axis, from - start);
        piece.box.extent = numbers_with(scratch, piece.box.extent, rank, axis, to - from);
        VEC_PUSH(scratch, &pieces, piece);
    }
    const uint64_t *shape = numbers_with(scratch, whole->shape, rank, axis, length);
    return tensor_from_pieces(arena, whole->dtype, shape, rank, pieces.items, pieces.count, slice);
}

static Error *check_joinable(Arena *arena, const Tensor *first, const Tensor *part, unsigned axis) {
    TRY(check_cuttable(part, axis));
    bool fits = part->dtype == first->dtype && part->rank == first->rank;
    for (unsigned i = 0; fits && i < part->rank; i++)
        fits = i == axis || part->shape[i] == first->shape[i];
    if (fits)
        return NULL;
    return error_new("cannot join %s %s and %s %s on dimension %u", dtype_info(first->dtype)->name,
                     shape_to_string(arena, first->shape, first->rank), dtype_info(part->dtype)->name,
                     shape_to_string(arena, part->shape, part->rank), axis);
}

Error *tensor_join(Arena *arena, const Tensor *const *parts, size_t count, unsigned axis, const Tensor **joined) {
    if (count == 0)
        return error_new("there is nothing to join");
    AUTO(arena) Arena *scratch = arena_new();
    VEC(Piece) pieces = {0};
    unsigned rank = parts[0]->rank;
    uint64_t length = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(check_joinable(scratch, parts[0], parts[i], axis));
        for (size_t j = 0; j < parts[i]->piece_count; j++) {
            Piece piece = parts[i]->pieces[j];
            piece.box.start = numbers_with(scratch, piece.box.start, rank, axis, length + piece.box.start[axis]);
            VEC_PUSH(scratch, &pieces, piece);
        }
        if (!checked_add(length, parts[i]->shape[axis], &length))
            return error_new("the joined shape is too large");
    }
    const uint64_t *shape = numbers_with(scratch, parts[0]->shape, rank, axis, length);
    return tensor_from_pieces(arena, parts[0]->dtype, shape, rank, pieces.items, pieces.count, joined);
}

bool tensor_same_shape(const Tensor *a, const Tensor *b) {
    return a->rank == b->rank && same_numbers(a->shape, b->shape, a->rank);
}

static bool piece_same(const Piece *a, const Piece *b, unsigned rank) {
    return a->bytes == b->bytes && a->offset == b->offset && a->flags == b->flags &&
           same_numbers(a->box.start, b->box.start, rank) && same_numbers(a->box.extent, b->box.extent, rank) &&
           same_numbers(a->stride, b->stride, rank);
}

bool tensor_same(const Tensor *a, const Tensor *b) {
    if (a == b)
        return true;
    /* Empty tensors share no element, so nothing ties them. */
    if (a->size == 0 || a->dtype != b->dtype || !tensor_same_shape(a, b) || a->grid != b->grid ||
        a->piece_count != b->piece_count)
        return false;
    for (size_t i = 0; i < a->piece_count; i++)
        if (!piece_same(&a->pieces[i], &b->pieces[i], a->rank))
            return false;
    return true;
}

uint64_t tensor_hash(const Tensor *tensor) {
    uint64_t facts[] = {tensor->dtype,
                        hash_bytes(tensor->shape, tensor->rank * sizeof *tensor->shape),
                        tensor->size ? (uintptr_t)tensor->grid : (uintptr_t)tensor,
                        0,
                        0,
                        0};
    for (size_t i = 0; i < tensor->piece_count; i++) {
        const Piece *piece = &tensor->pieces[i];
        facts[2] = hash_bytes(facts, sizeof facts);
        facts[3] = (uintptr_t)piece->bytes;
        facts[4] = piece->offset;
        facts[5] = hash_bytes(piece->stride, tensor->rank * sizeof *piece->stride);
    }
    return hash_bytes(facts, sizeof facts);
}

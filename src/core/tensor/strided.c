#include "core/tensor/strided.h"

#include <string.h>

#define BLOCK 32
#define MAX_ELEMENT_BYTES 16
#define SPAN_BYTES (512 * KIB)
/* A read costs about as much as copying this many bytes that are not wanted. */
#define READ_COST_BYTES (8 * KIB)

void strided_init(Strided *copy, const Region *region, size_t size, const uint64_t *from, const uint64_t *to) {
    copy->size = size;
    copy->rank = 0;
    for (unsigned i = 0; i < region->rank; i++) {
        Axis axis = {region->extent[i], from[i], to[i]};
        if (axis.extent == 1)
            continue;
        Axis *outer = copy->rank ? &copy->axes[copy->rank - 1] : NULL;
        if (outer && outer->from == axis.from * axis.extent && outer->to == axis.to * axis.extent)
            *outer = (Axis){outer->extent * axis.extent, axis.from, axis.to};
        else
            copy->axes[copy->rank++] = axis;
    }
    if (copy->rank == 0)
        copy->axes[copy->rank++] = (Axis){1, size, size};
}

uint64_t strided_span(const Strided *copy) {
    uint64_t span = copy->size;
    for (unsigned i = 0; i < copy->rank; i++)
        span += (copy->axes[i].extent - 1) * copy->axes[i].from;
    return span;
}

uint64_t strided_bytes(const Strided *copy) {
    uint64_t bytes = copy->size;
    for (unsigned i = 0; i < copy->rank; i++)
        bytes *= copy->axes[i].extent;
    return bytes;
}

static inline void copy_elements(Axis axis, size_t size, const uint8_t *from, uint8_t *to) {
    for (uint64_t i = 0; i < axis.extent; i++)
        memcpy(to + i * axis.to, from + i * axis.from, size);
}

/* Constant sizes turn each memcpy into one move. */
static void copy_line(Axis axis, size_t size, const uint8_t *from, uint8_t *to) {
    if (axis.from == size && axis.to == size)
        memcpy(to, from, axis.extent * size);
    else if (size == 2)
        copy_elements(axis, 2, from, to);
    else if (size == 4)
        copy_elements(axis, 4, from, to);
    else if (size == 8)
        copy_elements(axis, 8, from, to);
    else
        copy_elements(axis, size, from, to);
}

/* The source runs along rows, and the target along columns. Both usually have strides that are powers of two, whose
 * lines evict one another, so each block passes through a buffer and each line is touched once. */
static void copy_transposed(Axis rows, Axis columns, size_t size, const uint8_t *from, uint8_t *to) {
    uint8_t block[BLOCK * BLOCK * MAX_ELEMENT_BYTES];
    for (uint64_t column = 0; column < columns.extent; column += BLOCK) {
        uint64_t width = min_u64(BLOCK, columns.extent - column);
        for (uint64_t row = 0; row < rows.extent; row += BLOCK) {
            uint64_t height = min_u64(BLOCK, rows.extent - row);
            for (uint64_t i = 0; i < width; i++)
                copy_line((Axis){height, rows.from, BLOCK * size}, size,
                          from + row * rows.from + (column + i) * columns.from, block + i * size);
            for (uint64_t i = 0; i < height; i++)
                copy_line((Axis){width, size, columns.to}, size, block + i * BLOCK * size,
                          to + (row + i) * rows.to + column * columns.to);
        }
    }
}

/* across is the axis that is transposed with the last, or the last itself. */
static void copy_from_axis(const Strided *copy, unsigned i, unsigned across, const uint8_t *from, uint8_t *to) {
    Axis axis = copy->axes[i];
    if (i + 1 < copy->rank) {
        for (uint64_t n = 0; n < (i == across ? 1 : axis.extent); n++)
            copy_from_axis(copy, i + 1, across, from + n * axis.from, to + n * axis.to);
    } else if (i == across) {
        copy_line(axis, copy->size, from, to);
    } else {
        copy_transposed(copy->axes[across], axis, copy->size, from, to);
    }
}

void strided_copy(const Strided *copy, const uint8_t *from, uint8_t *to) {
    unsigned across = copy->rank - 1;
    for (unsigned i = 0; i + 1 < copy->rank; i++)
        if (copy->axes[i].from > 0 && copy->axes[i].from < copy->axes[across].from)
            across = i;
    copy_from_axis(copy, 0, across, from, to);
}

static bool is_one_run(const Strided *copy) {
    uint64_t step = copy->size;
    for (unsigned i = copy->rank; i-- > 0; step *= copy->axes[i].extent)
        if (copy->axes[i].extent > 1 && (copy->axes[i].from != step || copy->axes[i].to != step))
            return false;
    return true;
}

/* Whether one read of the span is cheaper than a read for each run. */
static bool is_dense(const Strided *copy, uint64_t span) {
    uint64_t bytes = strided_bytes(copy), run = copy->size;
    for (unsigned i = copy->rank; i-- > 0;)
        if (copy->axes[i].from == run)
            run *= copy->axes[i].extent;
    return span <= bytes + bytes / run * READ_COST_BYTES;
}

static Axis *widest_axis(Strided *copy) {
    Axis *widest = &copy->axes[0];
    for (Axis *axis = widest; axis < copy->axes + copy->rank; axis++)
        if (axis->extent > 1 && (widest->extent == 1 || axis->from > widest->from))
            widest = axis;
    return widest;
}

/* Halves the copy until each part is one run, or a dense span that fits the scratch buffer. */
static Error *read_halves(Strided *copy, const Bytes *bytes, Reading *reading, uint64_t offset, uint8_t *to) {
    uint64_t span = strided_span(copy);
    if (is_one_run(copy))
        return bytes_read(bytes, reading, offset, span, to);
    if (span <= SPAN_BYTES && is_dense(copy, span)) {
        uint8_t *buffer = reading_scratch(reading, SCRATCH_SPAN, span);
        if (!buffer)
            return error_no_memory();
        TRY(bytes_read(bytes, reading, offset, span, buffer));
        strided_copy(copy, buffer, to);
        return NULL;
    }
    Axis *axis = widest_axis(copy);
    uint64_t extent = axis->extent, half = extent / 2;
    axis->extent = half;
    TRY(read_halves(copy, bytes, reading, offset, to));
    axis->extent = extent - half;
    TRY(read_halves(copy, bytes, reading, offset + half * axis->from, to + half * axis->to));
    axis->extent = extent;
    return NULL;
}

Error *strided_read(const Strided *copy, const Bytes *bytes, Reading *reading, uint64_t offset, uint8_t *to) {
    const void *span = NULL;
    if (!is_one_run(copy))
        TRY(bytes_borrow(bytes, reading, offset, strided_span(copy), &span));
    if (span) {
        strided_copy(copy, span, to);
        return NULL;
    }
    Strided halves = *copy;
    return read_halves(&halves, bytes, reading, offset, to);
}

static void apply_to_element(const DTypeInfo *info, size_t width, unsigned flags, uint8_t *element) {
    for (size_t at = 0; at < info->bits / 8; at += width) {
        uint64_t value = load_little_endian(element + at, width);
        if (flags & PIECE_BIG_ENDIAN)
            value = __builtin_bswap64(value) >> (64 - 8 * width);
        bool negates = !!(flags & PIECE_NEGATE) != (at > 0 && (flags & PIECE_CONJUGATE));
        bool is_integer = info->kind == KIND_SIGNED || info->kind == KIND_UNSIGNED;
        if (negates && is_integer)
            value = -value;
        memcpy(element + at, &value, width);
        if (negates && !is_integer && info->kind != KIND_BOOL)
            element[at + width - 1] ^= 0x80;
    }
}

static void apply_from_axis(const Strided *copy, unsigned i, const DTypeInfo *info, unsigned flags, uint8_t *to) {
    size_t width = dtype_size(info->component);
    for (uint64_t n = 0; n < copy->axes[i].extent; n++, to += copy->axes[i].to) {
        if (i + 1 < copy->rank)
            apply_from_axis(copy, i + 1, info, flags, to);
        else
            apply_to_element(info, width, flags, to);
    }
}

void strided_apply_flags(const Strided *copy, DType dtype, unsigned flags, uint8_t *to) {
    if (flags)
        apply_from_axis(copy, 0, dtype_info(dtype), flags, to);
}

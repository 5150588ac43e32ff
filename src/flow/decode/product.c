/* The product of two factors, a panel at a time. Of a panel's right factor, one strip is widened at a time, so that it
 * stays in the CPU's nearest cache while every row takes its turn. */
#include "core/kernel/rows.h"
#include "core/kernel/tile_product.h"
#include "core/tensor/decoded.h"
#include "flow/decode/factors.h"

#include <string.h>

/* For the part of either factor that is held at once. */
#define PANEL_ELEMENTS (512 * KIB)
#define MOST_RANK (32 * KIB)
#define STRIP_ALIGNMENT 64

typedef struct {
    Decoder decoder;
    Product product;
    uint64_t rank, columns; /* of the result, seen as a matrix */
} Multiplier;

/* Rows and columns of the result, and the factors' values for them. */
typedef struct {
    uint64_t row, rows, column, columns;
    double *left; /* rows by rank */
    void *right;  /* rank by columns */
    DType right_dtype;
    double *spare;
    ProductRow *strip; /* rank of them */
} Panel;

static void transpose(const double *from, size_t rows, size_t columns, double *to) {
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            to[column * rows + row] = from[row * columns + column];
}

static Error *fill_transposed(const Multiplier *multiplier, Reading *reading, Panel *panel) {
    const Tensor *down = multiplier->product.down, *up = multiplier->product.up;
    uint64_t rank = multiplier->rank, width = tensor_element_count(down) / rank;
    for (uint64_t k = 0; k < rank; k++)
        TRY(tensor_read_values(down, reading, k * width + panel->row, panel->rows, panel->spare + k * panel->rows));
    transpose(panel->spare, rank, panel->rows, panel->left);
    TRY(tensor_read_values(up, reading, panel->column * rank, panel->columns * rank, panel->spare));
    transpose(panel->spare, panel->columns, rank, panel->right);
    panel->right_dtype = DTYPE_F64;
    return NULL;
}

static Error *fill_upright(const Multiplier *multiplier, Reading *reading, Panel *panel) {
    const Tensor *down = multiplier->product.down;
    size_t size = dtype_size(down->dtype), length = panel->columns * size;
    for (uint64_t k = 0; k < multiplier->rank; k++)
        TRY(tensor_read(down, reading, NULL, (k * multiplier->columns + panel->column) * size, length,
                        (uint8_t *)panel->right + k * length));
    panel->right_dtype = down->dtype;
    return tensor_read_values(multiplier->product.up, reading, panel->row * multiplier->rank,
                              panel->rows * multiplier->rank, panel->left);
}

static void fill_strip(const Multiplier *multiplier, const Panel *panel, uint64_t column, size_t width) {
    const RowKernel *kernel = row_kernel(multiplier->product.kernel);
    size_t size = dtype_size(panel->right_dtype);
    for (uint64_t k = 0; k < multiplier->rank; k++) {
        const uint8_t *input = (const uint8_t *)panel->right + (k * panel->columns + column) * size;
        kernel->load(panel->right_dtype, input, NULL, width, panel->strip[k]);
        if (width < PRODUCT_COLUMNS)
            memset(panel->strip[k] + width, 0, (PRODUCT_COLUMNS - width) * sizeof(double));
    }
}

static void add_scaled(const double *restrict sums, double scale, size_t count, double *restrict out) {
    /* Compilers make vector code of a loop whose length they know. */
    if (count == PRODUCT_COLUMNS)
        for (size_t j = 0; j < PRODUCT_COLUMNS; j++)
            out[j] += scale * sums[j];
    else
        for (size_t j = 0; j < count; j++)
            out[j] += scale * sums[j];
}

/* Adds the panel's part of elements [first, end) to out, which holds those. */
static void add_panel(const Multiplier *multiplier, const Panel *panel, uint64_t first, uint64_t end, double *out) {
    TileProduct multiply = tile_product_of(multiplier->product.kernel);
    for (uint64_t column = 0; column < panel->columns; column += PRODUCT_COLUMNS) {
        size_t width = min_u64(PRODUCT_COLUMNS, panel->columns - column);
        fill_strip(multiplier, panel, column, width);
        for (uint64_t row = 0; row < panel->rows; row += PRODUCT_ROWS) {
            const double *left[PRODUCT_ROWS];
            ProductRow sums[PRODUCT_ROWS];
            for (size_t i = 0; i < PRODUCT_ROWS; i++)
                left[i] = panel->left + min_u64(row + i, panel->rows - 1) * multiplier->rank;
            multiply(left, panel->strip, multiplier->rank, sums);
            for (size_t i = 0; i < min_u64(PRODUCT_ROWS, panel->rows - row); i++) {
                uint64_t origin = (panel->row + row + i) * multiplier->columns + panel->column + column;
                uint64_t from = max_u64(origin, first), to = min_u64(origin + width, end);
                if (from < to)
                    add_scaled(sums[i] + (from - origin), multiplier->product.scale, to - from, out + (from - first));
            }
        }
    }
}

static Error *start_sums(const Tensor *base, Reading *reading, uint64_t first, size_t count, double *out) {
    if (base)
        return tensor_read_values(base, reading, first, count, out);
    for (size_t i = 0; i < count; i++)
        out[i] = -0.0;
    return NULL;
}

static Error *decode_product(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Multiplier *multiplier = (const Multiplier *)decoder;
    uint64_t rank = multiplier->rank, columns = multiplier->columns, end = first + count;
    uint64_t first_row = first / columns, end_row = divide_up(end, columns), side = PANEL_ELEMENTS / rank;
    uint64_t left = min_u64(side, end_row - first_row) * rank, right = min_u64(side, columns) * rank;
    size_t size = rank * sizeof(ProductRow) + (left + right + max_u64(left, right)) * sizeof(double);
    uint8_t *buffer = reading_scratch(reading, SCRATCH_INPUTS, size + STRIP_ALIGNMENT);
    if (!buffer)
        return error_no_memory();
    Panel panel = {.strip = (ProductRow *)(buffer + -(uintptr_t)buffer % STRIP_ALIGNMENT)};
    panel.left = (double *)(panel.strip + rank);
    panel.right = panel.left + left;
    panel.spare = panel.left + left + right;

    TRY(start_sums(decoder->bulk, reading, first, count, out));
    bool is_one_row = first_row + 1 == end_row;
    uint64_t end_column = is_one_row ? (end - 1) % columns + 1 : columns;
    for (panel.row = first_row; panel.row < end_row; panel.row += side) {
        for (panel.column = is_one_row ? first % columns : 0; panel.column < end_column; panel.column += side) {
            panel.rows = min_u64(side, end_row - panel.row);
            panel.columns = min_u64(side, end_column - panel.column);
            TRY((multiplier->product.is_transposed ? fill_transposed : fill_upright)(multiplier, reading, &panel));
            add_panel(multiplier, &panel, first, end, out);
        }
    }
    return NULL;
}

Error *factors_multiply(Arena *arena, const Product *product, const Tensor *base, const uint64_t *shape, unsigned rank,
                        const Tensor **result) {
    Multiplier *multiplier = NEW(arena, Multiplier);
    *multiplier = (Multiplier){{.decode = decode_product, .bulk = base}, *product, product->down->shape[0], 0};
    if (multiplier->rank > MOST_RANK)
        return error_new("its rank is over the limit of 32,768");
    multiplier->columns = tensor_element_count(product->is_transposed ? product->up : product->down) / multiplier->rank;
    return tensor_decoded(arena, "a LoRA product", DTYPE_F64, shape, rank, &multiplier->decoder, result);
}

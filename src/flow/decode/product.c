/* A row of a product is a weighted sum of the rows of its right factor, which is what the kernels compute. */
#include "core/tensor/decoded.h"
#include "flow/decode/factors.h"

/* For the part of either factor that is held at once. */
#define PANEL_ELEMENTS (256 * KIB)

typedef struct {
    Decoder decoder;
    Product product;
    uint64_t rank, columns; /* of the result, seen as a matrix */
} Multiplier;

/* Rows and columns of the result, and the factors' values for them. */
typedef struct {
    uint64_t row, rows, column, columns;
    double *left;  /* rows by rank */
    double *right; /* rank by columns */
    double *spare;
    const void **inputs;
    DType *dtypes;
} Panel;

static void transpose(const double *from, size_t rows, size_t columns, double *to) {
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            to[column * rows + row] = from[row * columns + column];
}

/* Some columns of down, as rank by count. */
static Error *read_down(const Multiplier *multiplier, Reading *reading, uint64_t first, size_t count, double *out) {
    const Tensor *down = multiplier->product.down;
    uint64_t width = tensor_element_count(down) / multiplier->rank;
    if (count == width)
        return tensor_read_values(down, reading, 0, multiplier->rank * width, out);
    for (uint64_t k = 0; k < multiplier->rank; k++)
        TRY(tensor_read_values(down, reading, k * width + first, count, out + k * count));
    return NULL;
}

static Error *fill_panel(const Multiplier *multiplier, Reading *reading, const Panel *panel) {
    const Tensor *up = multiplier->product.up;
    uint64_t rank = multiplier->rank;
    if (!multiplier->product.is_transposed) {
        TRY(tensor_read_values(up, reading, panel->row * rank, panel->rows * rank, panel->left));
        return read_down(multiplier, reading, panel->column, panel->columns, panel->right);
    }
    TRY(read_down(multiplier, reading, panel->row, panel->rows, panel->spare));
    transpose(panel->spare, rank, panel->rows, panel->left);
    TRY(tensor_read_values(up, reading, panel->column * rank, panel->columns * rank, panel->spare));
    transpose(panel->spare, panel->columns, rank, panel->right);
    return NULL;
}

/* Adds the panel's part of elements [first, end) to out, which holds those. */
static void add_panel(const Multiplier *multiplier, const Panel *panel, uint64_t first, uint64_t end, double *out) {
    uint64_t rank = multiplier->rank;
    double scale = multiplier->product.scale;
    for (uint64_t i = 0; i < panel->rows; i++) {
        uint64_t origin = (panel->row + i) * multiplier->columns + panel->column;
        uint64_t from = max_u64(origin, first), to = min_u64(origin + panel->columns, end);
        if (from >= to)
            continue;
        for (uint64_t k = 0; k < rank; k++)
            panel->inputs[k] = panel->right + k * panel->columns + (from - origin);
        multiplier->product.kernel->mix(&(KernelJob){.term_count = rank,
                                                     .inputs = panel->inputs,
                                                     .dtypes = panel->dtypes,
                                                     .weights = panel->left + i * rank,
                                                     .divisor = 1,
                                                     .out_dtype = DTYPE_F64,
                                                     .out = panel->spare,
                                                     .count = to - from});
        for (uint64_t j = 0; j < to - from; j++)
            out[from - first + j] += scale * panel->spare[j];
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
    uint64_t side = max_u64(PANEL_ELEMENTS / rank, 1), room = side * rank;
    double *buffer =
        reading_scratch(reading, SCRATCH_INPUTS, 3 * room * sizeof(double) + rank * (sizeof(void *) + sizeof(DType)));
    if (!buffer)
        return error_no_memory();
    Panel panel = {.left = buffer, .right = buffer + room, .spare = buffer + 2 * room};
    panel.inputs = (const void **)(buffer + 3 * room);
    panel.dtypes = (DType *)(panel.inputs + rank);
    for (uint64_t k = 0; k < rank; k++)
        panel.dtypes[k] = DTYPE_F64;

    TRY(start_sums(decoder->bulk, reading, first, count, out));
    uint64_t end_row = divide_up(end, columns);
    bool is_one_row = first / columns + 1 == end_row;
    uint64_t end_column = is_one_row ? (end - 1) % columns + 1 : columns;
    for (panel.row = first / columns; panel.row < end_row; panel.row += side) {
        for (panel.column = is_one_row ? first % columns : 0; panel.column < end_column; panel.column += side) {
            panel.rows = min_u64(side, end_row - panel.row);
            panel.columns = min_u64(side, end_column - panel.column);
            TRY(fill_panel(multiplier, reading, &panel));
            add_panel(multiplier, &panel, first, end, out);
        }
    }
    return NULL;
}

Error *factors_multiply(Arena *arena, const Product *product, const Tensor *base, const uint64_t *shape, unsigned rank,
                        const Tensor **result) {
    Multiplier *multiplier = NEW(arena, Multiplier);
    *multiplier = (Multiplier){{.decode = decode_product, .bulk = base}, *product, product->down->shape[0], 0};
    if (multiplier->rank > PANEL_ELEMENTS)
        return error_new("its rank is over the limit of 262,144");
    multiplier->columns = tensor_element_count(product->is_transposed ? product->up : product->down) / multiplier->rank;
    return tensor_decoded(arena, "a LoRA product", DTYPE_F64, shape, rank, &multiplier->decoder, result);
}

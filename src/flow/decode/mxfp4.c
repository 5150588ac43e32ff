/* A group is 32 values in 16 bytes, the low nibble first, times 2^(scale - 127). A nibble is a sign and one of eight
 * magnitudes. Groups run along the rows of the stored matrix, whose transpose is shown. */
#include "core/tensor/decoded.h"
#include "flow/decode/codes.h"

#include <string.h>

enum { GROUP = 32, GROUP_BYTES = 16, SCALE_BIAS = 127, STEP_ROWS = 8192 };

static const double NIBBLES[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

typedef struct {
    Decoder decoder;
    const Tensor *blocks, *scales;
    uint64_t rows, groups; /* as stored */
} Mxfp4;

/* One group of each of some stored rows. */
typedef struct {
    uint64_t slab; /* matrix * groups + group */
    uint64_t row, rows;
    double *factors;
    uint8_t *codes, *exponents;
} Strip;

static Error *read_strip(const Mxfp4 *mxfp4, Reading *reading, const Strip *strip) {
    unsigned rank = mxfp4->scales->rank;
    uint64_t start[MAX_RANK] = {0}, extent[MAX_RANK], matrix = strip->slab / mxfp4->groups;
    for (unsigned axis = rank - 2; axis-- > 0; matrix /= mxfp4->scales->shape[axis]) {
        start[axis] = matrix % mxfp4->scales->shape[axis];
        extent[axis] = 1;
    }
    start[rank - 2] = strip->row;
    start[rank - 1] = strip->slab % mxfp4->groups;
    extent[rank - 2] = strip->rows;
    extent[rank - 1] = 1;
    extent[rank] = GROUP_BYTES;
    Box box = {start, extent};
    TRY(tensor_read(mxfp4->blocks, reading, &box, 0, strip->rows * GROUP_BYTES, strip->codes));
    TRY(tensor_read(mxfp4->scales, reading, &box, 0, strip->rows, strip->exponents));
    for (uint64_t i = 0; i < strip->rows; i++) {
        uint64_t bits = (uint64_t)(strip->exponents[i] - SCALE_BIAS + 1023) << 52;
        memcpy(&strip->factors[i], &bits, sizeof bits);
    }
    return NULL;
}

/* Writes the strip's part of elements [first, end) to out, which holds those. */
static void spread_strip(const Mxfp4 *mxfp4, const Strip *strip, uint64_t first, uint64_t end, double *out) {
    for (unsigned place = 0; place < GROUP; place++) {
        uint64_t origin = (strip->slab * GROUP + place) * mxfp4->rows + strip->row;
        const uint8_t *codes = strip->codes + place / 2;
        for (uint64_t at = max_u64(origin, first), to = min_u64(origin + strip->rows, end); at < to; at++)
            out[at - first] =
                NIBBLES[codes[(at - origin) * GROUP_BYTES] >> place % 2 * 4 & 15] * strip->factors[at - origin];
    }
}

static Error *decode(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out) {
    const Mxfp4 *mxfp4 = (const Mxfp4 *)decoder;
    Strip strip = {.factors = reading_scratch(reading, SCRATCH_INPUTS, STEP_ROWS * (sizeof(double) + GROUP_BYTES + 1))};
    if (!strip.factors)
        return error_no_memory();
    strip.codes = (uint8_t *)(strip.factors + STEP_ROWS);
    strip.exponents = strip.codes + (size_t)STEP_ROWS * GROUP_BYTES;
    uint64_t end = first + count, slab_size = GROUP * mxfp4->rows;
    for (strip.slab = first / slab_size; strip.slab * slab_size < end; strip.slab++) {
        for (strip.row = 0; strip.row < mxfp4->rows; strip.row += STEP_ROWS) {
            strip.rows = min_u64(STEP_ROWS, mxfp4->rows - strip.row);
            TRY(read_strip(mxfp4, reading, &strip));
            spread_strip(mxfp4, &strip, first, end, out);
        }
    }
    return NULL;
}

Error *decode_mxfp4(Arena *arena, const Tensor *blocks, const Tensor *scales, const Tensor **values) {
    unsigned rank = scales->rank;
    if (blocks->dtype != DTYPE_U8 || (scales->dtype != DTYPE_U8 && scales->dtype != DTYPE_F8_E8M0) || rank < 2 ||
        blocks->rank != rank + 1 || blocks->shape[rank] != GROUP_BYTES || !scales->size ||
        memcmp(blocks->shape, scales->shape, rank * sizeof *scales->shape) != 0)
        return error_new(
            "MXFP4 needs uint8 blocks [..., R, G, 16] and scales [..., R, G], but they are %s %s and %s %s",
            dtype_info(blocks->dtype)->name, shape_to_string(arena, blocks->shape, blocks->rank),
            dtype_info(scales->dtype)->name, shape_to_string(arena, scales->shape, rank));
    Mxfp4 *mxfp4 = NEW(arena, Mxfp4);
    *mxfp4 =
        (Mxfp4){{.decode = decode, .bulk = blocks}, blocks, scales, scales->shape[rank - 2], scales->shape[rank - 1]};
    uint64_t shape[MAX_RANK];
    memcpy(shape, scales->shape, rank * sizeof *shape);
    shape[rank - 2] = mxfp4->groups * GROUP;
    shape[rank - 1] = mxfp4->rows;
    return tensor_decoded(arena, "MXFP4 weights", DTYPE_F64, shape, rank, &mxfp4->decoder, values);
}

/* A tensor is a dtype, a shape and pieces: boxes of its index space, each with strides into a byte source. Tensors are
 * immutable and owned by an arena. A type narrower than a byte is only ever one contiguous piece, and is only copied.
 */
#pragma once

#include "core/io/bytes.h"
#include "core/kernel/dtype.h"

/* rank numbers each. */
typedef struct {
    const uint64_t *start, *extent;
} Box;

enum { PIECE_BIG_ENDIAN = 1, PIECE_CONJUGATE = 2, PIECE_NEGATE = 4 };

typedef struct {
    Box box;                /* start may be NULL for the origin. In a grid, it may overhang the tensor's edge */
    const uint64_t *stride; /* in bytes; NULL for C order over the extent. All zero repeats one element */
    const Bytes *bytes;
    uint64_t offset; /* of the box's first element */
    unsigned flags;
} Piece;

/* Takes the piece that a grid found. It need only live during the call. */
typedef struct PieceSink PieceSink;
MUST_USE Error *piece_sink_accept(PieceSink *sink, const Piece *piece);

/* A regular grid, whose pieces are found when they are read. */
typedef struct Grid Grid;
struct Grid {
    const uint64_t *cell_shape;
    /* Passes the cell's piece to the sink. Thread-safe, and allocates from no arena. */
    Error *(*visit)(const Grid *grid, Reading *reading, const uint64_t *cell, PieceSink *sink);
    /* Reading any of a cell decodes all of it. What a piece of several elements lends must then outlive the visit. */
    bool is_decoded;
    /* A visit reads next to nothing by itself, so it may be made just to advise the piece's bytes. */
    bool takes_advice;
};

typedef struct {
    DType dtype;
    unsigned rank;
    const uint64_t *shape;
    uint64_t size; /* in bytes, laid out contiguously */
    size_t piece_count;
    const Piece *pieces; /* in C order of their starts; none is empty, and start and stride are filled in */
    uint64_t tallest;    /* the largest extent of a piece on the first axis */
    const Grid *grid;    /* in place of pieces */
} Tensor;

/* Refuses a rank over MAX_RANK, a size over MAX_FILE_BYTES, and a size that is not whole bytes. */
MUST_USE Error *shape_size(DType dtype, const uint64_t *shape, unsigned rank, uint64_t *size);
/* "[32000, 4096]" */
const char *shape_to_string(Arena *arena, const uint64_t *shape, unsigned rank);

/* These copy the arrays that they are given, and check that each piece lies inside its bytes. */
MUST_USE Error *tensor_contiguous(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Bytes *bytes,
                                  uint64_t offset, const Tensor **tensor);
/* The pieces must cover the shape, with no gap or overlap. */
MUST_USE Error *tensor_from_pieces(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Piece *pieces,
                                   size_t piece_count, const Tensor **tensor);
/* The grid is not copied. */
MUST_USE Error *tensor_from_grid(Arena *arena, DType dtype, const uint64_t *shape, unsigned rank, const Grid *grid,
                                 const Tensor **tensor);

/* These move no data, and need listed pieces. */
MUST_USE Error *tensor_slice(Arena *arena, const Tensor *whole, unsigned axis, uint64_t start, uint64_t length,
                             const Tensor **slice);
MUST_USE Error *tensor_join(Arena *arena, const Tensor *const *parts, size_t count, unsigned axis,
                            const Tensor **joined);

bool tensor_same_shape(const Tensor *a, const Tensor *b);
/* Whether they are the same elements of the same byte sources, as tied weights are. */
bool tensor_same(const Tensor *a, const Tensor *b);
/* Equal for tensors that are the same. */
uint64_t tensor_hash(const Tensor *tensor);

/* Bytes [offset, offset + length) of a box, little-endian and in C order; whole elements only. The box lies inside the
 * tensor; NULL is all of it. */
MUST_USE Error *tensor_read(const Tensor *tensor, Reading *reading, const Box *box, uint64_t offset, size_t length,
                            void *out);

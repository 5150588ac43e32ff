/* Tensors whose elements are computed from other tensors as they are read: quantised codes times their scales, or the
 * product of two LoRA factors. Such a tensor is one contiguous piece, so it can be sliced, joined and mixed like any
 * other. Nothing is cached, as decoding a range costs about what reading it does. */
#pragma once

#include "core/tensor/tensor.h"

/* The most that a decoder is asked for at once, unless one group is larger. */
#define DECODE_STEP_ELEMENTS (128 * KIB)

/* The first member of a struct that holds what decode needs. It lives as long as the tensor. */
typedef struct Decoder Decoder;
struct Decoder {
    /* Elements [first, first + count) in C order; out is aligned. Thread-safe, and allocates from no arena: it has
     * SCRATCH_INPUTS to itself, and may read other decoded tensors. */
    Error *(*decode)(const Decoder *decoder, Reading *reading, uint64_t first, size_t count, void *out);
    /* Elements that are stored together, or 0. first is then a multiple of it, and so is count but at the end. */
    uint64_t group;
    /* The large input, if it lies in the same order as the result. Its I/O is started ahead of a read. */
    const Tensor *bulk;
};

/* name is for messages, and is not copied. */
MUST_USE Error *tensor_decoded(Arena *arena, const char *name, DType dtype, const uint64_t *shape, unsigned rank,
                               const Decoder *decoder, const Tensor **tensor);

uint64_t tensor_element_count(const Tensor *tensor);
/* Whether its elements have values of their own: floats, 8-bit floats, integers and booleans. */
bool tensor_has_values(const Tensor *tensor);
/* The values of elements [first, first + count) of such a tensor, in C order. */
MUST_USE Error *tensor_read_values(const Tensor *tensor, Reading *reading, uint64_t first, size_t count, double *out);

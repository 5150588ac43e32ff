/* The arithmetic of LoRA factors, as float64 tensors that are computed when they are read. */
#pragma once

#include "core/kernel/kernel.h"
#include "core/tensor/tensor.h"

typedef struct {
    const Tensor *tensor;
    double scale;     /* 0 gives zeros, and nothing is read */
    const char *name; /* if set, a NaN or infinity in the tensor is an error that names it and the source */
    const char *source;
} ScaledFactor;

/* Each factor times its scale, side by side along an axis. They differ in no other axis. The array is copied. */
MUST_USE Error *factors_join(Arena *arena, const ScaledFactor *factors, size_t count, unsigned axis,
                             const Tensor **joined);
/* The same, but added up in order. They have one shape. */
MUST_USE Error *factors_add(Arena *arena, const ScaledFactor *factors, size_t count, const Tensor **sum);

/* down is [rank, ...] and up [rows, rank, 1...]. */
typedef struct {
    const Tensor *down, *up;
    double scale;
    bool is_transposed;
    const Kernel *kernel;
} Product;

/* scale * (up * down), summed in rank order, plus base if that is not NULL. The shape has as many elements as the
 * product. */
MUST_USE Error *factors_multiply(Arena *arena, const Product *product, const Tensor *base, const uint64_t *shape,
                                 unsigned rank, const Tensor **result);

/* Squared norms, summed over modules: of the mean of the products, and of its difference from the product of the mean
 * factors. They are estimates for a module that is over 256 wide. */
typedef struct {
    double update, difference;
    size_t module_count;
} FactorsError;

/* Adds one module. The sources' factors agree in shape and scale, and their weights are already divided. */
MUST_USE Error *factors_add_error(Reading *reading, const Product *products, const double *weights, size_t count,
                                  FactorsError *error);

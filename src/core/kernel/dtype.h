/* Element types, and exact conversions of one float. */
#pragma once

#include "core/base/error.h"

typedef enum {
    DTYPE_NONE,
    DTYPE_F64,
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_C128,
    DTYPE_C64,
    DTYPE_C32,
    DTYPE_BOOL,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_I32,
    DTYPE_U32,
    DTYPE_I64,
    DTYPE_U64,
    DTYPE_F8_E4M3,
    DTYPE_F8_E5M2,
    DTYPE_F8_E4M3FNUZ,
    DTYPE_F8_E5M2FNUZ,
    DTYPE_F8_E8M0,
    DTYPE_F4_X2, /* PyTorch's pair of 4-bit floats in a byte */
    DTYPE_F4,
    DTYPE_F6_E2M3,
    DTYPE_F6_E3M2,
    DTYPE_COUNT
} DType;

typedef enum { KIND_FLOAT, KIND_COMPLEX, KIND_BOOL, KIND_SIGNED, KIND_UNSIGNED, KIND_QUANTISED } DTypeKind;

typedef struct {
    const char *name;  /* PyTorch's spelling: "bfloat16", "float8_e4m3fn" */
    const char *numpy; /* "<f4", "|b1"; NULL where NumPy has none */
    unsigned bits;
    DTypeKind kind;
    DType component; /* of a complex type; otherwise the type itself */
} DTypeInfo;

const DTypeInfo *dtype_info(DType dtype);
/* DTYPE_NONE if unknown. */
DType dtype_from_name(const char *name);
/* Bytes in an element; 0 for the types that are narrower than a byte. */
size_t dtype_size(DType dtype);
/* Float or complex: what an average applies to. */
bool dtype_is_averaged(DType dtype);

/* One element of a float, integer or boolean type, at any alignment. */
double dtype_load(DType dtype, const void *element);
void dtype_load_all(DType dtype, const void *elements, size_t count, double *values);
/* Of a float type. */
bool dtype_all_finite(DType dtype, const void *elements, size_t count);
/* One rounding to nearest even, into a float type. Any NaN becomes the positive quiet one. */
void dtype_store(DType dtype, double value, void *element);

/* Holds any integer element, and any sum of them that a mix can make. */
typedef __int128 WideInteger;
WideInteger dtype_load_integer(DType dtype, const void *element);
/* False if the value does not fit. */
bool dtype_store_integer(DType dtype, WideInteger value, void *element);

#include "core/kernel/finite.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are loaded as they lie in a file");

static const DTypeInfo DTYPES[DTYPE_COUNT] = {
    [DTYPE_NONE] = {"none", NULL, 0, KIND_QUANTISED, DTYPE_NONE},
    [DTYPE_F64] = {"float64", "<f8", 64, KIND_FLOAT, DTYPE_F64},
    [DTYPE_F32] = {"float32", "<f4", 32, KIND_FLOAT, DTYPE_F32},
    [DTYPE_F16] = {"float16", "<f2", 16, KIND_FLOAT, DTYPE_F16},
    [DTYPE_BF16] = {"bfloat16", NULL, 16, KIND_FLOAT, DTYPE_BF16},
    [DTYPE_C128] = {"complex128", "<c16", 128, KIND_COMPLEX, DTYPE_F64},
    [DTYPE_C64] = {"complex64", "<c8", 64, KIND_COMPLEX, DTYPE_F32},
    [DTYPE_C32] = {"complex32", NULL, 32, KIND_COMPLEX, DTYPE_F16},
    [DTYPE_BOOL] = {"bool", "|b1", 8, KIND_BOOL, DTYPE_BOOL},
    [DTYPE_I8] = {"int8", "|i1", 8, KIND_SIGNED, DTYPE_I8},
    [DTYPE_U8] = {"uint8", "|u1", 8, KIND_UNSIGNED, DTYPE_U8},
    [DTYPE_I16] = {"int16", "<i2", 16, KIND_SIGNED, DTYPE_I16},
    [DTYPE_U16] = {"uint16", "<u2", 16, KIND_UNSIGNED, DTYPE_U16},
    [DTYPE_I32] = {"int32", "<i4", 32, KIND_SIGNED, DTYPE_I32},
    [DTYPE_U32] = {"uint32", "<u4", 32, KIND_UNSIGNED, DTYPE_U32},
    [DTYPE_I64] = {"int64", "<i8", 64, KIND_SIGNED, DTYPE_I64},
    [DTYPE_U64] = {"uint64", "<u8", 64, KIND_UNSIGNED, DTYPE_U64},
    [DTYPE_F8_E4M3] = {"float8_e4m3fn", NULL, 8, KIND_QUANTISED, DTYPE_F8_E4M3},
    [DTYPE_F8_E5M2] = {"float8_e5m2", NULL, 8, KIND_QUANTISED, DTYPE_F8_E5M2},
    [DTYPE_F8_E4M3FNUZ] = {"float8_e4m3fnuz", NULL, 8, KIND_QUANTISED, DTYPE_F8_E4M3FNUZ},
    [DTYPE_F8_E5M2FNUZ] = {"float8_e5m2fnuz", NULL, 8, KIND_QUANTISED, DTYPE_F8_E5M2FNUZ},
    [DTYPE_F8_E8M0] = {"float8_e8m0fnu", NULL, 8, KIND_QUANTISED, DTYPE_F8_E8M0},
    [DTYPE_F4_X2] = {"float4_e2m1fn_x2", NULL, 8, KIND_QUANTISED, DTYPE_F4_X2},
    [DTYPE_F4] = {"float4_e2m1fn", NULL, 4, KIND_QUANTISED, DTYPE_F4},
    [DTYPE_F6_E2M3] = {"float6_e2m3fn", NULL, 6, KIND_QUANTISED, DTYPE_F6_E2M3},
    [DTYPE_F6_E3M2] = {"float6_e3m2fn", NULL, 6, KIND_QUANTISED, DTYPE_F6_E3M2},
};

const DTypeInfo *dtype_info(DType dtype) {
    return &DTYPES[dtype];
}

DType dtype_from_name(const char *name) {
    for (DType dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(DTYPES[dtype].name, name) == 0)
            return dtype;
    return DTYPE_NONE;
}

size_t dtype_size(DType dtype) {
    return DTYPES[dtype].bits / 8;
}

bool dtype_is_averaged(DType dtype) {
    return DTYPES[dtype].kind == KIND_FLOAT || DTYPES[dtype].kind == KIND_COMPLEX;
}

WideInteger dtype_load_integer(DType dtype, const void *element) {
    unsigned bits = DTYPES[dtype].bits;
    WideInteger value = load_little_endian(element, bits / 8);
    bool is_negative = DTYPES[dtype].kind == KIND_SIGNED && value >> (bits - 1);
    return is_negative ? value - ((WideInteger)1 << bits) : value;
}

bool dtype_store_integer(DType dtype, WideInteger value, void *element) {
    memcpy(element, &value, dtype_size(dtype));
    return dtype_load_integer(dtype, element) == value;
}

double dtype_load(DType dtype, const void *element) {
    if (DTYPES[dtype].kind == KIND_FLOAT)
        return float_load(dtype, element, 0);
    return (double)dtype_load_integer(dtype, element);
}

/* Rounds to a 16-bit format: a sign, an exponent, and fraction_bits. */
static uint16_t round_to_16_bits(double value, int fraction_bits) {
    int bias = (1 << (14 - fraction_bits)) - 1;
    uint64_t infinity = (uint64_t)(2 * bias + 1) << fraction_bits;
    if (isnan(value))
        return infinity | 1U << (fraction_bits - 1);

    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t sign = bits >> 48 & 0x8000;
    int exponent = (int)(bits >> 52 & 0x7FF) - 1023 + bias;
    int dropped = 52 - fraction_bits;
    if (exponent < 1) {
        dropped += 1 - exponent;
        exponent = 1;
    }
    if (dropped > 53)
        return sign;
    uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
    uint64_t kept = (significand + (1ULL << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    /* The leading bit, and any carry out of it, add to the exponent. */
    return sign | min_u64(((uint64_t)(exponent - 1) << fraction_bits) + kept, infinity);
}

INLINE void load_floats(DType dtype, const void *elements, size_t count, double *values) {
    for (size_t i = 0; i < count; i++)
        values[i] = float_load(dtype, elements, i);
}

void dtype_load_all(DType dtype, const void *elements, size_t count, double *values) {
    if (dtype == DTYPE_BF16)
        load_floats(DTYPE_BF16, elements, count, values);
    else if (DTYPES[dtype].kind == KIND_FLOAT)
        load_floats(dtype, elements, count, values);
    else
        for (size_t i = 0; i < count; i++)
            values[i] = dtype_load(dtype, (const uint8_t *)elements + i * dtype_size(dtype));
}

bool dtype_all_finite(DType dtype, const void *elements, size_t count) {
    return floats_are_finite(dtype, elements, count);
}

void dtype_store(DType dtype, double value, void *element) {
    if (dtype == DTYPE_F64) {
        double stored = isnan(value) ? (double)NAN : value;
        memcpy(element, &stored, sizeof stored);
    } else if (dtype == DTYPE_F32) {
        float stored = isnan(value) ? NAN : (float)value;
        memcpy(element, &stored, sizeof stored);
    } else {
        uint16_t stored = dtype == DTYPE_F16 ? round_to_16_bits(value, 10) : round_to_16_bits(value, 7);
        memcpy(element, &stored, sizeof stored);
    }
}

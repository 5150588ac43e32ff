/* Data types and fill values. */
#include "checkpoint/format/zarr/metadata.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

bool zarr_has_dtype(DType dtype) {
    return dtype != DTYPE_NONE && dtype != DTYPE_C32 && dtype != DTYPE_F4_X2 && dtype_size(dtype) > 0;
}

static DType dtype_from_numpy(const char *spelling) {
    for (DType dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++) {
        const char *numpy = dtype_info(dtype)->numpy;
        if (numpy && string_equal(numpy + 1, spelling + 1))
            return dtype;
    }
    return DTYPE_NONE;
}

Error *zarr_parse_dtype(const cJSON *item, bool void_is_bfloat16, ZarrArray *array) {
    const char *name = cJSON_GetStringValue(item);
    if (!name) {
        const char *extension = json_get_string(item, "name");
        return error_new("its dtype (%s) is not a plain number type", extension ? extension : "structured or missing");
    }
    if (array->version == 2 && string_matches(name, "[<|]V2")) {
        if (!void_is_bfloat16)
            return error_new("its dtype \"%s\" is opaque bytes\nIf they are bfloat16, spell the dtype \"bfloat16\"",
                             name);
        array->is_spelled_void = true;
        array->dtype = DTYPE_BF16;
    } else if (array->version == 2 && string_matches(name, "[<>|]*")) {
        array->dtype = dtype_from_numpy(name);
        array->is_big_endian = name[0] == '>';
    } else {
        array->dtype = dtype_from_name(name);
    }
    return zarr_has_dtype(array->dtype) ? NULL : error_new("its dtype \"%s\" is not supported", name);
}

static void store_bits(uint64_t bits, size_t size, uint8_t *out) {
    for (size_t i = 0; i < size; i++)
        out[i] = (uint8_t)(bits >> 8 * i);
}

/* From the text, since a double cannot hold every 64-bit integer. */
static bool parse_integer(const cJSON *item, Span text, DType dtype, uint8_t *out) {
    const DTypeInfo *info = dtype_info(dtype);
    char digits[32] = "", *end = NULL;
    if (!cJSON_IsNumber(item) || text.length >= sizeof digits)
        return false;
    memcpy(digits, text.start, text.length);
    bool is_negative = digits[0] == '-';
    errno = 0;
    uint64_t magnitude = strtoull(digits + is_negative, &end, 10);
    if (errno || (*end && !string_equal(end, ".0")))
        return false;
    uint64_t most = info->kind == KIND_BOOL ? 1 : UINT64_MAX >> (64 - info->bits);
    if (info->kind == KIND_SIGNED)
        most = most / 2 + is_negative;
    else if (is_negative)
        most = 0;
    store_bits(is_negative ? -magnitude : magnitude, dtype_size(dtype), out);
    return magnitude <= most;
}

static bool parse_hex(const char *string, size_t size, uint8_t *out) {
    if (!string_starts(string, "0x") || strlen(string) != 2 + 2 * size ||
        strspn(string + 2, "0123456789abcdefABCDEF") != 2 * size)
        return false;
    store_bits(strtoull(string, NULL, 16), size, out);
    return true;
}

/* zarr-python 2 takes bfloat16 for two opaque bytes, which it writes as "xxx=". */
static bool parse_base64_pair(const char *string, uint8_t *out) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    if (strspn(string, alphabet) != 3 || !string_equal(string + 3, "="))
        return false;
    unsigned bits = 0;
    for (int i = 0; i < 3; i++)
        bits = bits << 6 | (unsigned)(strchr(alphabet, string[i]) - alphabet);
    out[0] = (uint8_t)(bits >> 10);
    out[1] = (uint8_t)(bits >> 2);
    return true;
}

/* null here is a bare NaN, as json_parse reports it. */
static bool parse_float(const cJSON *item, DType dtype, uint8_t *out) {
    const char *string = cJSON_GetStringValue(item);
    double value = 0;
    if (cJSON_IsNumber(item))
        value = item->valuedouble;
    else if (cJSON_IsNull(item) || string_equal(string, "NaN"))
        value = NAN;
    else if (string_equal(string, "Infinity") || string_equal(string, "-Infinity"))
        value = string[0] == '-' ? -INFINITY : INFINITY;
    else
        return string &&
               (parse_hex(string, dtype_size(dtype), out) || (dtype == DTYPE_BF16 && parse_base64_pair(string, out)));
    if (dtype_info(dtype)->kind == KIND_QUANTISED)
        return value == 0 && !signbit(value) && dtype != DTYPE_F8_E8M0;
    dtype_store(dtype, value, out);
    return true;
}

static bool parse_element(const cJSON *item, ZarrArray *array) {
    const DTypeInfo *info = dtype_info(array->dtype);
    switch (info->kind) {
    case KIND_FLOAT:
    case KIND_QUANTISED:
        return parse_float(item, array->dtype, array->fill);
    case KIND_COMPLEX:
        if (!cJSON_IsArray(item))
            return parse_float(item, info->component, array->fill);
        return cJSON_GetArraySize(item) == 2 && parse_float(item->child, info->component, array->fill) &&
               parse_float(item->child->next, info->component, array->fill + dtype_size(info->component));
    default:
        array->fill[0] = cJSON_IsTrue(item);
        return cJSON_IsBool(item) || parse_integer(item, array->fill_text, array->dtype, array->fill);
    }
}

static bool has_fill(const ZarrArray *array) {
    return array && array->fill_text.start && array->fill_text.start[0] != 'n';
}

Error *zarr_parse_fill(const cJSON *item, ZarrArray *array) {
    if (!has_fill(array))
        return array->version == 2 ? NULL : error_new("it has no fill_value");
    if (parse_element(item, array))
        return NULL;
    return error_new("its fill_value %.*s is not supported for %s", (int)min_u64(array->fill_text.length, 60),
                     array->fill_text.start, dtype_info(array->dtype)->name);
}

static void add_float(Text *text, DType dtype, double value) {
    uint8_t rounded[sizeof(double)];
    dtype_store(dtype, value, rounded);
    value = dtype_load(dtype, rounded);
    if (isnan(value))
        text_add(text, "\"NaN\"");
    else if (isinf(value))
        text_add(text, value < 0 ? "\"-Infinity\"" : "\"Infinity\"");
    else if (value == 0)
        text_add(text, signbit(value) ? "-0.0" : "0.0");
    else
        text_double(text, value);
}

static double fill_component(const ZarrArray *array, size_t index) {
    if (!array || !dtype_is_averaged(array->dtype))
        return 0;
    DType component = dtype_info(array->dtype)->component;
    return dtype_load(component, array->fill + index * dtype_size(component));
}

static void add_integer(Text *text, DType dtype, const ZarrArray *like) {
    const DTypeInfo *info = dtype_info(dtype);
    uint64_t bits = like && like->dtype == dtype ? load_little_endian(like->fill, dtype_size(dtype)) : 0;
    if (info->kind == KIND_BOOL)
        text_add(text, bits ? "true" : "false");
    else if (info->kind == KIND_SIGNED && bits >> (info->bits - 1))
        text_format(text, "-%" PRIu64, -bits & UINT64_MAX >> (64 - info->bits));
    else
        text_format(text, "%" PRIu64, bits);
}

void zarr_add_fill(Text *text, const ZarrArray *array, const ZarrArray *like) {
    const DTypeInfo *info = dtype_info(array->dtype);
    /* For bfloat16, zarr-python 2 wants base64 and tensorstore a number, so only null suits both. */
    if (array->version == 2 && (!has_fill(like) || array->dtype == DTYPE_BF16)) {
        text_add(text, "null");
    } else if (has_fill(like) && like->version == array->version && like->dtype == array->dtype) {
        text_append(text, like->fill_text.start, like->fill_text.length);
    } else if (info->kind == KIND_FLOAT) {
        add_float(text, array->dtype, fill_component(like, 0));
    } else if (info->kind == KIND_COMPLEX) {
        text_add(text, "[");
        add_float(text, info->component, fill_component(like, 0));
        text_add(text, ", ");
        add_float(text, info->component, fill_component(like, 1));
        text_add(text, "]");
    } else if (info->kind == KIND_QUANTISED) {
        text_add(text, "0.0");
    } else {
        add_integer(text, array->dtype, like);
    }
}

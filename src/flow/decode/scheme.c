#include "flow/decode/scheme.h"
#include "core/tensor/decoded.h"

#define WHOLE UINT64_MAX

/* The second is compressed-tensors' earlier name. */
static const char *const settings_keys[] = {"quantization_config", "compression_config"};
/* Where a multimodal model may keep them. */
#define TEXT_CONFIG "text_config"

static const cJSON *find_settings(const cJSON *config) {
    for (size_t i = 0; i < COUNT_OF(settings_keys); i++) {
        if (cJSON_IsObject(json_get(config, settings_keys[i])))
            return json_get(config, settings_keys[i]);
    }
    return NULL;
}

static DType find_dtype(const cJSON *config) {
    const char *name = json_get_string(config, "dtype");
    name = name ? name : json_get_string(config, "torch_dtype");
    DType dtype = name ? dtype_from_name(name) : DTYPE_NONE;
    return dtype_info(dtype)->kind == KIND_FLOAT ? dtype : DTYPE_NONE;
}

static const char *foreign_compression(Arena *arena, const cJSON *settings) {
    const char *format = json_get_string(settings, "format");
    const char *sparsity = json_get_string(json_get(settings, "sparsity_config"), "format");
    const cJSON *transforms = json_get(settings, "transform_config"), *group;
    if (format && !string_matches(format, "float-quantized int-quantized naive-quantized"))
        return arena_format(arena, "compressed-tensors in the format \"%s\"", format);
    if (sparsity && !string_equal(sparsity, "dense"))
        return arena_format(arena, "compressed-tensors with the sparsity format \"%s\"", sparsity);
    if (transforms && transforms->child)
        return "compressed-tensors with a transform_config, which rotates its weights";
    cJSON_ArrayForEach (group, json_get(settings, "config_groups")) {
        if (json_get_string(json_get(group, "weights"), "actorder") &&
            string_matches(json_get_string(json_get(group, "weights"), "actorder"), "group dynamic"))
            return "compressed-tensors with its groups in activation order";
    }
    return NULL;
}

/* NULL for a scheme that is decoded. */
static const char *foreign_scheme(Arena *arena, const cJSON *settings) {
    const char *method = json_get_string(settings, "quant_method");
    if (json_get(settings, "load_in_8bit") || string_equal(method, "bitsandbytes")) {
        const char *type = json_get_string(settings, "bnb_4bit_quant_type");
        if (cJSON_IsTrue(json_get(settings, "load_in_8bit")))
            return "bitsandbytes' 8-bit scheme (load_in_8bit)";
        return !type || string_equal(type, "nf4") ? NULL : arena_format(arena, "bitsandbytes' \"%s\"", type);
    }
    if (string_equal(method, "compressed-tensors") || (!method && json_get(settings, "config_groups")))
        return foreign_compression(arena, settings);
    /* Without a method the tensors tell, and any codes that they leave are refused. */
    return !method || string_matches(method, "fp8 mxfp4") ? NULL : arena_format(arena, "\"%s\"", method);
}

Error *scheme_read(Arena *arena, const cJSON *config, Scheme *scheme) {
    const cJSON *text = json_get(config, TEXT_CONFIG);
    scheme->settings = find_settings(config) ? find_settings(config) : find_settings(text);
    scheme->dtype = find_dtype(config) ? find_dtype(config) : find_dtype(text) ? find_dtype(text) : DTYPE_BF16;
    const char *foreign = foreign_scheme(arena, scheme->settings);
    return foreign ? error_new("it is quantised with %s", foreign) : NULL;
}

static bool read_block(const cJSON *pair, ScaledCodes *codes) {
    return cJSON_IsArray(pair) && cJSON_GetArraySize(pair) == 2 && json_to_count(pair->child, &codes->block_rows) &&
           json_to_count(pair->child->next, &codes->block_columns) && codes->block_rows && codes->block_columns;
}

/* A group of compressed-tensors whose weights have blocks, or runs within a row, that give these scales. */
static bool group_fits(const cJSON *weights, ScaledCodes *codes) {
    const Tensor *tensor = codes->codes, *scales = codes->scales;
    codes->block_rows = 1;
    if (!read_block(json_get(weights, "block_structure"), codes) &&
        !(json_to_count(json_get(weights, "group_size"), &codes->block_columns) && codes->block_columns))
        return false;
    return tensor->rank == 2 && scales->rank == 2 &&
           scales->shape[0] == divide_up(tensor->shape[0], codes->block_rows) &&
           scales->shape[1] == divide_up(tensor->shape[1], codes->block_columns);
}

static Error *find_group(const cJSON *settings, ScaledCodes *codes, bool *is_found) {
    const cJSON *group;
    cJSON_ArrayForEach (group, json_get(settings, "config_groups")) {
        ScaledCodes tried = *codes;
        if (!group_fits(json_get(group, "weights"), &tried))
            continue;
        if (*is_found && (tried.block_rows != codes->block_rows || tried.block_columns != codes->block_columns))
            return error_new("its scales fit the blocks of several config_groups");
        *codes = tried;
        *is_found = true;
    }
    return NULL;
}

Error *scheme_find_blocks(const Scheme *scheme, bool is_inverse, ScaledCodes *codes) {
    bool is_found = false;
    if (tensor_element_count(codes->scales) == 1) {
        codes->block_rows = codes->block_columns = WHOLE;
        return NULL;
    }
    if (read_block(json_get(scheme->settings, "weight_block_size"), codes))
        return NULL;
    if (is_inverse)
        return error_new("no config.json gives the weight_block_size of its scales");
    TRY(find_group(scheme->settings, codes, &is_found));
    if (!is_found) {
        codes->block_rows = 1;
        codes->block_columns = WHOLE;
    }
    return NULL;
}

static Error *remove_settings(Arena *arena, Span *config) {
    for (size_t i = 0; i < COUNT_OF(settings_keys); i++)
        TRY(json_remove_member(arena, *config, settings_keys[i], config));
    return NULL;
}

Error *scheme_remove(Arena *arena, Span *config) {
    Span text;
    TRY(remove_settings(arena, config));
    TRY(json_find_member(arena, *config, TEXT_CONFIG, &text));
    if (!text.start || *text.start != '{')
        return NULL;
    TRY(remove_settings(arena, &text));
    return json_set_member(arena, *config, TEXT_CONFIG, arena_substring(arena, text.start, text.length), config);
}

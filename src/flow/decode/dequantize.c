#include "flow/decode/dequantize.h"
#include "checkpoint/format/format.h"
#include "checkpoint/naming/keys.h"
#include "core/base/map.h"
#include "flow/decode/revise.h"
#include "flow/decode/scheme.h"

#include <string.h>

#define CONFIG "config.json"
/* Loaders read these too, where the config has no settings. */
#define SETTINGS_FILES "hf_quant_config.json quantize_config.json quant_config.json quantization_config.json"
#define ACTIVATION_SCALES "input_scale input_zero_point output_scale output_zero_point activation_scale"
#define CACHE_SCALES "[qkv]_scale [qkv]_zero_point kv_scale prob_scale"
/* Wherever they are left, something was not decoded. */
#define PARTS_OF_CODES                                                                                               \
    "weight_scale* *_scale_inv weight_zero_point weight_packed weight_g_idx scale_weight qweight qzeros SCB absmax " \
    "bitsandbytes__* *pre_quant_scale"
/* As integers. */
#define CODES "*weight *blocks *_data W_q codes"

/* One model. */
typedef struct {
    Arena *arena, *scratch;
    Reading *reading;
    const Model *model;
    Scheme scheme;
    Map entries;
    Map used;    /* names of scales and the like, which leave the view */
    Map modules; /* whose weights were decoded */
} Job;

static const char *leaf_of(const char *name) {
    return strrchr(name, '.') ? strrchr(name, '.') + 1 : name;
}

static const Tensor *take(Job *job, const char *stem, const char *ending) {
    const Entry *entry = map_get(&job->entries, arena_format(job->scratch, "%s%s", stem, ending));
    if (entry && entry->tensor)
        map_put(job->scratch, &job->used, entry->name, entry);
    return entry ? entry->tensor : NULL;
}

static Error *try_nf4(Job *job, Entry *entry, const Tensor **values) {
    const char *name = entry->name;
    Nf4Codes codes = {.state = take(job, name, ".quant_state.bitsandbytes__nf4"), .codes = entry->tensor};
    if (!codes.state)
        return NULL;
    codes.map = take(job, name, ".quant_map");
    codes.absmax = take(job, name, ".absmax");
    codes.nested_map = take(job, name, ".nested_quant_map");
    codes.nested_absmax = take(job, name, ".nested_absmax");
    return decode_nf4(job->arena, job->reading, &codes, values);
}

static Error *try_mxfp4(Job *job, Entry *entry, const Tensor **values) {
    if (!string_ends(entry->name, "_blocks") || dtype_is_averaged(entry->tensor->dtype))
        return NULL;
    const char *stem = arena_substring(job->arena, entry->name, strlen(entry->name) - strlen("_blocks"));
    const Tensor *scales = take(job, stem, "_scales");
    if (!scales)
        return NULL;
    if (!job->model->format->is_flat || map_get(&job->entries, stem))
        return error_new("MXFP4 is read only from safetensors files that have no other \"%s\"", stem);
    entry->name = stem;
    return decode_mxfp4(job->arena, entry->tensor, scales, values);
}

static Error *try_scaled(Job *job, Entry *entry, const Tensor **values) {
    DType dtype = entry->tensor->dtype;
    if (dtype != DTYPE_I8 && dtype_info(dtype)->kind != KIND_QUANTISED)
        return NULL;
    /* The name means the inverse of what the weights were multiplied by, so it too is a factor. */
    const Tensor *inverse = take(job, entry->name, "_scale_inv");
    ScaledCodes codes = {.codes = entry->tensor, .scales = inverse ? inverse : take(job, entry->name, "_scale")};
    if (!codes.scales)
        return NULL;
    codes.zeros = take(job, entry->name, "_zero_point");
    TRY(scheme_find_blocks(&job->scheme, inverse, &codes));
    return decode_scaled(job->arena, &codes, values);
}

static Error *decode_entry(Job *job, Entry *entry) {
    const Tensor *values = entry->dequantized;
    if (!values && entry->tensor)
        TRY(try_nf4(job, entry, &values));
    if (!values && entry->tensor)
        TRY(try_mxfp4(job, entry, &values));
    if (!values && entry->tensor)
        TRY(try_scaled(job, entry, &values));
    if (!values)
        return NULL;
    if (!entry->dequantized && (!job->model->format->write_file || entry->replica_count))
        return error_new("only safetensors and PyTorch files are dequantized; export it as one of them first");
    entry->tensor = values;
    entry->opaque = NULL;
    entry->is_quantised = false;
    entry->shown_dtype = entry->shown_dtype ? entry->shown_dtype : job->scheme.dtype;
    map_put_bytes(job->scratch, &job->modules, entry->name, (size_t)(leaf_of(entry->name) - entry->name), entry->name);
    return NULL;
}

static bool is_activation_scale(const Job *job, const Entry *entry) {
    const char *leaf = leaf_of(entry->name);
    if (map_get_bytes(&job->modules, entry->name, (size_t)(leaf - entry->name)))
        return string_matches(leaf, ACTIVATION_SCALES " " CACHE_SCALES) || string_ends(leaf, "_activation_scale");
    /* Elsewhere a model may have a parameter of such a name. */
    return job->scheme.settings && string_matches(leaf, CACHE_SCALES) && entry->tensor &&
           (entry->tensor->size == dtype_size(entry->tensor->dtype) ||
            cJSON_IsObject(json_get(job->scheme.settings, "kv_cache_scheme")));
}

static bool is_left_quantised(const Entry *entry) {
    const Tensor *tensor = entry->tensor;
    if (entry->is_train_state || key_is(entry->top, KEY_TRAIN_STATE) || strstr(entry->name, "_extra_state"))
        return false;
    if (!tensor)
        return entry->is_quantised;
    return dtype_info(tensor->dtype)->kind == KIND_QUANTISED || string_matches(leaf_of(entry->name), PARTS_OF_CODES) ||
           (!dtype_is_averaged(tensor->dtype) && tensor->rank >= 2 && string_matches(leaf_of(entry->name), CODES));
}

static Error *decode_model(Job *job, Model *result) {
    const Model *model = job->model;
    FOR_EACH (entry, model->entries)
        map_put(job->scratch, &job->entries, entry->name, entry);
    Entry *entries = NEW_ARRAY(job->scratch, Entry, model->entries.count);
    for (size_t i = 0; i < model->entries.count; i++) {
        entries[i] = model->entries.items[i];
        TRY_IN(decode_entry(job, &entries[i]), "\"%s\"", model->entries.items[i].name);
    }
    result->entries = (__typeof__(result->entries)){0};
    for (const Entry *entry = entries; entry < entries + model->entries.count; entry++) {
        if (map_get(&job->used, entry->name) || is_activation_scale(job, entry))
            continue;
        if (entry->is_quantised && model->format->note_encoding)
            return error_new("\"%s\" has the block type %s", entry->name, entry->opaque);
        if (is_left_quantised(entry))
            return error_new("\"%s\" is quantised in another way, or lacks its scales", entry->name);
        VEC_PUSH(job->arena, &result->entries, *entry);
    }
    return NULL;
}

static Error *read_scheme(Arena *arena, Reading *reading, const SideFile *file, Scheme *scheme, Span *text) {
    const cJSON *config = NULL;
    if (file)
        TRY(json_read(arena, file->bytes, reading, &config, text));
    return scheme_read(arena, config, scheme);
}

static void hide_settings_files(Catalog *catalog) {
    size_t kept = 0;
    FOR_EACH (file, catalog->side_files) {
        if (string_matches(path_base(file->path), SETTINGS_FILES))
            catalog_hide(catalog, file->path, "describes the quantised weights");
        else
            catalog->side_files.items[kept++] = *file;
    }
    catalog->side_files.count = kept;
}

static Error *decode_catalog(Reading *reading, const Catalog *source, Catalog *result, bool *is_changed) {
    for (size_t i = 0; i < source->models.count; i++) {
        AUTO(arena) Arena *scratch = arena_new();
        Job job = {.arena = result->arena, .scratch = scratch, .reading = reading, .model = source->models.items[i]};
        const SideFile *file = catalog_side_file(source, path_join(scratch, job.model->folder, CONFIG));
        Span config;
        TRY(read_scheme(scratch, reading, file, &job.scheme, &config));
        TRY(decode_model(&job, revise_model(result, i)));
        *is_changed |= job.modules.count || job.scheme.settings;
        if (file && job.scheme.settings) {
            TRY(scheme_remove(scratch, &config));
            revise_text(result, file, config);
        }
    }
    hide_settings_files(result);
    return NULL;
}

Error *dequantize_catalog(Arena *arena, Reading *reading, const Catalog *source, const Catalog **result) {
    Catalog *catalog = revise_catalog(arena, source);
    bool is_changed = false;
    Error *error = decode_catalog(reading, source, catalog, &is_changed);
    *result = is_changed ? catalog : source;
    if (!error || error_cause(error) != CAUSE_BAD_DATA)
        return error;
    return error_hint(error_context(error, "cannot dequantize %s", source->path),
                      "avgfs decodes FP8 and int8 with scales, MXFP4, nf4, and GGUF's q4_0 to q8_0 and q2_k to q6_k. "
                      "Use the unquantised checkpoints, or "
                      "dequantize with the library that wrote them.");
}

Error *dequantize_check_assets(Reading *reading, const Catalog *assets) {
    FOR_EACH (file, assets->side_files) {
        AUTO(arena) Arena *scratch = arena_new();
        const cJSON *config;
        if (!string_equal(path_base(file->path), CONFIG))
            continue;
        TRY(json_read(scratch, file->bytes, reading, &config, NULL));
        if (json_get(config, "quantization_config"))
            return error_new("%s: has a quantization_config, but the view is dequantized\n"
                             "Give --assets a copy without it.",
                             file->bytes->name);
    }
    return NULL;
}

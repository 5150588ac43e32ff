#include "checkpoint/format/safetensors/safetensors.h"
#include "core/base/map.h"
#include "core/tensor/decoded.h"
#include "flow/decode/adapter_private.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    Arena *arena;
    Reading *reading;
    Adapter *adapter;
    Map configs; /* by prefix */
} Reader;

/* The first one stands. */
#define OBSTACLE(reader, ...)      \
    ((reader)->adapter->obstacle = \
         (reader)->adapter->obstacle ? (reader)->adapter->obstacle : arena_format((reader)->arena, __VA_ARGS__))

const SideFile *adapter_config_file(Arena *arena, const Catalog *catalog, const Model *model) {
    const char *name = model->index_name ? model->index_name : model->files.count ? model->files.items[0]->name : "";
    return name_is_peft_weights(name) ? catalog_side_file(catalog, path_join(arena, model->folder, PEFT_CONFIG)) : NULL;
}

const char *adapter_file_metadata(const Model *model) {
    return model->format == &safetensors_format && model->files.count ? model->files.items[0]->detail : NULL;
}

static bool is_float(const Entry *entry) {
    return entry->tensor && dtype_info(entry->tensor->dtype)->kind == KIND_FLOAT;
}

/* down is [rank, inputs, kernel...] and up is [outputs, rank, 1...]. */
static bool can_multiply(const Module *module) {
    if (!is_float(module->down) || !is_float(module->up))
        return false;
    const Tensor *down = module->down->tensor, *up = module->up->tensor;
    return down->rank >= 2 && up->rank >= 2 && down->size && up->size && down->shape[0] == up->shape[1] &&
           tensor_element_count(up) == up->shape[0] * up->shape[1];
}

static void find_modules(Reader *reader) {
    Arena *arena = reader->arena;
    Adapter *adapter = reader->adapter;
    Map entries = {0}, used = {0};
    FOR_EACH (entry, adapter->model->entries) {
        FactorName factor;
        if (!name_as_down_factor(arena, entry->name, &factor))
            continue;
        for (size_t i = entries.count ? SIZE_MAX : 0; i < adapter->model->entries.count; i++)
            map_put(arena, &entries, adapter->model->entries.items[i].name, &adapter->model->entries.items[i]);
        Module module = {.name = factor.module,
                         .down = entry,
                         .up = map_get(&entries, factor.up),
                         .alpha_entry = map_get(&entries, arena_format(arena, "%s.alpha", factor.module)),
                         .spelling = factor.spelling,
                         .is_transposed = factor.spelling == SPELLING_PEFT_EMBEDDING};
        if (!module.up)
            continue;
        module.rank = entry->tensor && entry->tensor->rank ? entry->tensor->shape[0] : 0;
        module.is_product = can_multiply(&module);
        VEC_PUSH(arena, &adapter->modules, module);
        map_put(arena, &used, module.down->name, entry);
        map_put(arena, &used, module.up->name, entry);
        if (module.alpha_entry)
            map_put(arena, &used, module.alpha_entry->name, entry);
    }
    FOR_EACH (entry, adapter->model->entries) {
        if (name_is_variant_factor(entry->name))
            VEC_PUSH(arena, &adapter->variant_factors, entry);
        else if ((used.count || adapter->config) && !map_get(&used, entry->name))
            VEC_PUSH(arena, &adapter->wholes, entry);
    }
}

static Error *read_alpha(Reader *reader, Module *module) {
    module->alpha = (double)module->rank;
    module->scale = 1;
    if (!module->alpha_entry)
        return NULL;
    const Tensor *tensor = module->alpha_entry->tensor;
    if (!tensor || !tensor_has_values(tensor) || tensor_element_count(tensor) != 1)
        return error_new("\"%s\" is not one number", module->alpha_entry->name);
    double alpha;
    TRY(tensor_read_values(tensor, reader->reading, 0, 1, &alpha));
    if (!isfinite(alpha))
        return error_new("\"%s\" is not a finite number", module->alpha_entry->name);
    /* kohya's modules take an alpha of 0 to mean no scaling. */
    module->alpha = alpha != 0 ? alpha : module->alpha;
    module->scale = module->rank ? module->alpha / (double)module->rank : 1;
    return NULL;
}

/* diffusers prefixes each key with the module's first word, unless the file holds one model of its own. */
static Error *find_module_config(Reader *reader, Module *module, const PeftConfig **config) {
    const Adapter *adapter = reader->adapter;
    *config = adapter->config;
    const char *name = module->name, *inner = strstr(name, PEFT_PREFIX);
    module->prefix = "";
    if (*config) {
        name = inner ? inner + strlen(PEFT_PREFIX) : name;
    } else if (!json_get(adapter->metadata, "r")) {
        module->prefix = arena_substring(reader->arena, name, strcspn(name, ".") + (strchr(name, '.') != NULL));
        name += strlen(module->prefix);
    }
    /* The output projection of a MultiheadAttention is wrapped with it, and has its settings. */
    const char *wrapped = strstr(name, ".base_layer.");
    module->target = wrapped ? arena_substring(reader->arena, name, (size_t)(wrapped - name)) : name;
    *config = *config ? *config : map_get(&reader->configs, module->prefix);
    if (*config || !json_get(adapter->metadata, arena_format(reader->arena, "%sr", module->prefix)))
        return NULL;
    TRY(peft_config_open(reader->arena, adapter->metadata, module->prefix, config));
    map_put(reader->arena, &reader->configs, module->prefix, *config);
    const char *variant = peft_config_variant(*config);
    if (variant)
        OBSTACLE(reader, "it has %s", variant);
    return NULL;
}

static Error *read_scale(Reader *reader, Module *module) {
    const PeftConfig *config;
    TRY(find_module_config(reader, module, &config));
    if (!config)
        return read_alpha(reader, module);
    PeftScaling scaling;
    TRY(peft_config_scaling(config, module->target, &scaling));
    double rank = (double)max_u64(module->rank, 1);
    module->alpha = scaling.alpha;
    module->scale = scaling.alpha / (scaling.is_rank_stabilised ? sqrt(rank) : rank);
    module->is_transposed |= cJSON_IsTrue(peft_config_get(config, "fan_in_fan_out"));
    if (module->alpha_entry)
        OBSTACLE(reader, "both its config and \"%s\" give a scale", module->alpha_entry->name);
    if (module->spelling == SPELLING_PEFT_EMBEDDING && cJSON_IsTrue(peft_config_get(config, "ensure_weight_tying")))
        OBSTACLE(reader, "it has ensure_weight_tying");
    if (module->is_product && scaling.rank != rank)
        OBSTACLE(reader, "its config gives \"%s\" rank %g, but its factors have rank %" PRIu64, module->name,
                 scaling.rank, module->rank);
    return NULL;
}

static bool tells_its_scale(const Adapter *adapter, const Module *module) {
    if (module->spelling == SPELLING_OTHER || module->down->top)
        return false;
    if (adapter->config)
        return module->spelling != SPELLING_KOHYA;
    return module->spelling == SPELLING_KOHYA || adapter->metadata || module->alpha_entry ||
           module_names_component(module->name);
}

static void find_obstacle(Reader *reader) {
    Adapter *adapter = reader->adapter;
    adapter->kind = adapter->config ? ADAPTER_PEFT : ADAPTER_FILE;
    FOR_EACH (factor, adapter->variant_factors)
        OBSTACLE(reader, "it has \"%s\", of a variant of LoRA", (*factor)->name);
    FOR_EACH (whole, adapter->wholes) {
        if (name_is_of_variant((*whole)->name))
            OBSTACLE(reader, "it has \"%s\", of a variant of LoRA", (*whole)->name);
    }
    FOR_EACH (whole, adapter->wholes) {
        if (!adapter->config && !name_is_of_variant((*whole)->name) && !name_is_difference((*whole)->name)) {
            adapter->kind = ADAPTER_INTERNAL;
            OBSTACLE(reader, "its factors lie beside other tensors, such as \"%s\"", (*whole)->name);
        }
    }
    FOR_EACH (module, adapter->modules) {
        if (!tells_its_scale(adapter, module)) {
            adapter->kind = adapter->config ? ADAPTER_PEFT : ADAPTER_INTERNAL;
            OBSTACLE(reader, "nothing in it tells the scale of \"%s\"%s", module->down->name,
                     adapter->config || module->spelling != SPELLING_PEFT
                         ? ""
                         : "; for a PEFT adapter, give the folder with its " PEFT_CONFIG);
        }
        if (!module->is_product)
            OBSTACLE(reader, "\"%s\" and \"%s\" are not two matrices of one rank (a grouped convolution?)",
                     module->down->name, module->up->name);
    }
}

static Error *read_metadata(Reader *reader) {
    const char *text = adapter_file_metadata(reader->adapter->model);
    const cJSON *metadata = NULL;
    if (text)
        TRY(json_parse(reader->arena, (Span){text, strlen(text)}, &metadata));
    text = json_get_string(metadata, DIFFUSERS_METADATA);
    if (text)
        TRY_IN(json_parse(reader->arena, (Span){text, strlen(text)}, &reader->adapter->metadata), DIFFUSERS_METADATA);
    return NULL;
}

static Error *read_config(Reader *reader, const SideFile *file) {
    const cJSON *json;
    TRY(json_read(reader->arena, file->bytes, reader->reading, &json, NULL));
    const char *type = json_get_string(json, "peft_type");
    if (type && peft_type_is_linear(type))
        return NULL;
    TRY_IN(peft_config_open(reader->arena, json, "", &reader->adapter->config), "%s", file->bytes->name);
    const char *variant = peft_config_variant(reader->adapter->config);
    if (variant)
        OBSTACLE(reader, "it has %s", variant);
    /* Of another kind of adapter, no tensor is known to be safe to average. */
    FOR_EACH (entry, reader->adapter->model->entries) {
        if (type && !string_matches(type, "LORA ADALORA") && !name_is_variant_factor(entry->name))
            VEC_PUSH(reader->arena, &reader->adapter->variant_factors, entry);
    }
    return NULL;
}

Error *adapter_read(Arena *arena, Reading *reading, const Catalog *catalog, const Model *model, Adapter *adapter) {
    *adapter = (Adapter){.catalog = catalog, .model = model};
    Reader reader = {.arena = arena, .reading = reading, .adapter = adapter};
    const SideFile *config = adapter_config_file(arena, catalog, model);
    if (config)
        TRY(read_config(&reader, config));
    find_modules(&reader);
    if (!adapter->config && !adapter->modules.count && !adapter->variant_factors.count)
        return NULL;
    if (!adapter->config)
        TRY_IN(read_metadata(&reader), "%s", catalog->path);
    FOR_EACH (module, adapter->modules)
        TRY_IN(read_scale(&reader, module), "%s", catalog->path);
    find_obstacle(&reader);
    return NULL;
}

static void add_range(Text *text, const char *what, double least, double most) {
    text_format(text, least == most ? "%s %g" : "%s %g to %g", what, least, most);
}

const char *adapter_describe(Arena *arena, const Adapter *adapter) {
    if (!adapter->modules.count)
        return NULL;
    double ranks[] = {INFINITY, -INFINITY}, alphas[] = {INFINITY, -INFINITY};
    FOR_EACH (module, adapter->modules) {
        ranks[0] = fmin(ranks[0], (double)module->rank);
        ranks[1] = fmax(ranks[1], (double)module->rank);
        alphas[0] = fmin(alphas[0], module->alpha);
        alphas[1] = fmax(alphas[1], module->alpha);
    }
    Text text = {.arena = arena};
    add_range(&text, "LoRA rank", ranks[0], ranks[1]);
    if (adapter->kind != ADAPTER_INTERNAL || adapter->modules.items->alpha_entry)
        add_range(&text, ", alpha", alphas[0], alphas[1]);
    return text.data;
}

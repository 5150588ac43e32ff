/* The settings that count, list or single out layers, once those are sliced. */
#include "checkpoint/naming/settings.h"
#include "flow/decode/revise.h"
#include "flow/plan/slices_private.h"

#include <string.h>

/* Lists with an entry for each layer. */
#define LAYER_LISTS "*layer_types no_rope_layers layers_block_type block_configs *_per_layer *_per_layers"
/* These say which layers are of another kind, unless they are empty, 0 or false. */
#define LAYER_CHOICES                                                                                       \
    "mlp_only_layers moe_layers cross_attention_layers attention_layers full_attn_idxs attn_layer_indices " \
    "hybrid_override_pattern hybrid_layer_ids num_kv_shared_layers scale_attn_by_inverse_layer_idx"
/* Every nth layer is of another kind. */
#define LAYER_PERIODS "decoder_sparse_step moe_layer_freq interleave_moe_layer_step *_layer_period"
/* The same, but layer_types overrules them. */
#define ATTENTION_PERIODS "sliding_window_pattern full_attention_interval global_attn_every_n_layers"
/* So many layers at the start are of another kind. */
#define LAYER_THRESHOLDS "first_k_dense_replace num_dense_layers"

typedef struct {
    Planner *planner;
    const cJSON **sections; /* for each source: the part of its config that is about the layers */
    Span text;              /* the template's, being edited */
    bool has_count;
} Revision;

static Error *read_section(Planner *planner, size_t source, const cJSON **section, Span *text) {
    const SideFile *file = catalog_side_file(planner->slicing->originals[source], "config.json");
    if (file)
        TRY(json_read(planner->scratch, file->bytes, planner->reading, section, text));
    if (cJSON_IsObject(json_get(*section, "text_config")))
        *section = json_get(*section, "text_config");
    return NULL;
}

/* Each layer keeps the entry that it had in the model that it comes from. */
static Error *revise_list(Revision *revision, const char *key) {
    Planner *planner = revision->planner;
    const Slicing *slicing = planner->slicing;
    Text list = {.arena = planner->scratch};
    FOR_EACH (layer, slicing->layers) {
        size_t donor = slicing_donor(slicing, layer->slice, planner->recipe->template);
        const cJSON *own = json_get(revision->sections[donor], key);
        const cJSON *entry =
            cJSON_IsArray(own) ? cJSON_GetArrayItem(own, (int)slicing_old_number(slicing, *layer, donor)) : NULL;
        if (!entry)
            return error_new("the config of %s has no \"%s\" for each layer", planner_label(planner, donor), key);
        char *printed = cJSON_PrintUnformatted(entry);
        if (!printed)
            return error_no_memory();
        arena_defer(planner->scratch, cJSON_free, printed);
        text_format(&list, "%s%s", list.length ? ", " : "[", printed);
    }
    text_add(&list, "]");
    return json_set_member(planner->scratch, revision->text, key, list.data, &revision->text);
}

static bool is_empty(const cJSON *item) {
    return cJSON_IsArray(item) ? !item->child : !cJSON_IsTrue(item) && !cJSON_IsString(item) && !item->valueint;
}

/* Whether the setting would say the same of a layer under its new number as under its old. */
static bool treats_alike(const cJSON *section, const cJSON *item, uint64_t old, uint64_t new) {
    uint64_t number = 0;
    bool is_count = json_to_count(item, &number), has_types = cJSON_IsArray(json_get(section, "layer_types"));
    if (old == new || is_empty(item))
        return true;
    if (string_matches(item->string, LAYER_PERIODS) || (string_matches(item->string, ATTENTION_PERIODS) && !has_types))
        return is_count && number && old % number == new % number;
    if (string_matches(item->string, LAYER_THRESHOLDS))
        return is_count && (old < number) == (new < number);
    return !string_matches(item->string, LAYER_CHOICES);
}

static Error *revise_setting(Revision *revision, const cJSON *section, const cJSON *item) {
    Planner *planner = revision->planner;
    const Slicing *slicing = planner->slicing;
    size_t template = planner->recipe->template, own_count = slicing->layer_counts[template];
    if (string_matches(item->string, LAYER_LISTS) && cJSON_IsArray(item))
        return revise_list(revision, item->string);
    if (string_matches(item->string, LAYER_COUNT_SETTINGS)) {
        uint64_t stated;
        if (!json_to_count(item, &stated) || stated != own_count)
            return error_new("its \"%s\" is not the %zu layers that its tensors show", item->string, own_count);
        revision->has_count = true;
        return json_set_member(planner->scratch, revision->text, item->string,
                               arena_format(planner->scratch, "%zu", slicing->layers.count), &revision->text);
    }
    for (size_t number = 0; number < slicing->layers.count; number++) {
        NewLayer layer = slicing->layers.items[number];
        size_t old = slicing_old_number(slicing, layer, slicing_donor(slicing, layer.slice, template));
        if (!treats_alike(section, item, old, number))
            return error_new("its \"%s\" goes by the numbers of layers, so layer %zu cannot become layer %zu",
                             item->string, old, number);
    }
    return NULL;
}

static Error *revise(Planner *planner, Span *config) {
    Revision revision = {planner, .sections = NEW_ARRAY(planner->scratch, const cJSON *, planner->source_count)};
    size_t template = planner->recipe->template;
    for (size_t source = 0; source < planner->source_count; source++)
        TRY(read_section(planner, source, &revision.sections[source], source == template ? config : NULL));
    const cJSON *section = revision.sections[template];
    revision.text = *config;
    if (section->string)
        TRY(json_find_member(planner->scratch, *config, section->string, &revision.text));
    for (const cJSON *item = cJSON_IsObject(section) ? section->child : NULL; item; item = item->next)
        TRY(revise_setting(&revision, section, item));
    if (!revision.has_count)
        return error_new("it states its number of layers under none of these keys: " LAYER_COUNT_SETTINGS);
    if (section->string)
        return json_set_member(planner->scratch, *config, section->string,
                               arena_substring(planner->scratch, revision.text.start, revision.text.length), config);
    *config = revision.text;
    return NULL;
}

Error *slicing_revise_config(Planner *planner, Catalog *template) {
    const SideFile *file = catalog_side_file(template, "config.json");
    if (!file)
        return NULL;
    Span config = {0};
    TRY_IN(revise(planner, &config), "cannot slice %s", file->bytes->name);
    revise_text(template, file, config);
    return NULL;
}

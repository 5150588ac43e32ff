#include "checkpoint/naming/adapters.h"
#include "core/base/text.h"

#include <string.h>

typedef struct {
    const char *down, *up;
    const char *ending; /* what follows in the stock spelling; with any other, such as ".default.weight", it is none */
    FactorSpelling spelling;
} FactorRow;

static const FactorRow factor_rows[] = {
    {"lora_A", "lora_B", ".weight", SPELLING_PEFT},
    {"lora_embedding_A", "lora_embedding_B", "", SPELLING_PEFT_EMBEDDING},
    {"lora_down", "lora_up", ".weight", SPELLING_KOHYA},
    {"lora.down", "lora.up", ".weight", SPELLING_KOHYA},                           /* diffusers before PEFT */
    {"lora_linear_layer.down", "lora_linear_layer.up", ".weight", SPELLING_KOHYA}, /* and its text encoders */
    {"lora_layer.down", "lora_layer.up", "", SPELLING_OTHER},
    {"lora_a", "lora_b", "", SPELLING_OTHER},                        /* torchtune, MLX */
    {"adapter.linear_in", "adapter.linear_out", "", SPELLING_OTHER}, /* NeMo */
};

/* The last place where the word ends a dotted part of the name, or NULL. */
static const char *find_part_ending(const char *name, const char *word) {
    const char *found = NULL;
    for (const char *at = name; (at = strstr(at, word)); at++) {
        char next = at[strlen(word)];
        found = next == '.' || next == '\0' ? at : found;
    }
    return found;
}

bool name_as_down_factor(Arena *arena, const char *name, FactorName *factor) {
    if (!strstr(name, "lora") && !strstr(name, "adapter"))
        return false;
    for (const FactorRow *row = factor_rows; row < factor_rows + COUNT_OF(factor_rows); row++) {
        const char *at = find_part_ending(name, row->down);
        if (!at)
            continue;
        const char *ending = at + strlen(row->down);
        size_t length = (size_t)(at - name);
        bool has_dot = length && at[-1] == '.';
        /* Old diffusers files have "to_q_lora.down.weight". */
        bool is_stock = string_equal(ending, row->ending) && (has_dot || string_equal(row->down, "lora.down"));
        *factor = (FactorName){arena_substring(arena, name, length - has_dot),
                               arena_format(arena, "%.*s%s%s", (int)length, name, row->up, ending),
                               is_stock ? row->spelling : SPELLING_OTHER};
        return true;
    }
    return false;
}

static bool may_be_of_variant(const char *name) {
    return strstr(name, "ora_") || strstr(name, "hada_") || strstr(name, "lokr_") || strstr(name, "oft_");
}

bool name_is_variant_factor(const char *name) {
    return may_be_of_variant(name) && string_matches(name, "*.hada_[wt][12]* *.lokr_[wt][12]* *.oft_blocks *.oft_diag "
                                                           "*.oft_R.* *.lora_mid.* *.lora_E *.lora_E.*");
}

bool name_is_of_variant(const char *name) {
    return may_be_of_variant(name) && string_matches(name, "*.lora_* *.dora_scale");
}

bool name_is_difference(const char *name) {
    return string_matches(name, "*.diff *.diff_b *.w_norm *.b_norm");
}

bool name_is_difference_of_bias(const char *name) {
    return string_matches(name, "*.diff_b *.b_norm");
}

bool name_is_peft_weights(const char *file_name) {
    return string_starts(file_name, "adapter_model.");
}

bool peft_type_is_linear(const char *type) {
    return string_matches(type, "IA3 PROMPT_TUNING PREFIX_TUNING P_TUNING LN_TUNING TRAINABLE_TOKENS FOURIERFT WAVEFT "
                                "SHIRA C3A BEFT BONE MISS CARTRIDGE");
}

typedef struct {
    const char *prefix, *component;
} ComponentRow;

static const ComponentRow module_components[] = {
    {"lora_unet_", "unet"},
    {"lora_transformer_", "unet"},
    {"lora_te_", "text_encoder"},
    {"lora_te1_", "text_encoder"},
    {"lora_te2_", "text_encoder_2"},
    {"lora_te3_", "text_encoder_3"},
    {"unet.", "unet"},
    {"transformer.", "unet"},
    {"diffusion_model.", "unet"},
    {"text_encoder.", "text_encoder"},
    {"text_encoder_2.", "text_encoder_2"},
    {"text_encoder_3.", "text_encoder_3"},
    {NULL, NULL},
};

static const ComponentRow weight_components[] = {
    {"model.diffusion_model.", "unet"},
    {"cond_stage_model.transformer.", "text_encoder"},
    {"conditioner.embedders.0.transformer.", "text_encoder"},
    {"text_encoders.clip_l.transformer.", "text_encoder"},
    {"text_encoders.clip_g.transformer.", "text_encoder_2"},
    {"text_encoders.t5xxl.transformer.", "text_encoder_3"},
    {NULL, NULL},
};

static const char *find_component(const ComponentRow *row, const char *name, const char **rest) {
    while (row->prefix && !string_starts(name, row->prefix))
        row++;
    *rest = row->prefix ? name + strlen(row->prefix) : name;
    return row->component;
}

const char *component_of_module(const char *module, const char **rest) {
    return find_component(module_components, module, rest);
}

const char *component_of_weight(const char *name, const char **rest) {
    return find_component(weight_components, name, rest);
}

bool module_names_component(const char *module) {
    const char *rest;
    /* GPT-2 and its kin call their trunk "transformer" too. */
    return component_of_module(module, &rest) && !string_starts(module, "transformer.h.");
}

bool module_is_conv1d(const char *module) {
    return string_matches(module, "*.c_attn *.q_attn *.c_proj *.c_fc");
}

const char *component_of_folder(const char *folder) {
    return !*folder ? NULL : string_equal(folder, "transformer") ? "unet" : folder;
}

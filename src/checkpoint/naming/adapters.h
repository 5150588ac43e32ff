/* What trainers call the tensors and files of adapters. A LoRA module adds scale * up * down to one weight. */
#pragma once

#include "core/base/arena.h"

#define PEFT_CONFIG "adapter_config.json"
/* Before a module's name in a PEFT adapter. */
#define PEFT_PREFIX "base_model.model."

/* Whose loaders know a spelling of the factors, and so what their scale is. */
typedef enum {
    SPELLING_OTHER, /* a trainer's own: the scale is in its code */
    SPELLING_PEFT,
    SPELLING_PEFT_EMBEDDING, /* the product is transposed */
    SPELLING_KOHYA,
} FactorSpelling;

typedef struct {
    const char *module; /* the name up to the factor, without the dot */
    const char *up;     /* the whole name of the other factor */
    FactorSpelling spelling;
} FactorName;

/* Whether the name is that of a down factor, also called A. */
bool name_as_down_factor(Arena *arena, const char *name, FactorName *factor);
/* Besides down factors: a tensor that a variant (LoHa, LoKr, OFT, AdaLoRA) multiplies by another trained one. */
bool name_is_variant_factor(const char *name);
/* A tensor that only some variant of LoRA has, factor or not. */
bool name_is_of_variant(const char *name);
/* A whole difference in a kohya file, such as that of a norm. */
bool name_is_difference(const char *name);
bool name_is_difference_of_bias(const char *name);
/* Whether a module's name starts as diffusers and ComfyUI start it, with the component of a pipeline. */
bool module_names_component(const char *module);
/* Whether it is a layer of GPT-2 or its kin, whose weights are stored transposed. */
bool module_is_conv1d(const char *module);
/* The weights that go with PEFT_CONFIG, or their index. */
bool name_is_peft_weights(const char *file_name);
/* Whether a peft_type other than LoRA changes a model in proportion to its tensors, so that their mean is right. */
bool peft_type_is_linear(const char *type);

/* A name as part of a diffusion pipeline: "unet", "text_encoder", "text_encoder_2" and so on, or NULL if it names no
 * part. Gives the rest of the name. The first form reads an adapter's name, the second that of a single-file model. */
const char *component_of_module(const char *module, const char **rest);
const char *component_of_weight(const char *name, const char **rest);
/* The same for a pipeline's subfolder. */
const char *component_of_folder(const char *folder);

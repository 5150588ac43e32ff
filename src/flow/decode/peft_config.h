/* PEFT's LoraConfig as JSON. It is adapter_config.json, or in diffusers the metadata of the weight file, where each key
 * has a prefix such as "unet.". */
#pragma once

#include "core/io/json.h"

typedef struct PeftConfig PeftConfig;

typedef struct {
    double rank, alpha;
    bool is_rank_stabilised;
} PeftScaling;

/* The JSON is not copied. */
MUST_USE Error *peft_config_open(Arena *arena, const cJSON *json, const char *prefix, const PeftConfig **config);
const cJSON *peft_config_get(const PeftConfig *config, const char *key);
/* The setting that makes it more than plain LoRA, such as "use_dora", or NULL. */
const char *peft_config_variant(const PeftConfig *config);
/* module is its name in the base model. */
MUST_USE Error *peft_config_scaling(const PeftConfig *config, const char *module, PeftScaling *scaling);

typedef struct {
    const char *module;
    uint64_t rank;
} ModuleRank;
typedef VEC(ModuleRank) ModuleRanks;

/* Edits the text to give these modules their ranks and a scale of 1, and if asked, to target just them. */
MUST_USE Error *peft_config_rewrite(Arena *arena, const char *prefix, ModuleRanks *modules, bool sets_targets,
                                    Span *text);

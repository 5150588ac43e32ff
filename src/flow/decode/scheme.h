/* What a model's config.json says of its quantisation. */
#pragma once

#include "core/io/json.h"
#include "flow/decode/codes.h"

typedef struct {
    const cJSON *settings; /* quantization_config, or NULL */
    DType dtype;           /* of the model before it was quantised */
} Scheme;

/* config may be NULL. Refuses a scheme that avgfs cannot decode, by its name. */
MUST_USE Error *scheme_read(Arena *arena, const cJSON *config, Scheme *scheme);
/* Sets the size of the blocks that share a scale. is_inverse: the scales are called weight_scale_inv. */
MUST_USE Error *scheme_find_blocks(const Scheme *scheme, bool is_inverse, ScaledCodes *codes);
/* The config without its quantisation settings. */
MUST_USE Error *scheme_remove(Arena *arena, Span *config);

/* Where an adapter keeps its settings. */
#pragma once

#include "flow/decode/adapter.h"

#define DIFFUSERS_METADATA "lora_adapter_metadata"

/* JSON text, or NULL. */
const char *adapter_file_metadata(const Model *model);

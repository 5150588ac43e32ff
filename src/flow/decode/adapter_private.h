/* Where an adapter keeps its settings. */
#pragma once

#include "flow/decode/adapter.h"

#define DIFFUSERS_METADATA "lora_adapter_metadata"

/* These give NULL where there is none. The second is JSON text. */
const SideFile *adapter_config_file(Arena *arena, const Catalog *catalog, const Model *model);
const char *adapter_file_metadata(const Model *model);

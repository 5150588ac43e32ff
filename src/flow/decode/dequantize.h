/* What the dequantize option does to each source before its tensors are paired. */
#pragma once

#include "checkpoint/format/catalog.h"

/* Codes become the values that they stand for. Their scales, and the settings that describe them, are gone. Refuses
 * codes that it cannot decode. The result lives in arena and points into source, or is source if that is not quantised.
 */
MUST_USE Error *dequantize_catalog(Arena *arena, Reading *reading, const Catalog *source, const Catalog **result);
/* Refuses assets whose config would make a loader expect codes. */
MUST_USE Error *dequantize_check_assets(Reading *reading, const Catalog *assets);

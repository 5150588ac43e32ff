/* Catalog to catalog, moving no data: renames, joins and splits. This is what the layout option selects. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "flow/recipe/options.h"

/* Called for every selected source. Where there is nothing to do, *result is source. The result lives in arena and may
 * point into source and assets. assets holds the files of the assets option, which join the view afterwards and
 * replace side files of the same path, unless the transform sets *uses_config to say that it made its own
 * config.json from theirs. */
MUST_USE Error *transform_apply(Arena *arena, Reading *reading, const Options *options, const Catalog *assets,
                                const Catalog *source, const Catalog **result, bool *uses_config);

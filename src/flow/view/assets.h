#pragma once

#include "checkpoint/format/catalog.h"
#include "flow/recipe/options.h"

/* Replaces what assets_open gave by the same files, under the names that a view with these options shows. */
MUST_USE Error *assets_for_view(Arena *arena, Reading *reading, const Options *options, const Catalog **assets);

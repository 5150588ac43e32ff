/* Changed copies of a catalog, which itself is shared and immutable. A copy points into the original. */
#pragma once

#include "checkpoint/format/catalog.h"
#include "core/io/json.h"

/* Its lists are its own, but its models are still the original's. */
Catalog *revise_catalog(Arena *arena, const Catalog *original);
/* Replaces a model of such a copy by one whose files may be changed, and whose list of entries may be replaced. */
Model *revise_model(Catalog *copy, size_t position);
/* Replaces a side file, or adds it. */
void revise_side_file(Catalog *copy, SideFile file);
/* The text is copied. */
void revise_text(Catalog *copy, const SideFile *file, Span text);

/* A mergekit YAML file, read as sources and ordinary options. avgfs-mergekit(5) describes it. */
#pragma once

#include "flow/recipe/recipe.h"

/* By its name alone. */
bool mergekit_recognise(const char *path);
/* Whether it is such a file indeed, and not the settings of a run. */
bool mergekit_names_method(const char *path);
/* The search gets the models as they are written. Nothing is opened. */
MUST_USE Error *mergekit_parse(Arena *arena, Span text, Search *search, Options *options);
MUST_USE Error *mergekit_read(Arena *arena, const char *path, Search *search, Options *options);

/* Recipes that travel: with no absolute path, and finding their sources again elsewhere. */
#pragma once

#include "core/base/text.h"

#define PORTABLE_RECIPE "avgfs-recipe.json"

typedef struct {
    const char *path;   /* absolute */
    const char *name;   /* "org/name@commit", or the end of the path */
    const char *hub_id; /* or NULL */
} PortablePath;
typedef VEC(PortablePath) PortablePaths;

/* What stands for one absolute path. */
PortablePath portable_path(Arena *arena, const char *path);
/* A saved recipe's text with each path replaced by its name, no two alike. */
MUST_USE Error *portable_recipe(Arena *arena, const char *recipe, const char **text, PortablePaths *paths);
/* The longest end of path that exists in one of the folders, joined to it; or NULL. */
const char *portable_find(Arena *arena, Strings folders, const char *path);

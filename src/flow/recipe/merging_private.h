#pragma once

#include "flow/recipe/recipe.h"

/* Before the ingredients are added: the method, and whether the recipe is plain. */
MUST_USE Error *merging_choose(Recipe *recipe, const Selection *selection);
/* After that, for one that is not. */
MUST_USE Error *merging_settle(Arena *arena, Recipe *recipe);
